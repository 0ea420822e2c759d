//! Keeps our own kernels loaded, for all the programs that use them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;

use lru::LruCache;
use telegpu_compiler::Bindings;
use telegpu_graph::{Result, refuse};

use crate::driver::{Device, DeviceBuffer, Geometry, Kernel, Module, Stream};
use crate::jit::Image;
use crate::launch::{Digest, Launch, Source};

/// Unloading a kernel waits for the device, so this many stay loaded even when no program uses them.
const KEPT_KERNELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct KernelCache(RefCell<LruCache<Digest, Rc<Kernel>>>);

/// The kernels of one program.
#[derive(Clone, Default)]
pub struct Kernels(HashMap<Digest, (Arc<Source>, Rc<Kernel>)>);

/// The stream, kernels and memory that one task is launched with.
#[derive(Clone, Copy)]
pub struct LaunchContext<'a> {
    pub stream: &'a Stream,
    pub kernels: &'a Kernels,
    pub bindings: &'a Bindings<DeviceBuffer>,
    /// The address of this task's share of the bindings' workspace.
    pub workspace: u64,
}

impl KernelCache {
    pub fn new() -> Self {
        Self(RefCell::new(LruCache::new(KEPT_KERNELS)))
    }

    pub fn load(
        &self,
        device: &Device,
        images: Vec<(Arc<Source>, Image)>,
        kernels: &mut Kernels,
    ) -> Result<()> {
        for (source, image) in images {
            let load = || {
                let kernel = Module::load(device, &image)?.kernel(&source.name)?;
                if source.has_dynamic_shared_memory() {
                    kernel.allow_all_shared_memory(device)?;
                }
                Result::Ok(Rc::new(kernel))
            };
            let kernel = self.0.borrow_mut().try_get_or_insert(source.digest, load)?.clone();
            kernels.0.insert(source.digest, (source, kernel));
        }
        Ok(())
    }
}

impl Kernels {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.0.values().map(|(source, _)| &**source)
    }

    pub fn all(&self) -> impl Iterator<Item = &Kernel> {
        self.0.values().map(|(_, kernel)| &**kernel)
    }
}

impl LaunchContext<'_> {
    pub fn launch(&self, launches: &[Launch]) -> Result<()> {
        for Launch { source, grid, threads, shared_bytes, arguments } in launches {
            let Some((_, kernel)) = self.kernels.0.get(&source.digest) else {
                refuse!(Internal, "the kernel {} was not loaded", source.name)
            };
            let geometry = Geometry {
                grid: [grid[0], grid[1], 1],
                block: [*threads, 1, 1],
                shared_bytes: *shared_bytes,
            };
            let words = arguments.bind(self.bindings, self.workspace)?;
            // SAFETY: the arguments were laid out together with the source's only parameter.
            unsafe { kernel.launch_with_struct(self.stream, geometry, &words) }?;
        }
        Ok(())
    }
}
