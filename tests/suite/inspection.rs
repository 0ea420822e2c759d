//! What the planner makes of a graph, as inspection shows it.

use serde_json::Value as Json;
use telegpu_client::DType::{F16, F32};
use telegpu_client::inspection::Inspection;
use telegpu_client::{Dim, GraphBuilder, GraphDef, NodeDef, Reason};
use telegpu_reference::RawDefinition;

use crate::support::desk::Desk;
use crate::support::{Backend, Server, assert_refused, counting, filled, on_both_backends};

on_both_backends!(
    the_planner_folds_drops_and_fuses,
    independent_branches_run_side_by_side,
    a_long_chain_takes_turns_in_two_buffers,
    a_profile_times_every_step_and_changes_no_state,
    the_command_writes_every_format,
    ordering_edges_hold_for_all_of_a_split_and_of_a_long_max,
);

/// The origins of each step. A library call may be several nodes.
pub fn steps(inspection: &Inspection) -> Vec<String> {
    let mut steps = Vec::from_iter(inspection.running.nodes.iter().map(|node| node.origins.join("+")));
    steps.dedup();
    steps
}

/// Whether a path leads from one written node's work to another's.
pub fn waits_for(inspection: &Inspection, later: &str, earlier: &str) -> bool {
    let mut follows = Vec::new();
    inspection.running.nodes.iter().any(|node| {
        let is_after = node.after.iter().any(|&other| follows[other as usize]);
        follows.push(is_after || node.origins.iter().any(|origin| origin == earlier));
        is_after && node.origins.iter().any(|origin| origin == later)
    })
}

async fn the_planner_folds_drops_and_fuses(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    let x = builder.input("x", F16, [Dim::from("batch"), Dim::from(64)]);
    let (weight, bias) = (builder.input("weight", F16, [64, 64]), builder.input("bias", F16, [64]));
    let hidden = (x.matmul(weight).named("product") + bias).named("biased").relu().named("hidden");
    hidden.exp().named("dead");
    let table = builder
        .op("ConstantOfShape", [x.shape()])
        .with("value", 4.0)
        .with("dtype", F16)
        .named("fours")
        .sqrt()
        .named("twos");
    ((hidden * table).named("scaled") - x).named("shifted").abs().named("size").reshape(&[-1]).output("y");

    let fused = gpu.build_graph(&builder).unwrap();
    let inspection = fused.inspect().dim("batch", 32).await.unwrap();
    assert_eq!(steps(&inspection), ["product+biased+hidden", "scaled+shifted+size"]);
    let y = inspection.written.last().unwrap();
    assert_eq!(
        (y.op.as_str(), y.result.shape(), inspection.device.clone()),
        ("Reshape", &[2048][..], backend.label())
    );
    if backend == Backend::Cuda {
        let (library, own) = (&inspection.running.nodes[0], inspection.running.nodes.last().unwrap());
        assert!(
            library.kind == "kernel"
                && library.block[0] >= 32
                && library.grid[0] >= 1
                && library.shared_bytes > 0,
            "{library:?}"
        );
        assert!(own.kernel.starts_with("pointwise_"), "{own:?}");
        assert_eq!((own.grid, own.block), ([1, 1, 1], [256, 1, 1]));
    }

    builder.no_fuse(true);
    let plain = gpu.build_graph(&builder).unwrap();
    assert_eq!(
        steps(&plain.inspect().dim("batch", 32).await.unwrap()),
        ["product", "biased", "hidden", "fours", "twos", "scaled", "shifted", "size"]
    );
    for graph in [&fused, &plain, &fused] {
        let launch = graph
            .launch()
            .input("x", filled(F16, &[32, 64], 1.0))
            .input("weight", filled(F16, &[64, 64], 0.5));
        assert_eq!(
            launch.input("bias", filled(F16, &[64], -2.0)).await.unwrap().get("y").unwrap(),
            &filled(F16, &[2048], 59.0)
        );
    }
}

