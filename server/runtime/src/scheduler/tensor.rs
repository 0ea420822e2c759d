//! A tensor on the device, and copies to and from it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use telegpu_graph::{Error, HostTensor, Result, Size, TensorSpec, refuse};
use telegpu_ipc::messages::{Request, TensorId, ToWorker, Transfer};
use telegpu_proto::command::Part;
use tokio::task::spawn_blocking;

use super::arena::CopyTurn;
use super::{Scheduler, SharedRegion, Slot};
use crate::parking::whereabouts::{Holdings, Whereabouts};
use crate::settings::CHUNK_BYTES;
use crate::supervisor::Completion;
use crate::users::User;

/// One thread copies a batch of images more slowly than the device computes on it.
const CHUNKS_AT_ONCE: usize = 4;

/// A tensor on the device. It has no memory until it is allocated or written by a launch, and is freed on drop.
pub struct DeviceTensor {
    pub spec: TensorSpec,
    pub(crate) id: TensorId,
    is_allocated: AtomicBool,
    pub(super) user: User,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) whereabouts: Mutex<Whereabouts>,
    /// The totals of its lease. A tensor without them is never parked.
    holdings: Option<Arc<Holdings>>,
}

/// Cuts a range into pieces that fit a slot. An empty range is one empty piece.
pub fn chunks(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let starts = (range.start..range.end.max(range.start + 1)).step_by(CHUNK_BYTES as usize);
    starts.map(move |start| (start, CHUNK_BYTES.min(range.end - start) as usize))
}

fn take_front(pieces: &mut VecDeque<Bytes>, mut length: usize) -> Vec<Bytes> {
    let mut taken = Vec::new();
    while let Some(mut piece) = pieces.pop_front() {
        let own = piece.split_to(length.min(piece.len()));
        length -= own.len();
        taken.push(own);
        if !piece.is_empty() {
            pieces.push_front(piece);
            break;
        }
    }
    taken
}

impl Scheduler {
    pub fn tensor(self: &Arc<Self>, user: &User, spec: TensorSpec) -> Result<Arc<DeviceTensor>> {
        self.check_fit(user, &spec).map(|()| DeviceTensor::new(self, user, spec, None))
    }

    /// Refuses a tensor that could never fit.
    pub(crate) fn check_fit(&self, user: &User, spec: &TensorSpec) -> Result<()> {
        if spec.bytes() > self.total_bytes {
            refuse!(
                OutOfMemory,
                "a {spec} tensor needs {}, and {} has {} in all; work in smaller pieces",
                Size(spec.bytes()),
                self.link.label,
                Size(self.total_bytes)
            );
        }
        if let Some(quota) = user.memory_quota().filter(|&quota| spec.bytes() > quota) {
            refuse!(
                QuotaExceeded,
                "a {spec} tensor needs {}, and your quota is {}; work in smaller pieces, or ask the admin for more",
                Size(spec.bytes()),
                Size(quota)
            );
        }
        Ok(())
    }

    pub async fn empty_slot(&self, user: &User, length: usize) -> Slot {
        self.arena.slot(user, length).await
    }

    pub async fn slot_with(&self, user: &User, pieces: &[impl AsRef<[u8]>]) -> Result<Slot> {
        let slot = self.empty_slot(user, pieces.iter().map(|piece| piece.as_ref().len()).sum()).await;
        slot.write(pieces).map(|()| slot)
    }

    pub async fn turn_to_copy(&self, user: &User, length: usize) -> CopyTurn {
        self.arena.turn(user, length).await
    }
}

impl DeviceTensor {
    pub(crate) fn new(
        scheduler: &Arc<Scheduler>,
        user: &User,
        spec: TensorSpec,
        holdings: Option<Arc<Holdings>>,
    ) -> Arc<Self> {
        scheduler.promised_bytes.fetch_add(spec.bytes(), Relaxed);
        user.promised_bytes.fetch_add(spec.bytes(), Relaxed);
        Arc::new(Self {
            spec,
            id: TensorId(scheduler.new_id()),
            is_allocated: false.into(),
            user: user.clone(),
            scheduler: scheduler.clone(),
            whereabouts: Mutex::new(Whereabouts::Unwritten),
            holdings,
        })
    }

    /// Changes the tensor's whereabouts, which the caller has locked, and the totals with them.
    pub(super) fn move_to(&self, current: &mut Whereabouts, new: Whereabouts) {
        let bytes = self.spec.bytes();
        if let Some(holdings) = &self.holdings {
            holdings.note_move(bytes, current, &new);
        }
        if let Whereabouts::Parked(..) = current {
            self.scheduler.promised_bytes.fetch_add(bytes, Relaxed);
        }
        if let Whereabouts::Parked(..) = new {
            self.scheduler.promised_bytes.fetch_sub(bytes, Relaxed);
        }
        *current = new;
    }

    pub async fn allocate(&self) -> Completion {
        self.is_allocated.store(true, Relaxed);
        let turn = self.scheduler.empty_slot(&self.user, 0).await;
        self.scheduler.link.request(self.user.payer(), Request::Allocate(self.id, self.spec.clone()), turn)
    }

