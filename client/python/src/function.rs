//! Graph functions that have been recorded.

use std::sync::Arc;

use pyo3::prelude::*;
use telegpu_graph::{HostTensor, Scalar};
use telegpu_recorder::{Operand, Recorder};

use crate::array::{Handle, operands};
use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::graph::Inspection;
use crate::queue::limit_queue;

/// What one call of a function did.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Call(ForkGuarded<(telegpu_recorder::Call, Arc<Recorder>)>);

/// What a frozen function does at each call.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Frozen(ForkGuarded<(telegpu_recorder::Frozen, Arc<Recorder>)>);

pub enum Argument {
    Operand(Operand),
    /// It takes the type of its parameter.
    Number(Scalar),
}

#[pymethods]
impl Call {
    /// Unless it `updates`, it leaves out the writes to tensors from outside.
    fn launch(&self, py: Python, updates: bool) -> Result<()> {
        let ((call, recorder), engine) = self.0.get()?;
        limit_queue(py, recorder.client(), engine)?;
        if updates {
            engine.wait(py, recorder.launch(call.clone()))
        } else {
            engine.wait(py, recorder.rehearse(call))
        }
    }

    fn inspect(&self, py: Python, profile: bool) -> Result<Inspection> {
        let ((call, recorder), engine) = self.0.get()?;
        engine.wait(py, recorder.inspect(call, profile)).map(Inspection)
    }
}

#[pymethods]
impl Frozen {
    /// The positions of the arguments that it overwrites.
    #[getter]
    fn written(&self) -> Result<Vec<usize>> {
        let ((function, _), _) = self.0.get()?;
        Ok(function.written_arguments().collect())
    }

    /// Refuses arguments that share memory with what it writes.
    fn check(&self, arguments: Vec<Bound<PyAny>>) -> Result<()> {
        let ((function, recorder), _) = self.0.get()?;
        Ok(recorder.check(function, &operands(&arguments)?)?)
    }

    fn launch(&self, py: Python, arguments: Vec<Bound<PyAny>>) -> Result<Vec<Handle>> {
        let ((function, recorder), engine) = self.0.get()?;
        limit_queue(py, recorder.client(), engine)?;
        Ok(Handle::all(engine.wait(py, recorder.launch_frozen(function, &operands(&arguments)?))?, engine))
    }

    fn inspect(&self, py: Python, arguments: Vec<Bound<PyAny>>, profile: bool) -> Result<Inspection> {
        let ((function, recorder), engine) = self.0.get()?;
        engine.wait(py, recorder.inspect_frozen(function, &operands(&arguments)?, profile)).map(Inspection)
    }
}

impl Call {
    pub fn new(call: telegpu_recorder::Call, recorder: &Arc<Recorder>, engine: &Arc<Engine>) -> Self {
        Self(ForkGuarded::new((call, recorder.clone()), engine))
    }
}

impl Frozen {
    /// Gives the function, with the arguments as its operands.
    pub fn with(&self, arguments: Vec<Argument>) -> Result<(&telegpu_recorder::Frozen, Vec<Operand>)> {
        let ((function, _), _) = self.0.get()?;
        let convert = |(argument, spec)| match argument {
            Argument::Operand(operand) => Ok(operand),
            Argument::Number(number) => Ok(Operand::Host(HostTensor::from_scalars(spec, [number])?)),
        };
        Ok((function, arguments.into_iter().zip(function.specs()).map(convert).collect::<Result<_>>()?))
    }

    pub fn new(function: telegpu_recorder::Frozen, recorder: &Arc<Recorder>, engine: &Arc<Engine>) -> Self {
        Self(ForkGuarded::new((function, recorder.clone()), engine))
    }
}
