//! Runs code with the widest vector instructions that this processor has.

/// Only what is inlined gets those instructions, so mark `work` and what it calls as `#[inline(always)]`. The bound
/// `FnOnce` matters too, since it spares the closure a wrapper that would not be inlined.
#[inline(always)]
pub fn with_widest_vectors<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
