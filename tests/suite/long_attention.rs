//! Attention that is large enough for cuDNN, and for a survey of its mask. Some queries of each are checked against f64.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{Client, GraphBuilder, HostTensor};
use telegpu_graph::inspection::RunningGraph;
use telegpu_reference::Array;

use crate::support::{Backend, Server, on_both_backends};
use crate::transformer_parts::step_of;

on_both_backends!(
    masks_that_all_heads_share_agree_with_f64,
    large_attention_agrees_with_f64_with_and_without_cudnn,
    an_overflow_in_f16_gives_nan_at_every_size
);

const HIDDEN: f64 = f64::NEG_INFINITY;
const LOWEST: f64 = f32::MIN as f64;

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    /// The batch, the heads and the heads of K and V.
    heads: [u64; 3],
    /// The queries, the keys and the width.
    sizes: [u64; 3],
    is_causal: bool,
    is_merged: bool,
}

/// The sum of a row for each position and one for each head, so that little has to be uploaded.
struct Operand([Array; 2]);

struct Outcome {
    operands: [Operand; 3],
    result: HostTensor,
    running: RunningGraph,
}

impl Operand {
    /// Its values are multiples of an eighth of `scale`, which both 16-bit types hold exactly.
    fn random(random: &mut SmallRng, [batch, heads, positions, width]: [u64; 4], scale: f64) -> Self {
        let shapes = [[1, 1, positions, width], [batch, heads, 1, width]];
        Self(shapes.map(|shape| Array::small_integers(random, &shape).map(|value| value * scale / 8.0)))
    }

    fn row(&self, batch: u64, head: u64, position: u64) -> impl Iterator<Item = f64> {
        let [by_position, by_head] = &self.0;
        let width = by_head.shape[3] as usize;
        let head = batch * by_head.shape[1] + head;
        let rows = by_position.values[position as usize * width..]
            .iter()
            .zip(&by_head.values[head as usize * width..]);
        rows.take(width).map(|(one, other)| one + other)
    }
}

impl Case {
    /// The CPU gets less of the same, since it has no thresholds to cross.
    fn new(backend: Backend, dtype: DType, [batch, heads, key_heads]: [u64; 3], sizes: [u64; 3]) -> Self {
        let (heads, sizes) = match backend {
            Backend::Cuda => ([batch, heads, key_heads], sizes),
            Backend::Cpu => {
                ([batch.min(2), heads / key_heads, 1], [sizes[0] / 8, sizes[1] / 8, sizes[2] / 4])
            }
        };
        Self { dtype, heads, sizes, is_causal: false, is_merged: false }
    }

    fn operands(&self) -> [Operand; 3] {
        let [batch, heads, key_heads] = self.heads;
        let [queries, keys, width] = self.sizes;
        let random = &mut SmallRng::seed_from_u64(queries);
        // The scores are sharp enough that one wrong key shows.
        [(heads, queries, 32.0), (key_heads, keys, 1.0), (key_heads, keys, 1.0)]
            .map(|(heads, positions, scale)| Operand::random(random, [batch, heads, positions, width], scale))
    }

    async fn run(&self, gpu: &Client, operands: [Operand; 3], mask: Option<HostTensor>) -> Outcome {
        let builder = GraphBuilder::default();
        let mut uploaded = Vec::new();
        let mut bind = |values: &HostTensor| {
            uploaded.push(gpu.upload(values).unwrap());
            builder.bound(&format!("x{}", uploaded.len()), &uploaded[uploaded.len() - 1])
        };
        let mut inputs = Vec::new();
        for Operand([by_position, by_head]) in &operands {
            let whole = bind(&by_position.tensor(self.dtype)) + bind(&by_head.tensor(self.dtype));
            inputs.push(if self.is_merged {
                whole.transpose(&[0, 2, 1, 3]).reshape(&[0, 0, -1])
            } else {
                whole
            });
        }
        inputs.extend(mask.as_ref().map(bind));
        let mixed = builder.op("Attention", inputs).with("is_causal", self.is_causal);
        let [_, heads, key_heads] = self.heads.map(|count| count as i64);
        mixed.with("q_num_heads", heads).with("kv_num_heads", key_heads).output("y");
        let graph = gpu.build_graph(&builder).unwrap();
        // The second launch gets a result at another address, so its instance must be updated.
        let _first = graph.launch().resident().unwrap();
        let result = graph.launch().await.unwrap().get("y").unwrap().clone();
        Outcome { operands, result, running: graph.inspect().await.unwrap().running }
    }

