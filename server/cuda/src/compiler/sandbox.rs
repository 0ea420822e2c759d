//! Keeps the compiler from the server's files, memory and time.
//!
//! Searching the source for `#include` would not do: macros and line breaks can spell it in many ways.

use std::error::Error;

use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// These system calls reach a file, or learn of one, by its name.
const BY_NAME: &[libc::c_long] = &[
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_readlinkat,
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_socket,
];
#[cfg(target_arch = "x86_64")]
const OLDER_FORMS: &[libc::c_long] =
    &[libc::SYS_open, libc::SYS_creat, libc::SYS_stat, libc::SYS_lstat, libc::SYS_access, libc::SYS_readlink];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_FORMS: &[libc::c_long] = &[];

/// Returns the size of the data segment so far. The allocator reserves addresses far ahead of its use, and Linux
/// counts those against the limit too.
fn reserved_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmData:")?.split_whitespace().next())?;
    kib.parse().ok().map(|kib: u64| kib << 10)
}

/// Confines this process for good. It may then take `memory_bytes` more, and `seconds` of CPU time in all.
pub fn enter(memory_bytes: u64, seconds: u64) -> Result<(), Box<dyn Error>> {
    let data_bytes =
        reserved_bytes().ok_or("the process's memory cannot be read")?.saturating_add(memory_bytes);
    for (resource, limit) in [(Resource::Data, data_bytes), (Resource::Cpu, seconds)] {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    let rules = BY_NAME.iter().chain(OLDER_FORMS).map(|&call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOENT as u32),
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}
