//! Arrays on their way to and from Python.

use bytes::Bytes;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyMemoryView};
use telegpu_client::{DownloadedBytes, HostTensor, TensorSpec};

use crate::engine::Engine;
use crate::error::Result;

/// The widest element type needs this alignment.
const ALIGNMENT: usize = 8;

/// An array's values, read in place.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Host(pub HostTensor);

struct Borrowed {
    bytes: &'static [u8],
    /// The view pins the memory. Unlike a `PyBuffer` it can be dropped without the GIL, which the client's threads must
    /// never wait for.
    _view: Py<PyMemoryView>,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

#[pymethods]
impl Host {
    /// `data` is flat, and has the format of bytes.
    #[new]
    fn new(dtype: &str, shape: Vec<u64>, data: &Bound<PyAny>) -> Result<Self> {
        Ok(Self(HostTensor::from_bytes(TensorSpec::new(dtype.parse()?, shape)?, borrow(data)?)?))
    }
}

#[allow(unsafe_code)]
fn borrow(data: &Bound<PyAny>) -> PyResult<Bytes> {
    let view = PyMemoryView::from(data)?;
    let buffer = PyBuffer::<u8>::get(&view)?;
    if buffer.len_bytes() == 0 {
        return Ok(Bytes::new());
    }
    if !buffer.is_c_contiguous() {
        return Err(PyBufferError::new_err("the array is not contiguous"));
    }
    // SAFETY: these are the contiguous bytes of `view`. Nobody else has that to release it, and the slice does not
    // outlive it. The bytes are only ever copied, so a thread that writes them meanwhile garbles just its own values.
    let bytes = unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), buffer.len_bytes()) };
    Ok(Bytes::from_owner(Borrowed { bytes, _view: view.unbind() }))
}

/// A large result, whose memory NumPy takes over without a copy.
#[pyclass(module = "telegpu._native")]
struct Downloaded(DownloadedBytes);

#[pymethods]
impl Downloaded {
    /// The array keeps this object alive, and nothing in Rust reads or writes the bytes meanwhile.
    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let bytes = self.0.as_mut();
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (bytes.len(),))?;
        interface.set_item("data", (bytes.as_mut_ptr().expose_provenance(), false))?;
        Ok(interface)
    }
}

/// A result for Python, as its type's name, its shape, and writable bytes.
pub type Received = (&'static str, Vec<u64>, Py<PyAny>);

/// Copies a result that came inside a message, whose bytes are immutable.
pub fn received(py: Python, values: &HostTensor) -> PyResult<Received> {
    Ok((values.dtype().name(), values.shape().to_vec(), copied(py, values.bytes())))
}

/// Hands a lease's result to Python. One that was downloaded into memory of its own is not copied.
pub fn downloaded(py: Python, engine: &Engine, values: HostTensor) -> PyResult<Received> {
    let Some(client) = engine.lease() else { return received(py, &values) };
    let dtype = values.dtype().name();
    let shape = values.shape().to_vec();
    let data = match client.reclaim(values) {
        Ok(memory) if memory.as_ref().as_ptr().addr().is_multiple_of(ALIGNMENT) => {
            Py::new(py, Downloaded(memory))?.into_any()
        }
        Ok(misaligned) => copied(py, misaligned.as_ref()),
        Err(shared) => copied(py, &shared),
    };
    Ok((dtype, shape, data))
}

fn copied(py: Python, bytes: &[u8]) -> Py<PyAny> {
    PyByteArray::new(py, bytes).into_any().unbind()
}
