//! State, bound tensors, and edits.

use telegpu_client::DType::F32;
use telegpu_client::inspection::EditEffect::{InstantiatedAgain, NotInstantiated, UpdatedInPlace};
use telegpu_client::{Graph, GraphBuilder, NodeDef, Reason};
use telegpu_proto::v1::EditGraphRequest;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::edit::Change;
use telegpu_reference::RawDefinition;

use crate::inspection::waits_for;
use crate::support::desk::Desk;
use crate::support::raw::{ADDER, RawLease};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, filled, on_both_backends, raw, scalar,
};

on_both_backends!(
    state_is_updated_in_place_in_the_written_order,
    scalars_and_bound_tensors_change_in_place,
    structure_changes_and_the_server_says_what_it_did,
    few_and_many_changed_nodes_may_alternate,
    the_server_itself_refuses_cycles_and_races,
    a_graph_file_iterates_on_its_state,
);

async fn first_of(graph: &Graph, name: &str) -> f64 {
    graph.launch().await.unwrap().get(name).unwrap().to_f64_vec()[0]
}

async fn state_is_updated_in_place_in_the_written_order(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let [a, b] = [0.0, 1.0].map(|value| gpu.upload(&filled(F32, &[5000], value)).unwrap());
    let builder = GraphBuilder::default();
    let (older, newer) = (builder.bound("a", &a), builder.bound("b", &b));
    // Neither the free reshape nor fusing may let these see the new value.
    let (kept, negated) = (older.reshape(&[50, 100]), builder.op("Neg", [older]));
    let sum = older + newer;
    let shifted = older.assign(newer).after(sum).after(kept).after(negated);
    newer.assign(sum).after(shifted);
    kept.output("before");
    (negated + shifted).output("gap");
    older.relu().after(shifted).output("after");
    let graph = gpu.build_graph(&builder).unwrap();

    drop(graph.launch().repeat(19).submit().unwrap());
    let outputs = graph.launch().await.unwrap();
    assert_eq!(
        ["before", "after", "gap"].map(|name| outputs.get(name).unwrap().to_f64_vec()[4999]),
        [4181.0, 6765.0, 2584.0]
    );
    assert_eq!(b.download().await.unwrap(), filled(F32, &[5000], 10946.0));
    assert_refused(graph.launch().input("b", &a).await, Reason::DataRace, "also another input");
    assert_eq!(a.download().await.unwrap(), filled(F32, &[5000], 6765.0), "the refusal spares the state");
    assert_refused(
        graph.launch().input("b", filled(F32, &[5000], 0.0)).await,
        Reason::InvalidRequest,
        "is state",
    );
}

async fn scalars_and_bound_tensors_change_in_place(backend: Backend) {
    let server = Server::start(backend, "--cache-instances 1");
    let gpu = server.client().await;
    let matrix = |value| gpu.upload(&filled(F32, &[64, 64], value)).unwrap();
    let builder = GraphBuilder::default();
    let product = builder
        .op("Gemm", [builder.bound("x", &matrix(1.0)), builder.bound("w", &matrix(1.0))])
        .named("product");
    let offsets = builder.constant(filled(F32, &[64], 1.0)).named("offsets").exp().log();
    ((product * builder.scalar(F32, 1.0).named("factor")) + offsets).output("y");
    let graph = gpu.build_graph(&builder).unwrap();
    drop(builder);
    assert_eq!(graph.edit().set("product", "alpha", 2.0).await.unwrap().effect, NotInstantiated);
    assert_eq!(first_of(&graph, "y").await, 129.0);

    let before = server.cache().await.instantiations;
    let queued = graph.launch().repeat(300).submit().unwrap();
    for (edit, expected) in [
        (graph.edit().set("product", "alpha", 3.0), 193.0),
        (graph.edit().set("factor", "value", -1.0), -191.0),
        (graph.edit().bind("w", &matrix(2.0)), -383.0),
        (graph.edit().set("offsets", "value", filled(F32, &[64], 0.0)), -384.0),
    ] {
        assert_eq!((edit.await.unwrap().effect, first_of(&graph, "y").await), (UpdatedInPlace, expected));
    }
    assert_eq!(queued.await.unwrap().get("y").unwrap().to_f64_vec()[0], 129.0);
    assert_eq!(server.cache().await.instantiations, before);
    assert_refused(
        graph.edit().bind("w", &gpu.upload(&counting(3, 0)).unwrap()).await,
        Reason::ShapeMismatch,
        "input \"w\" is [3]",
    );
    server
        .wait_until("the old tensor and graphs are gone", |device| (device.tensors, device.graphs) == (2, 1))
        .await;
}