    fn row_of(&self, result: &HostTensor, [batch, head, query]: [u64; 3]) -> Vec<f64> {
        let heads = self.heads[1];
        let [queries, _, width] = self.sizes;
        let row = if self.is_merged {
            (batch * queries + query) * heads + head
        } else {
            (batch * heads + head) * queries + query
        };
        (0..width).map(|column| result.at(row * width + column).to()).collect()
    }

    fn check(&self, Outcome { operands: [q, k, v], result, .. }: &Outcome, added: Option<&Array>) {
        let [batches, heads, key_heads] = self.heads;
        let [queries, keys, width] = self.sizes;
        let random = &mut SmallRng::seed_from_u64(keys);
        let sampled = Vec::from_iter((0..12).map(|_| random.random_range(0..queries)));
        for query in [0, 1, 2, queries / 2, queries - 1].into_iter().chain(sampled) {
            let batch = random.random_range(0..batches);
            let head = random.random_range(0..heads);
            let key_head = head / (heads / key_heads);
            let score = |key| {
                let product: f64 =
                    q.row(batch, head, query).zip(k.row(batch, key_head, key)).map(|(q, k)| q * k).sum();
                product / (width as f64).sqrt()
                    + added.map_or(0.0, |added| added.at(&[batch, head, query, key]))
            };
            let scores =
                Vec::from_iter((0..if self.is_causal { keys.min(query + 1) } else { keys }).map(score));
            let most = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - most).exp()).sum();
            let mut expected = vec![0.0; width as usize];
            for (key, score) in (0..).zip(scores).filter(|_| total > 0.0) {
                let weight = (score - most).exp() / total;
                expected
                    .iter_mut()
                    .zip(v.row(batch, key_head, key))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            let got = self.row_of(result, [batch, head, query]);
            let is_near = got
                .iter()
                .zip(&expected)
                .all(|(got, expected)| (got - expected).abs() <= step_of(self.dtype));
            assert!(is_near, "{self:?} at {:?}: {got:?} is not {expected:?}", [batch, head, query]);
        }
    }
}

impl Outcome {
    fn has_kernel(&self, name: &str) -> bool {
        self.running.nodes.iter().any(|node| node.kernel.contains(name))
    }
}

async fn masks_that_all_heads_share_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    // Each gives what is added, from the entry of the batch, and the positions of query and key as shares of the whole.
    type Pattern = fn(u64, f64, f64) -> f64;
    let padding: Pattern = |batch, _, key| if key < 0.9 - 0.6 * batch as f64 { 0.0 } else { HIDDEN };
    let window: Pattern = |_, query, key| if query > 0.0 && (query - key).abs() < 0.2 { 0.0 } else { HIDDEN };
    // The queries among the padding see only faint keys, and so take the mean of all.
    let padded_on_the_left: Pattern =
        |batch, query, key| if (0.4 * batch as f64..=query).contains(&key) { 0.0 } else { LOWEST };
    let sloped: Pattern =
        |_, query, key| if key > query + 0.3 { LOWEST } else { (8.0 * (key - query)).round() };
    let cases = [
        (F16, 64, padding, [2, 1], Bool, false),
        (BF16, 32, padding, [2, 1], BF16, true),
        (BF16, 128, window, [1, 0], Bool, false),
        (F16, 80, padded_on_the_left, [2, 0], F32, false),
        (BF16, 256, sloped, [1, 0], F32, false),
        (F16, 16, padded_on_the_left, [2, 0], F32, false),
    ];
    for (dtype, width, pattern, [mask_batch, mask_rows], mask_dtype, is_causal) in cases {
        let case = Case {
            is_causal,
            is_merged: width == 80,
            ..Case::new(backend, dtype, [2, 12, 4], [601, 650, width])
        };
        let [queries, keys, _] = case.sizes;
        let shape = [mask_batch, 1, if mask_rows == 0 { queries } else { mask_rows }, keys];
        let added = Array::from_fn(&shape, |at| {
            pattern(at[0], at[2] as f64 / queries as f64, at[3] as f64 / keys as f64)
        });
        let mask = if mask_dtype == Bool { added.map(f64::exp) } else { added.clone() };
        let outcome = case.run(gpu, case.operands(), Some(mask.tensor(mask_dtype))).await;
        assert_eq!(outcome.has_kernel("attention_survey"), backend == Backend::Cuda, "{case:?}");
        case.check(&outcome, Some(&added));
    }
}

