//! Host memory that is used for many transfers.

use std::fmt;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use telegpu_graph::{Element, Reason, Result, TensorSpec, refuse};

use crate::host_memory::zeroed;
use crate::lease::Lease;
use crate::same_host::SharedRegion;

/// A tensor's values, in memory from [`Client::buffer`](crate::Client::buffer).
pub struct HostBuffer {
    pub(crate) spec: TensorSpec,
    pub(crate) memory: Memory,
}

pub(crate) enum Memory {
    /// The memory is shared with the worker of this lease.
    Shared(SharedRegion, Weak<Lease>),
    /// The memory is this process's own. An abandoned upload may still be reading it, and then it is copied before a
    /// write.
    Private(Arc<BytesMut>),
}

struct SharedBytes(Arc<BytesMut>);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl HostBuffer {
    pub(crate) async fn new(lease: &Arc<Lease>, spec: TensorSpec) -> Result<Self> {
        let memory = match lease.route.local_socket().filter(|_| spec.bytes() > 0) {
            Some(socket) => Memory::Shared(socket.region(spec.bytes()).await?, Arc::downgrade(lease)),
            None => Memory::Private(zeroed(spec.bytes())?.into()),
        };
        Ok(Self { spec, memory })
    }

    /// The type and the shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Says whether the device reaches this memory directly. It no longer does once the lease has lapsed, or the server
    /// has restarted, and transfers then copy the bytes.
    pub fn is_shared(&self) -> bool {
        matches!(&self.memory, Memory::Shared(region, lease) if lease.upgrade().is_some_and(|lease| lease.route.shares(&region.name)))
    }

    /// Returns the values' bytes, in row-major order and little-endian.
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Shared(region, _) => region.memory.as_ref(),
            Memory::Private(bytes) => bytes,
        }
    }

    /// Returns those bytes, to write them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Shared(region, _) => region.memory.as_mut(),
            Memory::Private(bytes) => Arc::make_mut(bytes).as_mut(),
        }
    }

    /// Returns the values. `T` must be the buffer's own type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        self.check_type::<T>()?;
        if self.bytes().is_empty() {
            Ok(&[])
        } else {
            bytemuck::try_cast_slice(self.bytes()).map_err(misaligned)
        }
    }

    /// Returns those values, to write them.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_type::<T>()?;
        if self.bytes().is_empty() {
            Ok(&mut [])
        } else {
            bytemuck::try_cast_slice_mut(self.bytes_mut()).map_err(misaligned)
        }
    }

    fn check_type<T: Element>(&self) -> Result<()> {
        if T::DTYPE != self.spec.dtype() {
            refuse!(
                TypeMismatch,
                "the buffer holds {}, not {}; ask for that type",
                self.spec.dtype(),
                T::DTYPE
            );
        }
        Ok(())
    }

    pub(crate) fn check_lease(&self, lease: &Arc<Lease>) -> Result<()> {
        if matches!(&self.memory, Memory::Shared(_, own) if own.as_ptr() != Arc::as_ptr(lease)) {
            refuse!(
                HandleNotFound,
                "the {} buffer is shared with another lease; make one through this client",
                self.spec
            );
        }
        Ok(())
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({})", self.spec)
    }
}

pub(crate) fn lend(bytes: &Arc<BytesMut>) -> Bytes {
    Bytes::from_owner(SharedBytes(bytes.clone()))
}

fn misaligned(_: bytemuck::PodCastError) -> telegpu_graph::Error {
    Reason::Unsupported.error("this program's allocator does not align the buffer; use its bytes")
}
