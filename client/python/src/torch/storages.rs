//! The storages of PyTorch's tensors on the device. One has no data, and its made-up address says what it stands for.

use parking_lot::Mutex;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use slab::Slab;
use telegpu_graph::DType;
use telegpu_recorder::Array;

use super::dlpack::{self, Seen};
use crate::array::Handle;
use crate::error::Result;

/// The addresses lie above all real ones. Each storage has a range of its own, so a view's address also gives its offset.
const FIRST_ADDRESS: usize = 1 << 60;
const RANGE_BYTES: usize = 1 << 40;
const MOST_STORAGES: usize = (isize::MAX as usize - FIRST_ADDRESS) / RANGE_BYTES;

/// Each is a [`Handle`], or else bytes that are still on the host. Only a thread that holds the interpreter takes this
/// lock, and runs no Python meanwhile. So a fork never finds it taken.
static CONTENTS: Mutex<Slab<Py<PyAny>>> = Mutex::new(Slab::new());

/// Makes a tensor with a new storage that stands for these contents.
#[pyfunction]
pub fn hold<'py>(
    contents: Bound<'py, PyAny>,
    dtype: &str,
    shape: Vec<u64>,
    strides: Vec<i64>,
) -> Result<Bound<'py, PyAny>> {
    Ok(tensor_of(contents, dtype.parse()?, &Vec::from_iter(shape.into_iter().zip(strides)))?)
}

/// Each axis has an extent and a stride.
pub fn tensor_of<'py>(
    contents: Bound<'py, PyAny>,
    dtype: DType,
    axes: &[(u64, i64)],
) -> PyResult<Bound<'py, PyAny>> {
    let py = contents.py();
    if CONTENTS.lock().len() == MOST_STORAGES {
        return Err(PyRuntimeError::new_err(format!(
            "the device has {MOST_STORAGES} tensors; let go of some"
        )));
    }
    let slot = CONTENTS.lock().insert(contents.unbind());
    dlpack::make(py, FIRST_ADDRESS + slot * RANGE_BYTES, dtype, axes, release)
}

fn release(address: usize) {
    let contents = CONTENTS.lock().try_remove(slot_of(address));
    drop(contents);
}

fn slot_of(address: usize) -> usize {
    address.wrapping_sub(FIRST_ADDRESS) / RANGE_BYTES
}

#[pyfunction]
pub fn contents_at(py: Python, address: usize) -> PyResult<Py<PyAny>> {
    let contents = CONTENTS.lock().get(slot_of(address)).map(|contents| contents.clone_ref(py));
    contents.ok_or_else(is_elsewhere)
}

/// Returns the old contents, which must not be dropped under the lock.
#[pyfunction]
pub fn replace_contents(address: usize, contents: Py<PyAny>) -> PyResult<Py<PyAny>> {
    let mut all = CONTENTS.lock();
    all.get_mut(slot_of(address)).map(|old| std::mem::replace(old, contents)).ok_or_else(is_elsewhere)
}

fn is_elsewhere() -> PyErr {
    PyRuntimeError::new_err(
        "Expected all tensors to be on the same device, but one is not on telegpu:0; move it with to(\"telegpu\")",
    )
}

/// Gives the elements that a tensor on the device stands for.
#[pyfunction]
pub fn view_of(tensor: &Bound<PyAny>) -> Result<Handle> {
    let seen = dlpack::see(tensor)?.ok_or_else(is_elsewhere)?;
    let (whole, view) = locate(tensor, seen)?;
    whole.get().of_same_lease(view)
}

/// Gives a tensor's whole storage, and its own view of that.
pub fn locate<'py>(tensor: &Bound<'py, PyAny>, seen: Seen) -> Result<(Bound<'py, Handle>, Array)> {
    let py = tensor.py();
    let address = match seen.address {
        0 => tensor
            .call_method0(intern!(py, "untyped_storage"))?
            .call_method0(intern!(py, "data_ptr"))?
            .extract()?,
        address => address,
    };
    let whole = contents_at(py, address)?.into_bound(py).cast_into_exact::<Handle>().map_err(PyErr::from)?;
    let array = whole.get().array()?;
    let dtype = array.spec().dtype();
    if !seen.has_type(dtype) {
        let wanted = tensor.getattr("dtype")?;
        let message = format!(
            "the device cannot view {dtype} as {wanted}; convert it with to(), or view a copy on the CPU"
        );
        return Err(PyNotImplementedError::new_err(message).into());
    }
    let offset = address % RANGE_BYTES / dtype.size();
    let view = array.view(array.layout().strided(&seen.shape, seen.strides, offset as u64)?);
    Ok((whole, view))
}
