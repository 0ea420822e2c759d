//! Launches that come again unchanged, which the client and the server check only once.

use telegpu_client::{Client, DType, Graph, GraphBuilder, NodeDef, Options, Reason, Tensor};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{FreeGraphRequest, GemmRequest, LaunchGraphRequest};

use crate::support::proxy::Proxy;
use crate::support::raw::{self, ADDER, RawLease, RawStream};
use crate::support::{Backend, Server, adder, assert_refused, filled, on_both_backends, scalar, tensor};

on_both_backends!(
    a_repeat_follows_what_its_handles_name_now,
    a_repeat_follows_its_graphs_edits,
    a_repeat_waits_for_the_upload_that_it_reads,
    a_repeat_passes_on_the_failure_of_its_input,
    a_repeat_in_place_does_not_revive_a_tensor_that_has_failed,
    launches_that_differ_in_little_are_told_apart,
    repeats_run_once_each_across_lost_connections,
);

/// From the third time on, a launch is as prepared as it gets.
const TIMES: usize = 4;
const X: u64 = 1;
const STEP: u64 = 2;
const SUM: u64 = 3;

fn add() -> Kind {
    let request = LaunchGraphRequest { handle: ADDER, ..Default::default() }
        .with_input("x", raw::resident(X).unwrap())
        .with_input("step", raw::resident(STEP).unwrap())
        .with_output("sum", SUM);
    Kind::LaunchGraph(request)
}

async fn repeat(stream: &mut RawStream, launch: &Kind) -> Vec<f64> {
    for _ in 0..TIMES {
        stream.call(launch.clone()).await.unwrap();
    }
    stream.read(SUM).await.unwrap()
}

async fn stream_with_adder(lease: &RawLease) -> RawStream {
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(X, &filled(DType::F32, &[2], 1.0))).await.unwrap();
    stream.call(raw::create(STEP, &scalar(10.0))).await.unwrap();
    assert_eq!(repeat(&mut stream, &add()).await, [11.0; 2]);
    stream
}

async fn a_repeat_follows_what_its_handles_name_now(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = stream_with_adder(&lease).await;

    stream.call(raw::free(X)).await.unwrap();
    assert_refused(stream.call(add()).await, Reason::HandleNotFound, "");
    stream.call(raw::create(X, &filled(DType::F32, &[3], 2.0))).await.unwrap();
    assert_eq!(repeat(&mut stream, &add()).await, [12.0; 3]);
    stream.call(raw::free(SUM)).await.unwrap();
    assert_eq!(repeat(&mut stream, &add()).await, [12.0; 3]);

    stream.call(Kind::FreeGraph(FreeGraphRequest { handle: ADDER, ..Default::default() })).await.unwrap();
    assert_refused(stream.call(add()).await, Reason::HandleNotFound, "");
    let mut multiplier = adder();
    multiplier.nodes = vec![NodeDef::new("sum", "Mul", ["x", "step"])];
    stream.call(raw::create_graph(ADDER, &multiplier)).await.unwrap();
    assert_eq!(repeat(&mut stream, &add()).await, [20.0; 3]);

    let a = raw::resident(X);
    let b = raw::resident(X);
    let square = Kind::Gemm(GemmRequest { a, b, output_handle: SUM, ..Default::default() });
    for size in [1, 2] {
        stream.call(raw::free(X)).await.unwrap();
        stream.call(raw::create(X, &filled(DType::F32, &[size, size], 3.0))).await.unwrap();
        assert_eq!(repeat(&mut stream, &square).await, vec![9.0 * size as f64; (size * size) as usize]);
    }
    lease.close().await;
    server.assert_unharmed().await;
}

async fn a_repeat_waits_for_the_upload_that_it_reads(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = stream_with_adder(&lease).await;
    stream.call(raw::free(X)).await.unwrap();
    let upload = stream.send(raw::begin_upload(X, 2));
    for _ in 0..TIMES {
        stream.send(add());
    }
    let values = tensor(DType::F32, &[2], &[5.0, 6.0]);
    lease.upload(upload, 0, 8).chunk(0, values.bytes()).finish().await.unwrap();
    assert!(stream.collect::<{ TIMES + 1 }>().await.iter().all(Result::is_ok));
    assert_eq!(stream.read(SUM).await.unwrap(), [15.0, 16.0]);
}

async fn a_repeat_passes_on_the_failure_of_its_input(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = stream_with_adder(&lease).await;
    assert_refused(stream.call(raw::add_one(99, X, 1)).await, Reason::HandleNotFound, "99");
    assert!(assert_refused(stream.call(add()).await, Reason::HandleNotFound, "99").is_inherited());
    assert_refused(stream.read(SUM).await, Reason::HandleNotFound, "99");
}

