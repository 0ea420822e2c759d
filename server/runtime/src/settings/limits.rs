//! The limits that the server's flags set.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;

use super::values::{chunked_size, size, time, time_limit};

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
    /// How long a lapsed lease keeps its tensors and graphs, while half of the device is free and nobody needs the room
    #[arg(long, value_name = "TIME", default_value = "1day", value_parser = time)]
    pub lease_grace: Duration,
    /// How long a lease lives without a command, although it is renewed [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub lease_idle: Option<Duration>,
    /// How long an upload or download may stand still
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub transfer_timeout: Duration,
}
