//! Lets one upload or download call move its range of a transfer's bytes.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::chunks::Pieces;
use telegpu_proto::v1::TransferRange;
use telegpu_proto::v1::execute_response::Outcome;

use super::Lease;
use super::transfer::{Direction, Transfer};
use crate::clock;
use crate::scheduler::{DeviceTensor, SharedRegion};
use crate::supervisor::Completion;

/// The range of a transfer that one call has reserved. Dropping it unfinished fails the whole transfer.
pub struct Claim {
    pub lease: Arc<Lease>,
    pub range: Range<u64>,
    transfer: Arc<Transfer>,
    /// This call's rank in the lease's `transfer_calls`.
    rank: u64,
    is_finished: bool,
}

impl Lease {
    /// Reserves a range for one call, and waits until its bytes can move.
    pub async fn claim(self: Arc<Self>, direction: Direction, range: &TransferRange) -> Result<Claim> {
        let transfer = self.transfer(range.sequence).await?;
        let rank = range.sequence;
        let range = transfer.claim(direction, range.offset_bytes, range.length_bytes)?;
        self.transfer_calls.send_if_modified(|calls| calls.replace(None, Some(rank)));
        let mut claim = Claim { lease: self, range, transfer, rank, is_finished: false };
        tokio::select! {
            _ = claim.transfer.ready.wait() => {}
            cause = claim.failed() => return Err(cause),
        }
        claim.change_rank(Some(0));
        Ok(claim)
    }

    /// Waits for the command with this sequence number to arrive, and returns the transfer that it began.
    pub(crate) async fn transfer(&self, sequence: u64) -> Result<Arc<Transfer>> {
        loop {
            let patience = self.limits.transfer_timeout;
            tokio::select! {
                biased;
                () = self.stream_reaches(|stream| stream.taken >= sequence) => break,
                cause = self.ended() => return Err(cause),
                () = clock::sleep(patience) => {
                    if !self.backlog.is_full() && !self.stream.lock().is_frozen() {
                        refuse!(TransferNotFound, "command {sequence} did not come within {patience:?}; check the sequence number");
                    }
                }
            }
        }
        let stream = self.stream.lock();
        if let Some(transfer) = stream.running.get(&sequence).and_then(|running| running.transfer.clone()) {
            return Ok(transfer);
        }
        match stream.replies.repeat(sequence).outcome {
            Some(Outcome::Error(cause)) if cause.reason != Reason::ReplyLost.name() => Err(cause.into()),
            _ => refuse!(
                TransferNotFound,
                "command {sequence} is not an open BeginUpload or BeginDownload; check the sequence number"
            ),
        }
    }
}

impl Claim {
    fn change_rank(&mut self, rank: Option<u64>) {
        self.lease.transfer_calls.send_if_modified(|calls| calls.replace(Some(self.rank), rank));
        self.rank = rank.unwrap_or_default();
    }

    pub async fn write_chunk(&self, offset: u64, data: &Pieces) -> Result<Completion> {
        let slot = self.lease.scheduler.slot_with(&self.lease.user, &data.0).await?;
        self.with_tensor(|tensor| tensor.write_chunk(self.transfer.start + offset, slot)).await
    }

    pub async fn read_chunk(
        &self,
        offset: u64,
        length: usize,
    ) -> Result<impl Future<Output = Result<Bytes>> + use<>> {
        let slot = self.lease.scheduler.empty_slot(&self.lease.user, length).await;
        self.with_tensor(|tensor| tensor.read_chunk(self.transfer.start + offset, slot)).await
    }

    pub async fn copy_shared(
        &self,
        offset: u64,
        region: &SharedRegion,
        piece: Range<usize>,
    ) -> Result<Completion> {
        let turn = self.lease.scheduler.turn_to_copy(&self.lease.user, piece.len()).await;
        let to_device = self.transfer.direction == Direction::Upload;
        self.with_tensor(|tensor| {
            tensor.copy_shared(self.transfer.start + offset, region, piece, to_device, turn)
        })
        .await
    }

    async fn with_tensor<T>(&self, send: impl FnOnce(&DeviceTensor) -> T) -> Result<T> {
        let sent = self.transfer.state.lock().tensor.as_deref().map(send);
        match sent {
            Some(sent) => Ok(sent),
            None => Err(self.failed().await),
        }
    }

    /// Waits for the client, and fails if it stalls for the transfer timeout or the transfer fails meanwhile.
    pub async fn patiently<T>(&self, client: impl Future<Output = T>) -> Result<T> {
        let patience = self.lease.limits.transfer_timeout;
        tokio::select! {
            biased;
            done = client => Ok(done),
            cause = self.failed() => Err(cause),
            () = clock::sleep(patience) => Err(self.incomplete(format_args!("a call stood still for {patience:?}"))),
        }
    }

    pub fn incomplete(&self, what_happened: impl std::fmt::Display) -> Error {
        self.transfer.incomplete(what_happened)
    }

    /// Ends this call's part of the transfer. If the call failed, the whole transfer fails.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        self.is_finished = true;
        let mut state = self.transfer.state.lock();
        state.moved += self.range.end - self.range.start;
        let is_last = state.moved == self.transfer.size;
        if outcome.is_err() || is_last {
            // The outcome is set under the lock, so that another call's success cannot hide this failure.
            drop(self.transfer.outcome.set(outcome.clone()));
        }
        outcome
    }

    async fn failed(&self) -> Error {
        let outcome = self.transfer.outcome.wait().await.clone();
        self.lease
            .ending()
            .or(outcome.err())
            .unwrap_or_else(|| Reason::Internal.error("a transfer ended before its calls"))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_finished {
            self.transfer.end(Err(self.incomplete("a call was cut off")));
        }
        self.change_rank(None);
    }
}
