//! The limits that the server's flags set.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;

use super::values::{chunked_size, size, size_or_zero, time, time_limit};

/// The heading in `--help` of the flags about parking.
pub const PARKING: &str = "Parking";

#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// One gRPC message or HTTP body, inline results too
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = chunked_size)]
    pub max_message: u64,
    /// Memory to use on each device [default: all of a GPU's; half of the machine's on the CPU]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub device_memory: Option<u64>,
    /// Nodes in one graph
    #[arg(long, value_name = "N", default_value = "100000")]
    pub max_nodes: NonZeroUsize,
    /// Open leases of one user
    #[arg(long, value_name = "N", default_value = "1024")]
    pub max_leases: NonZeroUsize,
    /// Leases of one user that run their own kernels, each in a worker of its own
    #[arg(long, value_name = "N", default_value = "4")]
    pub max_private_workers: u16,
    /// Tensors and graphs in one lease
    #[arg(long, value_name = "N", default_value = "65536")]
    pub max_handles: NonZeroUsize,
    /// Unanswered commands of one lease, or of one user's calls without a lease
    #[arg(long, value_name = "N", default_value = "1024")]
    pub max_queued_commands: NonZeroUsize,
    /// Inline operands and results of those commands
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub max_queued_bytes: u64,
    /// Device memory of one user, over all devices, unless the users file says otherwise [default: no quota]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_user_memory: Option<u64>,
    /// Tensors and graphs in all of one user's leases
    #[arg(long, value_name = "N", default_value = "262144")]
    pub max_user_handles: NonZeroUsize,
    /// All of one user's unanswered commands
    #[arg(long, value_name = "N", default_value = "16384")]
    pub max_user_queued_commands: NonZeroUsize,
    /// Inline operands and results of those commands
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    pub max_user_queued_bytes: u64,
    /// One user's messages that are still arriving
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub max_incoming_bytes: u64,
    /// Pinned host memory that one user's clients on this machine share with the server
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    pub max_shared_memory: u64,
    /// Open calls and streams of one user
    #[arg(long, value_name = "N", default_value = "4096")]
    pub max_calls: NonZeroUsize,
    /// Open connections of all users together
    #[arg(long, value_name = "N", default_value = "16384")]
    pub max_connections: NonZeroUsize,
    /// Open connections of one user, on a server with users [default: half of all]
    #[arg(long, value_name = "N")]
    pub max_user_connections: Option<NonZeroUsize>,
    /// Open connections that have made no authenticated call. They give way to new ones
    #[arg(long, value_name = "N", default_value = "4096")]
    pub max_anonymous_connections: NonZeroUsize,
    /// How long a new connection may take to send its first request
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time_limit)]
    pub first_request_timeout: Duration,
    /// The estimated time of one GEMM or run of a graph, and the real time of one with its own kernels
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub max_operation_time: Duration,
    /// The time to compile one kernel
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub max_compile_time: Duration,
    /// The memory to compile one kernel
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size)]
    pub max_compile_memory: u64,
    /// How long after its last renewal a lease lapses
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time_limit)]
    pub lease_ttl: Duration,
    /// How long a lapsed lease keeps its tensors and graphs [default: 7days with --state, else 1day]
    #[arg(long, value_name = "TIME", value_parser = time)]
    lease_grace: Option<Duration>,
    /// How long a lease lives without a command, although it is renewed [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub lease_idle: Option<Duration>,
    /// How long an upload or download may stand still
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub transfer_timeout: Duration,
    /// Host memory for the tensors of parked leases, or 0 for none [default: half of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size_or_zero, help_heading = PARKING)]
    pub park_memory: Option<u64>,
    /// One user's tensors in the state folder, unless the users file says otherwise
    #[arg(long, value_name = "SIZE", default_value = "256GiB", value_parser = size, help_heading = PARKING)]
    pub max_user_disk: u64,
    /// How long a lease must be idle before it is parked for another's need. Each 2 GB of it add a second
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time, help_heading = PARKING)]
    pub park_after: Duration,
    /// Park a lease that is idle for this long even if no lease needs its memory, on a card that other programs use too
    #[arg(long, value_name = "TIME", value_parser = time_limit, help_heading = PARKING)]
    pub park_idle: Option<Duration>,
    /// How long a command waits for memory that busy leases hold, before it interrupts one or, in a new lease, fails
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = time, help_heading = PARKING)]
    pub memory_wait: Duration,
}

impl Limits {
    pub fn lease_grace(&self, has_state_folder: bool) -> Duration {
        const DAY: Duration = Duration::from_secs(24 * 3600);
        self.lease_grace.unwrap_or(if has_state_folder { 7 * DAY } else { DAY })
    }
}
