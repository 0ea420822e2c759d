//! Attention, normalisation and GELU at the sizes of real models.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::*;
use telegpu_client::{Client, DType, GraphBuilder, GraphDef, HostTensor, NodeDef, Reason};
use telegpu_reference::{Array, RawDefinition, narrowed};

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends};

on_both_backends!(
    attention_agrees_with_f64,
    few_queries_on_many_keys_agree_with_f64,
    attention_has_its_scores_and_its_mask_in_f32,
    repeated_heads_and_a_transposed_result_agree_with_f64,
    an_infinite_key_gives_nan,
    a_scale_that_the_scores_cannot_hold_is_refused,
    a_mask_may_repeat_the_operands,
    rows_are_normalised_at_every_length,
    gelu_is_the_erf_form
);

/// The result of one node, and the kernels that ran it.
pub async fn run(
    gpu: &Client,
    op: &str,
    attributes: &[(&str, i64)],
    inputs: &[HostTensor],
) -> (HostTensor, String) {
    let names = Vec::from_iter((0..inputs.len()).map(|index| format!("x{index}")));
    let node =
        attributes.iter().fold(NodeDef::new("y", op, &names), |node, &(name, value)| node.with(name, value));
    let declared = names.iter().zip(inputs).fold(GraphDef::default(), |graph, (name, input)| {
        graph.input(name, input.dtype(), input.shape().to_vec())
    });
    let graph = gpu.build_graph(&declared.node(node).output("y")).unwrap();
    let launch =
        names.iter().zip(inputs).fold(graph.launch(), |launch, (name, input)| launch.input(name, input));
    let result = launch.await.unwrap().get("y").unwrap().clone();
    let running = graph.inspect().await.unwrap().running;
    (result, Vec::from_iter(running.nodes.into_iter().map(|node| node.kernel)).join(" "))
}

/// The distance from 1 to the next number.
pub fn step_of(dtype: DType) -> f64 {
    match dtype {
        BF16 => 2_f64.powi(-7),
        F16 => 2_f64.powi(-10),
        _ => 2_f64.powi(-23),
    }
}

/// All as batch × heads × positions × width.
pub fn attention(q: &Array, k: &Array, v: &Array, added: &Array, is_causal: bool) -> Array {
    let (heads, keys, width) = (q.shape[1], k.shape[2], q.shape[3]);
    let [k, v] = [k, v].map(|shared| {
        let group = heads / shared.shape[1];
        Array::from_fn(&[q.shape[0], heads, keys, width], |at| {
            shared.at(&[at[0], at[1] / group, at[2], at[3]])
        })
    });
    let scores = q.matmul(&k.transposed(true));
    let mut weights = Array::from_fn(&scores.shape, |at| match is_causal && at[3] > at[2] {
        true => 0.0,
        false => (scores.at(at) / (width as f64).sqrt() + added.at(at)).exp(),
    });
    for row in weights.values.chunks_mut(keys as usize) {
        let total = row.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        row.iter_mut().for_each(|weight| *weight /= total);
    }
    weights.matmul(&v)
}

pub fn with_merged_heads(by_head: &Array) -> Array {
    let [batch, heads, positions, width] = by_head.shape[..] else { unreachable!() };
    Array::from_fn(&[batch, positions, heads * width], |at| {
        by_head.at(&[at[0], at[2] / width, at[1], at[2] % width])
    })
}

