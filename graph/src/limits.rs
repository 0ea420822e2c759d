//! Limits that are part of the protocol, and so the same on every server.

/// Dimensions of one tensor.
pub const MAX_RANK: usize = 8;
/// Bytes in the name of an input, a node or a dimension.
pub const MAX_NAME_BYTES: usize = 256;
/// Each of a GEMM's m, n and k. BLAS libraries count them in 32 bits.
pub const MAX_GEMM_EXTENT: u64 = i32::MAX as u64;
/// Elements of a tensor whose values decide a shape.
pub const MAX_FOLDED_ELEMENTS: u64 = 128;
/// Nodes of one graph that write state. Checking each for races takes a pass over the graph.
pub const MAX_STATE_WRITERS: usize = 256;
/// Bytes of one kernel's source.
pub const MAX_KERNEL_BYTES: usize = 1 << 20;
