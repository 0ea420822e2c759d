//! Large tensors, in stripes that move side by side on threads and connections of their own.

mod context;
mod network;
mod recycler;
mod retry;
mod shared;
mod stripe;
mod striping;
mod threads;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use telegpu_graph::{Error, Result, TensorSpec};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{self, BeginDownload, BeginUpload, ElementRange};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

pub use recycler::DownloadedBytes;

use crate::commands::{Commands, Purpose, Ticket};
use crate::route::Route;
use crate::same_host::{RegionName, SharedRegion};
use context::{TransferContext, interrupted};
use stripe::Stripe;
use striping::{Reader, Writer, stripes};

/// A small transfer takes a round trip, so on a long link this many of them set the pace.
const TRANSFERS_AT_ONCE: usize = 8;

/// How many bytes of a lease's chunked transfers have moved, and how many there are in all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have moved.
    pub moved_bytes: u64,
    /// The bytes of all transfers that have begun.
    pub total_bytes: u64,
}

/// Where the bytes of an upload come from.
pub(crate) enum Origin {
    Bytes(Bytes),
    Reader(Reader),
    /// The bytes are the whole of this shared region.
    Region(RegionName),
}

/// Transfers start in the order of their commands, so the oldest never waits for a later one.
type Queue = mpsc::UnboundedSender<BoxFuture<'static, ()>>;

pub(crate) struct Transfers {
    uploads: Queue,
    downloads: Queue,
    context: Arc<TransferContext>,
}

impl Transfers {
    pub fn new(route: Route, commands: Arc<Commands>) -> Self {
        let queue = || {
            let (queue, transfers) = mpsc::unbounded_channel();
            tokio::spawn(
                UnboundedReceiverStream::new(transfers)
                    .for_each_concurrent(TRANSFERS_AT_ONCE, |transfer| transfer),
            );
            queue
        };
        Self {
            uploads: queue(),
            downloads: queue(),
            context: Arc::new(TransferContext::new(route, commands)),
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            moved_bytes: self.context.moved_bytes.load(Relaxed),
            total_bytes: self.context.total_bytes.load(Relaxed),
        }
    }

    pub fn upload(&self, handle: u64, spec: &TensorSpec, origin: Origin) -> Result<Ticket> {
        let begin = BeginUpload {
            handle,
            dtype: v1::DataType::from(spec.dtype()).into(),
            shape: spec.shape().to_vec(),
        };
        let size = spec.bytes();
        let purpose = Purpose::Upload { host_bytes: if let Origin::Bytes(_) = origin { size } else { 0 } };
        self.enqueue(&self.uploads, Kind::BeginUpload(begin), purpose, size, async move |context, command| {
            let reader: Reader = match origin {
                Origin::Region(region) => {
                    let is_copied =
                        context.copy_whole_region(command.sequence(), &region, size, false).await?;
                    return if is_copied {
                        Ok(())
                    } else {
                        Err(interrupted("its buffer is no longer shared"))
                    };
                }
                Origin::Bytes(bytes) => Arc::new(move |range| Ok(bytes.slice(range))),
                Origin::Reader(reader) => reader,
            };
            let parts =
                stripes(size as usize).map(|range| (range.start, (range.len(), reader.clone()))).collect();
            context.in_parallel(&command, parts, Stripe::upload).await.map(drop)
        })
    }

    /// The future ends once the writer has had everything, which may be after the ticket.
    pub fn download_to_sink(
        &self,
        handle: u64,
        size: u64,
        writer: Writer,
    ) -> Result<(Ticket, impl Future<Output = Result<()>> + use<>)> {
        let (deliver, delivered) = oneshot::channel();
        let begin = Kind::BeginDownload(BeginDownload { handle, elements: None });
        let ticket =
            self.enqueue(&self.downloads, begin, Purpose::Call, size, async move |context, command| {
                let parts = stripes(size as usize)
                    .map(|range| (range.start, (range.len(), writer.clone())))
                    .collect();
                let outcome = context.in_parallel(&command, parts, Stripe::download_to_sink).await.map(drop);
                drop(deliver.send(outcome.clone()));
                outcome
            })?;
        Ok((ticket, async { delivered.await.map_err(interrupted)? }))
    }