async fn independent_branches_run_side_by_side(backend: Backend) {
    let server = Server::start(backend, "");
    let builder = GraphBuilder::default();
    // On a GPU, so long a sum needs a workspace, which branches must not share. The CPU would cut that plan into segments.
    let length = if backend == Backend::Cuda { 40_000 } else { 400 };
    let x = builder.input("x", F32, [8, length]);
    let branches = (1..=12).map(|factor| {
        let scaled = (x * builder.scalar(F32, factor.into())).named(&format!("scaled{factor}"));
        builder.op("Gemm", [scaled, x]).with("trans_b", true).named(&format!("product{factor}"))
    });
    builder.op("Concat", Vec::from_iter(branches)).with("axis", 0).output("y");
    let graph = server.client().await.build_graph(&builder).unwrap();
    let inspection = graph.inspect().await.unwrap();
    assert_eq!(inspection.running.nodes.iter().filter(|node| node.after.is_empty()).count(), 8);
    assert!(
        waits_for(&inspection, "product2", "scaled2")
            && waits_for(&inspection, "y", "product2")
            && !waits_for(&inspection, "product2", "product1")
    );
    let y = graph.launch().input("x", filled(F32, &[8, length], 1.0)).repeat(20).await.unwrap();
    assert!(y.get("y").unwrap().iter_f64().eq((0..12 * 64).map(|at| f64::from(at / 64 + 1) * length as f64)));
}

async fn a_long_chain_takes_turns_in_two_buffers(backend: Backend) {
    let server = Server::start(backend, "");
    let builder = GraphBuilder::default();
    (0..300).fold(builder.input("x", F32, [1000]), |x, _| x.softmax(0)).output("y");
    builder.no_fuse(true);
    let inspection = server.client().await.build_graph(&builder).unwrap().inspect().await.unwrap();
    assert_eq!((inspection.running.nodes.len(), inspection.running.scratch_bytes), (300, 8000));
}

async fn a_profile_times_every_step_and_changes_no_state(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (builder, state) = (GraphBuilder::default(), gpu.upload(&counting(64, 0)).unwrap());
    let total = builder.bound("total", &state);
    total.assign(total + builder.input("x", F32, [64, 64]).matmul(total).cos());
    let graph = gpu.build_graph(&builder).unwrap();
    assert!(graph.inspect().await.unwrap().running.nodes.iter().all(|node| node.time.is_none()));
    let profile = graph.inspect().profile(true).await.unwrap();
    assert_eq!(
        profile.running.nodes.iter().filter(|node| node.time.is_some_and(|time| !time.is_zero())).count(),
        2
    );
    assert_eq!((profile.written[0].op.as_str(), state.download().await.unwrap()), ("State", counting(64, 0)));
    drop((graph, builder, state));
    server.assert_unharmed().await;
}

