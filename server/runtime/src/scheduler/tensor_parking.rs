//! A tensor's part in being parked and restored. It keeps its id, so that launches which name it stay valid.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use telegpu_graph::Result;
use telegpu_ipc::messages::{Request, ToWorker};
use tokio::runtime::Handle;

use super::DeviceTensor;
use crate::parking::parked::Parked;
use crate::parking::whereabouts::Whereabouts;
use crate::supervisor::Completion;

const POLLING_TIME: Duration = Duration::from_millis(1);

/// Waits on a thread that may block, and polls before it sleeps. Waking a thread for each chunk would take longer than the
/// copy, on the very thread that hands out every user's replies.
pub(crate) fn wait_polling<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let start = Instant::now();
    while start.elapsed() < POLLING_TIME {
        if let Some(output) = future.as_mut().now_or_never() {
            return output;
        }
        std::thread::yield_now();
    }
    Handle::current().block_on(future)
}

impl DeviceTensor {
    pub(crate) fn is_on_device(&self) -> bool {
        matches!(*self.whereabouts.lock(), Whereabouts::Device)
    }

    pub(crate) fn is_written(&self) -> bool {
        !matches!(*self.whereabouts.lock(), Whereabouts::Unwritten)
    }

    pub(crate) fn is_charged_while_parked(&self) -> bool {
        matches!(*self.whereabouts.lock(), Whereabouts::Parked(_, Some(_)))
    }

    pub(crate) fn parked(&self) -> Option<Arc<Parked>> {
        self.off_device()?.ok()
    }

    /// Returns the parked values or the error that the tensor holds, and `None` if only the worker can have it.
    pub(crate) fn off_device(&self) -> Option<Result<Arc<Parked>>> {
        match &*self.whereabouts.lock() {
            Whereabouts::Parked(values, _) => Some(Ok(values.clone())),
            Whereabouts::Failed(cause) => Some(Err(cause.clone())),
            Whereabouts::Unwritten | Whereabouts::Device => None,
        }
    }

    /// Notes that a command which writes the tensor has been sent. It may have been parked since the command's last slice.
    pub(crate) fn note_written(&self) {
        let mut whereabouts = self.whereabouts.lock();
        if matches!(*whereabouts, Whereabouts::Unwritten | Whereabouts::Failed(_)) {
            self.move_to(&mut whereabouts, Whereabouts::Device);
        }
    }

    pub(crate) fn start_parked(&self, values: Arc<Parked>) {
        self.move_to(&mut self.whereabouts.lock(), Whereabouts::Parked(values, None));
    }

    /// Frees the device's memory, now that the values are stored, or are known to have failed.
    pub(crate) fn leave_device(&self, stored: Result<Arc<Parked>>) {
        let mut whereabouts = self.whereabouts.lock();
        // A command that was cancelled meanwhile has left its error, which the old values must not replace.
        if let Whereabouts::Device = *whereabouts {
            let (message, new) = match stored {
                Ok(values) => (ToWorker::Free(self.id), Whereabouts::Parked(values, None)),
                Err(cause) => (ToWorker::Poison(self.id, cause.clone()), Whereabouts::Failed(cause)),
            };
            self.scheduler.link.tell(&message);
            self.move_to(&mut whereabouts, new);
        }
    }

    pub(crate) fn charge_while_parked(&self) {
        if let Whereabouts::Parked(_, charge) = &mut *self.whereabouts.lock() {
            *charge = Some(self.user.book.charge_parked(self.user.payer(), self.spec.bytes()));
        }
    }

    /// Stops counting the parked tensor against its user's quota, and says whether it was counted.
    pub(crate) fn waive_charge(&self) -> bool {
        match &mut *self.whereabouts.lock() {
            Whereabouts::Parked(_, charge) => charge.take().is_some(),
            _ => false,
        }
    }

    pub(crate) fn note_restored(&self) {
        self.move_to(&mut self.whereabouts.lock(), Whereabouts::Device);
    }

    /// Frees what a failed attempt to restore it has allocated.
    pub(crate) fn stay_parked(&self, is_charged: bool) {
        self.scheduler.link.tell(&ToWorker::Free(self.id));
        if is_charged {
            self.charge_while_parked();
        }
    }

    /// Reads one chunk, on a thread that may block.
    pub(crate) fn read_blocking(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        wait_polling(async {
            let slot = self.scheduler.empty_slot(&self.user, bytes.len()).await;
            let read = Request::Read(self.transfer(offset, &slot));
            self.scheduler.link.request(self.user.payer(), read, ()).wait().await?;
            slot.read_into(bytes)
        })
    }

    /// Starts to write one chunk, on a thread that may block.
    pub(crate) fn write_blocking(&self, offset: u64, bytes: &[u8]) -> Result<Completion> {
        let slot = wait_polling(self.scheduler.slot_with(&self.user, &[bytes]))?;
        Ok(self.write_chunk(offset, slot))
    }
}
