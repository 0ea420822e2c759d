//! Attention within sequences that are packed without padding.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use telegpu_client::DType::*;
use telegpu_client::{Client, DType, Graph, GraphBuilder, HostTensor, Reason};
use telegpu_reference::Array;

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends};
use crate::transformer_parts::{attention, run, step_of, with_merged_heads};

on_both_backends!(
    each_sequence_agrees_with_f64,
    a_window_hides_the_keys_that_are_further_away,
    one_plan_serves_all_lengths,
    a_sequence_with_nan_spoils_no_other,
    wrong_lengths_fail_the_launch,
    scratch_grows_with_the_positions_and_not_with_their_square,
);

/// Computes each sequence by itself. The positions behind the last one are zero.
fn one_by_one([q, k, v]: [&Array; 3], lengths: &[i32], is_causal: bool) -> Array {
    within_window([q, k, v], lengths, is_causal, u64::MAX)
}

fn within_window([q, k, v]: [&Array; 3], lengths: &[i32], is_causal: bool, window: u64) -> Array {
    let mut start = 0;
    let mut results = Vec::new();
    for length in lengths.iter().map(|&length| length as u64).filter(|&length| length > 0) {
        let [q, k, v] = [q, k, v].map(|all| {
            let shape = [all.shape[0], all.shape[1], length, all.shape[3]];
            Array::from_fn(&shape, |at| all.at(&[at[0], at[1], start + at[2], at[3]]))
        });
        let addend = |at: &[u64]| if at[0].abs_diff(at[1]) <= window { 0.0 } else { f64::NEG_INFINITY };
        let mask = Array::from_fn(&[length, length], addend);
        results.push((start..start + length, attention(&q, &k, &v, &mask, is_causal)));
        start += length;
    }
    Array::from_fn(&q.shape, |at| {
        let own = results.iter().find(|(positions, _)| positions.contains(&at[2]));
        own.map_or(0.0, |(positions, result)| result.at(&[at[0], at[1], at[2] - positions.start, at[3]]))
    })
}

fn vector(lengths: &[i32]) -> HostTensor {
    HostTensor::new([lengths.len() as u64], lengths).unwrap()
}

/// The graph takes one tensor for Q, K and V.
fn self_attention(gpu: &Client, dtype: DType, positions: u64, max_length: i64) -> Graph {
    let builder = GraphBuilder::default();
    let x = builder.input("x", dtype, [1, 2, positions, 8]);
    x.packed_attention(x, x, builder.input("lengths", I32, ["sequences"]), max_length).output("y");
    gpu.build_graph(&builder).unwrap()
}

async fn each_sequence_agrees_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(3);
    // Each has the lengths, the number of positions, and the most that a length may be.
    let packings: [(&[i32], u64, i64); 7] = [
        (&[1], 1, 1),
        (&[64, 64, 64], 192, 64),
        (&[0, 130, 0, 0, 1, 63, 65, 0], 400, 1000),
        (&[40, 3, 40, 39, 0, 17, 40, 40], 230, 40),
        (&[0, 0], 70, 5),
        (&[3; 45], 136, 3),
        (&[70, 70, 2, 70, 69], 281, 70),
    ];
    let kinds = [(F16, 64, false), (BF16, 24, true), (F32, 5, false), (F32, 8, true)];
    for (case, (lengths, positions, max_length)) in packings.into_iter().enumerate() {
        for (dtype, width, is_causal) in kinds {
            let batch = 1 + u64::from(case % 3 == 0);
            let q = Array::uniform(random, dtype, &[batch, 4, positions, width]).map(|value| 8.0 * value);
            let [k, v] = [(); 2].map(|()| Array::uniform(random, dtype, &[batch, 2, positions, width]));
            let layout = |array: &Array| if case % 2 == 0 { with_merged_heads(array) } else { array.clone() };
            let mut inputs = Vec::from([&q, &k, &v].map(|operand| layout(operand).tensor(dtype)));
            inputs.push(vector(lengths));
            let attributes = [
                ("is_causal", is_causal.into()),
                ("max_length", max_length),
                ("q_num_heads", 4),
                ("kv_num_heads", 2),
            ];
            let (result, kernels) = run(gpu, "PackedAttention", &attributes, &inputs).await;
            let case = format!("{lengths:?} in {dtype}, causal: {is_causal}, on {kernels}");
            assert_eq!(kernels.contains("attention_"), backend == Backend::Cuda && dtype != F32, "{case}");
            let expected = layout(&one_by_one([&q, &k, &v], lengths, is_causal));
            expected.assert_near(&result, &expected.map(|_| step_of(dtype).max(5e-6)), &case);
        }
    }
}

