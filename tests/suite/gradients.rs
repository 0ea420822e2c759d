//! The gradients of convolution and attention, against plain loops in f64.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{Client, GraphBuilder, GraphDef, HostTensor, Reason, Value};
use telegpu_reference::Array;

use crate::layers::{CONVOLUTIONS, result_shape};
use crate::support::{Backend, Server, assert_refused, on_both_backends};
use crate::transformer_parts::step_of;

on_both_backends!(
    a_convolutions_gradients_are_exact_on_small_integers,
    an_attentions_gradients_agree_with_f64,
    a_surveyed_mask_gives_the_gradients_of_one_for_each_head,
    dropout_leaves_out_each_weight_by_itself,
    gradients_of_other_shapes_are_refused,
);

const HIDDEN: f64 = f64::NEG_INFINITY;

fn position(shape: &[u64], index: &[u64]) -> usize {
    index.iter().zip(shape).fold(0, |position, (index, extent)| position * extent + index) as usize
}

fn zeros(shape: &[u64]) -> Array {
    Array::from_fn(shape, |_| 0.0)
}

/// Adds each product of the forward convolution to the gradients of its two factors.
fn of_convolution(x: &Array, w: &Array, gradient: &Array, stride: u64) -> [Array; 2] {
    let [mut of_x, mut of_w] = [zeros(&x.shape), zeros(&w.shape)];
    let filters_in_a_group = w.shape[0] * w.shape[1] / x.shape[1];
    Array::from_fn(&[&gradient.shape, &w.shape[1..]].concat(), |index| {
        let (at, tap) = index.split_at(x.shape.len());
        let channel = at[1] / filters_in_a_group * w.shape[1] + tap[0];
        let spatial = (2..at.len()).map(|axis| {
            let pixel = (at[axis] * stride + tap[axis - 1]).checked_sub(w.shape[axis] / 2);
            pixel.filter(|&pixel| pixel < x.shape[axis])
        });
        let pixel: Option<Vec<_>> = [Some(at[0]), Some(channel)].into_iter().chain(spatial).collect();
        if let Some(pixel) = pixel {
            let weight = [&at[1..2], tap].concat();
            of_x.values[position(&x.shape, &pixel)] += gradient.at(at) * w.at(&weight);
            of_w.values[position(&w.shape, &weight)] += gradient.at(at) * x.at(&pixel);
        }
        0.0
    });
    [of_x, of_w]
}

async fn a_convolutions_gradients_are_exact_on_small_integers(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(1);
    for case @ (x, w, stride) in CONVOLUTIONS {
        let operands = [x, w, &result_shape(case)]
            .map(|shape| Array::from_fn(shape, |_| random.random_range(-1..=1).into()));
        let expected = of_convolution(&operands[0], &operands[1], &operands[2], stride);
        let ints =
            |number: &dyn Fn(usize) -> u64| Vec::from_iter((2..x.len()).map(|axis| number(axis) as i64));
        for dtype in [F32, BF16, F16, F64] {
            let builder = GraphBuilder::default();
            let [input, weights, gradient] =
                [0, 1, 2].map(|at| builder.input(&format!("x{at}"), dtype, operands[at].shape.clone()));
            let slid = |node: Value<'_>| {
                let node = node.with("group", (x[1] / w[1]) as i64).with("strides", ints(&|_| stride));
                node.with("pads", ints(&|axis| w[axis] / 2).repeat(2));
            };
            let of_x = builder.op("ConvTranspose", [gradient, weights]).output("of_x");
            slid(of_x.with("output_padding", ints(&|axis| (x[axis] - 1) % stride)));
            let of_w = builder.op("ConvWeightGradient", [input, gradient]).output("of_w");
            slid(of_w.with("kernel_shape", ints(&|axis| w[axis])));
            let results =
                run(&gpu, &builder.definition(), operands.iter().map(|each| each.tensor(dtype))).await;
            for (result, expected) in results.iter().zip(&expected) {
                expected.assert_equals(result, &format!("{case:?} in {dtype}"));
            }
        }
    }
}

