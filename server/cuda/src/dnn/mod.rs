//! Attention on cuDNN, for the shapes where that is quicker than our own kernel.
//!
//! `attention` says which those are, and describes each as `operations`. cuDNN then compiles a plan, on the planner's thread.

mod attention;
mod descriptor;
mod operations;

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A;
use lru::LruCache;
use parking_lot::Mutex;
use telegpu_compiler::Buffer;
use telegpu_compiler::ir::AttentionStep;
use telegpu_graph::{Reason, Result, say};

pub use attention::Problem;
use descriptor::{Descriptor, Handle};

use crate::api::{Status, dnn};
use crate::driver::Device;
use crate::jit::DiskCache;
use crate::kernels::LaunchContext;
use crate::launch::digest;
use crate::libraries::load_cudnn;
use crate::probe::loaded_cudnn_version;

/// Dropping a plan unloads its kernel, which waits for the device. So this many stay even when no program uses them.
const KEPT_PLANS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Cudnn {
    path: PathBuf,
    card: String,
    on_disk: Option<Arc<DiskCache>>,
    /// The library is loaded only when a plan needs it, since that takes time and about 100 MiB of the device.
    handles: OnceLock<Result<Handles>>,
    plans: Mutex<LruCache<Problem, Result<Arc<ExecutionPlan>>>>,
}

/// A launch must not wait for a plan that is being compiled, so each has a handle of its own.
struct Handles {
    for_plans: Mutex<Handle>,
    for_launches: Arc<Mutex<Handle>>,
}

pub struct ExecutionPlan {
    pub problem: Problem,
    pub workspace_bytes: u64,
    descriptor: Descriptor,
    handle: Arc<Mutex<Handle>>,
}

impl Cudnn {
    pub fn new(path: PathBuf, device: &Device, on_disk: Option<Arc<DiskCache>>) -> Result<Self> {
        Ok(Self {
            path,
            card: device.card.model()?,
            on_disk,
            handles: OnceLock::new(),
            plans: Mutex::new(LruCache::new(KEPT_PLANS)),
        })
    }

    /// The device's context must be current. A failure is remembered too, and is logged once.
    pub fn plan(&self, problem: &Problem) -> Result<Arc<ExecutionPlan>> {
        if let Some(known) = self.plans.lock().get(problem) {
            return known.clone();
        }
        let plan = self.make_plan(problem).map(Arc::new);
        if let Err(error) = &plan {
            say(format_args!(
                "warning: an attention runs on telegpu's own kernel, which is slower for its shape: {error}"
            ));
        }
        self.plans.lock().put(problem.clone(), plan.clone());
        plan
    }

    fn make_plan(&self, problem: &Problem) -> Result<ExecutionPlan> {
        let handles = self.handles.get_or_init(|| self.start()).as_ref().map_err(Clone::clone)?;
        let handle = handles.for_plans.lock();
        let key = digest(&[format!("cuDNN {} {} {problem:?}", loaded_cudnn_version(), self.card).as_bytes()]);
        let stored = self.on_disk.as_ref().and_then(|cache| restore(&handle, &cache.read(&key)?).ok());
        let descriptor = match stored {
            Some(descriptor) => descriptor,
            None => {
                let descriptor = compile(&handle, &problem.operations()?.graph(&handle)?)?;
                let text = descriptor.get(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, || Ok(0_u8));
                self.on_disk.iter().zip(text).for_each(|(cache, text)| cache.write(&key, &text));
                descriptor
            }
        };
        let workspace_bytes = descriptor.number(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as u64;
        Ok(ExecutionPlan {
            problem: problem.clone(),
            workspace_bytes,
            descriptor,
            handle: handles.for_launches.clone(),
        })
    }

    fn start(&self) -> Result<Handles> {
        load_cudnn(&self.path)?;
        Ok(Handles {
            for_plans: Mutex::new(Handle::new()?),
            for_launches: Arc::new(Mutex::new(Handle::new()?)),
        })
    }
}

/// Each shape is compiled by itself. cuDNN's own kernel cache would save that, but in 9.19 it hands out a kernel that was
/// compiled for another width.
fn compile(handle: &Handle, graph: &Descriptor) -> Result<Descriptor> {
    let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)?
        .with(CUDNN_ATTR_ENGINEHEUR_MODE, &CUDNN_HEUR_MODE_A)?
        .finished()?;
    let engines = heuristic
        .get(CUDNN_ATTR_ENGINEHEUR_RESULTS, || Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))?;
    let best = engines.first().ok_or_else(|| Reason::Unsupported.error("cuDNN has no kernel for it"))?;
    blank_plan(handle)?.with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, best)?.finished()
}

fn restore(handle: &Handle, text: &[u8]) -> Result<Descriptor> {
    blank_plan(handle)?
        .with_all(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, &[text, &[0]].concat())?
        .finished()
}

fn blank_plan(handle: &Handle) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?.with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle)
}

impl ExecutionPlan {
    pub fn launch(&self, context: LaunchContext, step: &AttentionStep) -> Result<()> {
        let numbers = self.problem.numbers(&step.shape);
        let on_host = numbers.iter().map(|(id, number)| (*id, std::ptr::from_ref(number) as *mut c_void));
        let on_device = attention::tensors(step).map(|(id, access)| {
            let offset_bytes = access.position.offset * access.dtype.size() as i64;
            (
                id,
                context.bindings.buffer(access.place).address().wrapping_add_signed(offset_bytes)
                    as *mut c_void,
            )
        });
        let (ids, addresses): (Vec<_>, Vec<_>) = on_host.chain(on_device).unzip();
        let bindings = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .with_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &(context.workspace as *mut c_void))?
            .finished()?;
        let handle = self.handle.lock();
        // SAFETY: every object is live, the step has the plan's layouts, and cuDNN copies the numbers before it returns.
        unsafe {
            dnn::cudnnSetStream(handle.0, context.stream.0.cast()).or_fail("take a stream")?;
            dnn::cudnnBackendExecute(handle.0, self.descriptor.0, bindings.0).or_fail("run an attention")
        }
    }
}
