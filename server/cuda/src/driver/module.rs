use std::ffi::CString;
use std::rc::Rc;

use cudarc::driver::sys::{CUfunction, CUmodule};
use telegpu_graph::{Reason, Result};

use super::{Device, Stream};
use crate::api::{Status, cu, fetch};

pub struct Module(CUmodule);

#[derive(Clone)]
pub struct Kernel {
    raw: CUfunction,
    _module: Rc<Module>,
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Reason::Internal.error(error.to_string()))
}

impl Module {
    /// The driver compiles the PTX for this card, and caches the result on disk.
    pub fn load(_: &Device, ptx: &str) -> Result<Rc<Self>> {
        let ptx = c_string(ptx)?;
        // SAFETY: the text ends in a NUL, and the call writes the handle.
        let raw =
            unsafe { fetch("load its kernels", |module| cu::cuModuleLoadData(module, ptx.as_ptr().cast())) }?;
        Ok(Rc::new(Self(raw)))
    }

    pub fn kernel(self: &Rc<Self>, name: &str) -> Result<Kernel> {
        let name = c_string(name)?;
        // SAFETY: the module is live, the name ends in a NUL, and the call writes the handle.
        let raw = unsafe {
            fetch("find a kernel", |kernel| cu::cuModuleGetFunction(kernel, self.0, name.as_ptr()))
        }?;
        Ok(Kernel { raw, _module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and its kernels are gone.
        unsafe { cu::cuModuleUnload(self.0) };
    }
}

impl Kernel {
    /// # Safety
    /// The kernel must take one parameter, laid out like `A`.
    pub unsafe fn launch<A>(&self, stream: &Stream, blocks: u32, threads: u32, arguments: &A) -> Result<()> {
        let mut parameters = [std::ptr::from_ref(arguments).cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the parameter before it returns.
        unsafe {
            cu::cuLaunchKernel(
                self.raw,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.0,
                parameters.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        }
        .or_fail("launch a kernel")
    }
}
