//! Attention that a graph spells out gives what its operations would, whether or not the planner fuses it.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::*;
use telegpu_client::{Client, GraphBuilder, HostTensor, Value};
use telegpu_reference::{Array, narrowed};

use crate::support::{Backend, Server, filled, on_both_backends, tensor};
use crate::transformer_parts::step_of;

on_both_backends!(
    every_spelling_agrees_with_f64,
    a_scale_that_is_an_input_is_applied_to_the_scores,
    a_query_that_sees_no_key_gives_nan,
    infinities_and_nan_in_a_key_act_as_in_numpy,
    weights_that_are_read_elsewhere_are_still_computed,
    queries_that_are_overwritten_meanwhile_keep_their_old_values,
    large_scores_in_f32_are_never_all_stored,
);

/// Returns the output `y`, and whether the kernel for attention computed it.
async fn run(gpu: &Client, builder: &GraphBuilder) -> (HostTensor, bool) {
    let graph = gpu.build_graph(builder).unwrap();
    let y = graph.launch().await.unwrap().get("y").unwrap().clone();
    let nodes = graph.inspect().await.unwrap().running.nodes;
    (y, nodes.iter().any(|node| node.kernel.starts_with("attention_")))
}

fn bind<'g>(gpu: &Client, builder: &'g GraphBuilder, name: &str, values: HostTensor) -> Value<'g> {
    builder.bound(name, &gpu.upload(&values).unwrap())
}

fn softmax(scores: &Array) -> Array {
    let mut weights = scores.map(f64::exp);
    for row in weights.values.chunks_mut(*scores.shape.last().unwrap() as usize) {
        let total: f64 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight /= total);
    }
    weights
}

async fn every_spelling_agrees_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(5);
    for case in 0..48 {
        let dtype = [F16, BF16][case % 2];
        let batch = *[&[][..], &[3], &[2, 3]].choose(random).unwrap();
        let [queries, keys] = [(); 2].map(|()| *[2, 9, 70].choose(random).unwrap());
        let q = Array::uniform(random, dtype, &[batch, &[queries, 16]].concat());
        let [k, v] = [(); 2].map(|()| {
            let own_batch = narrowed(random, batch);
            Array::uniform(random, dtype, &[&own_batch[..], &[keys, 16]].concat())
        });
        let builder = GraphBuilder::default();
        let input = |name, array: &Array, dtype| bind(gpu, &builder, name, array.tensor(dtype));
        let number = |value| builder.scalar(dtype, value);

        let product = if random.random() {
            input("q", &q, dtype).matmul(input("k", &k.transposed(true), dtype))
        } else {
            builder.op("Gemm", [input("q", &q, dtype), input("k", &k, dtype)]).with("trans_b", true)
        };
        let (scaled, scale) = match case / 2 % 4 {
            0 => (product, 1.0),
            // A scale that is an input is known only at the launch.
            1 if random.random() => (product / input("scale", &Array::from_fn(&[1], |_| 4.0), dtype), 0.25),
            2 if random.random() => (input("scale", &Array::from_fn(&[], |_| -0.5), dtype) * product, -0.5),
            1 => (product / number(4.0), 0.25),
            2 => (number(-0.5) * product, -0.5),
            _ => (product * number(0.5), 0.5),
        };
        let is_seen = Array::from_fn(&[queries, keys], |at| f64::from(at[1] <= at[0]));
        let hidden = || number(f64::NEG_INFINITY);
        let (masked, added) = match case / 8 % 4 {
            0 => (scaled, is_seen.map(|_| 0.0)),
            1 => (input("mask", &is_seen.map(f64::ln), dtype) + scaled, is_seen.map(f64::ln)),
            2 => (input("mask", &is_seen, Bool).select(scaled, hidden()), is_seen.map(f64::ln)),
            _ => (
                input("mask", &is_seen.map(|x| 1.0 - x), Bool).select(hidden(), scaled),
                is_seen.map(f64::ln),
            ),
        };
        let weights = if random.random() {
            masked.softmax(-1)
        } else {
            let powers = (masked - masked.reduce_max(&[-1])).exp();
            powers / powers.reduce_sum(&[-1])
        };
        weights.matmul(input("v", &v, dtype)).output("y");

        let (y, is_fused) = run(gpu, &builder).await;
        assert_eq!(is_fused, backend == Backend::Cuda, "case {case}");
        let scores = q.matmul(&k.transposed(true)).zip(&added, |score, added| scale * score + added);
        let expected = softmax(&scores).matmul(&v);
        // Separate operations round the scores to 16 bits.
        let steps = if is_fused { 1.0 } else { 4.0 };
        expected.assert_near(&y, &expected.map(|_| steps * step_of(dtype)), &format!("case {case}"));
    }
}

