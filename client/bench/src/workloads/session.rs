//! A connection with its lease, and what its clients share on the device.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use telegpu_client::{Client, HostTensor, Operand, Result, ServedModel, Tensor, TensorSpec};

use crate::check::Sampler;

pub struct Session {
    pub gpu: Client,
    pub sampler: Sampler,
    /// This is the value of `--spin`, which calls to served models follow too.
    spin: Option<Duration>,
    /// Uploads are known by the address of their bytes, which stays valid because the script keeps them alive.
    uploaded: Mutex<HashMap<(usize, TensorSpec), Tensor>>,
}

impl Session {
    pub fn new(gpu: Client, spin: Option<Duration>) -> Self {
        Self { sampler: Sampler::new(gpu.clone()), gpu, spin, uploaded: Mutex::default() }
    }

    /// Calls to the model go over this lease's connection.
    pub fn model(&self, name: &str) -> ServedModel {
        let model = self.gpu.connection().model(name);
        match self.spin {
            Some(limit) => model.spin(limit),
            None => model,
        }
    }

    /// Gives a copy on the device. The session's clients share it, so nobody may write it.
    pub fn resident(&self, values: &HostTensor) -> Result<Tensor> {
        let key = (values.bytes().as_ptr().addr(), values.spec().clone());
        let mut uploaded = self.uploaded.lock();
        if let Some(tensor) = uploaded.get(&key) {
            return Ok(tensor.clone());
        }
        Ok(uploaded.entry(key).or_insert(self.gpu.upload(values)?).clone())
    }

    pub fn operand(&self, values: &HostTensor, is_inline: bool) -> Result<Operand> {
        Ok(if is_inline { values.into() } else { self.resident(values)?.into() })
    }
}
