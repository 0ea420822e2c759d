//! Brings parked tensors back to the device.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use telegpu_graph::Result;

use super::parked::{Parked, pieces};
use super::store::{Store, on_a_thread};
use crate::scheduler::{DeviceTensor, wait_polling};
use crate::supervisor::wait_for_all;

/// More would hardly be quicker, and other users' copies would wait behind them.
const PIECES_AT_ONCE: usize = 8;

impl Store {
    /// Restores all of the tensors or none. The future must not be dropped, since its threads would go on writing.
    /// `note_allocated` gets the size of each tensor, once the worker has been asked for its memory.
    pub async fn restore(
        &self,
        tensors: &[(Arc<DeviceTensor>, Arc<Parked>)],
        note_allocated: impl FnMut(u64),
    ) -> Result<()> {
        // The worker is about to charge the same bytes.
        let were_charged = Vec::from_iter(tensors.iter().map(|(tensor, _)| tensor.waive_charge()));
        let outcome = self.copy_in(tensors, note_allocated).await;
        for ((tensor, _), was_charged) in tensors.iter().zip(were_charged) {
            match outcome {
                Ok(()) => tensor.note_restored(),
                Err(_) => tensor.stay_parked(was_charged),
            }
        }
        let bytes = tensors.iter().map(|(tensor, _)| tensor.spec.bytes()).sum();
        outcome.inspect(|()| metrics::counter!("telegpu_restored_bytes_total").increment(bytes))
    }

    async fn copy_in(
        &self,
        tensors: &[(Arc<DeviceTensor>, Arc<Parked>)],
        mut note_allocated: impl FnMut(u64),
    ) -> Result<()> {
        let mut allocations = Vec::new();
        for (tensor, _) in tensors {
            allocations.push(tensor.allocate().await);
            note_allocated(tensor.spec.bytes());
        }
        wait_for_all(allocations).await?;
        let mut copies = Vec::new();
        for (tensor, parked) in tensors {
            for range in pieces(tensor.spec.bytes()) {
                let threads = self.threads_for(parked);
                let tensor = tensor.clone();
                let parked = parked.clone();
                copies.push(on_a_thread(threads, move || copy_piece(&tensor, &parked, range)));
            }
        }
        // Every piece is waited for, even after a failure, so that none is written once the memory has been freed.
        let outcomes: Vec<_> = stream::iter(copies).buffer_unordered(PIECES_AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }
}

fn copy_piece(tensor: &DeviceTensor, parked: &Parked, range: Range<u64>) -> Result<()> {
    // Each thread has one chunk under way while it fills the next. More would only delay other users' copies.
    let mut under_way = None;
    let finish = |write: Option<_>| wait_polling(wait_for_all(Vec::from_iter(write)));
    let read = parked
        .read(range, &mut |offset, chunk| finish(under_way.replace(tensor.write_blocking(offset, chunk)?)));
    read.and(finish(under_way))
}
