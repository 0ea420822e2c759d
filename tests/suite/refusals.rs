//! Bad requests get a code, a reason and a message, and the server goes on.

use telegpu_client::DType::{F16, F32};
use telegpu_client::{Client, GraphDef, HostTensor, NodeDef, Reason};
use telegpu_proto::v1::gemm_service_client::GemmServiceClient;
use telegpu_proto::v1::graph_service_client::GraphServiceClient;
use telegpu_proto::v1::{
    CreateGraphRequest, FreeGraphRequest, FreeTensorRequest, GemmRequest, LaunchGraphRequest, Tensor,
};
use telegpu_reference::RawDefinition;
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::raw::{RawLease, checked, inline, resident};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, filled, on_both_backends, raw, scalar,
};

on_both_backends!(
    bad_gemms_are_refused_with_their_cause,
    every_command_is_also_a_call,
    bad_graphs_are_refused_with_their_cause,
    running_out_of_memory_costs_only_that_command,
    work_past_the_time_limit_is_refused,
);

async fn bad_gemms_are_refused_with_their_cause(backend: Backend) {
    let server = Server::start(backend, "--max-message 8MiB");
    let mut service = GemmServiceClient::new(server.channel());
    let ones = |shape: &[u64]| inline(&filled(F32, shape, 1.0));
    let good = GemmRequest { a: ones(&[3, 4]), b: ones(&[4, 2]), ..Default::default() };
    let with_a = |dtype, shape: &[u64], bytes| GemmRequest {
        a: inline(Tensor { dtype, shape: shape.to_vec(), data: vec![0; bytes].into() }),
        ..good.clone()
    };
    let lease_id = RawLease::open(&server).await.id;
    let outer = |side| GemmRequest { a: ones(&[side, 0]), b: ones(&[0, side]), ..Default::default() };
    use Code::{InvalidArgument, NotFound, ResourceExhausted};
    let cases = [
        (
            GemmRequest { b: ones(&[5, 4]), ..good.clone() },
            InvalidArgument,
            "SHAPE_MISMATCH",
            "A is 3×4 and B is 5×4: A's columns must equal B's rows. Did you mean to set trans_b?",
        ),
        (GemmRequest { c: ones(&[2, 3]), ..good.clone() }, InvalidArgument, "SHAPE_MISMATCH", "C is 2×3"),
        (
            GemmRequest { a: ones(&[2, 3, 4]), b: ones(&[3, 4, 2]), ..good.clone() },
            InvalidArgument,
            "SHAPE_MISMATCH",
            "batch",
        ),
        (
            GemmRequest { b: inline(&filled(F16, &[4, 2], 1.0)), ..good.clone() },
            InvalidArgument,
            "TYPE_MISMATCH",
            "f32 and f16",
        ),
        (
            with_a(2, &[3, 4], 47),
            InvalidArgument,
            "INVALID_TENSOR",
            "A: a 3×4 f32 tensor takes 48 bytes, but 47",
        ),
        (with_a(0, &[3, 4], 48), InvalidArgument, "INVALID_TENSOR", "dtype is 0"),
        (with_a(99, &[3, 4], 48), InvalidArgument, "INVALID_TENSOR", "dtype is 99"),
        (with_a(2, &[1 << 62, 4], 0), InvalidArgument, "SHAPE_OVERFLOW", "4611686018427387904×4"),
        (with_a(2, &[1; 9], 4), InvalidArgument, "SHAPE_OVERFLOW", "9 dimensions"),
        (outer(1 << 40), InvalidArgument, "SHAPE_OVERFLOW", "2⁶³"),
        (GemmRequest { b: None, ..good.clone() }, InvalidArgument, "INVALID_REQUEST", "B is missing"),
        (
            GemmRequest { alpha: Some(f64::NAN), ..good.clone() },
            InvalidArgument,
            "INVALID_REQUEST",
            "alpha is NaN",
        ),
        (
            GemmRequest { a: resident(5), ..good.clone() },
            InvalidArgument,
            "INVALID_REQUEST",
            "lease_id is missing",
        ),
        (
            GemmRequest { a: resident(5), lease_id: lease_id.clone(), ..good.clone() },
            NotFound,
            "HANDLE_NOT_FOUND",
            "handle 5",
        ),
        (
            GemmRequest { lease_id: "guess".into(), ..good.clone() },
            NotFound,
            "LEASE_NOT_FOUND",
            "no such lease",
        ),
        (GemmRequest { device_index: Some(9), ..good.clone() }, NotFound, "DEVICE_NOT_FOUND", "no device 9"),
        (outer(100_000), ResourceExhausted, "LIMIT_EXCEEDED", "100000×100000 f32 result of 37.3 GiB"),
        (
            GemmRequest { lease_id, output_handle: 1, ..outer(1_000_000) },
            ResourceExhausted,
            "OUT_OF_MEMORY",
            "needs 3.6 TiB",
        ),
        (with_a(2, &[1 << 20, 4], 16 << 20), ResourceExhausted, "LIMIT_EXCEEDED", "in chunks"),
    ];
    for (request, code, reason, words) in cases {
        let status = service.gemm(request).await.expect_err(words);
        let info = status.get_details_error_info().expect(words);
        assert!(
            (status.code(), info.reason.as_str()) == (code, reason) && status.message().contains(words),
            "wanted {words:?}, got {status:?}"
        );
    }
    let response = checked(service.gemm(good).await).unwrap();
    assert_eq!(
        (HostTensor::try_from(response.result.unwrap()).unwrap(), response.device),
        (filled(F32, &[3, 2], 4.0), backend.label())
    );
    server.assert_unharmed().await;
}

