//! Host memory that is used for many transfers.

use std::fmt;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use telegpu_graph::{Element, Reason, Result, Size, TensorSpec, refuse};

use crate::lease::Lease;
use crate::same_host::{SharedRegion, prefer_huge_pages};

/// A tensor's values, in memory from [`Client::buffer`](crate::Client::buffer).
pub struct HostBuffer {
    pub(crate) spec: TensorSpec,
    pub(crate) memory: Memory,
}

pub(crate) enum Memory {
    /// With the lease whose worker has it.
    Shared(SharedRegion, Weak<Lease>),
    /// An upload that was given up may still be reading it. Then it is copied before it is written.
    Private(Arc<BytesMut>),
}

struct Lent(Arc<BytesMut>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl HostBuffer {
    pub(crate) async fn new(lease: &Arc<Lease>, spec: TensorSpec) -> Result<Self> {
        let memory = match lease.route.door().filter(|_| spec.bytes() > 0) {
            Some(door) => Memory::Shared(door.region(spec.bytes()).await?, Arc::downgrade(lease)),
            None => Memory::Private(zeroed(spec.bytes())?.into()),
        };
        Ok(Self { spec, memory })
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Whether the device reaches it directly.
    pub fn is_shared(&self) -> bool {
        matches!(self.memory, Memory::Shared(..))
    }

    /// Row-major and little-endian.
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Shared(region, _) => region.memory.as_ref(),
            Memory::Private(bytes) => bytes,
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Shared(region, _) => region.memory.as_mut(),
            Memory::Private(bytes) => Arc::make_mut(bytes).as_mut(),
        }
    }

    /// `T` must be the buffer's own type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        self.check_type::<T>()?;
        if self.bytes().is_empty() {
            Ok(&[])
        } else {
            bytemuck::try_cast_slice(self.bytes()).map_err(misaligned)
        }
    }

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
    Bytes::from_owner(Lent(bytes.clone()))
}

pub(crate) fn zeroed(size: u64) -> Result<BytesMut> {
    let Some(Ok(mut bytes)) = usize::try_from(size).ok().map(bytemuck::try_zeroed_vec::<u8>) else {
        refuse!(
            OutOfMemory,
            "this machine has no room for a result of {}; keep it on the device",
            Size(size)
        );
    };
    prefer_huge_pages(&mut bytes);
    Ok(Bytes::from(bytes).into())
}

fn misaligned(_: bytemuck::PodCastError) -> telegpu_graph::Error {
    Reason::Unsupported.error("this program's allocator does not align the buffer; use its bytes")
}
