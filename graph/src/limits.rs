//! Limits that are part of the protocol, and so the same on every server.

/// A tensor may have this many dimensions.
pub const MAX_RANK: usize = 8;
/// The name of an input, a node or a dimension may have this many bytes.
pub const MAX_NAME_BYTES: usize = 256;
/// Each of a GEMM's m, n and k may be this large, because BLAS libraries count them in 32 bits.
pub const MAX_GEMM_EXTENT: u64 = i32::MAX as u64;
/// A tensor whose values decide a shape may have this many elements.
pub const MAX_FOLDED_ELEMENTS: u64 = 128;
/// This many nodes of a graph may write state. The check for races may take a pass over the graph for each 128 of them.
pub const MAX_STATE_WRITERS: usize = 32_768;
/// A kernel's source may have this many bytes.
pub const MAX_KERNEL_BYTES: usize = 1 << 20;
/// The names in the graphs that one edit composes may have this many bytes in all, once each has its prefix.
pub const MAX_COMPOSED_NAME_BYTES: usize = 256 << 20;
/// An error's message is cut to this many bytes.
pub const MAX_ERROR_BYTES: usize = 16 << 10;
/// A launch may take this many stages, each of which waits for a shape that depends on data.
pub const MAX_STAGES: usize = 64;