async fn attention_agrees_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let (gpu, random) = (&server.client().await, &mut SmallRng::seed_from_u64(7));
    for case in 0..72_usize {
        let dtype = [F16, BF16][case % 2];
        let width = [8, 32, 40, 64, 72, 128, 200][case / 2 % 7];
        let [queries, keys] = [(); 2].map(|()| *[1, 7, 32, 63, 64, 65, 130, 200].choose(random).unwrap());
        let [batch, key_heads, group] = [(); 3].map(|()| random.random_range(1..=2));
        let [is_causal, is_merged] = [0.3, 0.5].map(|share| random.random_bool(share));
        let heads = key_heads * group;
        // Sharp enough that a later tile of keys changes the maximum, and that one wrong key shows.
        let q = Array::uniform(random, dtype, &[batch, heads, queries, width]).map(|value| 8.0 * value);
        let [k, v] = [(); 2].map(|()| Array::uniform(random, dtype, &[batch, key_heads, keys, width]));
        let layout = |array: &Array| if is_merged { with_merged_heads(array) } else { array.clone() };
        let mut inputs = Vec::from([&q, &k, &v].map(|operand| layout(operand).tensor(dtype)));

        let mask_shape = narrowed(random, &[batch, heads, queries, keys]);
        let hidden_share = *[0.3, 0.97].choose(random).unwrap();
        let is_seen = Array::from_fn(&mask_shape, |_| f64::from(!random.random_bool(hidden_share)));
        let added = match case / 12 % 3 {
            0 => is_seen.map(|_| 0.0),
            1 => {
                inputs.push(is_seen.tensor(Bool));
                is_seen.map(f64::ln)
            }
            _ => {
                let added = Array::uniform(random, dtype, &mask_shape)
                    .zip(&is_seen, |bias, is_seen| bias + is_seen.ln());
                inputs.push(added.tensor(if case < 36 { dtype } else { F32 }));
                added
            }
        };

        let attributes = [
            ("is_causal", is_causal.into()),
            ("q_num_heads", heads as i64),
            ("kv_num_heads", key_heads as i64),
        ];
        let (result, kernels) =
            run(gpu, "Attention", &attributes[..if is_merged { 3 } else { 1 }], &inputs).await;
        let case = format!(
            "case {case}: {:?} {attributes:?} on {kernels}",
            Vec::from_iter(inputs.iter().map(HostTensor::spec))
        );
        assert_eq!(kernels.starts_with("attention_"), backend == Backend::Cuda, "{case}");
        let expected = layout(&attention(&q, &k, &v, &added, is_causal));
        expected.assert_near(&result, &expected.map(|_| step_of(dtype)), &case);
    }
}

/// A GPU splits these keys among its blocks, and takes a lone query of each head in a group together.
async fn few_queries_on_many_keys_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(11);
    let cases = [
        (F16, [2, 8, 1, 128], 2, 1500, false),
        (BF16, [1, 70, 1, 8], 1, 1024, true),
        (F16, [1, 2, 70, 40], 2, 1025, true),
        (BF16, [3, 4, 1, 16], 2, 30, false),
    ];
    for (dtype, shape @ [batch, heads, queries, width], key_heads, keys, is_merged) in cases {
        let q = Array::uniform(random, dtype, &shape).map(|value| 8.0 * value);
        let [k, v] = [(); 2].map(|()| Array::uniform(random, dtype, &[batch, key_heads, keys, width]));
        // The first head sees no key, and each other head sees only a stretch, so that whole parts are hidden.
        let is_seen = Array::from_fn(&[heads, queries, keys], |at| {
            let first = (at[0] * 131 + at[1] * 17) % keys;
            f64::from(at[0] > 0 && (first..first + keys / 2).contains(&at[2]))
        });
        let layout = |array: &Array| if is_merged { with_merged_heads(array) } else { array.clone() };
        let mut inputs = Vec::from([&q, &k, &v].map(|operand| layout(operand).tensor(dtype)));
        inputs.push(is_seen.tensor(Bool));
        let attributes = [("q_num_heads", heads as i64), ("kv_num_heads", key_heads as i64)];
        for (count, added) in [(3, is_seen.map(|_| 0.0)), (4, is_seen.map(f64::ln))] {
            let (result, kernels) = run(gpu, "Attention", &attributes, &inputs[..count]).await;
            let case = format!("{shape:?} on {keys} keys, with {count} inputs, on {kernels}");
            assert_eq!(kernels.contains("attention_join"), backend == Backend::Cuda && keys > 1000, "{case}");
            let expected = layout(&attention(&q, &k, &v, &added, false));
            expected.assert_near(&result, &expected.map(|_| step_of(dtype)), &case);
        }
    }
}

