//! Reads and makes PyTorch's tensors through DLPack's table of C functions, which needs no code against libtorch.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{Py_IsInitialized, PyCapsule_GetPointer, PyGILState_Ensure, PyGILState_Release, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use telegpu_graph::DType;

const MAJOR_VERSION: u32 = 1;
const MINOR_VERSION: u32 = 3;
const CPU: i32 = 1;
/// PyTorch gives this number to the device that an extension has registered.
const EXTENSION: i32 = 12;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct ElementType {
    code: u8,
    bits: u8,
    lanes: u16,
}

#[repr(C)]
struct Description {
    data: usize,
    device_type: i32,
    device_index: i32,
    rank: i32,
    element: ElementType,
    shape: *const u64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    flags: u64,
    description: Description,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    older: usize,
    allocate: usize,
    export: usize,
    import: unsafe extern "C" fn(*mut Managed, *mut *mut PyObject) -> c_int,
    describe: unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int,
}

/// A tensor that we have made. It lives until PyTorch frees that one's storage.
#[repr(C)]
struct Made {
    managed: Managed,
    shape: Vec<u64>,
    strides: Vec<i64>,
    release: fn(usize),
}

pub struct Seen {
    /// This is 0 if the tensor is empty.
    pub address: usize,
    pub is_on_host: bool,
    pub shape: Vec<u64>,
    pub strides: Vec<i64>,
    element: ElementType,
}

impl Seen {
    pub fn has_type(&self, dtype: DType) -> bool {
        self.element == element_type(dtype)
    }

    /// Gives a number that differs from type to type.
    pub fn type_number(&self) -> u64 {
        u64::from(self.element.code) << 8 | u64::from(self.element.bits)
    }
}

fn element_type(dtype: DType) -> ElementType {
    let code = match dtype {
        DType::BF16 => 4,
        DType::Bool => 6,
        DType::F8E4M3 => 10,
        DType::F8E5M2 => 12,
        _ if dtype.is_float() => 2,
        _ => u8::from(dtype.is_unsigned()),
    };
    ElementType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

fn library(py: Python<'_>) -> PyResult<&(Py<PyAny>, Exchange)> {
    static LIBRARY: PyOnceLock<(Py<PyAny>, Exchange)> = PyOnceLock::new();
    LIBRARY.get_or_try_init(py, || {
        let class = py.import("torch")?.getattr("Tensor")?;
        let capsule = class.getattr("__dlpack_c_exchange_api__")?;
        // SAFETY: Python checks that this is a capsule of that name.
        let table = unsafe { PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()) };
        // SAFETY: each version of the table starts with its number.
        if unsafe { table.cast::<u32>().as_ref() }.ok_or_else(|| PyErr::fetch(py))? != &MAJOR_VERSION {
            return Err(PyRuntimeError::new_err(
                "this PyTorch has another version of DLPack; upgrade telegpu",
            ));
        }
        // SAFETY: the major version fixes the layout, and PyTorch fills in each function.
        Ok((class.unbind(), unsafe { *table.cast::<Exchange>() }))
    })
}

/// Gives `None` for anything but a tensor.
pub fn see(object: &Bound<PyAny>) -> PyResult<Option<Seen>> {
    let (class, exchange) = library(object.py())?;
    if !object.is_instance(class.bind(object.py()))? {
        return Ok(None);
    }
    let mut seen = description(0, DType::U8, &[], &[]);
    // SAFETY: the object is a tensor, and the call only writes the description.
    let status = unsafe { (exchange.describe)(object.as_ptr(), &mut seen) };
    if status != 0 || ![CPU, EXTENSION].contains(&seen.device_type) {
        drop(PyErr::take(object.py()));
        return Err(PyRuntimeError::new_err(format!(
            "Expected all tensors to be on the same device, but found telegpu:0 and a {} tensor on {}; \
             a dense tensor can move between those only through the CPU",
            object.getattr("layout")?,
            object.getattr("device")?
        )));
    }
    let rank = seen.rank as usize;
    // SAFETY: both lists lie in the tensor, which nothing changes while we hold the interpreter.
    let lists =
        || unsafe { (slice::from_raw_parts(seen.shape, rank), slice::from_raw_parts(seen.strides, rank)) };
    let (shape, strides) = if rank == 0 { Default::default() } else { lists() };
    Ok(Some(Seen {
        address: seen.data + seen.byte_offset as usize,
        is_on_host: seen.device_type == CPU,
        shape: shape.to_vec(),
        strides: strides.to_vec(),
        element: seen.element,
    }))
}

/// Makes a tensor on the device, whose storage starts at the address. `release` gets that once the storage is gone, and
/// holds the interpreter.
pub fn make<'py>(
    py: Python<'py>,
    address: usize,
    dtype: DType,
    axes: &[(u64, i64)],
    release: fn(usize),
) -> PyResult<Bound<'py, PyAny>> {
    let (_, exchange) = library(py)?;
    let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
    let managed = Managed {
        version: [MAJOR_VERSION, MINOR_VERSION],
        context: ptr::null_mut(),
        deleter: delete,
        flags: 0,
        description: description(address, dtype, &shape, &strides),
    };
    let made = Box::into_raw(Box::new(Made { managed, shape, strides, release }));
    let mut tensor = ptr::null_mut();
    // SAFETY: `Made` starts with the managed tensor, and owns the lists that this points to. PyTorch never reads a
    // storage of this device, and gives a new reference unless it sets an error.
    unsafe {
        (exchange.import)(made.cast(), &mut tensor);
        Bound::from_owned_ptr_or_err(py, tensor)
    }
}

fn description(address: usize, dtype: DType, shape: &[u64], strides: &[i64]) -> Description {
    Description {
        data: address,
        device_type: EXTENSION,
        device_index: 0,
        rank: shape.len() as i32,
        element: element_type(dtype),
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: PyTorch calls this once, with what `make` gave it.
    let made = unsafe { Box::from_raw(managed.cast::<Made>()) };
    // SAFETY: the first call needs no interpreter, and the others come in a pair. PyO3 alone would not do, since it cannot
    // tell that PyTorch has let go of the interpreter beneath one of our own calls.
    unsafe {
        if Py_IsInitialized() != 0 {
            let state = PyGILState_Ensure();
            Python::attach(|_| (made.release)(made.managed.description.data));
            PyGILState_Release(state);
        }
    }
}