/// The inputs are named `x0`, `x1` and so on. It gives the outputs in their order.
async fn run(
    gpu: &Client,
    definition: &GraphDef,
    inputs: impl Iterator<Item = HostTensor>,
) -> Vec<HostTensor> {
    let graph = gpu.build_graph(definition).unwrap();
    let launch = inputs
        .enumerate()
        .fold(graph.launch(), |launch, (at, values)| launch.input(format!("x{at}"), values));
    let results = launch.await.unwrap();
    definition.outputs.iter().map(|name| results.get(name).unwrap().clone()).collect()
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    dtype: DType,
    /// The batch, the heads and the heads of K and V.
    heads: [u64; 3],
    /// The queries, the keys and the width.
    sizes: [u64; 3],
    is_causal: bool,
    mask: Option<DType>,
    dropout: f64,
}

const PLAIN: Case =
    Case { dtype: BF16, heads: [2, 2, 2], sizes: [130, 130, 64], is_causal: false, mask: None, dropout: 0.0 };
pub const ATTENTIONS: [Case; 9] = [
    PLAIN,
    Case { is_causal: true, dropout: 0.25, heads: [1, 4, 2], sizes: [200, 200, 64], ..PLAIN },
    Case { dtype: F16, is_causal: true, heads: [1, 3, 1], sizes: [70, 150, 128], ..PLAIN },
    Case { dtype: F16, mask: Some(Bool), dropout: 0.5, sizes: [33, 70, 24], ..PLAIN },
    Case { mask: Some(F32), sizes: [65, 90, 80], ..PLAIN },
    Case { mask: Some(BF16), is_causal: true, sizes: [100, 40, 32], ..PLAIN },
    Case { dropout: 0.1, heads: [1, 2, 1], sizes: [1, 300, 40], ..PLAIN },
    Case { dropout: 0.1, heads: [1, 1, 1], sizes: [40, 40, 256], ..PLAIN },
    Case { dtype: F32, mask: Some(F32), dropout: 0.3, heads: [2, 4, 2], sizes: [20, 30, 7], ..PLAIN },
];

impl Case {
    /// Q, K, V and the gradient of the result.
    fn shapes(&self) -> [[u64; 4]; 4] {
        let [batch, heads, key_heads] = self.heads;
        let [queries, keys, width] = self.sizes;
        [(heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)]
            .map(|(heads, rows)| [batch, heads, rows, width])
    }

    /// The second query sees no key. With numbers, the third has the lowest one for every key.
    fn added(&self) -> Array {
        let [queries, keys, _] = self.sizes;
        Array::from_fn(&[self.heads[0], 1, queries, keys], |at| match self.mask {
            None => 0.0,
            _ if at[2] == 1 || (at[0] + at[2] + at[3]) % 5 == 0 => HIDDEN,
            Some(Bool) => 0.0,
            _ if at[2] == 2 => -(2.0_f64.powi(127)),
            _ => (at[3] % 3) as f64,
        })
    }

    pub fn definition(&self) -> GraphDef {
        self.with_mask_of(&self.added().shape)
    }

    fn with_mask_of(&self, mask_shape: &[u64]) -> GraphDef {
        let builder = GraphBuilder::default();
        let shapes = self.shapes();
        let [q, k, v, gradient] =
            [0, 1, 2, 3].map(|at| Some(builder.input(&format!("x{at}"), self.dtype, shapes[at])));
        let mask = self.mask.map(|dtype| builder.input("x4", dtype, mask_shape.iter().copied()));
        let key = (self.dropout > 0.0).then(|| builder.ints(&[7]));
        let node = |name, inputs: &[_]| {
            builder
                .op(name, inputs.iter().copied())
                .with("is_causal", self.is_causal)
                .with("dropout", self.dropout)
        };
        let result = node("Attention", &[q, k, v, mask, key]).output("result");
        let gradients =
            node("AttentionGradient", &[q, k, v, Some(result), gradient, mask, key]).results::<3>();
        gradients.into_iter().zip(["of_q", "of_k", "of_v"]).for_each(|(each, name)| _ = each.output(name));
        builder.definition()
    }