async fn large_attention_agrees_with_f64_with_and_without_cudnn(backend: Backend) {
    let cases = [
        (Case { is_causal: true, ..Case::new(backend, BF16, [4, 16, 4], [2048, 2048, 128]) }, false),
        (Case { is_merged: true, ..Case::new(backend, BF16, [6, 16, 16], [2100, 1999, 80]) }, false),
        (Case { is_causal: true, ..Case::new(backend, F16, [1, 24, 1], [1500, 900, 256]) }, false),
        (Case::new(backend, F16, [240, 2, 2], [500, 520, 64]), true),
    ];
    // The second server finds cuDNN's plans on disk.
    let folder = tempfile::tempdir().unwrap();
    let with_cache = format!("--kernel-cache {}", folder.path().display());
    let all_flags = ["--no-cudnn", &with_cache, &with_cache];
    for flags in &all_flags[..if backend == Backend::Cuda { 3 } else { 1 }] {
        let server = Server::start(backend, flags);
        let gpu = &server.client().await;
        for (case, has_bias) in &cases {
            let [queries, keys, _] = case.sizes;
            // The first query sees no key.
            let bias = |at: &[u64]| if at[1] == 0 { HIDDEN } else { ((at[0] + at[1] * at[2]) % 7) as f64 };
            let added = has_bias.then(|| Array::from_fn(&[case.heads[1], queries, keys], bias));
            let outcome = case.run(gpu, case.operands(), added.as_ref().map(|added| added.tensor(F16))).await;
            case.check(&outcome, added.as_ref());

            let notes = &outcome.running.notes;
            let is_said_to_lack_cudnn =
                matches!(&notes[..], [note] if note.contains("which the server does not use"));
            // Drivers before CUDA 12.3 cannot name a library's kernel.
            let is_on_cudnn = !outcome.has_kernel("attention_") && notes.is_empty();
            let is_as_expected = match backend {
                Backend::Cpu => notes.is_empty(),
                Backend::Cuda => is_said_to_lack_cudnn || (is_on_cudnn && *flags != "--no-cudnn"),
            };
            assert!(is_as_expected, "{case:?} with {flags}: {notes:?}");
        }
    }
}

/// Only one key is infinite, and all its scores are minus infinity, so it would pass for a hidden key.
async fn an_overflow_in_f16_gives_nan_at_every_size(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for (batch, width) in [(1, 32), (1, 128), (4, 256)] {
        let case = Case::new(backend, F16, [batch, 8, 8], [1024, 1024, width]);
        let [queries, _, width] = case.sizes;
        let [mut q, mut k, v] = case.operands();
        q.0[0].values.iter_mut().step_by(width as usize).for_each(|first_column| *first_column = -64.0);
        k.0[0].values[70 * width as usize] = f64::INFINITY;
        let outcome = case.run(gpu, [q, k, v], None).await;
        for query in [0, 9, queries - 1] {
            assert!(
                case.row_of(&outcome.result, [0, 0, query]).iter().all(|value| value.is_nan()),
                "{case:?}"
            );
        }
    }
}
