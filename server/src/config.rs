//! The server's settings, checked as they are parsed.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};

/// Tensor bytes travel in pieces of this size, through the arena and in downloads.
pub const CHUNK_BYTES: u64 = 1 << 20;
const MAX_DEVICES: u32 = 64;

#[derive(Args, Clone, Debug)]
pub struct Config {
    /// What computes. `auto` takes the CPU only on a machine with no NVIDIA card or driver
    #[arg(long, value_enum, default_value_t = BackendChoice::Auto)]
    pub backend: BackendChoice,
    /// The devices to serve, such as 0-5 or 0,2 [default: all]. The CPU poses as each one named
    #[arg(long, value_name = "LIST", value_parser = device_list)]
    pub devices: Option<BTreeSet<u32>>,
    #[command(flatten)]
    pub libraries: Libraries,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub tuning: Tuning,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum BackendChoice {
    Auto,
    Cuda,
    Cpu,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Libraries")]
pub struct Libraries {
    /// Take NVIDIA's libraries from this folder and those below it, before any others
    #[arg(long, env = "TELEGPU_LIBS", value_name = "DIR", value_parser = folder)]
    pub libs: Option<PathBuf>,
    /// Run GEMMs on cuBLAS instead of cuBLASLt
    #[arg(long, env = "TELEGPU_NO_CUBLASLT", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_cublaslt: bool,
    /// Compile callers' kernels for no newer a target than this, such as sm_86
    #[arg(long, env = "TELEGPU_COMPILE_TARGET", value_name = "SM", value_parser = target)]
    pub compile_target: Option<i32>,
    /// How long one stage of a probe may take [default: 30s; 2m while the server starts]
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub probe_timeout: Option<Duration>,
}

#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// One gRPC message, inline results too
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
    /// The estimated time of one GEMM or run of a graph, and the real time of one with its own kernels
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub max_operation_time: Duration,
    /// The time to compile one kernel
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub max_compile_time: Duration,
    /// The memory to compile one kernel
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size)]
    pub max_compile_memory: u64,
    /// How long a lease lives after it was last renewed
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time_limit)]
    pub lease_ttl: Duration,
    /// How long an upload or download may stand still
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    pub transfer_timeout: Duration,
}

#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// Streams in each device's pool
    #[arg(long, value_name = "N", default_value = "16")]
    pub streams: NonZeroUsize,
    /// Plans in each device's cache
    #[arg(long, value_name = "N", default_value = "1024")]
    pub cache_plans: NonZeroUsize,
    /// Memory of each device's cached instances
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size)]
    pub cache_memory: u64,
    /// Instances of one plan
    #[arg(long, value_name = "N", default_value = "8")]
    pub cache_instances: NonZeroUsize,
    /// Pinned host memory for each device's transfers
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = chunked_size)]
    pub arena: u64,
    /// How long a device is idle before its pooled memory goes back to the driver
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time_limit)]
    pub pool_idle: Duration,
    /// How long a thread polls after activity before it sleeps [default: 300us; 0s with fewer than 4 cores]
    #[arg(long, value_name = "TIME", value_parser = time)]
    spin: Option<Duration>,
}

impl Tuning {
    pub fn spin(&self) -> Duration {
        // With few cores, a polling thread takes one from the work that it waits for.
        self.spin.unwrap_or(Duration::from_micros(if cores() < 4 { 0 } else { 300 }))
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as 127.0.0.1:7171"))?;
    addresses.next().ok_or_else(|| "the name has no address".to_owned())
}

fn folder(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    path.read_dir()
        .map(|_| path)
        .map_err(|error| format!("{error}; name a folder that holds NVIDIA's libraries"))
}

fn target(text: &str) -> Result<i32, String> {
    let number = text.strip_prefix("sm_").unwrap_or(text).parse().ok();
    number
        .filter(|number| (50..1000).contains(number))
        .ok_or_else(|| "write a target such as sm_86".to_owned())
}

fn size(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(ByteSize(bytes)) if bytes > 0 => Ok(bytes),
        _ => Err("write a size above 0, such as 512MiB or 8GiB".to_owned()),
    }
}

fn chunked_size(text: &str) -> Result<u64, String> {
    let is_usable = |bytes: &u64| (2 * CHUNK_BYTES..1 << 32).contains(bytes);
    size(text).ok().filter(is_usable).ok_or_else(|| "write a size from 2MiB to below 4GiB".to_owned())
}

fn time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let time = humantime::parse_duration(text).ok().filter(|&time| time <= YEAR);
    time.ok_or_else(|| "write a time of up to a year with its unit, such as 500ms, 30s or 5m".to_owned())
}

fn time_limit(text: &str) -> Result<Duration, String> {
    Some(time(text)?)
        .filter(|time| time.as_millis() > 0)
        .ok_or_else(|| "write a time of 1ms or more".to_owned())
}

fn device_list(text: &str) -> Result<BTreeSet<u32>, String> {
    let index = |text: &str| text.trim().parse().ok().filter(|&index| index < MAX_DEVICES);
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(index(first)?..=index(last)?).filter(|range| !range.is_empty())
    };
    match text.split(',').map(range).collect::<Option<Vec<_>>>() {
        Some(ranges) => Ok(ranges.into_iter().flatten().collect()),
        None => Err(format!("write numbers below {MAX_DEVICES} and rising ranges, such as 0-5 or 0,2,4-5")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_lists_hold_numbers_and_ranges() {
        assert_eq!(device_list("4-5, 0,2,2"), Ok(BTreeSet::from([0, 2, 4, 5])));
        for wrong in ["", "5-0", "-1", "0,", "gpu0", "0-4000000000"] {
            assert!(device_list(wrong).is_err(), "{wrong}");
        }
    }
}
