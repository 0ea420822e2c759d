//! Compiles callers' kernels, and caches the results.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::Result;
use telegpu_graph::device::CompiledKernel;
use telegpu_graph::ops::KernelCode;
use tokio::sync::Semaphore;

use crate::users::User;

const COMPILERS_AT_ONCE: usize = 4;
const CACHE_BYTES: usize = 256 << 20;

/// The cache's key includes the user, so that a quick answer cannot reveal what somebody else has compiled.
type Key = (User, Arc<KernelCode>, i32);

/// Turns a caller's source into an image for a card. The server provides it, so that this crate needs no CUDA.
pub trait KernelCompiler: Send + Sync {
    fn compile<'a>(
        &'a self,
        code: &'a KernelCode,
        architecture: i32,
    ) -> BoxFuture<'a, Result<CompiledKernel>>;
}

pub struct Compiler {
    compiler: Box<dyn KernelCompiler>,
    slots: Semaphore,
    cache: Mutex<(LruCache<Key, CompiledKernel>, usize)>,
    compilations: AtomicU64,
}

impl Compiler {
    pub fn new(compiler: Box<dyn KernelCompiler>) -> Arc<Self> {
        Arc::new(Self {
            compiler,
            slots: Semaphore::new(COMPILERS_AT_ONCE),
            cache: Mutex::new((LruCache::unbounded(), 0)),
            compilations: 0.into(),
        })
    }

    pub fn compilations(&self) -> u64 {
        self.compilations.load(Relaxed)
    }

    pub async fn compile(
        &self,
        user: &User,
        code: &Arc<KernelCode>,
        architecture: i32,
    ) -> Result<CompiledKernel> {
        let key = (user.clone(), code.clone(), architecture);
        if let Some(compiled) = self.cache.lock().0.get(&key) {
            return Ok(compiled.clone());
        }
        let _slot = self.slots.acquire().await;
        self.compilations.fetch_add(1, Relaxed);
        let outcome = self.compiler.compile(code, architecture).await;
        outcome.inspect(|compiled| self.remember(key, compiled.clone()))
    }

    fn remember(&self, key: Key, compiled: CompiledKernel) {
        let weight =
            |(_, code, _): &Key, compiled: &CompiledKernel| code.text.len() + compiled.image.bytes.len();
        let (cache, bytes) = &mut *self.cache.lock();
        *bytes += weight(&key, &compiled);
        if let Some((key, replaced)) = cache.push(key, compiled) {
            *bytes -= weight(&key, &replaced);
        }
        while *bytes > CACHE_BYTES
            && let Some((key, oldest)) = cache.pop_lru()
        {
            *bytes -= weight(&key, &oldest);
        }
    }
}