async fn every_command_is_also_a_call(backend: Backend) {
    let server = Server::start(backend, "--max-handles 3");
    let lease = RawLease::open(&server).await;
    let (lease_id, mut graphs) = (|| lease.id.clone(), GraphServiceClient::new(server.channel()));
    lease.create(1, &counting(3, 0)).await.unwrap();
    assert_refused(lease.create(1, &counting(3, 5)).await, Reason::HandleInUse, "handle 1");
    assert_refused(lease.create(0, &counting(3, 5)).await, Reason::InvalidRequest, "handle is 0");
    checked(
        graphs
            .create_graph(CreateGraphRequest {
                lease_id: lease_id(),
                handle: 1,
                graph: Some((&adder()).into()),
                ..Default::default()
            })
            .await,
    )
    .unwrap();

    let launch = |step: HostTensor, output| {
        LaunchGraphRequest { lease_id: lease_id(), handle: 1, ..Default::default() }
            .with_input("x", resident(1).unwrap())
            .with_input("step", inline(&step).unwrap())
            .with_output("sum", output)
    };
    checked(graphs.launch_graph(launch(scalar(2.0), 2)).await).unwrap();
    assert_refused(
        checked(graphs.launch_graph(launch(counting(2, 0), 2)).await),
        Reason::ShapeMismatch,
        "input \"step\" is [2]",
    );
    assert_refused(
        checked(graphs.launch_graph(launch(scalar(2.0), 3)).await),
        Reason::LimitExceeded,
        "--max-handles",
    );
    assert_eq!(lease.read(2).await.unwrap(), counting(3, 2), "a refused call changed its output");

    checked(graphs.free_graph(FreeGraphRequest { lease_id: lease_id(), handle: 1 }).await).unwrap();
    assert_refused(
        checked(graphs.launch_graph(launch(scalar(2.0), 2)).await),
        Reason::HandleNotFound,
        "no graph",
    );
    let free = async || {
        checked(lease.tensors().free_tensor(FreeTensorRequest { lease_id: lease_id(), handle: 2 }).await)
    };
    free().await.unwrap();
    assert_refused(free().await, Reason::HandleNotFound, "no tensor");
    lease.close().await;
    assert_refused(lease.read(1).await, Reason::LeaseNotFound, "closed");
    server.assert_unharmed().await;
}

