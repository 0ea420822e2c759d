//! The way onto one worker's device.
//!
//! Every `launch` waits for its user's turn in the `fair_queue`, and copies go through the `arena`. The other files
//! hold the objects that live on the device, and make room in its `memory`.

mod arena;
mod bounds;
mod caller;
mod fair_queue;
mod graph;
mod inspection;
mod kernel;
mod launch;
mod memory;
mod planning;
mod prepared;
mod region;
mod segments;
mod stages;
mod tensor;
mod tensor_parking;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use metrics::Histogram;
use telegpu_graph::device::{DeviceInfo, MemoryReport};
use telegpu_graph::{Error, Reason, Result};
use telegpu_ipc::messages::{Detail, Report, Request};
use telegpu_proto::command::RunReport;
use telegpu_shm::{Payer, Region};
use tokio::sync::Semaphore;

use crate::supervisor::Link;
use crate::users::User;
use arena::Arena;
use fair_queue::{FairQueue, Window};

pub use arena::Slot;
pub use bounds::{check_reply_size, check_time};
pub use caller::Caller;
pub use fair_queue::Turn;
pub use graph::{DeviceGraph, Estimate};
pub use launch::{Copies, Finished, Launch, Program, Sent};
pub use memory::{end_lapsed_for, free_on_device, make_room_in_quota};
pub use prepared::PreparedLaunch;
pub use region::SharedRegion;
pub use tensor::{DeviceTensor, chunks};
pub(crate) use tensor_parking::wait_polling;

/// Work on the device can be neither reordered nor cancelled, so only this much is in flight. Two launches
/// always may be, so that the device never waits for the front. While several users are active, the window
/// shrinks to about as long as one of them should have to wait.
const LAUNCH_WINDOW: Window =
    Window { least: 2, most: 256, time: Duration::from_millis(2), shared_time: Duration::from_micros(250) };

pub struct Scheduler {
    pub link: Arc<Link>,
    pub info: DeviceInfo,
    launches: Arc<FairQueue>,
    /// For each user, the places for runs that are sending their segments.
    open_runs: parking_lot::Mutex<HashMap<Payer, Arc<Semaphore>>>,
    arena: Arc<Arena>,
    total_bytes: u64,
    /// The device's total memory, less what other programs held at the last report.
    usable_bytes: AtomicU64,
    /// Bytes of every tensor that a command has named and that is not parked, whether or not it has been allocated yet.
    promised_bytes: AtomicU64,
    /// When the worker last reported its memory, and whether a request has found none since.
    reported: parking_lot::Mutex<Instant>,
    is_memory_in_doubt: AtomicBool,
    next_id: AtomicU64,
    queue_seconds: Histogram,
    device_seconds: Histogram,
}

impl Scheduler {
    pub fn new(link: Arc<Link>, arena: Region, info: DeviceInfo, memory: MemoryReport) -> Arc<Self> {
        Arc::new(Self {
            link,
            info,
            launches: FairQueue::new(LAUNCH_WINDOW),
            open_runs: Default::default(),
            arena: Arena::new(arena),
            total_bytes: memory.total,
            usable_bytes: memory.free.into(),
            promised_bytes: 0.into(),
            reported: Instant::now().into(),
            is_memory_in_doubt: false.into(),
            next_id: 0.into(),
            queue_seconds: metrics::histogram!("telegpu_queue_seconds"),
            device_seconds: metrics::histogram!("telegpu_device_seconds"),
        })
    }

    pub fn room(&self) -> u64 {
        self.usable_bytes.load(Relaxed).saturating_sub(self.promised_bytes.load(Relaxed))
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn waiting(&self) -> usize {
        self.launches.waiting() + self.arena.waiting()
    }

    pub async fn report(&self) -> Result<Report> {
        let Detail::Report(report) = self.link.request(0, Request::Report, ()).wait().await?.detail else {
            return Err(wrong_answer());
        };
        self.usable_bytes.store(report.memory.free.saturating_add(report.bytes_in_use), Relaxed);
        *self.reported.lock() = Instant::now();
        self.is_memory_in_doubt.store(false, Relaxed);
        Ok(*report)
    }

    /// Makes the caller's report of a launch that took this long, and records the time in the metrics.
    pub fn report_run(&self, device_time: Duration) -> RunReport {
        self.device_seconds.record(device_time);
        RunReport::new(self.link.label.clone(), device_time)
    }

    /// Returns the user's virtual time in the fair queue. The user with the lowest gets the next turn.
    pub fn standing(&self, user: &User) -> f64 {
        self.launches.standing(user)
    }

    /// Bills the user for time that was taken without a turn.
    pub fn charge(&self, user: &User, time: Duration) {
        self.launches.charge(user, time);
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }
}

pub fn wrong_answer() -> Error {
    Reason::Internal.error("the worker's answer does not fit the request")
}
