//! Lends out the shared, pinned memory through which tensor bytes reach the worker, one chunk at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use telegpu_graph::{Error, Result};
use telegpu_ipc::messages::Outcome;
use telegpu_shm::Region;

use super::fair_queue::{FairQueue, Turn, Window};
use crate::settings::CHUNK_BYTES;
use crate::supervisor::Held;
use crate::users::User;

pub struct Arena {
    region: Region,
    /// The offsets of the free slots. They form a stack, so that light traffic reuses slots that are in the
    /// CPU's cache.
    free: Mutex<Vec<usize>>,
    /// Copies have a queue of their own, as the device runs them beside its kernels.
    queue: Arc<FairQueue>,
}

/// Room for one chunk in the arena. Nobody may hold a slot while waiting for a client or for another slot, as
/// that could starve all other copies.
pub struct Slot {
    arena: Arc<Arena>,
    pub(super) range: Range<usize>,
    _turn: CopyTurn,
}

/// A turn in the queue for copies. A copy from a shared region needs only this, and no slot.
pub struct CopyTurn {
    _turn: Turn,
}

impl Arena {
    pub fn new(region: Region) -> Arc<Self> {
        let slots = region.size() / CHUNK_BYTES as usize;
        let free = Mutex::new((0..slots).rev().map(|slot| slot * CHUNK_BYTES as usize).collect());
        Arc::new(Self {
            region,
            free,
            queue: FairQueue::new(Window {
                least: slots,
                most: slots,
                time: Duration::ZERO,
                shared_time: Duration::ZERO,
            }),
        })
    }

    pub async fn slot(self: &Arc<Self>, user: &User, length: usize) -> Slot {
        assert!(length as u64 <= CHUNK_BYTES);
        let turn = self.turn(user, length).await;
        let start = self.free.lock().pop().expect("there are as many slots as turns");
        Slot { arena: self.clone(), range: start..start + length, _turn: turn }
    }

    pub async fn turn(&self, user: &User, length: usize) -> CopyTurn {
        const FIXED_COST: Duration = Duration::from_micros(5);
        const BYTES_PER_NANOSECOND: u64 = 10;
        let cost = FIXED_COST + Duration::from_nanos(length as u64 / BYTES_PER_NANOSECOND);
        CopyTurn { _turn: self.queue.turn(user, cost).await }
    }

    pub fn waiting(&self) -> usize {
        self.queue.waiting()
    }
}

impl Slot {
    pub(super) fn write(&self, pieces: &[impl AsRef<[u8]>]) -> Result<()> {
        let write = |start, piece: &[u8]| self.arena.region.write(start, piece).map(|()| start + piece.len());
        pieces.iter().map(AsRef::as_ref).try_fold(self.range.start, write).map(drop).map_err(Error::internal)
    }

    pub(super) fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        self.arena.region.read(self.range.start, bytes).map_err(Error::internal)
    }

    pub(super) fn read(&self) -> Result<Bytes> {
        let mut bytes = Vec::new();
        self.arena
            .region
            .append_to(self.range.start, self.range.len(), &mut bytes)
            .map_err(Error::internal)?;
        Ok(bytes.into())
    }
}

impl Held for Slot {
    fn settle(&mut self, outcome: &Outcome) {
        note_copy(outcome);
    }
}

impl Held for CopyTurn {
    fn settle(&mut self, outcome: &Outcome) {
        note_copy(outcome);
    }
}

pub(super) fn note_copy(outcome: &Outcome) {
    if !outcome.device_time.is_zero() {
        metrics::histogram!("telegpu_transfer_seconds").record(outcome.device_time);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.arena.free.lock().push(self.range.start);
    }
}