    /// With equal scores and V as the identity, the result has each weight's factor.
    async fn factors(&self, gpu: &Client) -> Array {
        let [batch, heads, _] = self.heads;
        let [queries, keys, _] = self.sizes;
        let case = Case {
            dtype: F32,
            heads: [batch, heads, 1],
            sizes: [queries, keys, keys],
            dropout: self.dropout,
            ..PLAIN
        };
        let mut operands = case.shapes().map(|shape| zeros(&shape));
        operands[2] = Array::from_fn(&operands[2].shape, |at| f64::from(at[2] == at[3]));
        let result =
            run(gpu, &case.definition(), operands.iter().map(|each| each.tensor(F32))).await.remove(0);
        let values =
            result.scalars().map(|weight| f64::from(weight.to::<f64>() > 0.0) / (1.0 - self.dropout));
        Array { shape: result.shape().to_vec(), values: values.collect() }
    }

    /// Gives the result, and the gradients of Q, K and V.
    fn expected(&self, [q, k, v, gradient]: &[Array; 4], factors: &Array) -> [Array; 4] {
        let [_, heads, key_heads] = self.heads;
        let [_, keys, width] = self.sizes;
        let scale = (width as f64).sqrt().recip();
        let added = self.added();
        let [mut result, mut of_q, mut of_k, mut of_v] = [q, q, k, v].map(|like| zeros(&like.shape));
        Array::from_fn(&q.shape[..3], |at| {
            let own = position(&q.shape[..3], at) * width as usize;
            let other = |key| position(&k.shape, &[at[0], at[1] / (heads / key_heads), key, 0]);
            let dot = |a: &Array, b: &Array, key| {
                a.values[own..][..width as usize]
                    .iter()
                    .zip(&b.values[other(key)..])
                    .map(|(a, b)| a * b)
                    .sum::<f64>()
            };
            let add = |sums: &mut Array, to: usize, factor: f64, terms: &Array, from: usize| {
                (0..width as usize)
                    .for_each(|column| sums.values[to + column] += factor * terms.values[from + column])
            };
            let seen = 0..if self.is_causal { keys.min(at[2] + 1) } else { keys };
            let score = |key| scale * dot(q, k, key) + added.at(&[at[0], 0, at[2], key]);
            let most = seen.clone().map(score).fold(f64::MIN, f64::max);
            let total: f64 = seen.clone().map(|key| (score(key) - most).exp()).sum();
            let weight = |key| (score(key) - most).exp() / total.max(1.0);
            let factor = |key| factors.at(&[at[0], at[1], at[2], key]);
            let mean: f64 = seen.clone().map(|key| weight(key) * factor(key) * dot(gradient, v, key)).sum();
            for key in seen {
                let of_score = scale * weight(key) * (factor(key) * dot(gradient, v, key) - mean);
                add(&mut result, own, weight(key) * factor(key), v, other(key));
                add(&mut of_v, other(key), weight(key) * factor(key), gradient, own);
                add(&mut of_q, own, of_score, k, other(key));
                add(&mut of_k, other(key), of_score, q, own);
            }
            0.0
        });
        [result, of_q, of_k, of_v]
    }
}

async fn an_attentions_gradients_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(2);
    for case in ATTENTIONS {
        let mut operands = case.shapes().map(|shape| Array::uniform(random, case.dtype, &shape));
        // The scores are sharp enough that one wrong key shows.
        operands[0] = operands[0].map(|value| 8.0 * value);
        let mask = case.mask.map(|dtype| {
            case.added().map(|added| if dtype == Bool { added.exp() } else { added }).tensor(dtype)
        });
        let inputs = operands.iter().map(|each| each.tensor(case.dtype)).chain(mask);
        let results = run(&gpu, &case.definition(), inputs).await;
        let expected = case.expected(&operands, &case.factors(&gpu).await);
        for (number, (result, expected)) in results.iter().zip(expected).enumerate() {
            let largest = expected.values.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let tolerance = expected.map(|_| 2.0 * largest * step_of(case.dtype).max(1e-6));
            expected.assert_near(result, &tolerance, &format!("result {number} of {case:?}"));
        }
    }
}

