//! `TopK` against a stable sort, at sizes that take each of its ways.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{Client, GraphBuilder, GraphDef, HostTensor, NodeDef, Reason};
use telegpu_reference::{Array, RawDefinition};

use crate::support::{Backend, Server, assert_refused, on_both_backends, tensor};

on_both_backends!(
    the_first_elements_are_those_of_a_stable_sort,
    nan_is_the_largest_value_and_the_ends_of_a_range_keep_their_order,
    k_may_come_with_each_launch_and_is_checked,
);

/// Each has a shape, an axis and k. They are counted, cut into blocks once and often, and sent through the network.
pub const CASES: [(&[u64], usize, u64); 10] = [
    (&[1], 0, 1),
    (&[3, 7], 1, 7),
    (&[5, 64], 1, 2),
    (&[2, 5003], 1, 1),
    (&[2, 20_011], 1, 50),
    (&[2, 301, 3], 1, 5),
    (&[100, 2, 2], 0, 100),
    (&[2, 2500], 1, 2500),
    (&[2, 4096], 1, 600),
    (&[1, 70_001], 1, 200),
];

pub fn definition(dtype: DType, shape: &[u64], axis: usize, k: u64, largest: bool) -> GraphDef {
    let top = NodeDef::new("top", "TopK", ["x"]).outputs(["values", "positions"]);
    let top = top.with("k", k as i64).with("axis", axis as i64).with("largest", largest);
    GraphDef::default()
        .input("x", dtype, shape.iter().copied())
        .node(top)
        .output("values")
        .output("positions")
}

async fn check(gpu: &Client, x: &Array, dtype: DType, axis: usize, k: u64, largest: bool) {
    let first = |line: &[f64]| {
        let mut positions = Vec::from_iter(0..line.len());
        let key = |&position: &usize| (line[position].is_nan(), line[position].max(f64::NEG_INFINITY));
        positions.sort_by(|a, b| {
            if largest { key(b).partial_cmp(&key(a)) } else { key(a).partial_cmp(&key(b)) }.unwrap()
        });
        positions.into_iter().take(k as usize)
    };
    let positions = x.by_line(axis, &|line| first(line).map(|position| position as f64).collect());
    let values = x.by_line(axis, &|line| first(line).map(|position| line[position]).collect());
    let graph = gpu.build_graph(&definition(dtype, &x.shape, axis, k, largest)).unwrap();
    let results = graph.launch().input("x", x.tensor(dtype)).await.unwrap();
    let case = format!("{dtype} {:?}, k {k}, largest {largest}", x.shape);
    positions.assert_equals(results.get("positions").unwrap(), &case);
    assert_eq!(
        format!("{:?}", results.get("values").unwrap().to_f64_vec()),
        format!("{:?}", values.values),
        "{case}"
    );
}

async fn the_first_elements_are_those_of_a_stable_sort(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let mut random = StdRng::seed_from_u64(1);
    for (number, (shape, axis, k)) in CASES.into_iter().enumerate() {
        let float = DType::FLOATS[number % 4];
        check(gpu, &Array::uniform(&mut random, float, shape), float, axis, k, number % 2 == 0).await;
        let integer = [I8, I32, I64][number % 3];
        check(gpu, &Array::small_integers(&mut random, shape), integer, axis, k, number % 2 == 1).await;
    }
}

async fn nan_is_the_largest_value_and_the_ends_of_a_range_keep_their_order(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let mut random = StdRng::seed_from_u64(2);
    let floats = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];
    for (length, k) in [(9, 9), (999, 20), (2100, 2100)] {
        for (dtype, ends) in [(F32, &floats[..]), (I8, &[-128.0, 127.0, -127.0])] {
            // Each line is nearly all of one value, so that the first elements must be found among its ties.
            let x = Array::from_fn(&[ends.len() as u64, length], |index| {
                if random.random_bool(0.98) {
                    ends[index[0] as usize]
                } else {
                    *ends.choose(&mut random).unwrap()
                }
            });
            check(gpu, &x, dtype, 1, k, true).await;
            check(gpu, &x, dtype, 1, k, false).await;
        }
    }
}

async fn k_may_come_with_each_launch_and_is_checked(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let builder = GraphBuilder::default();
    let x = builder.input("x", F32, ["n"]);
    let [_, positions] = builder.op("TopK", [x * x, builder.input("k", I64, [1])]).results();
    positions.output("positions");
    let graph = gpu.build_graph(&builder).unwrap();
    let x = tensor(F32, &[3], &[1.0, -3.0, 2.0]);
    let top = async |k: i64| {
        let results = graph.launch().input("x", &x).input("k", HostTensor::new([1], [k]).unwrap()).await?;
        Ok(results.get("positions")?.to_f64_vec())
    };
    assert_eq!(top(2).await, Ok(vec![1.0, 2.0]));
    assert_eq!(top(0).await, Ok(Vec::new()));
    assert_refused(top(4).await, Reason::ShapeMismatch, "ask for 0 to 3");
    assert_refused(top(-1).await, Reason::ShapeMismatch, "k is -1");

    let unnamed =
        GraphDef::default().input("x", F32, [3]).node(NodeDef::new("top", "TopK", ["x"]).with("k", 1));
    assert_refused(
        gpu.build_graph(&unnamed.output("top")).map(drop),
        Reason::InvalidGraph,
        "each of its 2 results",
    );
}
