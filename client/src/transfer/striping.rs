//! Cuts a transfer into stripes, and moves each through shared memory if it can, or else over the network.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Bytes, BytesMut};
use telegpu_graph::Result;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::context::{TransferContext, interrupted};
use super::network;
use super::retry::Retry;
use super::stripe::{Stripe, StripeWriter};
use super::threads::{self, CONNECTIONS};
use crate::commands::Ticket;
use crate::host_memory::zeroed;

const SHORTEST_STRIPE_BYTES: usize = 4 << 20;
/// From this size on, a stripe is worth a second thread.
const COPIED_ASIDE_BYTES: usize = 8 << 20;
const PIECES_IN_FLIGHT: usize = 4;

/// Gives exactly that range of a tensor's bytes.
pub(crate) type Reader = Arc<dyn Fn(Range<usize>) -> Result<Bytes> + Send + Sync>;
/// Takes some of a tensor's bytes, with their offset.
pub(crate) type Writer = Arc<dyn Fn(u64, &[u8]) -> Result<()> + Send + Sync>;

pub(super) fn stripes(size: usize) -> impl Iterator<Item = Range<usize>> {
    let length = size.div_ceil(CONNECTIONS).max(SHORTEST_STRIPE_BYTES).next_multiple_of(network::CHUNK_BYTES);
    (0..size).step_by(length).map(move |start| start..size.min(start + length))
}

impl TransferContext {
    /// Moves each part, which comes with its offset, on a thread of its own. The results are in the parts' order, and
    /// the first failure stops the rest.
    pub async fn in_parallel<P, T, F>(
        self: &Arc<Self>,
        command: &Ticket,
        parts: Vec<(usize, P)>,
        transfer: fn(Stripe, P) -> F,
    ) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        for (offset, part) in parts {
            let index = self.stripes.fetch_add(1, Relaxed) % CONNECTIONS;
            let thread = threads::get(index).cloned().unwrap_or_else(Handle::current);
            let _entered = thread.enter();
            let connection = self.connections[index].get_or_init(|| self.route.connection.sibling()).clone();
            let moved = transfer(
                Stripe { context: self.clone(), connection, command: command.clone(), offset },
                part,
            );
            tasks.spawn(async move { moved.await.map(|result| (offset, result)) });
        }
        let mut results = Vec::new();
        while let Some(result) = tasks.join_next().await {
            results.push(result.map_err(interrupted)??);
        }
        results.sort_by_key(|(offset, _)| *offset);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Downloads into `used` memory of this size, or else into new memory.
    pub async fn fill(
        self: &Arc<Self>,
        command: &Ticket,
        size: u64,
        used: Option<BytesMut>,
    ) -> Result<BytesMut> {
        let mut memory = used.map_or_else(|| zeroed(size), Ok)?;
        let parts =
            Vec::from_iter(stripes(memory.len()).map(|range| (range.start, memory.split_to(range.len()))));
        drop(memory);
        let mut whole = BytesMut::new();
        for part in self.in_parallel(command, parts, Stripe::download).await? {
            whole.unsplit(part);
        }
        Ok(whole)
    }
}

impl Stripe {
    pub async fn upload(self, (length, reader): (usize, Reader)) -> Result<()> {
        let context = self.context.clone();
        let command = self.command.clone();
        let offset = self.offset;
        // A failed read ends the command at once, so that the caller hears its cause,
        // and not the server's complaint about a short upload.
        let chunk = move |start: usize, most: usize| {
            reader(offset + start..offset + length.min(start + most))
                .inspect_err(|cause| context.give_up(&command, cause.clone()))
        };
        let mut retry = Retry::new(&self.context.commands);
        loop {
            let outcome = match self.context.staging_region().await {
                Some(region) => self.upload_through(region, length, chunk.clone()).await,
                None => self.send(length, chunk.clone()).await,
            };
            let Err(failure) = outcome else { return Ok(()) };
            retry.after(failure).await?;
        }
    }

    pub async fn download(self, mut part: BytesMut) -> Result<BytesMut> {
        let is_remote = self.context.route.local_socket().is_none();
        if is_remote && part.len() >= COPIED_ASIDE_BYTES && crate::spin::cores() >= 2 * CONNECTIONS {
            return self.download_copying_aside(part).await;
        }
        self.deliver(part.len(), &mut |start, piece| {
            part[start..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })
        .await?;
        Ok(part)
    }

    /// Copying the pieces into place takes as long as receiving them, above all into new pages, so a second thread does it.
    async fn download_copying_aside(self, mut part: BytesMut) -> Result<BytesMut> {
        let length = part.len();
        let (pieces, arrivals) = std::sync::mpsc::sync_channel::<(usize, Bytes)>(PIECES_IN_FLIGHT);
        let copying = tokio::task::spawn_blocking(move || {
            for (start, piece) in arrivals {
                part[start..][..piece.len()].copy_from_slice(&piece);
            }
            part
        });
        self.receive(length, move |start, piece| pieces.send((start, piece.clone())).map_err(interrupted))
            .await?;
        copying.await.map_err(interrupted)
    }

    pub async fn download_to_sink(self, (length, writer): (usize, Writer)) -> Result<()> {
        self.deliver(length, &mut |start, piece| writer((self.offset + start) as u64, piece)).await
    }

    async fn deliver(&self, length: usize, writer: StripeWriter<'_>) -> Result<()> {
        let mut retry = Retry::new(&self.context.commands);
        while let Some(region) = self.context.staging_region().await {
            let Err(failure) = self.download_through(region, length, writer).await else { return Ok(()) };
            retry.after(failure).await?;
        }
        self.receive(length, |start, piece| writer(start, piece)).await
    }
}
