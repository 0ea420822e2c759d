//! What a request may cost the front process, and what its refusal tells the caller and the log.

use futures_util::future::join_all;
use telegpu_client::DType::{F32, I64};
use telegpu_client::{GraphDef, NodeDef, Reason};
use telegpu_proto::command::Reply;
use telegpu_proto::inference::ModelInferRequest;
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::graph_service_client::GraphServiceClient;
use telegpu_proto::v1::{CreateGraphRequest, InspectGraphRequest, LaunchGraphRequest};
use telegpu_reference::RawDefinition;

use crate::support::lab::Lab;
use crate::support::raw::{RawLease, checked};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, filled, raw, scalar, tensor,
};

/// `y = x` for an even count of nodes, each of which negates the one before.
fn chain(nodes: usize) -> GraphDef {
    let name = |node| match node {
        0 => "x".to_owned(),
        last if last == nodes => "y".to_owned(),
        _ => format!("n{node}"),
    };
    let graph = GraphDef::default().input("x", F32, ["n"]).output("y");
    (1..=nodes).fold(graph, |graph, node| graph.node(NodeDef::new(name(node), "Neg", [name(node - 1)])))
}

/// A figure of the front process in KiB, such as `VmHWM`.
fn memory(server: &Server, figure: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.daemon.child.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The clock ticks that the front has used on the threads that serve connections, and on all of its threads.
fn ticks(server: &Server) -> [u64; 2] {
    let process = std::path::PathBuf::from(format!("/proc/{}", server.daemon.child.id()));
    let stat = |folder: std::path::PathBuf| std::fs::read_to_string(folder.join("stat")).unwrap_or_default();
    let used = |stat: String| -> u64 {
        let fields = stat.rsplit(") ").next().unwrap().split(' ');
        fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
    };
    let threads = process.join("task").read_dir().unwrap().map(|thread| stat(thread.unwrap().path()));
    [threads.filter(|stat| stat.contains("(grpc)")).map(used).sum(), used(stat(process))]
}

#[tokio::test]
async fn concurrent_graphs_are_decoded_a_few_at_a_time_and_away_from_the_connections() {
    const CALLS: u64 = 32;
    let server = Server::start(Backend::Cpu, "--max-nodes 5000 --spin 0s");
    let lease = RawLease::open(&server).await;
    let graph = telegpu_proto::v1::Graph::from(&chain(5000));
    let create = async |handle| {
        let request = CreateGraphRequest {
            lease_id: lease.id.clone(),
            handle,
            graph: Some(graph.clone()),
            ..Default::default()
        };
        checked(GraphServiceClient::new(lease.channel.clone()).create_graph(request).await)
    };
    let at_start = memory(&server, "VmHWM");
    create(1).await.unwrap();
    let for_one = memory(&server, "VmHWM") - at_start;

    let ticks_before = ticks(&server);
    let outcomes = join_all((2..=CALLS).map(create)).await;
    assert_eq!(outcomes.iter().flatten().count(), 3, "a lease holds four such graphs");
    for refusal in outcomes.into_iter().filter(Result::is_err) {
        assert_refused(refusal, Reason::LimitExceeded, "20000 nodes together");
    }
    let for_all = memory(&server, "VmHWM") - at_start;
    assert!(for_all < 8 * for_one, "one call took {for_one} KiB, and {CALLS} took {for_all}");
    let ticks_after = ticks(&server);
    let [on_connections, in_all] = [0, 1].map(|which| ticks_after[which] - ticks_before[which]);
    assert!(
        on_connections <= in_all / 4 + 2,
        "{on_connections} of {in_all} ticks were on the connections' threads"
    );
}

#[tokio::test]
async fn commands_on_a_large_graph_keep_their_order_and_their_errors() {
    let server = Server::start(Backend::Cpu, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let launch = |input| {
        LaunchGraphRequest { lease_id: lease.id.clone(), handle: 1, ..Default::default() }
            .with_input("x", raw::resident(input).unwrap())
            .with_output("y", 9)
    };
    for command in [
        raw::create_graph(1, &chain(2000)),
        raw::create(1, &counting(2, 5)),
        raw::create(2, &counting(3, 7)),
        raw::create(3, &filled(F32, &[2, 2], 0.0)),
        Kind::LaunchGraph(launch(1)),
        raw::read(9),
        Kind::LaunchGraph(launch(3)),
        raw::read(9),
        Kind::InspectGraph(InspectGraphRequest { handle: 1, ..Default::default() }),
    ] {
        stream.send(command);
    }
    let [.., first, refusal, after_refusal, inspection] = stream.collect::<9>().await;
    assert_eq!(raw::values(first).unwrap(), [5.0, 6.0]);
    let cause = assert_refused(refusal, Reason::ShapeMismatch, "2×2");
    assert_eq!(after_refusal.unwrap_err(), cause.inherited());
    assert!(matches!(inspection, Ok(Reply::Inspection(inspection)) if inspection.written.len() == 2001));

    let mut graphs = GraphServiceClient::new(server.channel());
    checked(graphs.launch_graph(launch(2)).await).unwrap();
    assert_refused(checked(graphs.launch_graph(launch(3)).await), Reason::ShapeMismatch, "2×2");
    assert_eq!(lease.read(9).await.unwrap(), counting(3, 7));
    lease.close().await;
    server.assert_unharmed().await;
}

#[tokio::test]
async fn queued_launches_are_charged_for_the_bound_tensors_that_their_messages_leave_out() {
    const INPUTS: usize = 1000;
    let server = Server::start(Backend::Cpu, "--max-queued-bytes 1MiB");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let names = Vec::from_iter((0..INPUTS).map(|input| format!("x{input}")));
    let graph = names.iter().fold(GraphDef::default(), |graph, name| graph.input(name, F32, [1]));
    let graph = graph.node(NodeDef::new("y", "Concat", &names).with("axis", 0)).output("y");
    // The launches wait for an upload that never comes.
    stream.send(raw::begin_upload(1, 1));
    stream
        .call(Kind::CreateGraph(CreateGraphRequest {
            handle: 1,
            graph: Some((&graph).into()),
            bindings: names.into_iter().map(|name| (name, 1)).collect(),
            ..Default::default()
        }))
        .await
        .unwrap();
    for _ in 0..8 {
        stream.send(Kind::LaunchGraph(
            LaunchGraphRequest { handle: 1, ..Default::default() }.with_output("y", 2),
        ));
    }
    eventually("the queue is full", async || lease.read(7).await.unwrap_err().reason() == Reason::QueueFull)
        .await;
}

#[tokio::test]
async fn a_graphs_constant_keeps_no_more_of_its_message_than_itself() {
    let server = Server::start(Backend::Cpu, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    let graph = adder().node(NodeDef::new("one", "Constant", [""; 0]).with("value", scalar(1.0)));
    let mut create = async |handle| {
        // On a stream this field is ignored, so it is bulk that no limit counts.
        let lease_id = "x".repeat(2 << 20);
        let request =
            CreateGraphRequest { lease_id, handle, graph: Some((&graph).into()), ..Default::default() };
        stream.call(Kind::CreateGraph(request)).await.unwrap();
    };
    create(100).await;
    let before = memory(&server, "VmRSS");
    for handle in 1..=48 {
        create(handle).await;
    }
    let growth = memory(&server, "VmRSS").saturating_sub(before);
    assert!(growth < 48 << 10, "48 small graphs took {growth} KiB");
}

#[tokio::test]
async fn a_message_past_the_limit_names_the_flag_and_chunks_only_where_they_help() {
    let server = Server::start(Backend::Cpu, "--max-message 2MiB");
    let lease = RawLease::open(&server).await;
    let large = filled(F32, &[1 << 19], 0.0);
    let request = ModelInferRequest { raw_input_contents: vec![large.bytes().clone()], ..Default::default() };
    let inference = GrpcInferenceServiceClient::new(server.channel()).model_infer(request).await;
    let refusal = assert_refused(checked(inference), Reason::LimitExceeded, "2.0 MiB (--max-message)");
    assert!(!refusal.message().contains("BeginUpload"), "{refusal}");

    let mut stream = lease.attach().await;
    stream.send(raw::create(1, &large));
    for outcome in [lease.create(1, &large).await, stream.ending().await] {
        let refusal = assert_refused(outcome, Reason::LimitExceeded, "--max-message");
        assert!(refusal.message().contains("BeginUpload"), "{refusal}");
    }
}

#[tokio::test]
async fn past_the_limit_on_handles_a_dependent_command_hears_the_first_cause() {
    let server = Server::start(Backend::Cpu, "--max-handles 2");
    let gpu = server.client().await;
    let tensors = Vec::from_iter((0..1100).map(|_| gpu.upload(&counting(1, 3)).unwrap()));
    let graph = gpu.build_graph(&adder()).unwrap();
    let product = gpu.gemm(&tensors[0], &tensors[1]).resident().unwrap();
    for refused in [&tensors[2], &tensors[1099], &product] {
        assert!(
            assert_refused(refused.download().await, Reason::LimitExceeded, "--max-handles").is_inherited()
        );
    }
    let launch = graph.launch().input("x", &tensors[0]).input("step", scalar(1.0));
    assert_refused(launch.await, Reason::LimitExceeded, "--max-handles");
    drop(tensors);
    assert_eq!(gpu.upload(&counting(1, 4)).unwrap().download().await.unwrap(), counting(1, 4));
}

#[tokio::test]
async fn the_caller_hears_the_value_at_fault_and_the_log_does_not() {
    let lab = Lab::start("cpu", "", &["alice"]);
    let lease = RawLease::open_on(lab.channel("alice")).await;
    let mut stream = lease.attach().await;
    let mut graphs = GraphServiceClient::new(lab.channel("alice"));
    let secret = tensor(I64, &[1], &[-987_654_321.0]);
    for (handle, op) in (1..).zip(["Gather", "Reshape", "Expand", "Unsqueeze", "ReduceSum"]) {
        let graph = GraphDef::default().input("x", F32, [4]).input("secret", I64, [1]);
        let graph = graph.node(NodeDef::new("y", op, ["x", "secret"])).output("y");
        stream.call(raw::create_graph(handle, &graph)).await.unwrap();
        let launch = LaunchGraphRequest { lease_id: lease.id.clone(), handle, ..Default::default() }
            .with_input("x", raw::inline(&counting(4, 0)).unwrap())
            .with_input("secret", raw::inline(&secret).unwrap());
        let on_the_stream = stream.call(Kind::LaunchGraph(launch.clone())).await.unwrap_err();
        for error in [on_the_stream, checked(graphs.launch_graph(launch).await).unwrap_err()] {
            assert!(error.message().contains("987654321"), "{op}: {error}");
            let log = || std::fs::read_to_string(lab.folder.path().join("log")).unwrap();
            eventually("the line is written", async || log().contains(error.request_id().unwrap())).await;
            assert!(!log().contains("987654321"), "{}", log());
        }
    }
}
