//! Host memory that a client on this machine shares with the worker, so that copies need no arena.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_shm::Region;
use telegpu_worker::messages::{PIECE_BYTES, RegionId, Request, ToWorker};

use super::Scheduler;
use crate::users::{Share, User};

/// A region also takes a socket and mappings, so a quota must not buy any number of them.
const LEAST_CHARGE: u64 = 4 << 20;
const PINNING_A_PIECE: Duration = Duration::from_millis(7);

/// The worker lets go of it on drop.
pub struct SharedRegion {
    pub(super) id: RegionId,
    size: usize,
    scheduler: Arc<Scheduler>,
    _share: Share,
}

impl Scheduler {
    /// With the memory to hand to the client. The server makes it, so no client decides what kind of file it is.
    pub async fn share_region(self: &Arc<Self>, user: &User, bytes: u64) -> Result<(SharedRegion, Region)> {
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
        // The share goes along, since the work goes on when its caller gives up.
        let make = move || {
            Region::create("telegpu-shared", size)
                .and_then(|memory| memory.populate().map(|()| (memory, share)))
        };
        let (memory, _share) =
            tokio::task::spawn_blocking(make).await.map_err(io::Error::other).flatten().map_err(no_memory)?;
        let region = SharedRegion { id: RegionId(self.new_id()), size, scheduler: self.clone(), _share };
        let turn = self.launches.turn(user, Duration::ZERO).await;
        self.link.send_region(&memory).map_err(no_memory)?;
        self.link
            .request(user.payer(), Request::AdoptRegion(region.id, memory.identity()), turn)
            .wait()
            .await?;
        for piece in SharedRegion::pieces(0..size) {
            let turn = self
                .launches
                .turn(user, PINNING_A_PIECE.mul_f64(piece.len() as f64 / PIECE_BYTES as f64))
                .await;
            self.link.request(user.payer(), Request::PinNextPiece(region.id), turn).wait().await?;
        }
        Ok((region, memory))
    }
}

impl SharedRegion {
    pub fn number(&self) -> u64 {
        self.id.0
    }

    /// Gives its start.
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

    /// Cuts a range where the pinned pieces meet.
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
