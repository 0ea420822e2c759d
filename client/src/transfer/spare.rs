//! Keeps a dropped download's memory for a moment. Clearing new pages takes a third of a download's time.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::threads;

const KEPT_FOR: Duration = Duration::from_secs(1);

/// One block, with the time at which it goes.
#[derive(Default)]
pub(super) struct Spare(Mutex<Option<(BytesMut, Instant)>>);

struct Loan(BytesMut, Weak<Spare>);

impl Spare {
    /// One of another size is freed, so that the two are never held together.
    pub fn take(&self, size: u64) -> Option<BytesMut> {
        let kept = self.0.lock().take();
        kept.map(|(memory, _)| memory).filter(|memory| memory.len() as u64 == size)
    }

    pub fn lend(self: &Arc<Self>, memory: BytesMut) -> Bytes {
        Bytes::from_owner(Loan(memory, Arc::downgrade(self)))
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (Some(spare), Some(thread)) = (self.1.upgrade(), threads::get(0)) else { return };
        let (end, home) = (Instant::now() + KEPT_FOR, self.1.clone());
        let _replaced = spare.0.lock().replace((std::mem::take(&mut self.0), end));
        thread.spawn(async move {
            tokio::time::sleep_until(end.into()).await;
            let _expired =
                home.upgrade().and_then(|spare| spare.0.lock().take_if(|(_, until)| *until <= end));
        });
    }
}
