//! Seeded mutations of valid requests and graphs. A panic in a check would fail these.

use prost::Message;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value as Json, json};
use telegpu_client::{DType, GraphDef, Reason, TensorSpec};
use telegpu_compiler::Library;
use telegpu_compiler::ir::Plan;
use telegpu_graph::Graph;
use telegpu_proto::command::Command;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{self, GemmRequest};

use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{Backend, Server, adder, counting, filled, sample};

fn seeds() -> Vec<Kind> {
    let matrix = || raw::inline(&filled(DType::F32, &[2, 2], 1.0));
    let layer = GraphDef::from_json(include_bytes!("../../../examples/layer.json")).unwrap();
    vec![
        raw::create(3, &counting(3, 0)),
        raw::read(1),
        raw::add_one(1, 2, 3),
        raw::create_graph(4, &layer),
        raw::create_graph(5, &adder()),
        Kind::Gemm(GemmRequest {
            a: matrix(),
            b: matrix(),
            c: raw::resident(1),
            output_handle: 2,
            ..Default::default()
        }),
        Kind::InspectGraph(v1::InspectGraphRequest {
            handle: ADDER,
            dims: [("n".into(), 3)].into(),
            ..Default::default()
        }),
    ]
}

/// Commands that protobuf still accepts after a few of their bytes were changed.
fn mutants(count: u64) -> impl Iterator<Item = Option<Kind>> {
    let seeds = Vec::from_iter(
        seeds()
            .into_iter()
            .map(|kind| v1::Command { sequence: 0, kind: Some(kind), ..Default::default() }.encode_to_vec()),
    );
    (0..count).filter_map(move |seed| {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut bytes = seeds.choose(random)?.clone();
        for _ in 0..random.random_range(1..4) {
            let (at, other) = (random.random_range(0..bytes.len()), random.random());
            bytes[at] =
                *[0, 1, 2, 0x7f, 0xff, bytes[at] ^ 1, bytes[at].wrapping_add(8), other].choose(random)?;
        }
        v1::Command::decode(&bytes[..]).ok().map(|command| command.kind)
    })
}

#[test]
fn mutated_requests_decode_or_are_refused() {
    let outcomes = Vec::from_iter(mutants(50_000).map(|kind| Command::decode(kind).is_ok()));
    assert!(
        [true, false].iter().all(|outcome| outcomes.iter().filter(|&found| found == outcome).count() > 1000)
    );
}

#[tokio::test]
async fn mutated_commands_each_get_an_answer_and_harm_nobody() {
    let server = Server::start(Backend::Cpu, "--device-memory 64MiB");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let is_quick = |kind: &Kind| {
        !matches!(
            kind,
            Kind::BeginUpload(_)
                | Kind::BeginDownload(_)
                | Kind::LaunchGraph(v1::LaunchGraphRequest { repeat_count: 1000.., .. })
        )
    };
    for kind in mutants(3000).flatten().filter(is_quick) {
        // A mutant may have freed or spoilt these.
        stream.send(raw::create_graph(ADDER, &adder()));
        stream.send(raw::create(1, &counting(2, 0)));
        stream.send(kind.clone());
        let [.., reply] = stream.collect::<3>().await;
        assert!(
            reply.as_ref().err().is_none_or(|error| error.reason() != Reason::Internal),
            "{kind:?} gave {reply:?}"
        );
    }
    lease.close().await;
    server.assert_unharmed().await;
}

#[test]
fn random_graphs_with_extreme_attributes_are_planned_or_refused() {
    let operations = "Gemm MatMul Add Pow Where Cast Clip Gelu ReduceSum ReduceMax ArgMax CumSum Softmax LayerNormalization RMSNormalization \
                      Attention PackedAttention Gather Reshape Transpose Slice Concat Split Expand Squeeze Unsqueeze Shape Range ConstantOfShape Constant Assign";
    let (operations, attributes) = (
        Vec::from_iter(operations.split_whitespace()),
        ["axis", "axes", "perm", "keepdims", "to", "start", "end", "num_outputs", "value", "alpha"],
    );
    let numbers = [0, 1, 1, -1, 2, 3, -3, 1 << 31, 1 << 62, i64::MAX, i64::MIN];
    let mut planned = 0;
    let seeds = sample(Backend::Cpu, 40_000);
    for seed in 0..seeds {
        let random = &mut StdRng::seed_from_u64(seed);
        let list = |random: &mut StdRng| {
            json!(Vec::from_iter((0..random.random_range(0..4)).map(|_| *numbers.choose(random).unwrap())))
        };
        let value = |random: &mut StdRng| {
            [json!(numbers.choose(random)), json!(numbers.choose(random)), list(random), json!("i64")]
                .choose(random)
                .cloned()
        };
        let mut nodes = Vec::from_iter(
            ["p", "q"]
                .map(|name| json!({"name": name, "op": "Constant", "dtype": "i64", "value": list(random)})),
        );
        let mut names = vec!["x", "x", "x", "p", "q"];
        for name in ["a", "b"].into_iter().take(random.random_range(1..3)) {
            let inputs =
                Vec::from_iter((0..random.random_range(1..4)).map(|_| *names.choose(random).unwrap()));
            let mut node = json!({"name": name, "op": operations.choose(random), "inputs": inputs});
            if random.random_bool(0.4) {
                node[attributes.choose(random).unwrap()] = value(random).unwrap_or(Json::Null);
            }
            nodes.push(node);
            names.push(name);
        }
        let shape = Vec::from_iter(
            (0..random.random_range(0..5))
                .map(|_| *[0_u64, 1, 2, 2, 3, 1 << 20, 1 << 40].choose(random).unwrap()),
        );
        let file = json!({"version": 1, "inputs": [{"name": "x", "dtype": "f32", "shape": shape}], "nodes": nodes, "outputs": [names.last()]});
        let plan = || {
            Plan::new(
                &Graph::check(&GraphDef::from_json(file.to_string().as_bytes())?)?,
                &[TensorSpec::new(DType::F32, shape.clone())?.into()],
                &[false],
                Library::COMPLETE,
            )
        };
        planned += usize::from(
            std::panic::catch_unwind(plan).unwrap_or_else(|_| panic!("seed {seed}: {file}")).is_ok(),
        );
    }
    assert!((seeds / 40..seeds - seeds / 40).contains(&(planned as u64)), "{planned}");
}
