//! Cached launches with very many tensors, counted in the client, the front and the worker.

use std::process::Stdio;

use telegpu_client::DType::F32;
use telegpu_client::{Client, Connection, Graph, GraphDef, HostTensor, NodeDef, Tensor};
use telegpu_reference::RawDefinition;
use tokio::runtime::{Builder, Runtime};

use crate::counters::{CountedProcesses, instructions_of_spans, span};
use crate::process::{Daemon, command};
use crate::{GROWTH, is_linear};

const SMALL: usize = 200;
const FLAGS: [&str; 8] = ["--backend", "cpu", "--devices", "0", "--spin", "0s", "--threads", "1"];

/// A graph that passes each input on as an output, and tensors for all of them.
struct Wide {
    graph: Graph,
    inputs: Vec<(String, Tensor)>,
    outputs: Vec<(String, Tensor)>,
}

impl Wide {
    /// Half of the inputs are one tensor, and the others are a tensor each. Some of those are state.
    async fn new(gpu: &Client, size: usize) -> Self {
        let names = Vec::from_iter((0..size).map(|number| format!("{number:04}")));
        let mut definition = GraphDef::default();
        for name in &names {
            definition = definition.input(name, F32, [1]).output(name);
        }
        let one = gpu.upload(&HostTensor::new([1], [1.0_f32]).unwrap()).unwrap();
        let copier = gpu.build_graph(&definition).unwrap();
        let copies = || {
            names.iter().fold(copier.launch(), |launch, name| launch.input(name, &one)).resident().unwrap()
        };
        let mut inputs = copies();
        for name in &names[size / 2..] {
            inputs.insert(name.clone(), one.clone());
        }
        for name in &names[..size / 8] {
            definition =
                definition.node(NodeDef::new(format!("{name} stored"), "Assign", [name, &names[size - 1]]));
        }
        let graph = gpu.build_graph(&definition).unwrap();
        let wide =
            Self { graph, inputs: inputs.into_iter().collect(), outputs: copies().into_iter().collect() };
        wide.launch().await;
        wide
    }

    async fn launch(&self) {
        let mut launch = self.graph.launch();
        for (name, tensor) in &self.inputs {
            launch = launch.input(name, tensor);
        }
        for (name, tensor) in &self.outputs {
            launch = launch.output(name, tensor);
        }
        launch.await.unwrap();
    }
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
#[ignore = "needs valgrind"]
fn a_cached_launch_is_linear_in_the_server() {
    let counted = CountedProcesses::new();
    let daemon = Daemon::start(counted.wrap(&command("telegpud")).args(FLAGS).stderr(Stdio::null()));
    let [small, large] = runtime().block_on(async {
        let gpu = Client::connect(&daemon.address).await.unwrap();
        let worker = Connection::new(&daemon.address).unwrap().devices().await.unwrap()[0].worker_pid;
        let take_counts = || [daemon.child.id(), worker].map(|process| counted.take_instructions(process));
        let launches = [Wide::new(&gpu, SMALL).await, Wide::new(&gpu, SMALL * GROWTH).await];
        take_counts();
        launches[0].launch().await;
        let small = take_counts();
        launches[1].launch().await;
        [small, take_counts()]
    });
    for (index, process) in ["front", "worker"].into_iter().enumerate() {
        assert!(is_linear(small[index], large[index]), "{process}: {small:?}, {large:?}");
    }
}

#[test]
#[ignore = "needs valgrind"]
fn a_cached_launch_is_linear_in_the_client() {
    let launch_both = || {
        let daemon = Daemon::start(command("telegpud").args(FLAGS).stderr(Stdio::null()));
        let runtime = runtime();
        let options = telegpu_client::Options::default().spin(std::time::Duration::ZERO);
        let gpu = runtime.block_on(options.connect(&daemon.address)).unwrap();
        let _context = runtime.enter();
        for size in [SMALL, SMALL * GROWTH] {
            let wide = runtime.block_on(Wide::new(&gpu, size));
            span(|| runtime.block_on(wide.launch()));
        }
    };
    let Some(counts) = instructions_of_spans(launch_both) else { return };
    assert!(is_linear(counts[0], counts[1]), "{counts:?}");
}
