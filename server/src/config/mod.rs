//! The server's settings, checked as they are parsed.

mod files;
pub mod layers;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use etcetera::BaseStrategy;

pub use files::{Readers, lock_folder, write_whole};

use telegpu_doctor::SurveyOptions;
use telegpu_ipc::cores;
use telegpu_runtime::settings::values::*;
use telegpu_runtime::settings::{Limits, PARKING};

use crate::logging::Logging;

#[derive(Args, Clone, Debug)]
pub struct Config {
    /// What computes. `auto` takes the CPU only on a machine with no NVIDIA card or driver
    #[arg(long, value_enum, default_value_t = BackendChoice::Auto)]
    pub backend: BackendChoice,
    /// The devices to serve, such as 0-5 or 0,2 [default: all]. With `--backend cpu`, each number is a simulated device
    #[arg(long, value_name = "LIST", value_parser = device_list)]
    pub devices: Option<BTreeSet<u32>>,
    /// Serve the models in this folder, which holds folders from the Hugging Face hub, NAME.onnx or NAME/VERSION/model.onnx
    #[arg(long, value_name = "DIR")]
    pub models: Option<PathBuf>,
    /// Be ready even if a model fails to load at the start. `check` then leaves the models out
    #[arg(long)]
    pub allow_failed_models: bool,
    /// The folder in which leases outlive restarts and long absences, and usage is kept. It is made if it is missing
    #[arg(long, value_name = "DIR", help_heading = PARKING)]
    pub state: Option<PathBuf>,
    #[command(flatten)]
    pub libraries: Libraries,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(flatten)]
    pub logging: Logging,
    #[command(flatten)]
    pub proxy: Proxy,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Behind a proxy")]
pub struct Proxy {
    /// By which a proxy sends a lease's calls here [default: the host's name, up to its first dot]
    #[arg(long, value_name = "NAME", value_parser = server_name)]
    server_name: Option<String>,
    /// How long it stays after SIGTERM even when idle, so that a proxy sees "not ready" before it is gone
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = time)]
    pub drain_notice: Duration,
}

impl Proxy {
    pub fn server_name(&self) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let of_host = server_name(host.split('.').next().unwrap_or_default());
        self.server_name.clone().or(of_host.ok()).unwrap_or_else(|| "telegpu".to_owned())
    }
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The users and their quotas, from `telegpud user add`. Without it, anyone on this machine may compute
    #[arg(long, value_name = "FILE")]
    pub users: Option<PathBuf>,
    /// The server's certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Let only clients connect whose certificate this authority has signed
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,
    /// Listen beyond loopback without users, or without TLS. Without users, anyone who can connect may then do everything
    #[arg(long)]
    pub insecure: bool,
}

impl Access {
    pub fn tls_files(&self) -> Option<Vec<PathBuf>> {
        Some(
            [self.tls_cert.clone()?, self.tls_key.clone()?]
                .into_iter()
                .chain(self.tls_client_ca.clone())
                .collect(),
        )
    }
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
    /// Run all attention on telegpu's own kernel instead of cuDNN
    #[arg(long, env = "TELEGPU_NO_CUDNN", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_cudnn: bool,
    /// Compile callers' kernels for no newer a target than this, such as sm_86
    #[arg(long, env = "TELEGPU_COMPILE_TARGET", value_name = "SM", value_parser = target)]
    pub compile_target: Option<i32>,
    /// How long one stage of a probe may take [default: 30s; 2m while the server starts]
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub probe_timeout: Option<Duration>,
}

impl Libraries {
    pub fn survey_options(&self) -> SurveyOptions {
        SurveyOptions {
            libs: self.libs.clone(),
            no_cublaslt: self.no_cublaslt,
            no_cudnn: self.no_cudnn,
            compile_target: self.compile_target,
            probe_timeout: self.probe_timeout,
        }
    }
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// Streams in each device's pool
    #[arg(long, value_name = "N", default_value = "16")]
    pub streams: NonZeroUsize,
    /// Plans in each device's cache: this many for users, and as many again for served models
    #[arg(long, value_name = "N", default_value = "1024")]
    pub cache_plans: NonZeroUsize,
    /// Memory of each device's cached instances: this much for users, and as much again for served models
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size)]
    pub cache_memory: u64,
    /// Instances of one plan
    #[arg(long, value_name = "N", default_value = "8")]
    pub cache_instances: NonZeroUsize,
    /// The folder that keeps compiled kernels, which only the server may write to [default: ~/.cache/telegpu/kernels]
    #[arg(long, value_name = "DIR")]
    kernel_cache: Option<PathBuf>,
    /// Always take the library's first choice of algorithm for a GEMM, so that a launch gives the same bits each time
    #[arg(long)]
    pub no_autotune: bool,
    /// Pinned host memory for each device's transfers
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = chunked_size)]
    pub arena: u64,
    /// How long a device is idle before its pooled memory goes back to the driver
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time_limit)]
    pub pool_idle: Duration,
    /// Threads that serve connections [default: a quarter of the cores, from 4 to 8]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Offer clients on this machine no way through shared memory
    #[arg(long)]
    pub no_same_host: bool,
    /// How long a thread polls after activity before it sleeps [default: 300us; 0s with fewer than 4 cores]
    #[arg(long, value_name = "TIME", value_parser = time)]
    spin: Option<Duration>,
}

impl Tuning {
    pub fn threads(&self) -> usize {
        // Only some of the cores are used, since each thread may be polling and callers on this machine need cores too.
        self.threads.map_or((cores() / 4).clamp(4, 8).min(cores()), usize::from)
    }

    pub fn kernel_cache(&self) -> Option<PathBuf> {
        let usual =
            || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("telegpu").join("kernels"));
        self.kernel_cache.clone().or_else(usual)
    }

    pub fn spin(&self) -> Duration {
        // With few cores, a polling thread takes one from the work that it waits for.
        self.spin.unwrap_or(Duration::from_micros(if cores() < 4 { 0 } else { 300 }))
    }
}
