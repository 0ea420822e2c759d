//! Copies between the device and host memory, and taking over a caller's region for them.

use telegpu_compiler::{Backend, Work};
use telegpu_graph::{Reason, Result, refuse};
use telegpu_ipc::messages::{RegionId, Transfer};

use crate::streams::Purpose;
use crate::verdict::Verdict;
use crate::worker::Worker;

/// A user who has more than this in dropped regions that are still pinned gets no new region while a long run
/// prevents unpinning.
const MAX_RETIRED_BYTES: usize = 1 << 30;

impl<B: Backend> Worker<B> {
    pub(crate) fn adopt(&mut self, id: RegionId, identity: u64) -> Result<()> {
        let unmapped =
            |error| Reason::OutOfMemory.error(format!("the worker cannot map the memory: {error}"));
        let region = self.front.channel.take_region(identity).map_err(unmapped)?;
        // The user's quota no longer counts dropped regions, so those that are still pinned need a limit of their own.
        if self.host.retired_bytes(self.ledger.payer) > MAX_RETIRED_BYTES && self.streams.has_long_runs() {
            refuse!(
                QueueFull,
                "the shared memory that you gave up waits for a long run to end; try again after that"
            );
        }
        self.host.adopt(id, self.ledger.payer, region);
        Ok(())
    }

    pub(crate) fn copy(&mut self, id: u64, transfer: &Transfer, to_device: bool) -> Result<()> {
        let tensor = self.tensors.get(transfer.tensor)?;
        let buffer = tensor.buffer.clone();
        let offset = transfer.offset;
        let range = transfer.range.clone();
        if offset.checked_add(range.len() as u64).is_none_or(|end| end > tensor.spec.bytes()) {
            refuse!(Internal, "{} bytes at {offset} lie outside a {} tensor", range.len(), tensor.spec);
        }
        let host = self.host.find(transfer)?;
        let touched = [transfer.tensor];
        let (reads, writes, work) = if to_device {
            (&[][..], &touched[..], Work::Write { buffer: &*buffer, offset, host: &*host, range })
        } else {
            (&touched[..], &[][..], Work::Read { buffer: &*buffer, offset, host: &*host, range })
        };
        let sources = self.tensors.open_verdicts(reads);
        let job = self.start(
            Purpose::Copy(id, (!sources.is_empty()).then(|| Verdict::new(1, sources, None))),
            self.tensors.conflicts(reads, writes),
            work,
            (buffer.clone(), host.clone()),
        )?;
        self.tensors.record(&job, reads, writes);
        Ok(())
    }
}