async fn a_window_hides_the_keys_that_are_further_away(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(5);
    let lengths = [150, 0, 3, 41, 90];
    for window in [0, 1, 40, 148, 149] {
        for (dtype, is_causal) in [(F16, false), (F32, false), (F32, true)] {
            let q = Array::uniform(random, dtype, &[1, 4, 300, 8]).map(|value| 8.0 * value);
            let [k, v] = [(); 2].map(|()| Array::uniform(random, dtype, &[1, 2, 300, 8]));
            let mut inputs = Vec::from([&q, &k, &v].map(|operand| operand.tensor(dtype)));
            inputs.push(vector(&lengths));
            let attributes = [("is_causal", is_causal.into()), ("window", window), ("max_length", 150)];
            let (result, _) = run(gpu, "PackedAttention", &attributes, &inputs).await;
            let expected = within_window([&q, &k, &v], &lengths, is_causal, window as u64);
            let case = format!("a window of {window} in {dtype}, causal: {is_causal}");
            expected.assert_near(&result, &expected.map(|_| step_of(dtype).max(5e-6)), &case);
        }
    }
}

async fn one_plan_serves_all_lengths(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let x = Array::uniform(&mut SmallRng::seed_from_u64(4), F16, &[1, 2, 150, 8]);
    let graph = self_attention(gpu, F16, 150, 45);
    let before = server.cache().await;
    for lengths in [[45, 45, 45, 15], [1, 0, 0, 0], [7, 45, 2, 30]] {
        let y = graph.launch().input("x", x.tensor(F16)).input("lengths", vector(&lengths)).await.unwrap();
        let expected = one_by_one([&x; 3], &lengths, false);
        expected.assert_near(y.get("y").unwrap(), &expected.map(|_| step_of(F16)), &format!("{lengths:?}"));
    }
    assert_eq!(server.cache().await.misses - before.misses, 1);
}

async fn a_sequence_with_nan_spoils_no_other(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for dtype in [F16, F32] {
        // The position 4 is in the second sequence, and 8 is behind the last one.
        let x = Array::from_fn(&[1, 2, 9, 8], |at| match at[2] {
            4 => f64::NAN,
            8 => f64::INFINITY,
            _ => 2.0,
        });
        let launch = self_attention(gpu, dtype, 9, 3).launch().input("x", x.tensor(dtype));
        let y = launch.input("lengths", vector(&[3, 2, 3])).await.unwrap();
        let rows = Vec::from_iter(y.get("y").unwrap().iter_f64().step_by(8).take(9));
        assert_eq!(format!("{rows:?}"), "[2.0, 2.0, 2.0, NaN, NaN, 2.0, 2.0, 2.0, 0.0]", "{dtype}");
    }
}

async fn wrong_lengths_fail_the_launch(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for dtype in [F16, F32] {
        let graph = self_attention(gpu, dtype, 200, 50);
        let launch = |lengths: &[i32]| {
            graph.launch().input("x", filled(dtype, &[1, 2, 200, 8], 1.0)).input("lengths", vector(lengths))
        };
        let refusals: [(&[i32], &str); 4] = [
            (&[3, -1], "the length -1; each must be from 0 to 50"),
            (&[51], "the length 51"),
            (&[i32::MAX; 2], "the length 2147483647"),
            (&[50; 5], "add up to 250, and there are 200 positions"),
        ];
        for (lengths, words) in refusals {
            assert_refused(launch(lengths).await, Reason::IndexOutOfRange, words);
        }
        assert_refused(launch(&[]).await, Reason::ShapeMismatch, "at least one element");
        assert_eq!(
            launch(&[50; 4]).await.unwrap().get("y").unwrap().iter_f64().map(f64::round).sum::<f64>(),
            3200.0
        );
    }
    server.assert_computes().await;
}

async fn scratch_grows_with_the_positions_and_not_with_their_square(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let scratch_bytes = async |positions| {
        let inspection = self_attention(gpu, F32, positions, 64).inspect().input("lengths", vector(&[1; 9]));
        inspection.await.unwrap().running.scratch_bytes
    };
    assert!(scratch_bytes(8000).await < 10 * scratch_bytes(1000).await);
}
