//! A connection with its lease, and what its clients share on the device.

use std::collections::HashMap;

use parking_lot::Mutex;
use telegpu_client::{Client, HostTensor, Operand, Result, Tensor, TensorSpec};

use crate::bench::check::Sampler;

pub struct Link {
    pub gpu: Client,
    pub sampler: Sampler,
    /// By the address of their bytes, which the script keeps alive.
    uploaded: Mutex<HashMap<(usize, TensorSpec), Tensor>>,
}

impl Link {
    pub fn new(gpu: Client) -> Self {
        Self { sampler: Sampler::new(gpu.clone()), gpu, uploaded: Mutex::default() }
    }

    /// A copy on the device, which nobody may write.
    pub fn resident(&self, values: &HostTensor) -> Result<Tensor> {
        let (key, mut uploaded) =
            ((values.bytes().as_ptr().addr(), values.spec().clone()), self.uploaded.lock());
        if let Some(tensor) = uploaded.get(&key) {
            return Ok(tensor.clone());
        }
        Ok(uploaded.entry(key).or_insert(self.gpu.upload(values)?).clone())
    }

    pub fn operand(&self, values: &HostTensor, is_inline: bool) -> Result<Operand> {
        Ok(if is_inline { values.into() } else { self.resident(values)?.into() })
    }
}