async fn structure_changes_and_the_server_says_what_it_did(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    let x = builder.bound("x", &gpu.upload(&filled(F32, &[100], -3.0)).unwrap());
    x.abs().output("left");
    x.relu().output("right");
    let graph = gpu.build_graph(&builder).unwrap();
    graph.launch().await.unwrap();
    let is_ordered = async || waits_for(&graph.inspect().await.unwrap(), "left", "right");

    assert_eq!(
        (graph.edit().add_edge("right", "left").await.unwrap().effect, is_ordered().await),
        (InstantiatedAgain, true)
    );
    assert_refused(graph.edit().add_edge("left", "right").await, Reason::GraphCycle, r#""left", "right""#);
    assert_eq!(
        graph.edit().replace_node(NodeDef::new("left", "Mul", ["x", "x"])).await.unwrap().effect,
        UpdatedInPlace
    );
    assert_eq!((first_of(&graph, "left").await, is_ordered().await), (9.0, true));
    assert_eq!(
        (graph.edit().remove_edge("right", "left").await.unwrap().effect, is_ordered().await),
        (InstantiatedAgain, false)
    );

    let composed = graph
        .edit()
        .compose("next", &adder(), [("x", "left")])
        .bind("next/step", &gpu.upload(&scalar(0.5)).unwrap());
    assert_eq!(
        (composed.await.unwrap().effect, first_of(&graph, "next/sum").await),
        (UpdatedInPlace, 9.5),
        "the sum is fused into the step that was there"
    );
    assert_refused(graph.edit().remove_node("left").await, Reason::InvalidGraph, r#""left" is neither"#);
    graph
        .edit()
        .remove_node("right")
        .add_node(NodeDef::new("less", "Neg", ["next/sum"]))
        .set_outputs(["less"])
        .await
        .unwrap();
    assert_eq!(first_of(&graph, "less").await, -9.5);
}

async fn few_and_many_changed_nodes_may_alternate(backend: Backend) {
    let server = Server::start(backend, "--cache-instances 1");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    let [first, step] = [0.0, 1.0].map(|value| gpu.upload(&filled(F32, &[16, 16], value)).unwrap());
    let (first, step) = (builder.bound("first", &first), builder.bound("step", &step));
    (0..20).fold(first, |sum, _| builder.op("Gemm", [step, step, sum]).transpose(&[1, 0])).output("y");
    let graph = gpu.build_graph(&builder).unwrap();
    let mut values = [0.0, 1.0];
    for round in 0..8 {
        assert_eq!(
            first_of(&graph, "y").await,
            values[0] + 20.0 * 16.0 * values[1] * values[1],
            "round {round}"
        );
        values[round % 2] += 1.0;
        let tensor = gpu.upload(&filled(F32, &[16, 16], values[round % 2])).unwrap();
        assert_eq!(
            graph.edit().bind(["first", "step"][round % 2], &tensor).await.unwrap().effect,
            UpdatedInPlace
        );
    }
}

async fn the_server_itself_refuses_cycles_and_races(backend: Backend) {
    let server = Server::start(backend, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    let graph = adder()
        .node(NodeDef::new("peek", "Neg", ["x"]))
        .node(NodeDef::new("store", "Assign", ["x", "sum"]).after("peek"));
    stream.call(raw::create_graph(ADDER, &graph)).await.unwrap();
    let edge =
        |earlier: &str, later: &str| telegpu_proto::v1::Edge { earlier: earlier.into(), later: later.into() };
    for (change, reason, words) in [
        (
            Change::RemoveEdge(edge("peek", "store")),
            Reason::DataRace,
            r#"node "store" overwrites "x" while node "peek""#,
        ),
        (Change::AddEdge(edge("store", "sum")), Reason::GraphCycle, r#""sum", "store""#),
        (Change::RemoveEdge(edge("sum", "store")), Reason::InvalidGraph, "carries data"),
        (Change::AddEdge(edge("peek", "nobody")), Reason::InvalidGraph, r#"no node "nobody""#),
    ] {
        let edits = vec![telegpu_proto::v1::Edit { change: Some(change) }];
        assert_refused(
            stream
                .call(Kind::EditGraph(EditGraphRequest { handle: ADDER, edits, ..Default::default() }))
                .await,
            reason,
            words,
        );
    }
    stream.call(raw::create(1, &counting(1, 0))).await.unwrap();
    stream.call(raw::add_one(1, 2, 5)).await.unwrap();
    assert_eq!(stream.read(1).await.unwrap(), [5.0]);
}

async fn a_graph_file_iterates_on_its_state(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    desk.write("power.json", include_str!("../../examples/power_iteration.json"));
    desk.write_f32("m.npy", "2, 2", &[0.0, 0.0, 0.0, 4.0]);
    desk.write_f32("v.npy", "2,", &[1.0, 1.0]);
    let ran =
        desk.run("graph run power.json --in matrix=m.npy --in vector=v.npy --repeat 3").expect(0, "3 runs");
    assert_eq!(ran.stdout, "# \"eigenvalue\": [1] f32\n4.0\n# \"vector\": [2] f32\n0.0 1.0\n");
}
