//! Convolution on cuDNN, and attention for the shapes where that is quicker than our own kernel.
//!
//! `attention` and `convolution` describe a step as `operations`. cuDNN then makes a `plan`, on the planner's thread.

mod attention;
mod convolution;
mod descriptor;
mod engines;
mod operations;
mod plan;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cudarc::cudnn::sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A;
use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Reason, Result, say};

pub use attention::{Attention, Problem};
pub use convolution::{ConvolutionCode, Convolutions};
use descriptor::Handle;
use plan::{Planner, configurations};

use crate::driver::Device;
use crate::jit::DiskCache;
use crate::launch::digest;
use crate::libraries::load_cudnn;
use crate::probe::loaded_cudnn_version;
use crate::tuning::Records;

/// Dropping a plan unloads its kernel, which waits for the device. So this many stay even when no program uses them.
const KEPT_PLANS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Cudnn {
    path: PathBuf,
    card: String,
    on_disk: Option<Arc<DiskCache>>,
    autotunes: bool,
    /// The library is loaded only when a plan needs it, since that takes time and about 100 MiB of the device.
    started: OnceLock<Result<Started>>,
    attentions: Mutex<LruCache<Problem, Result<Arc<Attention>>>>,
}

/// An attention may take a second to compile, which the tuning of a convolution must not wait for.
struct Started {
    for_attention: Planner,
    convolutions: Convolutions,
    /// The library's version and the card's model.
    setting: String,
}

impl Cudnn {
    pub fn new(
        path: PathBuf,
        device: &Device,
        on_disk: Option<Arc<DiskCache>>,
        autotunes: bool,
    ) -> Result<Self> {
        Ok(Self {
            path,
            card: device.card.model()?,
            on_disk,
            autotunes,
            started: OnceLock::new(),
            attentions: Mutex::new(LruCache::new(KEPT_PLANS)),
        })
    }

    /// The device's context must be current.
    pub fn convolutions(&self) -> Result<&Convolutions> {
        self.started().map(|started| &started.convolutions)
    }

    /// The device's context must be current. A failure is remembered too, and is logged once.
    pub fn attention(&self, problem: &Problem) -> Result<Arc<Attention>> {
        if let Some(known) = self.attentions.lock().get(problem) {
            return known.clone();
        }
        let attention = self.compile(problem).map(Arc::new);
        if let Err(error) = &attention {
            say(format_args!(
                "warning: an attention runs on telegpu's own kernel, which is slower for its shape: {error}"
            ));
        }
        self.attentions.lock().put(problem.clone(), attention.clone());
        attention
    }

    /// Each shape is compiled by itself. cuDNN's own kernel cache would save that, but in 9.19 it hands out a kernel that
    /// was compiled for another width.
    fn compile(&self, problem: &Problem) -> Result<Attention> {
        let Started { for_attention: planner, setting, .. } = self.started()?;
        let key = digest(&[format!("{setting} {problem:?}").as_bytes()]);
        if let Some(plan) = self.on_disk.as_ref().and_then(|cache| planner.restore(&cache.read(&key)?).ok()) {
            return Ok(Attention { problem: problem.clone(), plan });
        }
        let graph = problem.operations()?.graph(&planner.handle.lock())?;
        let configurations = configurations(&graph, CUDNN_HEUR_MODE_A)?;
        let best =
            configurations.first().ok_or_else(|| Reason::Unsupported.error("cuDNN has no kernel for it"))?;
        let plan = planner.build(best)?;
        self.on_disk.iter().zip(plan.text()).for_each(|(cache, text)| cache.write(&key, &text));
        Ok(Attention { problem: problem.clone(), plan })
    }

    fn started(&self) -> Result<&Started> {
        let start =
            || self.start().inspect_err(|error| say(format_args!("warning: cuDNN does not start: {error}")));
        self.started.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    fn start(&self) -> Result<Started> {
        load_cudnn(&self.path)?;
        let setting = format!("cuDNN {} {}", loaded_cudnn_version(), self.card);
        let records =
            self.autotunes.then(|| Records { setting: setting.clone(), on_disk: self.on_disk.clone() });
        let for_launches = Arc::new(Mutex::new(Handle::new()?));
        Ok(Started {
            for_attention: Planner::new(for_launches.clone())?,
            convolutions: Convolutions::new(Planner::new(for_launches)?, records),
            setting,
        })
    }
}
