//! Models that the server serves from a folder.

mod bad_day;
mod batching;
mod command;
mod config;
mod failures;
mod folder;
mod growth;
mod lengths;
pub mod onnx;
mod protocol;
mod repository;
mod rollouts;
pub mod text;
mod trials;
mod triton;
mod users;

use std::path::Path;

use telegpu_client::models::{Infer, ModelInfo};
use telegpu_client::{Connection, HostTensor, Inference, Result, ServedModel};
use tempfile::TempDir;
use tokio::task::JoinHandle;

use crate::support::lab::Lab;
use crate::support::{Backend, Frozen, Server, eventually};
use onnx::{WIDTH, table_row};

const BATCHED: &str = "instances = 1\n[batching]\nmax_batch_size = 8\n[padding]\nlengths = [4, 16]\n";

type Files<'a> = &'a [(&'a str, &'a [u8])];

fn write(folder: &Path, files: Files) {
    for (name, bytes) in files {
        std::fs::create_dir_all(folder.join(name).with_file_name("")).unwrap();
        std::fs::write(folder.join(name), bytes).unwrap();
    }
}

/// A server with users and a folder of models, whose log is kept.
fn lab(backend: Backend, users: &[&str], files: Files) -> Lab {
    let folder = TempDir::new().unwrap();
    write(&folder.path().join("models"), files);
    write(folder.path(), &[("server.toml", b"models = 'models'")]);
    // On one thread, a request that shows as queued has found its place.
    Lab::start_in(folder, backend.name(), "--config server.toml --threads 1", users)
}

/// The log, once it has these words.
async fn log_with(lab: &Lab, words: &str) -> String {
    let read = || std::fs::read_to_string(lab.folder.path().join("log")).unwrap();
    eventually(&format!("the log says {words}"), async || read().contains(words)).await;
    read()
}

/// A server with a folder of models.
struct Shop {
    server: Server,
    connection: Connection,
    folder: TempDir,
}

impl Shop {
    fn start(backend: Backend, flags: &str, files: Files) -> Self {
        let folder = TempDir::new().unwrap();
        write(folder.path(), files);
        let server = Server::start(backend, &format!("--models {} {flags}", folder.path().display()));
        Self { connection: Connection::new(server.address()).unwrap(), server, folder }
    }

    /// With one model, called `m`.
    fn of(backend: Backend, flags: &str, model: &[u8], config: &str) -> (Self, ServedModel) {
        let shop =
            Self::start(backend, flags, &[("m/1/model.onnx", model), ("m/model.toml", config.as_bytes())]);
        let model = shop.connection.model("m");
        (shop, model)
    }

    fn write(&self, files: Files) {
        write(self.folder.path(), files);
    }

    async fn info(&self, name: &str) -> ModelInfo {
        self.connection.models().await.unwrap().into_iter().find(|model| model.name == name).unwrap()
    }
}

/// Stops a worker until this is dropped, so that requests pile up however fast the machine is.
struct Jam {
    worker: u32,
    _frozen: Frozen,
    connection: Connection,
    queued: u64,
}

impl Jam {
    async fn start(connection: &Connection) -> Self {
        let worker = connection.devices().await.unwrap()[0].worker_pid;
        Self { worker, _frozen: Frozen::new(worker), connection: connection.clone(), queued: 0 }
    }

    /// Returns once the server has it.
    async fn send(&mut self, request: Infer) -> JoinHandle<Result<Inference>> {
        let reply = tokio::spawn(request.into_future());
        self.wait_for(self.queued + 1).await;
        reply
    }

    async fn wait_for(&mut self, queued: u64) {
        let total = async || {
            self.connection.usage().await.unwrap().users.iter().map(|user| user.queued_commands).sum::<u64>()
        };
        eventually(&format!("{queued} requests wait"), async || total().await == queued).await;
        self.queued = queued;
    }
}

/// Rows of token ids for an embedder, all as long as one another.
#[derive(Clone)]
struct Text(Vec<Vec<i64>>);

impl Text {
    fn new(seed: u64, rows: u64, length: u64) -> Self {
        let id = |row, at| ((seed * 7 + row * 11 + at * 3) % onnx::VOCABULARY as u64) as i64;
        Self((0..rows).map(|row| (0..length).map(|at| id(row, at)).collect()).collect())
    }

    fn shape(&self) -> [u64; 2] {
        [self.0.len() as u64, self.0[0].len() as u64]
    }

    fn request(&self, model: &ServedModel) -> Infer {
        let ids = self.0.concat();
        let [mask, ids] =
            [vec![1; ids.len()], ids].map(|values| HostTensor::new(self.shape(), values).unwrap());
        model.infer().input("attention_mask", &mask).input("input_ids", &ids)
    }

    fn sums(&self, scale: f64) -> Vec<f64> {
        let sum = |ids: &[i64], column: usize| ids.iter().map(|&id| table_row(scale, id)[column]).sum();
        self.0.iter().flat_map(|ids| (0..WIDTH as usize).map(|column| sum(ids, column))).collect()
    }

    #[track_caller]
    fn check(&self, scale: f64, reply: &Inference) {
        let ([rows, length], tokens, sum) =
            (self.shape(), reply.get("tokens").unwrap(), reply.get("sum").unwrap());
        assert_eq!((tokens.shape(), sum.shape()), (&[rows, length, WIDTH][..], &[rows, WIDTH][..]));
        assert_eq!(
            tokens.to_f64_vec(),
            Vec::from_iter(self.0.concat().into_iter().flat_map(|id| table_row(scale, id)))
        );
        assert_eq!(sum.to_f64_vec(), self.sums(scale));
    }

    async fn embed(&self, model: &ServedModel, scale: f64) -> Inference {
        let reply = self.request(model).await.unwrap();
        self.check(scale, &reply);
        reply
    }
}
