//! Allocates the host memory that large tensors are downloaded into.

use bytes::{Bytes, BytesMut};
use telegpu_graph::{Result, Size, refuse};

use crate::same_host::prefer_huge_pages;

/// A failed allocation gives an error, where an ordinary one would abort the program.
pub fn zeroed(size: u64) -> Result<BytesMut> {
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