/// f64 would take too long for so many scores. A mask for each head is read in full, as in the test above.
async fn a_surveyed_mask_gives_the_gradients_of_one_for_each_head(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(3);
    let [queries, keys] = if backend == Backend::Cuda { [601, 650] } else { [61, 65] };
    for width in [24, 64] {
        let case = Case {
            heads: [2, 12, 4],
            sizes: [queries, keys, width],
            mask: Some(Bool),
            dropout: 0.1,
            ..PLAIN
        };
        let operands = case.shapes().map(|shape| Array::uniform(random, BF16, &shape).tensor(BF16));
        let mut results = Vec::new();
        for heads in [1, 12] {
            // The second entry is padded at both ends, so some blocks have no tile at all.
            let is_seen =
                |at: &[u64]| at[3] <= at[2] && (at[0] == 0 || (keys / 4..keys / 2).contains(&at[3]));
            let mask = Array::from_fn(&[2, heads, queries, keys], |at| is_seen(at).into());
            let definition = case.with_mask_of(&mask.shape);
            results.push(run(&gpu, &definition, operands.iter().cloned().chain([mask.tensor(Bool)])).await);
        }
        for (surveyed, whole) in results[0].iter().zip(&results[1]) {
            let whole = Array {
                shape: whole.shape().to_vec(),
                values: whole.scalars().map(|value| value.to()).collect(),
            };
            whole.assert_near(
                surveyed,
                &whole.map(|value| (value.abs() + 0.1) * step_of(BF16)),
                &format!("{case:?}"),
            );
        }
    }
}

async fn dropout_leaves_out_each_weight_by_itself(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let factors = Case { dropout: 0.3, sizes: [256, 256, 1], ..PLAIN }.factors(&gpu).await;
    let kept = Vec::from_iter(factors.values.iter().map(|&factor| factor > 0.0));
    // These are one weight, its neighbours along each axis, and the corners of a square.
    for distances in [&[0][..], &[0, 1], &[0, 256], &[0, 256 * 256], &[0, 1, 256, 257]] {
        let starts = kept.len() - distances[distances.len() - 1];
        let count =
            (0..starts).filter(|start| distances.iter().all(|distance| kept[start + distance])).count();
        let share = count as f64 / starts as f64;
        assert!((share - 0.7_f64.powi(distances.len() as i32)).abs() < 0.006, "{distances:?}: {share}");
    }
}

async fn gradients_of_other_shapes_are_refused(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let refused = |reason, words, node: for<'a> fn(&'a GraphBuilder, Value<'a>, Value<'a>) -> Value<'a>| {
        let builder = GraphBuilder::default();
        node(&builder, builder.input("x", F32, [1, 2, 8, 8]), builder.input("y", F32, [1, 2, 7, 8]))
            .output("z");
        assert_refused(gpu.build_graph(&builder).map(drop), reason, words);
    };
    refused(Reason::InvalidGraph, "kernel_shape is missing", |builder, x, y| {
        builder.op("ConvWeightGradient", [x, y])
    });
    refused(Reason::ShapeMismatch, "like the result", |builder, x, y| {
        builder.op("ConvWeightGradient", [x, y]).with("kernel_shape", [1, 1])
    });
    refused(Reason::ShapeMismatch, "as the attention gives it", |builder, x, y| {
        builder.op("AttentionGradient", [x, x, x, x, y]).results::<3>()[0]
    });
    refused(Reason::InvalidGraph, "an integer key", |builder, x, _| {
        builder.op("Attention", [x, x, x]).with("dropout", 0.5)
    });
}