/// This is how exported decoders spell attention with grouped heads.
async fn repeated_heads_and_a_transposed_result_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(9);
    // Heads that repeat along the axis 1 are not in groups of neighbours, and so must be copied.
    for (batch, key_heads, group, repeated_axis) in [(2, 2, 3, 2), (1, 1, 4, 2), (2, 2, 2, 1)] {
        let heads = key_heads * group;
        let q = Array::uniform(random, F16, &[batch, heads, 70, 16]).map(|value| 8.0 * value);
        let [k, v] = [(); 2].map(|()| Array::uniform(random, F16, &[batch, key_heads, 70, 16]));
        let builder = GraphBuilder::default();
        let repeat = |name: &str, dtype| {
            let mut times = [1; 5];
            times[repeated_axis] = group as i64;
            let shared = builder.input(name, dtype, [batch, key_heads, 70, 16]);
            let shared = builder.op("Unsqueeze", [shared, builder.ints(&[repeated_axis as i64])]);
            let expanded = builder.op("Expand", [shared, builder.ints(&times)]);
            expanded.reshape(&[batch as i64, heads as i64, 70, 16]).cast(F16)
        };
        let operands = [builder.input("q", F16, [batch, heads, 70, 16]), repeat("k", F32), repeat("v", F16)];
        let mixed = builder.op("Attention", operands).transpose(&[0, 2, 1, 3]);
        mixed.reshape(&[batch as i64, 70, -1]).output("y");
        let launch = gpu.build_graph(&builder).unwrap().launch();
        let launch = launch.input("q", q.tensor(F16)).input("k", k.tensor(F32)).input("v", v.tensor(F16));

        let head_of = |head| if repeated_axis == 2 { head / group } else { head % key_heads };
        let [k, v] = [k, v]
            .map(|shared| Array::from_fn(&q.shape, |at| shared.at(&[at[0], head_of(at[1]), at[2], at[3]])));
        let expected = with_merged_heads(&attention(&q, &k, &v, &Array::from_fn(&[1], |_| 0.0), false));
        let case = format!("{key_heads} heads, {group} times along the axis {repeated_axis}");
        expected.assert_near(launch.await.unwrap().get("y").unwrap(), &expected.map(|_| step_of(F16)), &case);
    }
}

async fn attention_has_its_scores_and_its_mask_in_f32(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    // Each score is 80,000, and the mask's two numbers are one and the same in 16 bits.
    let q = Array::from_fn(&[1, 1, 1, 64], |_| 100.0);
    let k = Array::from_fn(&[1, 1, 2, 64], |_| 100.0);
    let v = Array::from_fn(&[1, 1, 2, 64], |at| at[2] as f64);
    let mask = Array::from_fn(&[2], |at| -80_000.0 + at[0] as f64);
    let expected = q.map(|_| 1.0 / (1.0 + (-1.0_f64).exp()));
    for dtype in [F16, BF16] {
        let inputs = [q.tensor(dtype), k.tensor(dtype), v.tensor(dtype), mask.tensor(F32)];
        let (result, kernels) = run(gpu, "Attention", &[], &inputs).await;
        expected.assert_near(&result, &expected.map(|_| step_of(dtype)), &kernels);
    }
}

async fn an_infinite_key_gives_nan(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let q = Array::from_fn(&[1, 1, 1, 8], |_| -1.0);
    let k = Array::from_fn(&[1, 1, 2, 8], |at| if at[2..] == [0, 0] { f64::INFINITY } else { 1.0 });
    let v = k.map(|_| 1.0);
    let (result, kernels) = run(gpu, "Attention", &[], &[q, k, v].map(|operand| operand.tensor(F16))).await;
    assert!(result.iter_f64().all(f64::is_nan), "{:?} on {kernels}", result.to_f64_vec());
}

async fn a_scale_that_the_scores_cannot_hold_is_refused(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let builder = GraphBuilder::default();
    let x = builder.input("x", F16, [1, 1, 2, 8]);
    x.attention(x, x).with("scale", 1e39).output("y");
    let launch =
        async { gpu.build_graph(&builder)?.launch().input("x", filled(F16, &[1, 1, 2, 8], 1.0)).await };
    assert_refused(
        launch.await,
        Reason::InvalidGraph,
        "scale is 1e39; make it a finite number that f32 can hold",
    );
}

