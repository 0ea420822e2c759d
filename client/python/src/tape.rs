//! Recording operations, on the lease's own tape or on a graph function's.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use telegpu_client::{HostTensor, Reason, TensorSpec};
use telegpu_graph::Scalar;
use telegpu_recorder::{Array, Operand, Recorder};

use crate::array::{Handle, operand, operands};
use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::function::{Argument, Call, Frozen};
use crate::host::{Received, downloaded};
use crate::operation::Operation;
use crate::queue::limit_queue;

#[pyclass(frozen, module = "telegpu._native")]
pub struct Tape(ForkGuarded<(Arc<Recorder>, Kind)>);

enum Kind {
    OfTheLease,
    /// It is taken out when the function ends.
    OfAFunction(Box<Mutex<Option<telegpu_recorder::Tape>>>),
}

/// An operation and its operands, where `None` stands for the value that is being updated.
type Step<'py> = (Py<Operation>, Vec<Option<Bound<'py, PyAny>>>);

#[pymethods]
impl Tape {
    fn apply(
        &self,
        py: Python,
        operation: &Operation,
        operands: Vec<Option<Bound<PyAny>>>,
    ) -> Result<Vec<Handle>> {
        let operands = optional_operands(&operands)?;
        let ((recorder, kind), engine) = self.0.get()?;
        let results = if operation.0.needs_own_launch() && matches!(kind, Kind::OfTheLease) {
            let mut tape = recorder.trace(false);
            let results = tape.apply(&operation.0, &operands)?;
            limit_queue(py, recorder.client(), engine)?;
            engine.wait(py, recorder.launch(tape.finish()))?;
            results
        } else {
            self.record(py, |tape| tape.apply(&operation.0, &operands))?
        };
        Ok(Handle::all(results, engine))
    }

    /// Takes the usual case of an operator, in which no type is promoted, and gives `None` for any other.
    fn apply_to_floats(
        &self,
        py: Python,
        operation: &Operation,
        left: &Bound<PyAny>,
        right: &Bound<PyAny>,
    ) -> Result<Option<Handle>> {
        let Some(handle) = left.cast_exact::<Handle>().or_else(|_| right.cast_exact::<Handle>()).ok() else {
            return Ok(None);
        };
        let model = handle.get().array()?;
        let (Some(left), Some(right)) = (like(model, left)?, like(model, right)?) else { return Ok(None) };
        let mut results = self.record(py, |tape| tape.apply(&operation.0, &[Some(left), Some(right)]))?;
        let (_, engine) = self.0.get()?;
        Ok(results.pop().map(|result| Handle::new(result, engine)))
    }

    fn write(&self, py: Python, target: &Handle, source: &Bound<PyAny>) -> Result<()> {
        let target = target.array()?;
        let source = operand(source)?;
        self.record(py, |tape| tape.write(target, &source))
    }

    /// Takes the target through the steps, and writes the result back. No other thread's write can come between.
    fn update(&self, py: Python, target: &Handle, steps: Vec<Step>) -> Result<()> {
        let target = target.array()?;
        let given =
            steps.iter().map(|(_, operands)| optional_operands(operands)).collect::<Result<Vec<_>>>()?;
        self.record(py, |tape| {
            let mut value = Operand::Array(target.clone());
            for ((operation, _), mut operands) in steps.iter().zip(given) {
                for operand in &mut operands {
                    operand.get_or_insert_with(|| value.clone());
                }
                value = Operand::Array(tape.apply(&operation.get().0, &operands)?.swap_remove(0));
            }
            tape.write(target, &value)
        })
    }

    /// Records what a frozen function does.
    fn inline(&self, py: Python, function: &Frozen, arguments: Vec<Bound<PyAny>>) -> Result<Vec<Handle>> {
        self.record_function(py, function, operands(&arguments)?.into_iter().map(Argument::Operand).collect())
    }

    fn argument(&self, py: Python, name: &str, given: &Bound<PyAny>) -> Result<Handle> {
        let given = operand(given)?;
        Ok(Handle::new(self.record(py, |tape| tape.argument(name, &given))?, self.engine()?))
    }

    fn parameter(&self, py: Python, name: &str, dtype: &str, shape: Vec<u64>) -> Result<Handle> {
        let spec = TensorSpec::new(dtype.parse()?, shape)?;
        Ok(Handle::new(self.record(py, |tape| Ok(tape.parameter(name, spec)))?, self.engine()?))
    }