async fn clients(server: &Server) -> [Client; 2] {
    // Polling is asked for, since a machine with few cores would otherwise never try it.
    let options = Options::default().spin(std::time::Duration::from_millis(1));
    let by_ring = options.clone().same_host(true).connect(server.address()).await.unwrap();
    [by_ring, options.same_host(false).connect(server.address()).await.unwrap()]
}

async fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.download().await.unwrap().to_f64_vec()
}

async fn a_repeat_follows_its_graphs_edits(backend: Backend) {
    let server = Server::start(backend, "");
    for gpu in clients(&server).await {
        let graph = gpu.build_graph(&adder()).unwrap();
        let [x, sum] = [3.0, 0.0].map(|value| gpu.upload(&filled(DType::F32, &[1], value)).unwrap());
        let repeat = async || {
            for _ in 0..TIMES {
                graph.launch().input("x", &x).output("sum", &sum).await.unwrap();
            }
            values(&sum).await
        };
        for step in [10.0, 20.0] {
            graph.edit().bind("step", &gpu.upload(&scalar(step)).unwrap()).await.unwrap();
            assert_eq!(repeat().await, [3.0 + step]);
        }
        graph.edit().replace_node(NodeDef::new("sum", "Mul", ["x", "step"])).await.unwrap();
        assert_eq!(repeat().await, [60.0]);
    }
}

fn subtractor(gpu: &Client) -> Graph {
    let graph = GraphBuilder::default();
    let [left, right] = ["left", "right"].map(|name| graph.input(name, DType::F32, [1]));
    (left - right).output("difference");
    gpu.build_graph(&graph).unwrap()
}

async fn a_repeat_in_place_does_not_revive_a_tensor_that_has_failed(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let x = gpu.upload(&filled(DType::F32, &[1], 500.0)).unwrap();
    let step = gpu.upload(&scalar(1.0)).unwrap();
    let adder = gpu.build_graph(&adder()).unwrap();
    let add = || adder.launch().input("x", &x).input("step", &step).output("sum", &x);
    let builder = GraphBuilder::default();
    builder.input("table", DType::F32, [2]).gather(builder.input("index", DType::I64, [1]), 0).output("y");
    let lookup = gpu.build_graph(&builder).unwrap();
    for _ in 0..TIMES {
        add().await.unwrap();
    }

    let failing = lookup.launch().input("table", filled(DType::F32, &[2], 0.0));
    let failing = failing.input("index", filled(DType::I64, &[1], 99.0)).output("y", &x).submit().unwrap();
    let later = Vec::from_iter((0..TIMES).map(|_| add().submit().unwrap()));
    assert_refused(x.download().await, Reason::IndexOutOfRange, "99");
    for launch in [failing].into_iter().chain(later) {
        assert_refused(launch.await, Reason::IndexOutOfRange, "99");
    }
}

async fn launches_that_differ_in_little_are_told_apart(backend: Backend) {
    let server = Server::start(backend, "--spin 1ms");
    let [by_ring, by_tcp] = clients(&server).await;
    for (gpu, other) in [(&by_ring, &by_tcp), (&by_tcp, &by_ring)] {
        let graph = subtractor(gpu);
        let [a, b, c] = [7.0, 2.0, 0.0].map(|value| gpu.upload(&filled(DType::F32, &[1], value)).unwrap());
        let launch = |[first, second]: [&str; 2]| graph.launch().input(first, &a).input(second, &b);
        for _ in 0..TIMES {
            launch(["left", "right"]).output("difference", &c).await.unwrap();
            assert_eq!(values(&c).await, [5.0]);
            launch(["right", "left"]).output("difference", &c).await.unwrap();
            assert_eq!(values(&c).await, [-5.0]);
            let returned = launch(["left", "right"]).await.unwrap();
            assert_eq!(returned.get("difference").unwrap().to_f64_vec(), [5.0]);
        }
        for times in [1, 1, 1, 3, 3, 3, 1] {
            launch(["left", "right"]).output("difference", &a).repeat(times).await.unwrap();
        }
        assert_eq!(values(&a).await, [7.0 - 13.0 * 2.0]);
        let foreign = other.upload(&filled(DType::F32, &[1], 0.0)).unwrap();
        let refusal = launch(["left", "right"]).output("difference", &foreign).await;
        assert_refused(refusal, Reason::HandleNotFound, "another lease");
    }
}

async fn repeats_run_once_each_across_lost_connections(backend: Backend) {
    const LAUNCHES: usize = 2000;
    let server = Server::start(backend, "");
    let proxy = Proxy::to(server.address()).await;
    let gpu = proxy.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let count = gpu.upload(&filled(DType::F32, &[1], 0.0)).unwrap();
    let one = gpu.upload(&scalar(1.0)).unwrap();
    for launch in 0..LAUNCHES {
        graph.launch().input("x", &count).input("step", &one).output("sum", &count).submit().unwrap();
        gpu.drain(100).await.unwrap();
        if launch % 400 == 200 {
            proxy.restart();
        }
    }
    assert_eq!(values(&count).await, [LAUNCHES as f64]);
}
