//! Leases that leave the device and come back: for others' needs, after a lapse, and through a restart.

mod crashes;
mod floods;
mod lapsed;
mod outgrowing;
mod pressure;
mod restarts;
mod siblings;
mod turns;
mod usage;

use std::fs::File;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use futures_util::future::try_join_all;
use rustix::process::Signal;
use telegpu_client::diagnostics::LeaseUsage;
use telegpu_client::{Client, Graph, HostTensor, Result, Tensor};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::support::lab::{Lab, add_user};
use crate::support::process::{Daemon, command, signal};
use crate::support::{Backend, eventually, reserved_address, scalar};

const FLOATS_PER_MIB: u64 = 1 << 18;

/// Values that differ at every position, and for every seed.
fn pattern(floats: u64, seed: u64) -> HostTensor {
    HostTensor::new([floats], Vec::from_iter((0..floats).map(|at| ((at * 7 + seed * 1009) % 65_521) as f32)))
        .unwrap()
}

async fn hold(gpu: &Client, mebibytes: u64, seed: u64) -> Result<Tensor> {
    let tensor = gpu.upload(&pattern(mebibytes * FLOATS_PER_MIB, seed))?;
    tensor.ready().await.map(|()| tensor)
}

/// Each tensor has its index for a seed.
async fn hold_several(gpu: &Client, mebibytes: u64, count: u64) -> Vec<Tensor> {
    try_join_all((0..count).map(|seed| hold(gpu, mebibytes, seed))).await.unwrap()
}

/// A failed comparison must not print millions of values.
async fn assert_holds(tensor: &Tensor, seed: u64) {
    assert!(
        tensor.download().await.unwrap() == pattern(tensor.spec().elements(), seed),
        "tensor {seed} is wrong"
    );
}

async fn add_one_in_place(graph: &Graph, x: &Tensor) {
    graph.launch().input("x", x).input("step", scalar(1.0)).output("sum", x).await.unwrap();
}

/// Uploads the step by a command of its own, as Python's `x += 1` does. A refusal of that would cost `x` its values.
async fn add_uploaded_one(gpu: &Client, graph: &Graph, x: &Tensor) {
    let step = gpu.upload(&scalar(1.0)).unwrap();
    graph.launch().input("x", x).input("step", &step).output("sum", x).await.unwrap();
}

fn plus(values: &HostTensor, amount: u64) -> HostTensor {
    let sums = values.to_vec::<f32>().unwrap().into_iter().map(|value| value + amount as f32);
    HostTensor::new(values.shape(), Vec::from_iter(sums)).unwrap()
}

impl Lab {
    async fn leases(&self, user: &str) -> Vec<LeaseUsage> {
        self.connection(user).usage().await.unwrap().leases
    }

    async fn wait_for_lease(&self, user: &str, what: &str, is_so: impl Fn(&LeaseUsage) -> bool) {
        eventually(what, async || self.leases(user).await.last().is_some_and(&is_so)).await;
    }

    fn state_files(&self, extension: &str) -> Vec<PathBuf> {
        let paths =
            self.folder.path().join("state/leases").read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().unwrap() == extension).collect()
    }

    fn times_parked(&self) -> usize {
        self.log().matches(" parked ").count()
    }
}

/// A server with a state folder, which keeps its address through restarts.
struct Site {
    lab: Lab,
    backend: Backend,
    _port: TcpSocket,
}

impl Site {
    fn start(backend: Backend, flags: &str, users: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let tokens = users.iter().map(|user| add_user(&folder, user)).collect();
        let (port, address) = reserved_address();
        let daemon = Daemon::start_at(&mut telegpud(&folder, backend, flags), &address);
        Self { lab: Lab { daemon, tokens, folder }, backend, _port: port }
    }

    async fn stop(&mut self, how: Signal) -> ExitStatus {
        signal(self.daemon.child.id(), how);
        self.ending().await
    }

    async fn ending(&mut self) -> ExitStatus {
        let server = &mut self.lab.daemon.child;
        eventually("the server has ended", async || server.try_wait().unwrap().is_some()).await;
        server.wait().unwrap()
    }

    fn start_again(&mut self, flags: &str) {
        self.lab.daemon =
            Daemon::start_at(&mut telegpud(&self.folder, self.backend, flags), &self.daemon.address);
    }

    async fn restart(&mut self, flags: &str) {
        self.stop(Signal::TERM).await;
        self.start_again(flags);
    }
}

impl Deref for Site {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

fn telegpud(folder: &TempDir, backend: Backend, flags: &str) -> Command {
    let log = File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
    let mut telegpud = command("telegpud");
    telegpud.current_dir(folder).env("TELEGPU_DEVICES", "0").stderr(log);
    telegpud.args(["--backend", backend.name(), "--users", "users.toml", "--state", "state"]);
    telegpud.args(flags.split_whitespace());
    telegpud
}