    /// Copies pieces into the tensor, one behind the other, allocating it first if necessary. The copies take `user`'s turns.
    pub async fn fill(&self, user: &User, pieces: &[Bytes]) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        if !self.is_allocated.load(Relaxed) {
            completions.push(self.allocate().await);
        }
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        if bytes <= CHUNK_BYTES {
            completions.push(self.write_chunk(0, self.scheduler.slot_with(user, pieces).await?));
            return Ok(completions);
        }
        let mut rest = VecDeque::from_iter(pieces.iter().cloned());
        let mut writes = stream::iter(chunks(0..bytes))
            .map(|(offset, length)| self.write_in_background(user, offset, take_front(&mut rest, length)))
            .buffer_unordered(CHUNKS_AT_ONCE);
        while let Some(write) = writes.next().await {
            completions.push(write?);
        }
        Ok(completions)
    }

    /// Only the slot is filled on the other thread, so that a caller who has left sends no late write.
    async fn write_in_background(&self, user: &User, offset: u64, pieces: Vec<Bytes>) -> Result<Completion> {
        let slot = self.scheduler.empty_slot(user, pieces.iter().map(Bytes::len).sum()).await;
        let filled = spawn_blocking(move || slot.write(&pieces).map(|()| slot));
        Ok(self.write_chunk(offset, filled.await.map_err(Error::internal)??))
    }

    pub async fn fill_with_zeros(&self) -> Result<Vec<Completion>> {
        let zeros = vec![0; CHUNK_BYTES as usize];
        let mut completions = vec![self.allocate().await];
        for (offset, length) in chunks(0..self.spec.bytes()) {
            completions.push(
                self.write_chunk(offset, self.scheduler.slot_with(&self.user, &[&zeros[..length]]).await?),
            );
        }
        Ok(completions)
    }

    pub fn write_chunk(&self, offset: u64, slot: Slot) -> Completion {
        self.scheduler.link.request(self.user.payer(), Request::Write(self.transfer(offset, &slot)), slot)
    }

    pub fn copy_shared(
        &self,
        offset: u64,
        region: &SharedRegion,
        range: Range<usize>,
        to_device: bool,
        turn: CopyTurn,
    ) -> Completion {
        let transfer = Transfer { tensor: self.id, offset, region: Some(region.id), range };
        let request = if to_device { Request::Write(transfer) } else { Request::Read(transfer) };
        self.scheduler.link.request(self.user.payer(), request, turn)
    }

    /// Reads one chunk. A separate task empties the slot, so that the slot is released even if the caller is
    /// waiting for something else.
    pub fn read_chunk(&self, offset: u64, slot: Slot) -> impl Future<Output = Result<Bytes>> + use<> {
        let completion =
            self.scheduler.link.request(self.user.payer(), Request::Read(self.transfer(offset, &slot)), ());
        let copy = tokio::spawn(async move {
            completion.wait().await.inspect(super::arena::note_copy)?;
            // A full chunk is copied out on another thread, since the connection's thread is busy with sending.
            if slot.range.len() as u64 == CHUNK_BYTES {
                spawn_blocking(move || slot.read()).await.map_err(Error::internal)?
            } else {
                slot.read()
            }
        });
        async move { copy.await.map_err(Error::internal)? }
    }

    /// Queues reads of a part of the tensor, which take `user`'s turns. The future that this returns waits for the values.
    pub async fn read(&self, user: &User, part: Part) -> impl Future<Output = Result<HostTensor>> + use<> {
        let Part { spec, bytes } = part;
        let mut reads = Vec::new();
        for (offset, length) in chunks(bytes) {
            reads.push(self.read_chunk(offset, self.scheduler.empty_slot(user, length).await));
        }
        async move {
            let mut bytes = Vec::with_capacity(spec.bytes() as usize);
            for read in reads {
                bytes.extend_from_slice(&read.await?);
            }
            HostTensor::from_bytes(spec, bytes)
        }
    }

    /// Waits for the work that writes the tensor, and fails if that did.
    pub async fn written(&self) -> Result<()> {
        self.read_chunk(0, self.scheduler.empty_slot(&self.user, 0).await).await.map(drop)
    }

    /// Frees the tensor's memory, and makes whatever reads it fail with `cause`.
    pub fn poison(&self, cause: Error) {
        let mut whereabouts = self.whereabouts.lock();
        self.scheduler.link.tell(&ToWorker::Poison(self.id, cause.clone()));
        self.move_to(&mut whereabouts, Whereabouts::Failed(cause));
    }

    pub(super) fn transfer(&self, offset: u64, slot: &Slot) -> Transfer {
        Transfer { tensor: self.id, offset, region: None, range: slot.range.clone() }
    }
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        self.scheduler.link.tell(&ToWorker::Free(self.id));
        self.move_to(&mut self.whereabouts.lock(), Whereabouts::Unwritten);
        self.scheduler.promised_bytes.fetch_sub(self.spec.bytes(), Relaxed);
        self.user.promised_bytes.fetch_sub(self.spec.bytes(), Relaxed);
    }
}
