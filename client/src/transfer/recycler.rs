//! Keeps a dropped download's memory for a moment. Clearing new pages takes a third of a download's time.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::threads;

const KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Recycler {
    /// At most one block is kept, with the time at which it is freed.
    kept: Mutex<Option<(BytesMut, Instant)>>,
    /// The blocks that are in use are known by their addresses.
    lent: Mutex<HashMap<usize, Weak<DownloadedBytes>>>,
}

/// The memory of a large download, from [`Client::reclaim`](crate::Client::reclaim). Once it is dropped, the next
/// download may use it.
pub struct DownloadedBytes {
    memory: BytesMut,
    recycler: Weak<Recycler>,
}

impl std::fmt::Debug for DownloadedBytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DownloadedBytes").finish_non_exhaustive()
    }
}

struct Loan(Arc<DownloadedBytes>);

impl Recycler {
    /// Gives the kept block if it has this size. One of another size is freed, so that the two are never held together.
    pub fn take(&self, size: u64) -> Option<BytesMut> {
        let kept = self.kept.lock().take();
        kept.map(|(memory, _)| memory).filter(|memory| memory.len() as u64 == size)
    }

    pub fn lend(self: &Arc<Self>, memory: BytesMut) -> Bytes {
        let block = Arc::new(DownloadedBytes { memory, recycler: Arc::downgrade(self) });
        self.lent.lock().insert(block.memory.as_ptr().addr(), Arc::downgrade(&block));
        Bytes::from_owner(Loan(block))
    }

    /// Succeeds if these bytes are the whole of a lent block, and nothing else refers to it.
    pub fn reclaim(&self, bytes: Bytes) -> Result<DownloadedBytes, Bytes> {
        let block = self.lent.lock().get(&bytes.as_ptr().addr()).and_then(Weak::upgrade);
        let Some(block) = block.filter(|block| block.memory.len() == bytes.len()) else { return Err(bytes) };
        drop(bytes);
        Arc::try_unwrap(block).map_err(|shared| Bytes::from_owner(Loan(shared)))
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.0.memory
    }
}

impl AsRef<[u8]> for DownloadedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

impl AsMut<[u8]> for DownloadedBytes {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }
}

impl Drop for DownloadedBytes {
    fn drop(&mut self) {
        let Some(recycler) = self.recycler.upgrade() else { return };
        recycler.lent.lock().remove(&self.memory.as_ptr().addr());
        let Some(thread) = threads::get(0) else { return };
        let end = Instant::now() + KEPT_FOR;
        let owner = self.recycler.clone();
        let _replaced = recycler.kept.lock().replace((std::mem::take(&mut self.memory), end));
        thread.spawn(async move {
            tokio::time::sleep_until(end.into()).await;
            let _expired =
                owner.upgrade().and_then(|recycler| recycler.kept.lock().take_if(|(_, until)| *until <= end));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_block_that_nothing_shares_becomes_writable() {
        let recycler = Arc::<Recycler>::default();
        let bytes = recycler.lend(BytesMut::from(&[1, 2, 3][..]));
        let address = bytes.as_ptr();
        assert_eq!(recycler.reclaim(bytes.clone()).err().unwrap(), bytes);
        assert_eq!(recycler.reclaim(bytes.slice(..2)).err().unwrap(), [1, 2][..]);
        assert!(recycler.reclaim(Bytes::from_static(&[1, 2, 3])).is_err());
        assert_eq!(recycler.reclaim(bytes).unwrap().as_mut().as_ptr(), address);
        assert!(recycler.lent.lock().is_empty());
    }
}
