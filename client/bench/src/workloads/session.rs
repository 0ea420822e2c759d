//! A connection with its lease, and what its clients share on the device.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use telegpu_client::{Client, Error, HostTensor, Operand, Result, ServedModel, Tensor, TensorSpec};

use crate::check::Sampler;
use crate::http::HttpClient;

pub struct Session {
    /// There is no lease if all requests go over HTTP.
    lease: Option<(Client, Sampler)>,
    pub http: Arc<HttpClient>,
    /// This is the value of `--spin`, which calls to served models follow too.
    spin: Option<Duration>,
    /// Uploads are known by the address of their bytes, which stays valid because the script keeps them alive.
    uploaded: Mutex<HashMap<(usize, TensorSpec), Tensor>>,
}

impl Session {
    pub fn new(gpu: Option<Client>, http: HttpClient, spin: Option<Duration>) -> Self {
        let lease = gpu.map(|gpu| (gpu.clone(), Sampler::new(gpu)));
        Self { lease, http: Arc::new(http), spin, uploaded: Mutex::default() }
    }

    fn lease(&self) -> Result<&(Client, Sampler)> {
        self.lease.as_ref().ok_or_else(|| Error::internal("the run has no lease"))
    }

    pub fn gpu(&self) -> Result<&Client> {
        Ok(&self.lease()?.0)
    }

    pub fn sampler(&self) -> Result<&Sampler> {
        Ok(&self.lease()?.1)
    }

    /// Calls to the model go over this lease's connection.
    pub fn model(&self, name: &str) -> Result<ServedModel> {
        let model = self.gpu()?.connection().model(name);
        Ok(match self.spin {
            Some(limit) => model.spin(limit),
            None => model,
        })
    }

    /// Gives a copy on the device. The session's clients share it, so nobody may write it.
    pub fn resident(&self, values: &HostTensor) -> Result<Tensor> {
        let key = (values.bytes().as_ptr().addr(), values.spec().clone());
        let mut uploaded = self.uploaded.lock();
        if let Some(tensor) = uploaded.get(&key) {
            return Ok(tensor.clone());
        }
        Ok(uploaded.entry(key).or_insert(self.gpu()?.upload(values)?).clone())
    }

    pub fn operand(&self, values: &HostTensor, is_inline: bool) -> Result<Operand> {
        Ok(if is_inline { values.into() } else { self.resident(values)?.into() })
    }
}