/// Q times the scale would overflow, and the scores times the scale do not.
async fn a_scale_that_is_an_input_is_applied_to_the_scores(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    // Only a GPU fuses small attention.
    let (dtype, queries, keys, large) = match backend {
        Backend::Cuda => (F16, 3, 64, 2_f64.powi(12)),
        Backend::Cpu => (F32, 8200, 8192, 2_f64.powi(70)),
    };
    for scale in [large, 0.0, -large].into_iter().take(if backend == Backend::Cuda { 3 } else { 1 }) {
        let builder = GraphBuilder::default();
        let is_first = Array::from_fn(&[keys, 8], |at| f64::from(at == [0, 0]));
        let q = bind(gpu, &builder, "q", filled(dtype, &[queries, 8], large));
        let k = bind(gpu, &builder, "k", is_first.map(|first| first / large / large).tensor(dtype));
        let scores = q.matmul(k.transpose(&[1, 0])) * bind(gpu, &builder, "scale", filled(dtype, &[], scale));
        scores.softmax(-1).matmul(bind(gpu, &builder, "v", is_first.tensor(dtype))).output("y");
        let (y, is_fused) = run(gpu, &builder).await;
        assert_eq!(is_fused, backend == Backend::Cuda);
        let weight = (scale / large).exp();
        let ratio = y.to_f64_vec()[0] * (weight + (keys - 1) as f64) / weight;
        assert!((ratio - 1.0).abs() < 2e-3, "{ratio} for a scale of {scale}");
    }
}

async fn a_query_that_sees_no_key_gives_nan(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for keys in [4, 2048] {
        let builder = GraphBuilder::default();
        let q = bind(gpu, &builder, "q", filled(F16, &[2, 8], 1.0));
        let k = bind(gpu, &builder, "k", filled(F16, &[keys, 8], 2.0));
        let is_seen = bind(gpu, &builder, "mask", tensor(Bool, &[2, 1], &[1.0, 0.0]));
        let scores = is_seen.select(q.matmul(k.transpose(&[1, 0])), builder.scalar(F16, f64::NEG_INFINITY));
        scores.softmax(-1).matmul(k).output("y");
        let (y, is_fused) = run(gpu, &builder).await;
        assert_eq!(is_fused, backend == Backend::Cuda);
        assert_eq!(format!("{:?}", Vec::from_iter(y.iter_f64().step_by(8))), "[2.0, NaN]");
    }
}

async fn infinities_and_nan_in_a_key_act_as_in_numpy(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let hidden = f64::NEG_INFINITY;
    for (element, added, expected) in
        [(hidden, 0.0, "3.0"), (f64::INFINITY, 0.0, "NaN"), (f64::NAN, hidden, "NaN")]
    {
        let builder = GraphBuilder::default();
        let q = bind(gpu, &builder, "q", filled(F16, &[1, 8], 1.0));
        let k = Array::from_fn(&[8, 2], |at| if at == [0, 0] { element } else { 1.0 });
        let scores = q.matmul(bind(gpu, &builder, "k", k.tensor(F16)))
            + builder.constant(tensor(F16, &[2], &[added, 0.0]));
        scores.softmax(-1).matmul(bind(gpu, &builder, "v", filled(F16, &[2, 8], 3.0))).output("y");
        let (y, is_fused) = run(gpu, &builder).await;
        assert_eq!(is_fused, backend == Backend::Cuda);
        assert_eq!(format!("{:?}", y.to_f64_vec()[0]), expected, "{element} with {added} added");
    }
}

async fn weights_that_are_read_elsewhere_are_still_computed(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for (is_its_own_operand, expected) in [(false, 2.125), (true, 0.125)] {
        let builder = GraphBuilder::default();
        let x = bind(gpu, &builder, "x", filled(F16, &[8, 8], 2.0));
        let weights = x.matmul(x).softmax(-1);
        if is_its_own_operand { weights.matmul(weights) } else { weights.matmul(x) + weights }.output("y");
        assert_eq!(run(gpu, &builder).await, (filled(F16, &[8, 8], expected), false));
    }
}

async fn queries_that_are_overwritten_meanwhile_keep_their_old_values(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let builder = GraphBuilder::default();
    let q = bind(gpu, &builder, "q", filled(F16, &[8, 8], 0.0));
    let k = bind(gpu, &builder, "k", Array::from_fn(&[8, 8], |at| at[1] as f64).tensor(F16));
    let weights = q.matmul(k).softmax(-1);
    let new_q = q.assign(k).after(weights);
    weights.matmul(new_q.transpose(&[1, 0])).output("y");
    // With the old queries, all keys have the same weight, and each result is the mean of 0 to 7.
    assert_eq!(run(gpu, &builder).await.0, filled(F16, &[8, 8], 3.5));
}

async fn large_scores_in_f32_are_never_all_stored(backend: Backend) {
    const POSITIONS: u64 = 1 << 16;
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for is_spelled_out in [false, true] {
        let builder = GraphBuilder::default();
        let x = builder.input("x", F32, [1, 1, POSITIONS, 4]);
        let spelled_out = x.matmul(x.transpose(&[0, 1, 3, 2])).softmax(-1).matmul(x);
        if is_spelled_out { spelled_out } else { x.attention(x, x) }.output("y");
        let running = gpu.build_graph(&builder).unwrap().inspect().await.unwrap().running;
        // All scores would take 16 GiB.
        assert!(running.scratch_bytes < 1 << 30, "{}", running.scratch_bytes);
    }
}
