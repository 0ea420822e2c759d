//! Tensors on the device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_graph::{DType, HostTensor, Reason, Result, TensorSpec, refuse};
use telegpu_proto::command::{Part, Reply};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{CreateTensorRequest, ElementRange, ReadTensorRequest};

use crate::buffer::{Memory, lend};
use crate::commands::{Purpose, Ticket};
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
        let origin = if lease.inline_room().take(values.spec()) && !lease.would_hold_up(values.spec()) {
            let request = CreateTensorRequest { handle, tensor: Some(values.into()), ..Default::default() };
            lease
                .commands
                .submit(Kind::CreateTensor(request), Purpose::Upload { host_bytes: values.spec().bytes() })?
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
            Memory::Shared(region, _) if buffer.is_shared() => {
                (Origin::Region(region.name.clone()), buffer.spec.clone())
            }
            Memory::Shared(..) => {
                return Self::upload(
                    lease,
                    &HostTensor::from_bytes(buffer.spec.clone(), buffer.bytes().to_vec())?,
                );
            }
            Memory::Private(bytes) => {
                return Self::upload(lease, &HostTensor::from_bytes(buffer.spec.clone(), lend(bytes))?);
            }
        };
        let handle = lease.new_handle();
        let origin = lease.transfers.upload(handle, &spec, region)?;
        Ok(Self::new(lease, handle, spec, origin))
    }

    /// The type and the shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.0.spec
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.spec.dtype()
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[u64] {
        self.0.spec.shape()
    }

    /// The [`shape`](Self::shape) as `usize`, for indexing.
    pub fn dims(&self) -> Vec<usize> {
        self.0.spec.dims()
    }

    /// Waits for the command that made the tensor, and returns its error, if any.
    pub async fn ready(&self) -> Result<()> {
        self.wait_for(&self.0.origin).await
    }

    /// Waits for the latest command that writes the tensor, which may update it in place, and returns its
    /// error, if any.
    pub async fn written(&self) -> Result<()> {
        let last_write = self.0.last_write.lock().clone();
        self.wait_for(last_write.as_ref().unwrap_or(&self.0.origin)).await
    }

    async fn wait_for(&self, command: &Ticket) -> Result<()> {
        let lease = &self.0.lease;
        lease.within(lease.commands.wait(command)).await.map(drop)
    }

    pub(crate) fn note_write(&self, command: &Ticket) {
        let mut last_write = self.0.last_write.lock();
        // Threads may get here in another order than the one in which they queued their commands.
        if last_write.as_ref().is_none_or(|earlier| earlier.position() < command.position()) {
            *last_write = Some(command.clone());
        }
    }

    /// Downloads the values, as the commands queued so far leave them.
    pub async fn download(&self) -> Result<HostTensor> {
        self.0.lease.call(0, || self.queue_download(None)).await
    }

    /// Downloads the elements at a range of row-major positions, as a vector.
    pub async fn download_range(&self, elements: Range<usize>) -> Result<HostTensor> {
        let Some(count) = elements.end.checked_sub(elements.start) else {
            refuse!(InvalidRequest, "the range {elements:?} ends before it starts; correct it");
        };
        let elements = ElementRange { start: elements.start as u64, count: count as u64 };
        self.0.lease.call(0, || self.queue_download(Some(elements))).await
    }

    /// Queues a download, so that later commands can overwrite the tensor without waiting for it.
    pub fn start_download(&self) -> Result<Pending<HostTensor>> {
        self.0.lease.commands.check_room(0)?;
        self.queue_download(None)
    }

    pub(crate) fn queue_download(&self, elements: Option<ElementRange>) -> Result<Pending<HostTensor>> {
        let Resident { lease, handle, spec, .. } = &*self.0;
        let Part { spec, .. } = Part::of(spec, elements)?;
        // The first release reads no range, and says nothing of that, so its answer would be the wrong elements.
        if elements.is_some() && !lease.terms.downloads_ranges {
            refuse!(
                Unsupported,
                "this server cannot download a range; upgrade it, or download the whole tensor"
            );
        }
        if !lease.inline_room().take(&spec) {
            let (ticket, bytes) = lease.transfers.download(*handle, elements, spec.bytes(), None)?;
            let lend = lease.transfers.recycling();
            return Ok(Pending::new(lease.clone(), ticket, async |_| {
                HostTensor::from_bytes(spec, lend(bytes.await?))
            }));
        }
        let request = ReadTensorRequest { handle: *handle, elements, ..Default::default() };
        let ticket = lease.commands.submit(Kind::ReadTensor(request), Purpose::Call)?;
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
        let start = || {
            let (ticket, written) =
                lease.transfers.download_to_sink(*handle, spec.bytes(), Arc::new(write))?;
            Ok(Pending::new(lease.clone(), ticket, async |_| written.await))
        };
        lease.call(0, start).await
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
        lease.commands.check_room(0)?;
        let handle = self.0.handle;
        let size = buffer.spec.bytes();
        Ok(match buffer.memory {
            Memory::Shared(region, own) => {
                let (ticket, region) = lease.transfers.download_to_region(handle, size, region)?;
                let filled = |region| HostBuffer { spec: buffer.spec, memory: Memory::Shared(region, own) };
                Pending::new(lease.clone(), ticket, async |_| region.await.map(filled))
            }
            Memory::Private(bytes) => {
                let (ticket, bytes) =
                    lease.transfers.download(handle, None, size, Some(Arc::unwrap_or_clone(bytes)))?;
                let filled =
                    |bytes| HostBuffer { spec: buffer.spec, memory: Memory::Private(Arc::new(bytes)) };
                Pending::new(lease.clone(), ticket, async |_| bytes.await.map(filled))
            }
        })
    }

    pub(crate) fn handle_in(&self, lease: &Arc<Lease>) -> Result<u64> {
        if !Arc::ptr_eq(&self.0.lease, lease) {
            let ending = self.0.lease.commands.ending();
            let fate = ending.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
            let problem = format!(
                "the {} tensor belongs to another lease{fate}; upload it through this client",
                self.0.spec
            );
            return Err(Reason::HandleNotFound.error(problem).with_lease_lost(ending.is_some()));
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
        drop(self.lease.commands.free_tensor(self.handle, &self.origin));
    }
}