async fn bad_graphs_are_refused_with_their_cause(backend: Backend) {
    let server = Server::start(backend, "--max-nodes 3");
    let mut stream = RawLease::open(&server).await.attach().await;
    let relu = |name: &str, input: &str| NodeDef::new(name, "Relu", [input]);
    let cases = [
        (adder().node(relu("a", "b")).node(relu("b", "a")), Reason::GraphCycle, r#""a", "b""#),
        (adder().node(relu("a", "\x1b[2J")), Reason::InvalidGraph, r#""\u{1b}[2J" is neither"#),
        (adder().node(NodeDef::new("a", "Scan", ["x"])), Reason::InvalidGraph, "use one of Gemm, MatMul"),
        (GraphDef::default(), Reason::InvalidGraph, "no outputs"),
        (
            adder().node(relu("a", "x")).node(relu("b", "x")).node(relu("c", "x")),
            Reason::LimitExceeded,
            "4 nodes and the limit is 3",
        ),
    ];
    for (graph, reason, words) in cases {
        let cause = assert_refused(stream.call(raw::create_graph(raw::ADDER, &graph)).await, reason, words);
        assert_eq!(stream.call(raw::add_one(1, 2, 1)).await.unwrap_err(), cause.inherited());
    }
    for handle in 10..14 {
        stream
            .call(raw::create_graph(handle, &adder().node(relu("a", "x")).node(relu("b", "x"))))
            .await
            .unwrap();
    }
    assert_refused(
        stream.call(raw::create_graph(14, &adder())).await,
        Reason::LimitExceeded,
        "12 nodes together",
    );

    let swarm = telegpu_proto::v1::Graph { nodes: vec![Default::default(); 2_000_000], ..Default::default() };
    let created = GraphServiceClient::new(server.channel())
        .create_graph(CreateGraphRequest { graph: Some(swarm), ..Default::default() })
        .await;
    assert_refused(checked(created), Reason::LimitExceeded, "so many parts");
    server.assert_unharmed().await;
}

async fn running_out_of_memory_costs_only_that_command(backend: Backend) {
    const SIX_MIB: u64 = 6 << 18;
    let server = Server::start(backend, "--device-memory 10MiB");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let kept = gpu.upload(&counting(SIX_MIB, 0)).unwrap();

    let too_much = gpu.upload(&counting(SIX_MIB, 1)).unwrap();
    let dependent = gpu.gemm(&kept, &too_much).resident().unwrap();
    let cause = assert_refused(
        too_much.ready().await,
        Reason::OutOfMemory,
        "needs 6.0 MiB, and the device has 4.0 MiB free of 10.0 MiB",
    );
    assert_eq!(dependent.download().await, Err(cause.inherited()));
    assert_refused(
        graph.launch().input("x", &kept).input("step", scalar(1.0)).await,
        Reason::OutOfMemory,
        "computing a [1572864] f32 result",
    );

    assert!(kept.download().await.unwrap() == counting(SIX_MIB, 0));
    drop(kept);
    server.assert_unharmed().await;
}

async fn work_past_the_time_limit_is_refused(backend: Backend) {
    let server = Server::start(backend, "");
    // An outer product makes the operands, so the request itself is tiny.
    let mut huge = GraphDef::default().input("column", F32, [1 << 20, 1]);
    huge.nodes.extend([
        NodeDef::new("square", "Gemm", ["column", "column"]).with("trans_b", true),
        NodeDef::new("squared", "Gemm", ["square", "square"]),
        NodeDef::new("y", "Gemm", ["squared", "column"]),
    ]);
    let launch = server.client().await.build_graph(&huge.output("y")).unwrap().launch();
    let outcome = launch.input("column", filled(F32, &[1 << 20, 1], 1.0)).await;
    assert_refused(outcome, Reason::LimitExceeded, "the limit is 60s");

    // Next to no arithmetic, but 10⁸ separate products.
    let server = Server::start(backend, "--max-operation-time 500ms");
    let tiny =
        server.client().await.gemm(filled(F16, &[10_000, 1, 1, 1], 1.0), filled(F16, &[10_000, 1, 1], 1.0));
    assert_refused(tiny.resident().unwrap().ready().await, Reason::LimitExceeded, "the limit is 500ms");
    server.assert_unharmed().await;
}

#[tokio::test]
async fn an_unreachable_server_is_named() {
    let (_held, address) = crate::support::dead_address();
    assert_refused(
        Client::connect(&address).await.map(drop),
        Reason::Unreachable,
        &format!("{address}: Connection refused"),
    );
}
