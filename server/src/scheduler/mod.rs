//! The way onto one worker's device: fair turns, the arena, and the objects that live there.

mod arena;
mod fair_queue;
mod graph;
mod launch;
mod tensor;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use telegpu_graph::{Error, Reason, Result};
use telegpu_shm::Region;
use telegpu_worker::messages::{Detail, Report, Request};
use telegpu_worker::{DeviceInfo, KernelImage, MemoryReport};

pub use arena::Slot;
pub use graph::{DeviceGraph, Forecast};
pub use launch::{Caller, Launch, Program};
pub use tensor::{DeviceTensor, chunks};

use crate::middleware::User;
use crate::supervisor::Link;
use arena::Arena;
use fair_queue::{FairQueue, Window};

/// What is on the device can be neither reordered nor cancelled, so only this much is released.
/// Two launches always are, so that the device never waits for the front.
const LAUNCH_WINDOW: Window = Window { least: 2, most: 64, time: Duration::from_millis(2) };

/// One part in this many is left for workspaces and the allocator's rounding.
const UNACCOUNTED_SHARE: u64 = 32;

pub struct Scheduler {
    pub link: Arc<Link>,
    pub info: DeviceInfo,
    launches: Arc<FairQueue>,
    arena: Arc<Arena>,
    total_bytes: u64,
    /// The total, less what other programs held at the last report.
    usable_bytes: AtomicU64,
    /// Bytes of every tensor that a command has named, whether or not it has been allocated yet.
    promised_bytes: AtomicU64,
    next_id: AtomicU64,
}

impl Scheduler {
    pub fn new(link: Arc<Link>, arena: Region, info: DeviceInfo, memory: MemoryReport) -> Arc<Self> {
        Arc::new(Self {
            link,
            info,
            launches: FairQueue::new(LAUNCH_WINDOW),
            arena: Arena::new(arena),
            total_bytes: memory.total,
            usable_bytes: memory.free.into(),
            promised_bytes: 0.into(),
            next_id: 0.into(),
        })
    }

    pub fn room(&self) -> u64 {
        self.usable_bytes.load(Relaxed).saturating_sub(self.promised_bytes.load(Relaxed))
    }

    /// Whether all that is promised, and this much scratch, may not fit at once.
    pub fn is_memory_tight(&self, scratch_bytes: u64) -> bool {
        self.room() < scratch_bytes.saturating_add(self.usable_bytes.load(Relaxed) / UNACCOUNTED_SHARE)
    }

    pub fn waiting(&self) -> usize {
        self.launches.waiting() + self.arena.waiting()
    }

    pub async fn report(&self) -> Result<Report> {
        let Detail::Report(report) = self.link.request(Request::Report, ()).wait().await?.detail else {
            return Err(wrong_answer());
        };
        self.usable_bytes.store(report.memory.free.saturating_add(report.bytes_in_use), Relaxed);
        Ok(*report)
    }

    /// The id under which graphs can launch it.
    pub async fn load_kernel(&self, user: &User, image: KernelImage) -> Result<u64> {
        let (id, turn) = (self.new_id(), self.launches.turn(user, Duration::ZERO).await);
        self.link.request(Request::LoadKernel(id, image), turn).wait().await.map(|_| id)
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }
}

pub fn wrong_answer() -> Error {
    Reason::Internal.error("the worker's answer does not fit the request")
}