async fn a_mask_may_repeat_the_operands(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut SmallRng::seed_from_u64(9);
    let q = Array::uniform(random, F16, &[1, 1, 1, 8]);
    let [k, v] = [(); 2].map(|()| Array::uniform(random, F16, &[1, 1, 5, 8]));
    for (is_merged, heads) in [(false, 3), (true, 1)] {
        let mask = Array::uniform(random, F32, &[2, heads, 4, 5]);
        let layout = |array: &Array| if is_merged { with_merged_heads(array) } else { array.clone() };
        let mut inputs = Vec::from([&q, &k, &v].map(|operand| layout(operand).tensor(F16)));
        inputs.push(mask.tensor(F32));
        let (result, kernels) = run(gpu, "Attention", &[("broadcast", 1), ("q_num_heads", 1)], &inputs).await;
        let repeated = Array::from_fn(&[2, heads, 4, 8], |at| q.at(at));
        let expected = layout(&attention(&repeated, &k, &v, &mask, false));
        expected.assert_near(&result, &expected.map(|_| step_of(F16)), &kernels);
    }
}

async fn rows_are_normalised_at_every_length(backend: Backend) {
    let server = Server::start(backend, "");
    let (gpu, random) = (&server.client().await, &mut SmallRng::seed_from_u64(8));
    let cases = [F32, F16, BF16]
        .into_iter()
        .flat_map(|dtype| [4, 130, 132, 384, 1024, 1028].map(|length| (dtype, length)));
    for (dtype, length) in cases {
        for (op, operands) in [("LayerNormalization", 3), ("LayerNormalization", 2), ("RMSNormalization", 2)]
        {
            // Far from zero, where a variance from a sum of squares would cancel.
            let x = Array::uniform(random, dtype, &[7, length]).map(|value| 30.0 + value).rounded(dtype);
            let [scale, bias] = [(); 2].map(|()| Array::uniform(random, dtype, &[length]));
            let mean_of = |x: &Array| x.matmul(&Array::from_fn(&[length, 1], |_| 1.0 / length as f64));
            let centred =
                if op == "RMSNormalization" { x.clone() } else { x.zip(&mean_of(&x), |x, mean| x - mean) };
            let plain =
                centred.zip(&mean_of(&centred.map(|x| x * x)), |x, variance| x / (variance + 1e-5).sqrt());
            let expected = plain
                .zip(&scale, |x, scale| x * scale)
                .zip(&bias, |x, bias| if operands == 3 { x + bias } else { x });

            let (result, kernels) =
                run(gpu, op, &[], &[&x, &scale, &bias].map(|input| input.tensor(dtype))[..operands]).await;
            let case = format!("{op} of {length} {dtype} on {kernels}");
            assert!(!kernels.contains(' '), "more than one kernel: {case}");
            expected.assert_near(&result, &expected.map(|value| 5e-5 + value.abs() * step_of(dtype)), &case);
        }
    }
}

async fn gelu_is_the_erf_form(backend: Backend) {
    // From tables of the normal distribution. The tanh form is off by 10% at -3.
    const POINTS: [(f64, f64); 5] = [
        (-3.0, 0.001_349_898),
        (-1.0, 0.158_655_254),
        (0.0, 0.5),
        (0.5, 0.691_462_461),
        (2.0, 0.977_249_868),
    ];
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for (dtype, length) in [(F32, 20), (F32, 21), (BF16, 20), (F16, 2_200_000)] {
        let point = |at: &[u64]| POINTS[at[0] as usize % POINTS.len()];
        let x = Array::from_fn(&[length], |at| point(at).0);
        let expected = Array::from_fn(&[length], |at| point(at).0 * point(at).1);
        let (result, kernels) = run(gpu, "Gelu", &[], &[x.tensor(dtype)]).await;
        expected.assert_near(&result, &expected.map(|value| 3e-7 + value.abs() * step_of(dtype)), &kernels);
    }
}