async fn the_command_writes_every_format(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    desk.write("layer.json", include_str!("../../examples/layer.json").replace("linear", r#"<b>\"\u001b"#));
    let inspect = |flags: &str| {
        desk.run(&format!("graph inspect layer.json --dim batch=64 --dim in=32 --dim out=48 {flags}"))
            .expect(0, "")
            .stdout
    };

    let table = inspect("--profile");
    assert!(
        table.contains("64×48 f32")
            && table.contains(r#"<b>"\u{1b}, y"#)
            && table.contains("time")
            && !table.contains('\x1b'),
        "{table}"
    );
    let report: Json = serde_json::from_str(&inspect("--format json --no-fuse")).unwrap();
    assert_eq!(
        (&report["written"][4]["shape"], &report["running"].as_array().unwrap().last().unwrap()["origins"]),
        (&vec![64, 48].into(), &vec!["y"].into())
    );
    assert!(inspect("--format dot").contains("w3 -> w4"));
    let picture = inspect("--format svg");
    assert!(
        picture.contains("<svg") && picture.contains("&lt;b&gt;&quot;") && !picture.contains("<b>"),
        "{picture}"
    );
    desk.run("graph inspect layer.json --dim rows=3").expect(2, r#"it has "batch", "in", "out""#);
}

async fn ordering_edges_hold_for_all_of_a_split_and_of_a_long_max(backend: Backend) {
    let server = Server::start(backend, "");
    let mut definition = GraphDef::default()
        .input("x", F32, [6])
        .node(NodeDef::new("first", "Neg", ["x"]))
        .node(NodeDef::new("second", "Abs", ["x"]))
        .node(NodeDef::new("split", "Split", ["x"]).outputs(["a", "b", "c"]).after("first").after("second"))
        .node(NodeDef::new("middle", "Exp", ["x"]).after("split"))
        .node(NodeDef::new("largest", "Max", ["x", "first", "second", "x"]).after("middle"))
        .node(NodeDef::new("joined", "Concat", ["x", "x"]).with("axis", 0).after("largest").after("first"));
    definition.outputs = ["a", "b", "c", "largest", "joined"].map(String::from).into();
    let graph = server.client().await.build_graph(&definition).unwrap();
    let inspection = graph.inspect().await.unwrap();
    for part in ["a", "b", "c"] {
        for (later, earlier) in [(part, "first"), (part, "second"), ("middle", part)] {
            assert!(waits_for(&inspection, later, earlier), "{later} after {earlier}");
        }
    }
    assert!(waits_for(&inspection, "largest", "middle") && waits_for(&inspection, "joined", "largest"));
    let outputs = graph.launch().input("x", counting(6, 0)).await.unwrap();
    assert_eq!(outputs.get("b").unwrap(), &counting(2, 2));
    assert_eq!(outputs.get("largest").unwrap(), &counting(6, 0));
}

/// Every copy that the `Concat` makes repeats its long name in an inspection.
fn long_concat(inputs: usize) -> GraphDef {
    let name = "n".repeat(256);
    let concat = NodeDef::new(&name, "Concat", vec!["x"; inputs]).with("axis", 0);
    GraphDef::default().input("x", F32, [1]).node(concat).output(name)
}

#[tokio::test]
async fn an_inspection_that_no_message_could_hold_is_refused_and_harms_nobody() {
    let server = Server::start(Backend::Cpu, "");
    let bystander = server.client().await.upload(&counting(4, 0)).unwrap();
    let graph = server.client().await.build_graph(&long_concat(520_000)).unwrap();
    assert_refused(graph.inspect().await.map(drop), Reason::LimitExceeded, "--max-message");
    assert_eq!(bystander.download().await.unwrap(), counting(4, 0));
    assert_eq!(server.device().await.restarts, 0);
}

#[tokio::test]
async fn a_graph_of_too_many_steps_is_refused_before_it_is_planned() {
    let server = Server::start(Backend::Cpu, "--max-nodes 100");
    let gpu = server.client().await;
    let launch = |inputs| gpu.build_graph(&long_concat(inputs)).unwrap().launch().input("x", counting(1, 0));
    launch(400).await.unwrap();
    assert_refused(launch(401).await, Reason::LimitExceeded, "401 steps");
}

async fn inspected(server: &Server, definition: &GraphDef) -> Inspection {
    server.client().await.build_graph(definition).unwrap().inspect().await.unwrap()
}

#[tokio::test]
async fn a_picture_is_drawn_or_refused_before_it_is_laid_out() {
    let server = Server::start(Backend::Cpu, "");
    let start = || GraphDef::default().input("0", F32, [4]);
    let chain = |length: usize| {
        let link =
            |number: usize| NodeDef::new(number.to_string(), "Add", [(number - 1).to_string(), "0".into()]);
        (1..=length).map(link).fold(start(), GraphDef::node).output(length.to_string())
    };
    let branch = |graph: GraphDef, name: String| graph.node(NodeDef::new(&name, "Relu", ["0"])).output(name);
    let branches = (1..=200).map(|number| number.to_string()).fold(start(), branch);
    for (definition, label) in [(chain(8), ">8<"), (chain(40), ">40<"), (branches, ">200<")] {
        assert!(
            telegpu_reports::inspection::svg(&inspected(&server, &definition).await).unwrap().contains(label)
        );
    }
    assert_refused(
        telegpu_reports::inspection::svg(&inspected(&server, &chain(280)).await),
        Reason::LimitExceeded,
        "--format dot",
    );
}

#[tokio::test]
async fn names_stay_text_in_every_view() {
    let server = Server::start(Backend::Cpu, "");
    let forbidden = ['\0', '\u{8}', '\u{b}', '\u{1b}', '\u{9b}', '\u{fffe}', '\u{ffff}'];
    let mut definition = GraphDef::default().input("x", F32, [4]);
    for name in forbidden.iter().map(|character| format!("a{character}")).chain([r#""]; &lt; \"#.to_owned()])
    {
        definition = definition.node(NodeDef::new(&name, "Relu", ["x"])).output(name);
    }
    let inspection = inspected(&server, &definition).await;

    let picture = telegpu_reports::inspection::svg(&inspection).unwrap();
    assert!(!picture.contains(forbidden), "{picture:?}");
    assert!(picture.contains(r">a\u{ffff}<") && picture.contains(r">&quot;]; &amp;lt; \<"), "{picture}");
    let dot = telegpu_reports::inspection::dot(&inspection);
    assert!(!dot.contains(forbidden) && dot.contains(r#"label="\"]; &amp;lt; \\\n"#), "{dot}");
    assert!(
        !telegpu_reports::inspection::table(&inspection)
            .contains(|character: char| character.is_control() && character != '\n')
    );
}
