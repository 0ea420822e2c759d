//! Arrays on the device, as Python holds them.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use telegpu_client::TensorSpec;
use telegpu_recorder::{Array, Layout, Operand};

use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::host::Host;

/// An array on the device. Its methods give views, and record nothing.
#[pyclass(frozen, weakref, module = "telegpu._native")]
pub struct Handle {
    array: ForkGuarded<Array>,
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

    /// Whether it is all of its memory, in that memory's own shape.
    #[getter]
    fn is_whole(&self) -> Result<bool> {
        Ok(self.array()?.is_whole())
    }

    #[getter]
    fn is_contiguous(&self) -> Result<bool> {
        Ok(self.array()?.layout().is_contiguous())
    }

    /// Whether a graph function made it whose graph has not run.
    #[getter]
    fn awaits_function(&self) -> Result<bool> {
        Ok(self.array()?.awaits_function())
    }

    fn check_writable(&self) -> Result<()> {
        Ok(self.array()?.check_writable()?)
    }

    /// Each cut is an axis, a start, a count and a step.
    fn sliced(&self, cuts: Vec<(usize, u64, u64, i64)>) -> Result<Self> {
        let cut = |layout: Layout, (axis, start, count, step)| layout.slice(axis, start, count, step);
        self.view(cuts.into_iter().try_fold(self.array()?.layout().clone(), cut)?)
    }

    /// Takes the usual subscript, of nothing but slices, and gives `None` for any other.
    fn subscript(&self, key: &Bound<PyAny>) -> Result<Option<Self>> {
        let items = match key.cast_exact::<PyTuple>() {
            Ok(items) => Vec::from_iter(items),
            Err(_) => vec![key.clone()],
        };
        let mut layout = self.array()?.layout().clone();
        for (axis, item) in items.iter().enumerate() {
            let (Ok(slice), Some(&extent)) = (item.cast_exact::<PySlice>(), self.spec.shape().get(axis))
            else {
                return Ok(None);
            };
            let taken = slice.indices(extent as isize)?;
            layout = layout.slice(axis, taken.start as u64, taken.slicelength as u64, taken.step as i64)?;
        }
        (!items.is_empty()).then(|| self.view(layout)).transpose()
    }

    fn permuted(&self, order: Vec<usize>) -> Result<Self> {
        self.view(self.array()?.layout().permute(&order)?)
    }

    fn broadcast(&self, shape: Vec<u64>) -> Result<Self> {
        self.view(self.array()?.layout().broadcast(&shape)?)
    }

    /// Gives `None` if the elements would have to be copied.
    fn reshaped(&self, shape: Vec<u64>) -> Result<Option<Self>> {
        self.array()?.layout().reshape(&shape)?.map(|layout| self.view(layout)).transpose()
    }
}

impl Handle {
    pub fn new(array: Array, engine: &Arc<Engine>) -> Self {
        Self { spec: array.spec().clone(), array: ForkGuarded::new(array, engine) }
    }

    pub fn all(arrays: Vec<Array>, engine: &Arc<Engine>) -> Vec<Self> {
        arrays.into_iter().map(|array| Self::new(array, engine)).collect()
    }

    pub fn array(&self) -> Result<&Array> {
        Ok(self.array.get()?.0)
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    pub fn of_same_lease(&self, array: Array) -> Result<Self> {
        Ok(Self::new(array, self.array.get()?.1))
    }

    fn view(&self, layout: Layout) -> Result<Self> {
        self.of_same_lease(self.array()?.view(layout))
    }
}

/// Makes an operand from a [`Handle`] or a [`Host`].
pub fn operand(object: &Bound<PyAny>) -> Result<Operand> {
    match object.cast_exact::<Handle>() {
        Ok(handle) => Ok(Operand::Array(handle.get().array()?.clone())),
        Err(_) => Ok(Operand::Host(object.cast_exact::<Host>().map_err(PyErr::from)?.get().0.clone())),
    }
}

pub fn operands(objects: &[Bound<PyAny>]) -> Result<Vec<Operand>> {
    objects.iter().map(operand).collect()
}