    fn results(&self, py: Python, given: Vec<Bound<PyAny>>) -> Result<()> {
        let given = operands(&given)?;
        self.record(py, |tape| given.iter().try_for_each(|result| tape.result(result)))
    }

    /// Gives an array's values while a function is recorded, if they are the same in each of its launches.
    fn constant(&self, py: Python, handle: &Handle, are_uploads_fixed: bool) -> Result<Option<Received>> {
        let array = handle.array()?;
        let Some(aside) = self.record(py, |tape| Ok(tape.aside(array, are_uploads_fixed)))? else {
            return Ok(None);
        };
        let ((recorder, _), engine) = self.0.get()?;
        let values = engine.wait(py, recorder.download_aside(aside))?;
        Ok(Some(downloaded(py, engine, values)?))
    }

    fn has_written(&self, py: Python, handle: &Handle) -> Result<bool> {
        let array = handle.array()?;
        self.record(py, |tape| Ok(tape.has_written(array)))
    }

    fn has_live_arrays(&self, py: Python) -> Result<bool> {
        self.record(py, |tape| Ok(tape.has_live_arrays()))
    }

    fn finish(&self) -> Result<Call> {
        let ((recorder, _), engine) = self.0.get()?;
        Ok(Call::new(self.take()?.finish(), recorder, engine))
    }

    fn freeze(&self) -> Result<Frozen> {
        let ((recorder, _), engine) = self.0.get()?;
        Ok(Frozen::new(telegpu_recorder::Frozen::new(self.take()?), recorder, engine))
    }
}

impl Tape {
    pub fn of_lease(recorder: &Arc<Recorder>, engine: &Arc<Engine>) -> Self {
        Self(ForkGuarded::new((recorder.clone(), Kind::OfTheLease), engine))
    }

    pub fn of_function(recorder: &Arc<Recorder>, engine: &Arc<Engine>, is_frozen: bool) -> Self {
        let tape = Box::new(Mutex::new(Some(recorder.trace(is_frozen))));
        Self(ForkGuarded::new((recorder.clone(), Kind::OfAFunction(tape)), engine))
    }

    pub fn record_function(
        &self,
        py: Python,
        function: &Frozen,
        arguments: Vec<Argument>,
    ) -> Result<Vec<Handle>> {
        let (function, operands) = function.with(arguments)?;
        Ok(Handle::all(self.record(py, |tape| function.inline(tape, &operands))?, self.engine()?))
    }

    fn engine(&self) -> Result<&Arc<Engine>> {
        Ok(self.0.get()?.1)
    }

    fn record<T>(
        &self,
        py: Python,
        work: impl FnOnce(&mut telegpu_recorder::Tape) -> telegpu_client::Result<T>,
    ) -> Result<T> {
        let ((recorder, kind), engine) = self.0.get()?;
        if let Kind::OfAFunction(tape) = kind {
            return Ok(work(tape.lock().as_mut().ok_or_else(has_ended)?)?);
        }
        if recorder.is_due() {
            engine.wait(py, recorder.flush())?;
        }
        Ok(recorder.record(work)?)
    }

    fn take(&self) -> Result<telegpu_recorder::Tape> {
        let ((_, Kind::OfAFunction(tape)), _) = self.0.get()? else { return Err(has_ended().into()) };
        Ok(tape.lock().take().ok_or_else(has_ended)?)
    }
}

fn optional_operands(objects: &[Option<Bound<PyAny>>]) -> Result<Vec<Option<Operand>>> {
    objects.iter().map(|object| object.as_ref().map(operand).transpose()).collect()
}

fn has_ended() -> telegpu_client::Error {
    Reason::InvalidGraph.error("no graph function is being recorded")
}

/// Makes an operand of a float array's type, from another such array or from one of Python's numbers.
fn like(model: &Array, given: &Bound<PyAny>) -> Result<Option<Operand>> {
    let dtype = model.spec().dtype();
    if !dtype.is_float() || dtype.is_fp8() {
        return Ok(None);
    }
    if given.is_exact_instance_of::<PyFloat>() || given.is_exact_instance_of::<PyInt>() {
        let Ok(number) = given.extract() else { return Ok(None) };
        let values = HostTensor::from_scalars(&TensorSpec::new(dtype, [])?, [Scalar::Float(number)])?;
        return Ok(Some(Operand::Host(values)));
    }
    let Ok(handle) = given.cast_exact::<Handle>() else { return Ok(None) };
    let array = handle.get().array()?;
    Ok((array.spec().dtype() == dtype).then(|| Operand::Array(array.clone())))
}
