//! Tensors on the device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
use telegpu_graph::{DType, HostTensor, Result, TensorSpec, refuse};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::operand::Source;
use telegpu_proto::v1::{self, CreateTensorRequest, FreeTensorRequest, ReadTensorRequest};

use crate::buffer::{Memory, lend};
use crate::commands::Ticket;
use crate::lease::Lease;
use crate::pending::unexpected_reply;
use crate::transfer::Origin;
use crate::{HostBuffer, Pending};

/// A tensor on the device. It is freed when its last clone is dropped; queued commands still get it.
#[derive(Clone)]
pub struct Tensor(Arc<Resident>);

struct Resident {
    lease: Arc<Lease>,
    handle: u64,
    spec: TensorSpec,
    /// The command that creates the tensor.
    origin: Ticket,
    /// The latest command that overwrites the tensor, if there has been one.
    last_write: Mutex<Option<Ticket>>,
}

impl Tensor {
    pub(crate) fn new(lease: &Arc<Lease>, handle: u64, spec: TensorSpec, origin: Ticket) -> Self {
        Self(Arc::new(Resident { lease: lease.clone(), handle, spec, origin, last_write: Mutex::default() }))
    }

    pub(crate) fn upload(lease: &Arc<Lease>, values: &HostTensor) -> Result<Self> {
        let handle = lease.new_handle();
        let origin = if lease.inline_room().take(values.spec()) {
            lease.commands.submit(Kind::CreateTensor(CreateTensorRequest {
                handle,
                tensor: Some(values.into()),
                ..Default::default()
            }))?
        } else {
            lease.transfers.upload(handle, values.spec(), Origin::Bytes(values.bytes().clone()))?
        };
        Ok(Self::new(lease, handle, values.spec().clone(), origin))
    }

    pub(crate) fn upload_with(
        lease: &Arc<Lease>,
        spec: TensorSpec,
        read: impl Fn(Range<u64>) -> Result<HostTensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        if lease.inline_room().take(&spec) {
            return Self::upload(
                lease,
                &HostTensor::from_bytes(spec.clone(), checked(spec.dtype(), &read, 0..spec.elements())?)?,
            );
        }
        // Chunks start at multiples of every element's size, so ranges of bytes divide evenly into elements.
        let handle = lease.new_handle();
        let dtype = spec.dtype();
        let reader = move |bytes: Range<usize>| {
            checked(dtype, &read, (bytes.start / dtype.size()) as u64..(bytes.end / dtype.size()) as u64)
        };
        let origin = lease.transfers.upload(handle, &spec, Origin::Reader(Arc::new(reader)))?;
        Ok(Self::new(lease, handle, spec, origin))
    }

    pub(crate) fn upload_from(lease: &Arc<Lease>, buffer: &HostBuffer) -> Result<Self> {
        buffer.check_lease(lease)?;
        let (region, spec) = match &buffer.memory {
            Memory::Shared(region, _) => (Origin::Region(region.number), buffer.spec.clone()),
            Memory::Private(bytes) => {
                return Self::upload(lease, &HostTensor::from_bytes(buffer.spec.clone(), lend(bytes))?);
            }
        };
        let handle = lease.new_handle();
        let origin = lease.transfers.upload(handle, &spec, region)?;
        Ok(Self::new(lease, handle, spec, origin))
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.0.spec
    }

    pub fn dtype(&self) -> DType {
        self.0.spec.dtype()
    }

    pub fn shape(&self) -> &[u64] {
        self.0.spec.shape()
    }

    /// Waits for the command that made the tensor, and returns its error, if any.
    pub async fn ready(&self) -> Result<()> {
        self.0.lease.commands.wait(&self.0.origin).await.map(drop)
    }

    /// Waits for the latest command that writes the tensor, which may update it in place, and returns its
    /// error, if any.
    pub async fn written(&self) -> Result<()> {
        let last_write = self.0.last_write.lock().clone();
        self.0.lease.commands.wait(last_write.as_ref().unwrap_or(&self.0.origin)).await.map(drop)
    }

    pub(crate) fn note_write(&self, command: &Ticket) {
        let mut last_write = self.0.last_write.lock();
        // Threads may get here in another order than the one in which they queued their commands.
        if last_write.as_ref().is_none_or(|earlier| earlier.sequence < command.sequence) {
            *last_write = Some(command.clone());
        }
    }

    /// Downloads the values, as the commands queued so far leave them.
    pub async fn download(&self) -> Result<HostTensor> {
        self.start_download()?.await
    }

    /// Queues a download, so that later commands can overwrite the tensor without waiting for it.
    pub fn start_download(&self) -> Result<Pending<HostTensor>> {
        let Resident { lease, handle, spec, .. } = &*self.0;
        if !lease.inline_room().take(spec) {
            let (ticket, bytes) = lease.transfers.download(*handle, spec.bytes(), None)?;
            let spec = spec.clone();
            let lend = lease.transfers.recycling();
            return Ok(Pending::new(lease.clone(), ticket, async |_| {
                HostTensor::from_bytes(spec, lend(bytes.await?))
            }));
        }
        let ticket = lease
            .commands
            .submit(Kind::ReadTensor(ReadTensorRequest { handle: *handle, ..Default::default() }))?;
        Ok(Pending::new(lease.clone(), ticket, async |reply| match reply {
            Reply::Tensor(values) => Ok(values),
            _ => Err(unexpected_reply()),
        }))
    }

