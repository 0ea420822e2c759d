//! Starts this program again, as a worker, a probe or a compiler.

use std::path::PathBuf;
use std::time::Duration;

use tokio::process::Command;

/// How long a child may take to start. A cold driver with eight cards takes tens of seconds.
pub const START_LIMIT: Duration = Duration::from_secs(120);
/// A worker rings the front's doorbell this often, from a thread that no kernel holds up.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// These variables are hidden from children, since each would let cuBLAS compute in a lower precision than
/// was asked for.
pub const PRECISION_OVERRIDES: [&str; 3] =
    ["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION"];

/// Makes a command that runs this program's `subcommand` as a child process.
pub fn own_command(subcommand: &str) -> Command {
    // `/proc/self/exe` still leads to this version after an upgrade, but gives `ps` a poor name, so it is the fallback.
    let binary = std::env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(binary.unwrap_or_else(|| PathBuf::from("/proc/self/exe")));
    // The child gets its own process group, so that Ctrl-C reaches only the front, which ends its children in order.
    command.arg(subcommand).process_group(0).kill_on_drop(true);
    for name in PRECISION_OVERRIDES {
        command.env_remove(name);
    }
    command
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
