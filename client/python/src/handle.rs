//! Tensors on the device, as Python holds them.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use telegpu_client::{Operand, Reason, Tensor, TensorSpec};

use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::host::{Host, Received, downloaded};

/// A tensor on the device.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Handle {
    tensor: ForkGuarded<Tensor>,
    spec: TensorSpec,
}

#[pymethods]
impl Handle {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.spec.dtype().name()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.spec.shape())
    }

    fn wait(&self, py: Python) -> Result<()> {
        let (tensor, engine) = self.tensor.get()?;
        engine.wait(py, tensor.written())
    }

    fn download(&self, py: Python) -> Result<Received> {
        let (tensor, engine) = self.tensor.get()?;
        let download = tensor.start_download()?;
        let values = engine.wait(py, async {
            match download.await {
                // The tensor was never made, and the command that was to make it has the real cause.
                Err(error) if error.reason() == Reason::HandleNotFound => {
                    tensor.ready().await.and(Err(error))
                }
                outcome => outcome,
            }
        })?;
        Ok(downloaded(py, engine, values)?)
    }
}

impl Handle {
    pub fn new(tensor: Tensor, engine: &Arc<Engine>) -> Self {
        Self { spec: tensor.spec().clone(), tensor: ForkGuarded::new(tensor, engine) }
    }

    pub fn tensor(&self) -> Result<&Tensor> {
        Ok(self.tensor.get()?.0)
    }
}

/// Makes an operand from a [`Handle`] or a [`Host`].
pub fn operand(object: &Bound<PyAny>) -> Result<Operand> {
    match object.cast_exact::<Handle>() {
        Ok(handle) => Ok(handle.get().tensor()?.into()),
        Err(_) => Ok(object.cast_exact::<Host>().map_err(PyErr::from)?.get().0.clone().into()),
    }
}
