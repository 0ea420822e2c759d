//! Loaded modules, and the kernels in them.

use std::ffi::{CStr, CString, c_void};
use std::rc::Rc;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUjit_option::*;
use cudarc::driver::sys::{CUfunction, CUmodule};
use telegpu_graph::{Error, Result};

use super::card::DEFAULT_STACK_BYTES;
use super::{Device, Stream};
use crate::api::{Status, cu, fetch};

pub struct Module(CUmodule);

pub struct Kernel {
    pub name: String,
    pub(super) raw: CUfunction,
    _module: Rc<Module>,
}

#[derive(Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

impl Module {
    /// Takes a cubin, or PTX, which the driver compiles for this card and caches on disk.
    pub fn load(_: &Device, image: &[u8]) -> Result<Rc<Self>> {
        let image = [image, b"\0"].concat();
        let mut log = [0_u8; 4096];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
        // SAFETY: the image ends in a NUL, each option has its value, and the call writes the handle.
        let loaded = unsafe {
            fetch("load a kernel", |module| {
                cu::cuModuleLoadDataEx(
                    module,
                    image.as_ptr().cast(),
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr(),
                )
            })
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        loaded
            .map(|raw| Rc::new(Self(raw)))
            .map_err(|error| error.reason().error(format!("{error}\n{log}").trim_end()))
    }

    pub fn kernel(self: &Rc<Self>, name: &str) -> Result<Kernel> {
        let symbol = CString::new(name).map_err(Error::internal)?;
        // SAFETY: the module is live, the name ends in a NUL, and the call writes the handle.
        let raw = unsafe {
            fetch("find a kernel", |kernel| cu::cuModuleGetFunction(kernel, self.0, symbol.as_ptr()))
        }?;
        Ok(Kernel { name: name.to_owned(), raw, _module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and its kernels are gone.
        unsafe { cu::cuModuleUnload(self.0) };
    }
}

impl Kernel {
    /// Returns the local memory that the kernel's first launch makes the context set aside, beyond the stacks that
    /// every context has.
    pub fn local_bytes(&self, device: &Device) -> Result<u64> {
        // SAFETY: the function is live, and the call writes the value.
        let each: i32 = unsafe {
            fetch("describe a kernel", |bytes| {
                cu::cuFuncGetAttribute(bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, self.raw)
            })
        }?;
        Ok((each as u64).saturating_sub(DEFAULT_STACK_BYTES) * device.card.resident_threads()?)
    }

    /// Lets launches ask for more dynamic shared memory than the default 48 KiB.
    pub fn allow_all_shared_memory(&self, device: &Device) -> Result<()> {
        let room = device.card.shared_bytes_per_block()? - static_shared_bytes(self.raw)?;
        // SAFETY: the function is live.
        unsafe { cu::cuFuncSetAttribute(self.raw, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room) }
            .or_fail("size a kernel's shared memory")
    }

    /// # Safety
    /// The kernel must have one parameter for each argument, none of them larger than an `A`.
    pub unsafe fn launch<A>(&self, stream: &Stream, geometry: Geometry, arguments: &[A]) -> Result<()> {
        let mut parameters =
            Vec::from_iter(arguments.iter().map(|argument| std::ptr::from_ref(argument).cast_mut().cast()));
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.launch_with_pointers(stream, geometry, &mut parameters) }
    }

    /// # Safety
    /// The kernel must have one parameter, which is no larger than these words.
    pub unsafe fn launch_with_struct(
        &self,
        stream: &Stream,
        geometry: Geometry,
        words: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.launch_with_pointers(stream, geometry, &mut [words.as_ptr().cast_mut().cast()]) }
    }

    /// # Safety
    /// There must be a pointer to a value for each of the kernel's parameters.
    unsafe fn launch_with_pointers(
        &self,
        stream: &Stream,
        geometry: Geometry,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let Geometry { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes } = geometry;
        // SAFETY: the caller upholds this function's contract. The driver copies the arguments before it returns.
        unsafe {
            cu::cuLaunchKernel(
                self.raw,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                shared_bytes,
                stream.0,
                parameters.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        }
        .or_fail("launch a kernel")
    }
}

pub(super) fn static_shared_bytes(function: CUfunction) -> Result<i32> {
    // SAFETY: the driver checks the handle, and the call writes the value.
    unsafe {
        fetch("describe a kernel", |bytes| {
            cu::cuFuncGetAttribute(bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        })
    }
}
