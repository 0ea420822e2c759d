//! An upload or download: a command that stays open while other calls carry its bytes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, refuse};
use tokio::sync::{SetOnce, watch};

use crate::clock;
use crate::scheduler::DeviceTensor;

const MAX_RANGES: usize = 65_536;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Upload,
    Download,
}

pub struct Transfer {
    pub(super) direction: Direction,
    /// Where in the tensor the transfer starts. The offsets that calls give count from there.
    pub(super) start: u64,
    pub(super) size: u64,
    pub(super) state: Mutex<State>,
    /// This is set once earlier commands have been sent, and the tensor has its memory (for an upload) or its
    /// values (for a download).
    pub(super) ready: SetOnce<()>,
    pub(super) outcome: SetOnce<Result<()>>,
}

/// Counts a lease's upload and download calls by rank. A call's rank is its command's sequence number while
/// it waits for that command's turn, and 0 once its bytes can move.
#[derive(Default)]
pub struct TransferCalls(BTreeMap<u64, usize>);

impl TransferCalls {
    fn lowest_rank(&self) -> Option<u64> {
        self.0.keys().next().copied()
    }

    /// Moves one call from the rank `old` to `new`. Returns whether the lowest rank changed, since only that
    /// needs to wake the open transfers.
    pub(super) fn replace(&mut self, old: Option<u64>, new: Option<u64>) -> bool {
        let lowest = self.lowest_rank();
        if let Some(rank) = new {
            *self.0.entry(rank).or_default() += 1;
        }
        if let Some(Entry::Occupied(mut calls)) = old.map(|rank| self.0.entry(rank)) {
            *calls.get_mut() -= 1;
            if *calls.get() == 0 {
                calls.remove();
            }
        }
        self.lowest_rank() != lowest
    }
}

pub(super) struct State {
    /// The tensor is taken away when the transfer ends, so that no late chunk can touch it.
    pub(super) tensor: Option<Arc<DeviceTensor>>,
    /// The ranges that calls have claimed, as a map from start to end.
    claimed: BTreeMap<u64, u64>,
    pub(super) moved: u64,
}

/// The command's side of a transfer. Dropping it ends the transfer.
pub struct OpenTransfer {
    transfer: Arc<Transfer>,
    tensor: Arc<DeviceTensor>,
    sequence: u64,
}

impl Direction {
    pub(super) fn name(self) -> &'static str {
        match self {
            Direction::Upload => "upload",
            Direction::Download => "download",
        }
    }
}

impl Transfer {
    pub fn begin(direction: Direction, tensor: Arc<DeviceTensor>, bytes: Range<u64>) -> OpenTransfer {
        let state = Mutex::new(State { tensor: Some(tensor.clone()), claimed: BTreeMap::new(), moved: 0 });
        let transfer = Self {
            direction,
            start: bytes.start,
            size: bytes.end - bytes.start,
            state,
            ready: SetOnce::new(),
            outcome: SetOnce::new(),
        };
        OpenTransfer { transfer: Arc::new(transfer), tensor, sequence: 0 }
    }

    /// Ends the transfer. If it has ended already, the earlier outcome is kept.
    pub(super) fn end(&self, outcome: Result<()>) {
        drop(self.outcome.set(outcome));
        self.state.lock().tensor = None;
    }

    pub(super) fn incomplete(&self, what_happened: impl std::fmt::Display) -> Error {
        let name = self.direction.name();
        let size = self.size;
        Reason::TransferIncomplete
            .error(format!("the {name} of {size} bytes is incomplete: {what_happened}. Start it again"))
    }

    pub(super) fn claim(&self, direction: Direction, offset: u64, length: u64) -> Result<Range<u64>> {
        if direction != self.direction {
            refuse!(
                TransferNotFound,
                "that command began no {}; check the sequence number",
                direction.name()
            );
        }
        let Some(end) = offset.checked_add(length).filter(|&end| length > 0 && end <= self.size) else {
            refuse!(
                InvalidRequest,
                "{length} bytes at {offset} are not a range of a tensor of {} bytes; correct the range",
                self.size
            );
        };
        let claimed = &mut self.state.lock().claimed;
        if let Some((start, other_end)) =
            claimed.range(..end).next_back().filter(|&(_, &other_end)| other_end > offset)
        {
            refuse!(
                InvalidRequest,
                "bytes {offset} to {end} overlap another call's {start} to {other_end}; move each byte once"
            );
        }
        if claimed.len() == MAX_RANGES {
            refuse!(LimitExceeded, "a transfer may have {MAX_RANGES} ranges; use longer ones");
        }
        claimed.insert(offset, end);
        Ok(offset..end)
    }
}

impl OpenTransfer {
    /// Records the command's sequence number, and returns the transfer that calls will find under it.
    pub fn numbered(&mut self, sequence: u64) -> Arc<Transfer> {
        self.sequence = sequence;
        self.transfer.clone()
    }

    pub fn tensor(&self) -> &Arc<DeviceTensor> {
        &self.tensor
    }

    /// Waits until an upload's tensor has its memory, or a download's its values.
    pub async fn prepare(&self) -> Result<()> {
        match self.transfer.direction {
            Direction::Upload => self.tensor.allocate().await.wait().await.map(drop),
            Direction::Download => self.tensor.written().await,
        }
    }

    /// Gives the calls that wait this cause, in place of a cancellation, and returns it.
    pub fn fail(&self, cause: Error) -> Error {
        self.transfer.end(Err(cause.clone()));
        cause
    }

    /// Lets the calls in, and waits until they have moved every byte.
    pub async fn serve(self, calls: watch::Receiver<TransferCalls>, patience: Duration) -> Result<()> {
        let outcome = self.wait_for_calls(calls, patience).await;
        self.transfer.end(outcome.clone());
        outcome
    }

    async fn wait_for_calls(
        &self,
        mut calls: watch::Receiver<TransferCalls>,
        patience: Duration,
    ) -> Result<()> {
        if self.transfer.size == 0 {
            return Ok(());
        }
        let _ = self.transfer.ready.set(());
        // The timeout is suspended while the client is busy with other transfers. Calls that only wait for a
        // later command do not suspend it, since they may be waiting for this one.
        loop {
            let is_silent = calls.borrow_and_update().lowest_rank().is_none_or(|rank| rank > self.sequence);
            tokio::select! {
                biased;
                outcome = self.transfer.outcome.wait() => return outcome.clone(),
                _ = calls.changed() => {}
                () = clock::sleep(patience), if is_silent => {
                    return Err(self.transfer.incomplete(format_args!("no call came for {patience:?}")));
                }
            }
        }
    }
}

impl Drop for OpenTransfer {
    fn drop(&mut self) {
        self.transfer.end(Err(Reason::Cancelled.error("the transfer's command was cancelled")));
    }
}
