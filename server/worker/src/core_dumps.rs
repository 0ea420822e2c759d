//! Keeps a process that crashes from writing its memory, and so users' tensors, to a core file.

use std::io;

use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

/// A core size limit of one byte. Linux writes no core file under a limit below one page. Where
/// `core_pattern` is a pipe it ignores the limit, even 0, except for this one value.
const NO_CORE: u64 = 1;

/// Turns off core dumps. Each process must call this for itself, before it holds any user's data.
pub fn disable_core_dumps() -> io::Result<()> {
    let is_limited =
        setrlimit(Resource::Core, Rlimit { current: Some(NO_CORE), maximum: Some(NO_CORE) }).is_ok();
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern");
    // A hard limit of 0 cannot be raised to 1, and no limit holds for a pattern that names a socket. A process
    // that is not dumpable leaves no core anywhere, but only root can debug it or read all of its /proc folder.
    let obeys_limit = pattern.is_ok_and(|pattern| !pattern.starts_with('@'));
    if !is_limited || !obeys_limit {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(())
}
