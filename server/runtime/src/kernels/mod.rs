//! Compiles callers' own kernels, and loads them into a private worker.

mod compiler;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use telegpu_graph::ops::{KernelCode, Linked};
use telegpu_graph::{Graph, Quoted, Result, refuse};
use tokio::sync::Mutex;

pub use compiler::{Compiler, KernelCompiler};

use crate::scheduler::Scheduler;
use crate::users::User;

const MAX_KERNELS_PER_LEASE: usize = 1024;

/// The kernels that one private worker has loaded. They stay until the worker's lease ends.
pub struct Kernels {
    compiler: Arc<Compiler>,
    loaded: Mutex<HashMap<Arc<KernelCode>, Linked>>,
    have_variables: AtomicBool,
}

impl Kernels {
    pub fn new(compiler: Arc<Compiler>) -> Self {
        Self { compiler, loaded: Mutex::default(), have_variables: false.into() }
    }

    /// Returns whether any kernel can keep values from one launch to the next, outside its tensors.
    pub fn have_variables(&self) -> bool {
        self.have_variables.load(SeqCst)
    }

    async fn load(
        &self,
        user: &User,
        scheduler: &Scheduler,
        architecture: i32,
        code: &Arc<KernelCode>,
    ) -> Result<Linked> {
        let mut loaded = self.loaded.lock().await;
        if let Some(linked) = loaded.get(code) {
            return Ok(linked.clone());
        }
        if loaded.len() == MAX_KERNELS_PER_LEASE {
            refuse!(
                LimitExceeded,
                "a lease may load {MAX_KERNELS_PER_LEASE} different kernels; open a new one"
            );
        }
        let compiled = self.compiler.compile(user, code, architecture).await?;
        self.have_variables.fetch_or(compiled.has_variables, SeqCst);
        let linked = Linked {
            id: scheduler.load_kernel(user, compiled.image).await?,
            parameters: compiled.parameters,
        };
        loaded.insert(code.clone(), linked.clone());
        Ok(linked)
    }
}

/// Makes a graph's kernels runnable. `kernels` is `None` for a lease on a shared worker.
pub async fn link(
    graph: &mut Graph,
    kernels: Option<&Kernels>,
    user: &User,
    scheduler: &Scheduler,
) -> Result<()> {
    let mut has_kernels = false;
    for (name, kernel) in graph.kernels_mut() {
        let name = Quoted(name);
        let device = &scheduler.link.label;
        let Some(architecture) = scheduler.info.sm() else {
            refuse!(
                Unsupported,
                "node {name} is a CUDA kernel, and {device} is a CPU; use a server that has a GPU"
            );
        };
        let Some(kernels) = kernels else {
            refuse!(
                Unsupported,
                "node {name} is your own kernel, which needs a private worker; open the lease with own_kernels"
            );
        };
        let linked = kernels.load(user, scheduler, architecture, &kernel.code).await;
        linked
            .and_then(|linked| kernel.link(linked))
            .map_err(|error| error.within(format_args!("node {name}")))?;
        has_kernels = true;
    }
    if has_kernels { graph.try_shapes() } else { Ok(()) }
}
