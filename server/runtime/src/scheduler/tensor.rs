//! A tensor on the device, and copies to and from it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use telegpu_graph::{Error, HostTensor, Result, Size, TensorSpec, refuse};
use telegpu_ipc::messages::{Request, TensorId, ToWorker, Transfer};
use telegpu_proto::command::Part;
use tokio::task::spawn_blocking;

use super::arena::CopyTurn;
use super::{Need, Scheduler, SharedRegion, Slot};
use crate::settings::CHUNK_BYTES;
use crate::supervisor::Completion;
use crate::users::User;

/// A tensor on the device. It has no memory until it is allocated or written by a launch, and is freed on drop.
pub struct DeviceTensor {
    pub spec: TensorSpec,
    pub(crate) id: TensorId,
    is_allocated: AtomicBool,
    user: User,
    scheduler: Arc<Scheduler>,
}

/// Cuts a range into pieces that fit a slot. An empty range is one empty piece.
pub fn chunks(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let starts = (range.start..range.end.max(range.start + 1)).step_by(CHUNK_BYTES as usize);
    starts.map(move |start| (start, CHUNK_BYTES.min(range.end - start) as usize))
}

fn take_front<'a>(pieces: &mut VecDeque<&'a [u8]>, mut length: usize) -> Vec<&'a [u8]> {
    let mut taken = Vec::new();
    while let Some(piece) = pieces.pop_front() {
        let (own, rest) = piece.split_at(length.min(piece.len()));
        taken.push(own);
        length -= own.len();
        if !rest.is_empty() {
            pieces.push_front(rest);
            break;
        }
    }
    taken
}

impl Scheduler {
    pub fn tensor(self: &Arc<Self>, user: &User, spec: TensorSpec) -> Result<Arc<DeviceTensor>> {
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
        self.promised_bytes.fetch_add(spec.bytes(), Relaxed);
        user.promised_bytes.fetch_add(spec.bytes(), Relaxed);
        Ok(Arc::new(DeviceTensor {
            spec,
            id: TensorId(self.new_id()),
            is_allocated: false.into(),
            user: user.clone(),
            scheduler: self.clone(),
        }))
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
    pub async fn allocate(&self) -> Completion {
        self.is_allocated.store(true, Relaxed);
        let _reservation = self.scheduler.make_way(&self.user, Need::exactly(self.spec.bytes())).await;
        let turn = self.scheduler.empty_slot(&self.user, 0).await;
        self.scheduler.link.request(self.user.payer(), Request::Allocate(self.id, self.spec.clone()), turn)
    }

    /// Copies pieces into the tensor, one behind the other, allocating it first if necessary. The copies take `user`'s turns.
    pub async fn fill(&self, user: &User, pieces: &[impl AsRef<[u8]>]) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        if !self.is_allocated.load(Relaxed) {
            completions.push(self.allocate().await);
        }
        let mut rest = VecDeque::from_iter(pieces.iter().map(AsRef::as_ref));
        for (offset, length) in chunks(0..rest.iter().map(|piece| piece.len() as u64).sum()) {
            let slot = self.scheduler.slot_with(user, &take_front(&mut rest, length)).await?;
            completions.push(self.write_chunk(offset, slot));
        }
        Ok(completions)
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
        self.scheduler.link.tell(&ToWorker::Poison(self.id, cause));
    }

    fn transfer(&self, offset: u64, slot: &Slot) -> Transfer {
        Transfer { tensor: self.id, offset, region: None, range: slot.range.clone() }
    }
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        self.scheduler.link.tell(&ToWorker::Free(self.id));
        self.scheduler.promised_bytes.fetch_sub(self.spec.bytes(), Relaxed);
        self.user.promised_bytes.fetch_sub(self.spec.bytes(), Relaxed);
    }
}
