use std::process::Stdio;

use telegpu_client::diagnostics::{CacheCounters, Device};
use telegpu_client::{Client, Connection, DType};

use super::process::{Channel, Daemon, channel, command};
use super::{eventually, tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Cpu,
    Cuda,
}

impl Backend {
    pub fn name(self) -> &'static str {
        if self == Backend::Cpu { "cpu" } else { "cuda" }
    }

    pub fn label(self) -> String {
        format!("{}:0", self.name())
    }
}

pub struct Server {
    pub daemon: Daemon,
    connection: Connection,
}

impl Server {
    /// Serves device 0, unless `flags` name others.
    pub fn start(backend: Backend, flags: &str) -> Self {
        let mut telegpud = command("telegpud");
        telegpud.args(["--backend", backend.name()]).args(flags.split_whitespace());
        if !flags.contains("--devices") {
            telegpud.args(["--devices", "0"]);
        }
        // The CPU's start is too plain to fail, and its log would bury the test's own output.
        if backend == Backend::Cpu {
            telegpud.stderr(Stdio::null());
        }
        let daemon = Daemon::start(&mut telegpud);
        Self { connection: Connection::new(&daemon.address).unwrap(), daemon }
    }

    pub fn address(&self) -> &str {
        &self.daemon.address
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.address()).await.unwrap()
    }

    pub fn channel(&self) -> Channel {
        channel(self.address(), None)
    }

    pub async fn devices(&self) -> Vec<Device> {
        self.connection.devices().await.unwrap()
    }

    pub async fn device(&self) -> Device {
        self.devices().await.remove(0)
    }

    pub async fn cache(&self) -> CacheCounters {
        self.device().await.cache.unwrap()
    }

    pub async fn wait_until(&self, what: &str, is_so: impl Fn(&Device) -> bool) {
        eventually(what, async || is_so(&self.device().await)).await;
    }

    pub async fn assert_computes(&self) {
        let gpu = self.client().await;
        let product = gpu
            .gemm(tensor(DType::F32, &[1, 2], &[2.0, 3.0]), tensor(DType::F32, &[2, 1], &[5.0, 7.0]))
            .await;
        assert_eq!(product.unwrap().to_f64_vec(), [31.0]);
        gpu.close().await.unwrap();
    }

    /// The first worker still computes, and holds nothing but its cache.
    pub async fn assert_unharmed(&self) {
        self.assert_computes().await;
        self.wait_until("all memory came back", |device| {
            let leaked = device.memory.unwrap().used_bytes.saturating_sub(device.cache.unwrap().size_bytes);
            (device.tensors, leaked, device.queued_requests, device.streams.unwrap().busy) == (0, 0, 0, 0)
        })
        .await;
        assert_eq!(self.device().await.restarts, 0);
    }
}
