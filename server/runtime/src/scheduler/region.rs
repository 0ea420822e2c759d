//! Host memory that a client on this machine shares with the worker, so that copies need no arena.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_ipc::messages::{PIECE_BYTES, RegionId, Request, ToWorker};
use telegpu_shm::Region;

use super::Scheduler;
use crate::users::{Share, User};

/// Each region is charged at least this much, since it also takes a socket and mappings, whose number the
/// quota must bound.
const LEAST_CHARGE: u64 = 4 << 20;

/// Host memory that a client shares with the worker. The worker releases it when this is dropped.
pub struct SharedRegion {
    pub(super) id: RegionId,
    /// The client's name for it. It is random, since a client may still name a region of a worker that has gone.
    number: u64,
    size: usize,
    scheduler: Arc<Scheduler>,
    share: Share,
}

impl Scheduler {
    /// Makes a region, and returns it with the memory to hand to the client. The server makes that memory, so
    /// no client decides what kind of file the worker maps.
    pub fn share_region(self: &Arc<Self>, user: &User, bytes: u64) -> Result<(SharedRegion, Region)> {
        let quota = &user.quotas.shared_bytes;
        let Some(share) = quota.try_take(bytes.max(LEAST_CHARGE)) else {
            refuse!(
                QuotaExceeded,
                "{} of shared memory were asked for, and you hold {} of {} (--max-shared-memory); drop a buffer, or ask the admin for more",
                Size(bytes),
                Size(quota.used()),
                Size(quota.limit())
            );
        };
        let size = bytes as usize;
        let memory = Region::create("telegpu-shared", size).map_err(no_memory)?;
        Ok((
            SharedRegion {
                id: RegionId(self.new_id()),
                number: rand::random(),
                size,
                scheduler: self.clone(),
                share,
            },
            memory,
        ))
    }
}

impl SharedRegion {
    /// Has the worker pin the region. The client must have touched every page first, so that the system
    /// charges them to the client, which can keep them after its quota is released.
    pub async fn pin(&self, user: &User, memory: &Region) -> Result<()> {
        if !memory.is_populated().map_err(no_memory)? {
            refuse!(
                InvalidRequest,
                "the shared region has untouched pages; write to each before it is pinned"
            );
        }
        let Scheduler { link, launches, arena, .. } = &*self.scheduler;
        link.send_region(memory).map_err(no_memory)?;
        link.request(user.payer(), Request::AdoptRegion(self.id, memory.identity()), ()).wait().await?;
        for piece in Self::pieces(0..self.size) {
            // Pinning queues with the copies, so it need not wait for launches. It does hold up the worker,
            // so its time is billed as a launch's is.
            let turn = arena.turn(user, piece.len()).await;
            launches.charge(
                user,
                link.request(user.payer(), Request::PinNextPiece(self.id), turn).wait().await?.bill,
            );
        }
        Ok(())
    }

    /// Returns how much of its user's quota of shared memory the region takes.
    pub fn charged_bytes(&self) -> u64 {
        self.share.amount()
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// Checks that a range lies within the region, and returns its start.
    pub fn check_range(&self, offset: u64, length: u64) -> Result<usize> {
        if offset.checked_add(length).is_none_or(|end| end > self.size as u64) {
            refuse!(
                InvalidRequest,
                "{length} bytes at {offset} lie outside a shared region of {} bytes; correct the range",
                self.size
            );
        }
        Ok(offset as usize)
    }

    /// Splits a range at the borders of the pinned pieces, since no copy may span two.
    pub fn pieces(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (start - start % PIECE_BYTES..end)
            .step_by(PIECE_BYTES)
            .map(move |piece| piece.max(start)..end.min(piece + PIECE_BYTES))
    }
}

impl Drop for SharedRegion {
    fn drop(&mut self) {
        self.scheduler.link.tell(&ToWorker::ForgetRegion(self.id));
    }
}

fn no_memory(error: io::Error) -> Error {
    Reason::OutOfMemory
        .error(format!("the server cannot share that much host memory ({error}); ask for less"))
}
