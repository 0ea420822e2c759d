//! Large tensors, in chunks, on connections of their own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use telegpu_graph::{Error, HostTensor, Reason, Result, Size, TensorSpec, refuse};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::tensor_service_client::TensorServiceClient;
use telegpu_proto::v1::upload_request::Part;
use telegpu_proto::v1::{
    self, BeginDownload, BeginUpload, Chunk, DownloadRequest, TransferRange, UploadRequest,
};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::commands::{Commands, Ticket};
use crate::connection::Channel;
use crate::lease::Route;

const CHUNK_BYTES: usize = 1 << 20;
/// One connection is limited by one core on each side.
const CONNECTIONS: usize = 4;
const SHORTEST_STRIPE_BYTES: usize = 8 << 20;
const TRANSFERS_AT_ONCE: usize = 4;

/// Bytes of chunked transfers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    pub moved_bytes: u64,
    pub total_bytes: u64,
}

/// Transfers start in the order of their commands, so the oldest never waits for a later one.
type Queue = Mutex<mpsc::UnboundedSender<BoxFuture<'static, ()>>>;

pub(crate) struct Transfers {
    uploads: Queue,
    downloads: Queue,
    carrier: Arc<Carrier>,
}

struct Carrier {
    route: Route,
    commands: Arc<Commands>,
    connections: [Channel; CONNECTIONS],
    calls: AtomicUsize,
    moved_bytes: AtomicU64,
    total_bytes: AtomicU64,
}

impl Transfers {
    pub fn new(route: Route, commands: Arc<Commands>) -> Self {
        let queue = || {
            let (queue, transfers) = mpsc::unbounded_channel();
            tokio::spawn(
                UnboundedReceiverStream::new(transfers)
                    .for_each_concurrent(TRANSFERS_AT_ONCE, |transfer| transfer),
            );
            Mutex::new(queue)
        };
        let connections = std::array::from_fn(|_| route.connection.sibling());
        let carrier = Carrier {
            route,
            commands,
            connections,
            calls: 0.into(),
            moved_bytes: 0.into(),
            total_bytes: 0.into(),
        };
        Self { uploads: queue(), downloads: queue(), carrier: Arc::new(carrier) }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            moved_bytes: self.carrier.moved_bytes.load(Relaxed),
            total_bytes: self.carrier.total_bytes.load(Relaxed),
        }
    }

    pub fn upload(&self, handle: u64, values: &HostTensor) -> Result<Ticket> {
        let begin = BeginUpload {
            handle,
            dtype: v1::DataType::from(values.dtype()).into(),
            shape: values.shape().to_vec(),
        };
        let bytes = values.bytes().clone();
        self.enqueue(
            &self.uploads,
            Kind::BeginUpload(begin),
            values.spec().bytes(),
            async move |carrier, sequence| {
                let calls = stripes(bytes.len())
                    .map(|stripe| carrier.clone().send(sequence, stripe.start, bytes.slice(stripe)));
                try_join_all(calls).await.map(drop)
            },
        )
    }

    /// The future gives the values once the ticket has succeeded.
    pub fn download(
        &self,
        handle: u64,
        spec: TensorSpec,
    ) -> Result<(Ticket, impl Future<Output = Result<HostTensor>> + use<>)> {
        let ((deliver, delivered), size) = (oneshot::channel(), spec.bytes());
        let ticket = self.enqueue(
            &self.downloads,
            Kind::BeginDownload(BeginDownload { handle }),
            size,
            async move |carrier, sequence| {
                let bytes = carrier.receive_all(sequence, size).await;
                let outcome = bytes.as_ref().map(drop).map_err(Error::clone);
                drop(deliver.send(bytes));
                outcome
            },
        )?;
        Ok((ticket, async { HostTensor::from_bytes(spec, delivered.await.map_err(interrupted)??) }))
    }

    fn enqueue<F>(
        &self,
        queue: &Queue,
        begin: Kind,
        size: u64,
        carry: impl FnOnce(Arc<Carrier>, u64) -> F + Send + 'static,
    ) -> Result<Ticket>
    where
        F: Future<Output = Result<()>> + Send,
    {
        let (queue, carrier) = (queue.lock(), self.carrier.clone());
        let ticket = carrier.commands.submit(begin)?;
        carrier.total_bytes.fetch_add(size, Relaxed);
        let command = ticket.clone();
        drop(queue.send(Box::pin(async move {
            tokio::select! {
                biased;
                Err(_) = command.wait() => {}
                outcome = carry(carrier.clone(), command.sequence) => {
                    // The server knows of its own refusals, but not of a call that never reached it.
                    if let Err(cause) = outcome {
                        command.settle(Err(cause));
                        carrier.commands.cancel(command.sequence);
                    }
                }
            }
        })));
        Ok(ticket)
    }
}