    /// Downloads a tensor that need not fit in memory. `write` gets each piece of its bytes with its offset, in any order
    /// and from several threads.
    pub async fn download_with(
        &self,
        write: impl Fn(u64, &[u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let Resident { lease, handle, spec, .. } = &*self.0;
        if lease.inline_room().take(spec) {
            return write(0, self.download().await?.bytes());
        }
        let (ticket, written) = lease.transfers.download_to_sink(*handle, spec.bytes(), Arc::new(write))?;
        Pending::new(lease.clone(), ticket, async |_| written.await).await
    }

    /// Queues a download into a buffer of the tensor's type and shape, which comes back with the values.
    pub fn download_into(&self, buffer: HostBuffer) -> Result<Pending<HostBuffer>> {
        let lease = &self.0.lease;
        buffer.check_lease(lease)?;
        if buffer.spec != self.0.spec {
            refuse!(
                ShapeMismatch,
                "the tensor is {}, and the buffer {}; they must be the same",
                self.0.spec,
                buffer.spec
            );
        }
        let handle = self.0.handle;
        let size = buffer.spec.bytes();
        Ok(match buffer.memory {
            Memory::Shared(ref region, _) => {
                let ticket = lease.transfers.download_to_region(handle, size, region.number)?;
                Pending::new(lease.clone(), ticket, async |_| Ok(buffer))
            }
            Memory::Private(bytes) => {
                let (ticket, bytes) =
                    lease.transfers.download(handle, size, Some(Arc::unwrap_or_clone(bytes)))?;
                let filled =
                    |bytes| HostBuffer { spec: buffer.spec, memory: Memory::Private(Arc::new(bytes)) };
                Pending::new(lease.clone(), ticket, async |_| bytes.await.map(filled))
            }
        })
    }

    pub(crate) fn handle_in(&self, lease: &Arc<Lease>) -> Result<u64> {
        if !Arc::ptr_eq(&self.0.lease, lease) {
            let fate = self.0.lease.commands.ending().map(|cause| format!(" ({cause})")).unwrap_or_default();
            refuse!(
                HandleNotFound,
                "the {} tensor belongs to another lease{fate}; upload it through this client",
                self.0.spec
            );
        }
        Ok(self.0.handle)
    }

    /// Returns a number that only this tensor and its clones have, in any lease.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Returns the handle of a tensor that is to be overwritten, after checking that it has the result's type
    /// and shape.
    pub(crate) fn handle_for(&self, lease: &Arc<Lease>, result: &TensorSpec) -> Result<u64> {
        if result != self.spec() {
            refuse!(
                ShapeMismatch,
                "the result is {result}, and the tensor to hold it is {}; they must be the same",
                self.spec()
            );
        }
        self.handle_in(lease)
    }
}

fn checked(
    dtype: DType,
    read: impl Fn(Range<u64>) -> Result<HostTensor>,
    elements: Range<u64>,
) -> Result<bytes::Bytes> {
    let count = elements.end - elements.start;
    let piece = read(elements)?;
    if (piece.dtype(), piece.spec().elements()) != (dtype, count) {
        refuse!(
            InvalidTensor,
            "{count} values of {dtype} were asked for, and {} came; give the whole range",
            piece.spec()
        );
    }
    Ok(piece.bytes().clone())
}

impl AsRef<TensorSpec> for Tensor {
    fn as_ref(&self) -> &TensorSpec {
        self.spec()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} on {})", self.0.spec, self.0.lease.terms.device)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        // This fails only if the lease has ended, and the tensor with it.
        drop(
            self.lease
                .commands
                .submit(Kind::FreeTensor(FreeTensorRequest { handle: self.handle, ..Default::default() })),
        );
    }
}

/// A [`HostTensor`] or a [`Tensor`], as the input of an operation.
#[derive(Clone, Debug)]
pub struct Operand(Location);

#[derive(Clone, Debug)]
enum Location {
    Host(HostTensor),
    Device(Tensor),
}

impl Operand {
    pub(crate) fn spec(&self) -> &TensorSpec {
        match &self.0 {
            Location::Host(values) => values.spec(),
            Location::Device(tensor) => tensor.spec(),
        }
    }

    pub(crate) fn on_device(&self) -> Option<&Tensor> {
        if let Location::Device(tensor) = &self.0 { Some(tensor) } else { None }
    }

    pub(crate) fn on_host(&self) -> Option<&HostTensor> {
        if let Location::Host(values) = &self.0 { Some(values) } else { None }
    }

    /// Encodes operands, and first uploads those that are too large to go inline. The operands must outlive
    /// the command's submission.
    pub(crate) fn encode_all<'a>(
        operands: impl IntoIterator<Item = &'a mut Self>,
        lease: &Arc<Lease>,
    ) -> Result<Vec<v1::Operand>> {
        let mut room = lease.inline_room();
        let encode = |operand: &mut Self| {
            if let Location::Host(values) = &operand.0
                && !room.take(values.spec())
                // A smaller tensor may decide a shape, so it must go inline even if there is no room.
                && values.spec().elements() > MAX_FOLDED_ELEMENTS
            {
                operand.0 = Location::Device(Tensor::upload(lease, values)?);
            }
            let source = match &operand.0 {
                Location::Host(values) => Source::InlineTensor(values.into()),
                Location::Device(tensor) => Source::Handle(tensor.handle_in(lease)?),
            };
            Ok(v1::Operand { source: Some(source) })
        };
        operands.into_iter().map(encode).collect()
    }
}

impl From<HostTensor> for Operand {
    fn from(values: HostTensor) -> Self {
        Self(Location::Host(values))
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(Location::Device(tensor))
    }
}

impl<T: Clone + Into<Operand>> From<&T> for Operand {
    fn from(tensor: &T) -> Self {
        tensor.clone().into()
    }
}