    /// The future gives the bytes once the ticket has succeeded. They go into `memory`, or into new memory.
    pub fn download(
        &self,
        handle: u64,
        elements: Option<ElementRange>,
        size: u64,
        memory: Option<BytesMut>,
    ) -> Result<(Ticket, impl Future<Output = Result<BytesMut>> + use<>)> {
        let (deliver, delivered) = oneshot::channel();
        let begin = Kind::BeginDownload(BeginDownload { handle, elements });
        let ticket =
            self.enqueue(&self.downloads, begin, Purpose::Call, size, async move |context, command| {
                let used = memory.or_else(|| context.recycler.take(size));
                let bytes = context.fill(&command, size, used).await;
                let outcome = bytes.as_ref().map(drop).map_err(Error::clone);
                drop(deliver.send(bytes));
                outcome
            })?;
        Ok((ticket, async { delivered.await.map_err(interrupted)? }))
    }

    /// Gives a function that wraps a download's memory, so that the next download can use it once the bytes are dropped.
    pub fn recycling(&self) -> impl FnOnce(BytesMut) -> Bytes + use<> {
        let recycler = self.context.recycler.clone();
        move |memory| recycler.lend(memory)
    }

    pub fn reclaim(&self, bytes: Bytes) -> std::result::Result<DownloadedBytes, Bytes> {
        self.context.recycler.reclaim(bytes)
    }

    /// The future gives the region back, filled, once the ticket has succeeded.
    pub fn download_to_region(
        &self,
        handle: u64,
        size: u64,
        mut region: SharedRegion,
    ) -> Result<(Ticket, impl Future<Output = Result<SharedRegion>> + use<>)> {
        let (deliver, delivered) = oneshot::channel();
        let begin = Kind::BeginDownload(BeginDownload { handle, elements: None });
        let ticket =
            self.enqueue(&self.downloads, begin, Purpose::Call, size, async move |context, command| {
                let fill = async {
                    if !context.copy_whole_region(command.sequence(), &region.name, size, true).await? {
                        region.memory.as_mut().copy_from_slice(&context.fill(&command, size, None).await?);
                    }
                    Ok(())
                };
                let outcome = fill.await;
                drop(deliver.send(outcome.clone().map(|()| region)));
                outcome
            })?;
        Ok((ticket, async { delivered.await.map_err(interrupted)? }))
    }

    /// The transfer starts once its command has been sent, and is dropped with one that never is.
    fn enqueue<F>(
        &self,
        queue: &Queue,
        begin: Kind,
        purpose: Purpose,
        size: u64,
        transfer: impl FnOnce(Arc<TransferContext>, Ticket) -> F + Send + 'static,
    ) -> Result<Ticket>
    where
        F: Future<Output = Result<()>> + Send,
    {
        let queue = queue.clone();
        let context = self.context.clone();
        let run = async move |context: Arc<TransferContext>, command: Ticket| {
            tokio::select! {
                biased;
                // If the wait was given up, the server may yet take the command, and must not wait for its bytes.
                Err(_) = command.wait() => context.commands.cancel(&command),
                outcome = transfer(context.clone(), command.clone()) => {
                    // The server knows of its own refusals, but not of a call that never reached it.
                    if let Err(cause) = outcome {
                        context.give_up(&command, cause);
                    }
                }
            }
        };
        let on_send = move |command| {
            context.total_bytes.fetch_add(size, Relaxed);
            drop(queue.send(Box::pin(run(context, command))));
        };
        self.context.commands.submit_with(begin.into(), purpose, Some(Box::new(on_send)))
    }
}