fn stripes(size: usize) -> impl Iterator<Item = Range<usize>> {
    let length = size.div_ceil(CONNECTIONS).max(SHORTEST_STRIPE_BYTES).next_multiple_of(CHUNK_BYTES);
    (0..size).step_by(length).map(move |start| start..size.min(start + length))
}

fn interrupted(cause: impl std::fmt::Display) -> Error {
    Reason::TransferIncomplete.error(format!("the download was interrupted ({cause}); start it again"))
}

impl Carrier {
    fn service(&self) -> TensorServiceClient<Channel> {
        TensorServiceClient::new(self.connections[self.calls.fetch_add(1, Relaxed) % CONNECTIONS].clone())
    }

    fn range(&self, sequence: u64, offset: usize, length: usize) -> TransferRange {
        TransferRange {
            lease_id: self.route.lease_id.clone(),
            sequence,
            offset_bytes: offset as u64,
            length_bytes: length as u64,
        }
    }

    async fn send(self: Arc<Self>, sequence: u64, offset: usize, bytes: Bytes) -> Result<()> {
        let (range, carrier) = (self.range(sequence, offset, bytes.len()), self.clone());
        let chunks = (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| {
            let data = bytes.slice(start..bytes.len().min(start + CHUNK_BYTES));
            carrier.moved_bytes.fetch_add(data.len() as u64, Relaxed);
            Part::Chunk(Chunk { offset_bytes: (offset + start) as u64, data })
        });
        let messages =
            [Part::Range(range)].into_iter().chain(chunks).map(|part| UploadRequest { part: Some(part) });
        let answer = self.service().upload(self.route.request(tokio_stream::iter(messages))).await;
        answer.map(drop).map_err(|status| self.route.connection.explain(&status))
    }

    async fn receive_all(self: Arc<Self>, sequence: u64, size: u64) -> Result<Bytes> {
        // A failed allocation would abort the program, so ask first.
        let Some(size) =
            usize::try_from(size).ok().filter(|&size| Vec::<u8>::new().try_reserve_exact(size).is_ok())
        else {
            refuse!(
                OutOfMemory,
                "this machine has no room for a result of {}; keep it on the device",
                Size(size)
            );
        };
        let (mut rest, mut calls) = (BytesMut::zeroed(size), tokio::task::JoinSet::new());
        for stripe in stripes(size) {
            calls.spawn(self.clone().receive(sequence, stripe.start, rest.split_to(stripe.len())));
        }
        let mut parts = Vec::new();
        while let Some(part) = calls.join_next().await {
            parts.push(part.map_err(interrupted)??);
        }
        parts.sort_by_key(|(offset, _)| *offset);
        let mut whole = BytesMut::new();
        parts.into_iter().for_each(|(_, part)| whole.unsplit(part));
        Ok(whole.freeze())
    }

    async fn receive(
        self: Arc<Self>,
        sequence: u64,
        offset: usize,
        mut part: BytesMut,
    ) -> Result<(usize, BytesMut)> {
        let explain = |status| self.route.connection.explain(&status);
        let request =
            self.route.request(DownloadRequest { range: Some(self.range(sequence, offset, part.len())) });
        let mut messages = self.service().download(request).await.map_err(explain)?.into_inner();
        let mut filled = 0;
        while let Some(message) = messages.message().await.map_err(explain)? {
            let chunk = message.chunk.filter(|chunk| {
                chunk.offset_bytes == (offset + filled) as u64 && chunk.data.len() <= part.len() - filled
            });
            let data = chunk.ok_or_else(|| interrupted("a chunk is out of place"))?.data;
            part[filled..][..data.len()].copy_from_slice(&data);
            filled += data.len();
            self.moved_bytes.fetch_add(data.len() as u64, Relaxed);
        }
        if filled < part.len() {
            return Err(interrupted(format_args!("a call ended {} bytes short", part.len() - filled)));
        }
        Ok((offset, part))
    }
}
