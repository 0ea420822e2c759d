//! The client's errors as the exceptions of `telegpu._errors`.

use pyo3::prelude::*;
use telegpu_client::Error;

pub type Result<T> = std::result::Result<T, Failure>;

/// An error of the client or of Python, so that `?` can take both.
pub enum Failure {
    Client(Error),
    Python(PyErr),
    Forked,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let raised = Python::attach(|py| {
            let errors = py.import("telegpu._errors")?;
            let exception = match failure {
                Failure::Python(error) => return Err(error),
                Failure::Forked => errors.call_method0("_forked")?,
                Failure::Client(error) => {
                    let retry_after = error.retry_after().map(|wait| wait.as_secs_f64());
                    let facts = (error.reason().name(), error.to_string(), error.request_id(), retry_after);
                    errors.call_method1("_from_reason", facts)?
                }
            };
            Ok(PyErr::from_value(exception))
        });
        raised.unwrap_or_else(|error| error)
    }
}
