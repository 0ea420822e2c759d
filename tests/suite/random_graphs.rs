//! Seeded graphs of every operation, against f64 arithmetic that follows ONNX's definitions.

use futures_util::StreamExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{GraphBuilder, GraphDef, HostTensor, Value};

use crate::support::{Backend, Server, on_both_backends, sample};
use telegpu_reference::{Array, narrowed};

on_both_backends!(graphs_agree_with_f64_fused_and_unfused, single_operations_agree_with_f64_in_every_type);

type Known<'g> = (Value<'g>, Array);

struct Grower<'g> {
    graph: &'g GraphBuilder,
    dtype: DType,
    random: StdRng,
    inputs: Vec<(String, HostTensor)>,
    values: Vec<Known<'g>>,
}

/// By Simpson's rule.
fn erf(x: f64) -> f64 {
    let step = x.clamp(-6.0, 6.0) / 1000.0;
    let weight = |point: i32| if point % 1000 == 0 { 1.0 } else { f64::from(2 + point % 2 * 2) };
    let sum: f64 = (0..=1000).map(|point| weight(point) * (-(f64::from(point) * step).powi(2)).exp()).sum();
    sum * step / 3.0 * std::f64::consts::FRAC_2_SQRT_PI
}

fn with(index: &[u64], axis: usize, position: u64) -> Vec<u64> {
    [&index[..axis], &[position], &index[axis + 1..]].concat()
}

/// Each element from the whole line through it and its own position. The line shrinks to `length`.
fn along(x: &Array, axis: usize, length: u64, function: impl Fn(&[f64], usize) -> f64) -> Array {
    let line =
        |index: &[u64]| Vec::from_iter((0..x.shape[axis]).map(|position| x.at(&with(index, axis, position))));
    Array::from_fn(&with(&x.shape, axis, length), |index| function(&line(index), index[axis] as usize))
}

fn softmax(x: &Array, axis: usize) -> Array {
    along(x, axis, x.shape[axis], |line, own| {
        1.0 / line.iter().map(|other| (other - line[own]).exp()).sum::<f64>()
    })
}

fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max)
}

impl<'g> Grower<'g> {
    fn grown(graph: &'g GraphBuilder, seed: u64, dtype: DType, steps: usize) -> Self {
        let mut grower = Self {
            graph,
            dtype,
            random: StdRng::seed_from_u64(seed),
            inputs: Vec::new(),
            values: Vec::new(),
        };
        let rank = grower.random.random_range(1..6).min(4);
        let shape =
            Vec::from_iter((0..rank).map(|_| *[1, 2, 3, 4, 7, 12].choose(&mut grower.random).unwrap()));
        let first = grower.input(&shape);
        grower.values.push(first);
        (0..steps).for_each(|_| grower.grow());
        grower
    }

    fn input(&mut self, shape: &[u64]) -> Known<'g> {
        let (name, array) =
            (format!("in{}", self.inputs.len()), Array::uniform(&mut self.random, self.dtype, shape));
        if !self.inputs.is_empty() && self.random.random_bool(0.2) {
            return (self.graph.constant(array.tensor(self.dtype)), array);
        }
        self.inputs.push((name.clone(), array.tensor(self.dtype)));
        (self.graph.input(&name, self.dtype, shape.iter().copied()), array)
    }

    /// Something that broadcasts to `shape`.
    fn partner(&mut self, shape: &[u64]) -> Known<'g> {
        let twins = Vec::from_iter(self.values.iter().filter(|(_, other)| other.shape == shape).cloned());
        let narrow = narrowed(&mut self.random, shape);
        twins
            .choose(&mut self.random)
            .cloned()
            .filter(|_| self.random.random())
            .unwrap_or_else(|| self.input(&narrow))
    }

    fn unary(&mut self, (value, x): Known<'g>) -> Known<'g> {
        type Function = fn(f64) -> f64;
        let table: [(&str, Function); 14] = [
            ("Relu", |x| x.max(0.0)),
            ("Gelu", |x| 0.5 * x * (1.0 + erf(x / 2_f64.sqrt()))),
            ("tanh form", |x| {
                0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }),
            ("Sigmoid", |x| 0.5 + 0.5 * (x / 2.0).tanh()),
            ("Tanh", f64::tanh),
            ("Erf", erf),
            ("Exp", f64::exp),
            ("Abs", f64::abs),
            ("Neg", |x| -x),
            ("Sin", f64::sin),
            ("Cos", f64::cos),
            ("Log", |x| (x.abs() + 1.0).ln()),
            ("Sqrt", |x| (x.abs() + 1.0).sqrt()),
            ("Reciprocal", |x| 1.0 / (x.abs() + 1.0)),
        ];
        let (op, function) = *table.choose(&mut self.random).unwrap();
        let value = match op {
            "tanh form" => value.gelu().with("approximate", "tanh"),
            "Log" | "Sqrt" | "Reciprocal" => {
                self.graph.op(op, [value.abs() + self.graph.scalar(self.dtype, 1.0)])
            }
            _ => self.graph.op(op, [value]),
        };
        (value, x.map(function))
    }

    fn elementwise(&mut self, own: Known<'g>) -> Option<Known<'g>> {
        let mut pair = [self.partner(&own.1.shape), own];
        pair.shuffle(&mut self.random);
        let ([(left, x), (right, y)], scalar) = (pair, |value| self.graph.scalar(self.dtype, value));
        Some(match self.random.random_range(0..9) {
            0 => (left + right, x.zip(&y, |x, y| x + y)),
            1 => (left - right, x.zip(&y, |x, y| x - y)),
            2 => (left * right, x.zip(&y, |x, y| x * y)),
            3 => (left / (right.abs() + scalar(1.0)), x.zip(&y, |x, y| x / (y.abs() + 1.0))),
            4 => (
                (left.abs() + scalar(1.0)).pow(right.tanh()),
                x.zip(&y, |x, y| (x.abs() + 1.0).powf(y.tanh())),
            ),
            5 => (self.graph.op("Min", [left, right, scalar(0.25)]), x.zip(&y, |x, y| x.min(y).min(0.25))),
            6 => (left.max(right), x.zip(&y, f64::max)),
            7 => (left.clip(scalar(-0.5), scalar(0.25)), x.map(|x| x.clamp(-0.5, 0.25))),
            _ if x.zip(&y, |x, y| x - y).values.iter().any(|gap| gap.abs() < 1e-4) => return None,
            _ => (
                left.less(right).select(left * scalar(2.0), right - left),
                x.zip(&y, |x, y| if x < y { 2.0 * x } else { y - x }),
            ),
        })
    }

    fn lines(&mut self, (value, x): Known<'g>) -> Option<Known<'g>> {
        let (rank, axis) = (x.shape.len(), self.random.random_range(0..x.shape.len()));
        let (number, length) =
            (axis as i64 - if self.random.random() { rank as i64 } else { 0 }, x.shape[axis]);
        let axes = Vec::from_iter(
            (0..rank as i64).filter(|&other| other == axis as i64 || self.random.random_bool(0.3)),
        );
        let reduced = |x: &Array, axes: &[i64], function: fn(&[f64]) -> f64| {
            axes.iter().fold(x.clone(), |x, &axis| along(&x, axis as usize, 1, |line, _| function(line)))
        };
        let mean: fn(&[f64]) -> f64 = |line| line.iter().sum::<f64>() / line.len() as f64;
        Some(match self.random.random_range(0..8) {
            0 => (
                self.graph.op("ReduceSum", [value, self.graph.ints(&axes)]),
                reduced(&x, &axes, |line| line.iter().sum()),
            ),
            1 => (value.reduce_mean(&axes), reduced(&x, &axes, mean)),
            2 => (value.reduce_max(&axes), reduced(&x, &axes, largest)),
            3 => (value.softmax(number), softmax(&x, axis)),
            4 => {
                let (exclusive, reverse): (bool, bool) = (self.random.random(), self.random.random());
                let counts = |own: usize, other: usize| {
                    if other == own { !exclusive } else { (other > own) == reverse }
                };
                let sums = along(&x, axis, length, |line, own| {
                    (0..line.len()).filter(|&other| counts(own, other)).map(|other| line[other]).sum()
                });
                (value.cum_sum(number).with("exclusive", exclusive).with("reverse", reverse), sums)
            }
            5 => {
                let near_top = |line: &[f64]| {
                    Vec::from_iter((0..line.len()).filter(|&at| line[at] > largest(line) - 1e-4))
                };
                let positions =
                    along(
                        &x,
                        axis,
                        1,
                        |line, _| if let [only] = near_top(line)[..] { only as f64 } else { f64::NAN },
                    );
                (value.arg_max(number).cast(self.dtype), positions)
            }
            choice => {
                let trailing = Vec::from_iter(axis as i64..rank as i64);
                let centred = if choice == 6 {
                    x.zip(&reduced(&x, &trailing, mean), |x, mean| x - mean)
                } else {
                    x.clone()
                };
                let normal = centred
                    .zip(&reduced(&centred.map(|x| x * x), &trailing, mean), |x, variance| {
                        x / (variance + 0.25).sqrt()
                    });
                let ((scale, gamma), (bias, beta)) =
                    (self.partner(&x.shape[axis..]), self.partner(&x.shape[axis..]));
                let scaled = normal.zip(&gamma, |x, gamma| x * gamma);
                let (value, exact) = if choice == 6 {
                    (value.layer_norm(scale, bias), scaled.zip(&beta, |x, beta| x + beta))
                } else {
                    (value.rms_norm(scale), scaled)
                };
                (value.with("axis", number).with("epsilon", 0.25), exact)
            }
        })
    }

    fn movement(&mut self, (value, x): Known<'g>) -> Known<'g> {
        let (rank, axis) = (x.shape.len(), self.random.random_range(0..x.shape.len()));
        let (number, extent) = (axis as i64, x.shape[axis]);
        let picked = |rows: &[u64]| {
            Array::from_fn(&with(&x.shape, axis, rows.len() as u64), |index| {
                x.at(&with(index, axis, rows[index[axis] as usize]))
            })
        };
        match self.random.random_range(0..7) {
            0 => {
                let mut order = Vec::from_iter(0..rank as i64);
                order.shuffle(&mut self.random);
                let shape = Vec::from_iter(order.iter().map(|&axis| x.shape[axis as usize]));
                let source = |index: &[u64]| {
                    Vec::from_iter(
                        (0..rank as i64)
                            .map(|axis| index[order.iter().position(|&own| own == axis).unwrap()]),
                    )
                };
                (value.transpose(&order), Array::from_fn(&shape, |index| x.at(&source(index))))
            }
            1 => {
                let (start, step) = (
                    self.random.random_range(0..extent) as i64,
                    *[-3, -1, 1, 2].choose(&mut self.random).unwrap(),
                );
                let rows = Vec::from_iter(
                    (0..)
                        .map(|count| start + count * step)
                        .take_while(|row| (0..extent as i64).contains(row))
                        .map(|row| row as u64),
                );
                let lists = [start - extent as i64, i64::MAX * step.signum(), number, step]
                    .map(|number| self.graph.ints(&[number]));
                (self.graph.op("Slice", [value].into_iter().chain(lists)), picked(&rows))
            }
            2 => {
                let indices = [(); 5].map(|()| self.random.random_range(-(extent as i64)..extent as i64));
                let (name, dtype) =
                    (format!("in{}", self.inputs.len()), *[I32, I64].choose(&mut self.random).unwrap());
                self.inputs.push((name.clone(), HostTensor::new([5], indices).unwrap().cast(dtype).unwrap()));
                (
                    value.gather(self.graph.input(&name, dtype, [5]), number),
                    picked(&indices.map(|index| index.rem_euclid(extent as i64) as u64)),
                )
            }
            3 => {
                let [first, second] = value.split(number);
                (
                    second.concat(first, number),
                    picked(&Vec::from_iter((extent.div_ceil(2)..extent).chain(0..extent.div_ceil(2)))),
                )
            }
            4 => {
                let shape =
                    value.shape().gather(self.graph.ints(&[number]), 0).concat(self.graph.ints(&[-1]), 0);
                (
                    self.graph.op("Reshape", [value, shape]),
                    Array { shape: vec![extent, x.values.len() as u64 / extent], values: x.values },
                )
            }
            5 => {
                let wider = [&[2], &x.shape[..]].concat();
                let shape = self.graph.ints(&[2]).concat(value.shape(), 0);
                (
                    value.unsqueeze(&[0, -1]).squeeze(&[-1]).expand(shape),
                    Array::from_fn(&wider, |index| x.at(index)),
                )
            }
            _ => {
                let [start, step] = [0, 1]
                    .map(|number| self.graph.op("Constant", [] as [Value; 0]).with("value", number as i64));
                let positions = self
                    .graph
                    .op("Range", [start, value.shape().slice(0, -1, i64::MAX).squeeze(&[0]), step])
                    .cast(self.dtype);
                let eighths = self
                    .graph
                    .op("ConstantOfShape", [value.shape()])
                    .with("value", 0.125)
                    .with("dtype", self.dtype);
                (
                    value + positions * eighths,
                    Array::from_fn(&x.shape, |index| x.at(index) + index[rank - 1] as f64 / 8.0),
                )
            }
        }
    }

    fn product(&mut self, (value, x): Known<'g>) -> Option<Known<'g>> {
        let (&[.., k], n) = (&x.shape[..], *[1, 5, 16].choose(&mut self.random).unwrap()) else {
            return None;
        };
        let batch = narrowed(&mut self.random, x.shape.get(..x.shape.len().checked_sub(2)?)?);
        let ((weight, w), (bias, b)) = (self.input(&[batch, vec![k, n]].concat()), self.input(&[n]));
        let product = x.matmul(&w).zip(&b, |product, b| product + b);
        let biased = (
            if self.random.random() { bias + value.matmul(weight) } else { value.gemm(weight, bias) },
            product,
        );
        match self.random.random_range(0..3) {
            0 => self.elementwise(biased),
            1 => Some((biased.0.relu(), biased.1.map(|x| x.max(0.0)))),
            _ => Some(self.unary(biased)),
        }
    }

    fn attention(&mut self, (value, x): Known<'g>) -> Option<Known<'g>> {
        let &[batch, heads, queries, width] = &x.shape[..] else { return None };
        let (key_heads, keys) = (if heads % 2 == 0 { 2 } else { heads }, self.random.random_range(1..40));
        let ((k, key_array), (v, value_array)) =
            (self.input(&[batch, key_heads, keys, width]), self.input(&[batch, key_heads, keys, 3]));
        let repeated = |array: &Array| {
            Array::from_fn(&with(&array.shape, 1, heads), |index| {
                array.at(&with(index, 1, index[1] / (heads / key_heads)))
            })
        };
        let ((mask, mask_array), is_causal, style) =
            (self.input(&[queries, keys]), self.random.random(), self.random.random_range(0..3));
        let raw = x.matmul(&repeated(&key_array).transposed(true));
        let scores = Array::from_fn(&raw.shape, |index| {
            match (raw.at(index) / (width as f64).sqrt(), mask_array.at(index)) {
                (_, mask) if (is_causal && index[3] > index[2]) || (style == 1 && mask <= -0.5) => {
                    f64::NEG_INFINITY
                }
                (score, mask) => score + if style == 0 { mask } else { 0.0 },
            }
        });
        let weights =
            softmax(&scores, 3).zip(&scores, |weight, score| if score.is_finite() { weight } else { 0.0 });
        let mask = [Some(mask), Some(mask.greater(self.graph.scalar(self.dtype, -0.5))), None][style];
        let merges = self.random.random();
        let layout = |value: Value<'g>| {
            if merges { value.transpose(&[0, 2, 1, 3]).reshape(&[0, 0, -1]) } else { value }
        };
        let mixed = self
            .graph
            .op("Attention", [Some(layout(value)), Some(layout(k)), Some(layout(v)), mask])
            .with("is_causal", is_causal);
        let mixed = mixed.with("q_num_heads", heads as i64).with("kv_num_heads", key_heads as i64);
        Some((
            if merges { mixed.reshape(&[0, 0, -1, 3]).transpose(&[0, 2, 1, 3]) } else { mixed },
            weights.matmul(&repeated(&value_array)),
        ))
    }

    fn grow(&mut self) {
        let recent = &self.values[self.values.len().saturating_sub(2)..];
        let start = recent.choose(&mut self.random).unwrap().clone();
        let grown = match self.random.random_range(0..12) {
            0 | 1 => Some(self.unary(start)),
            2..5 => self.elementwise(start),
            5..7 => self.lines(start),
            7..9 => Some(self.movement(start)),
            9 => self.product(start),
            _ => self.attention(start),
        };
        let is_tame = |(_, x): &Known| {
            x.shape.len() < 6 && x.values.len() < 8000 && x.values.iter().all(|value| value.abs() < 20.0)
        };
        self.values.extend(grown.filter(is_tame));
    }
}

/// Returns a seeded graph of this many operations, with its last value as its output.
pub fn definition(seed: u64, dtype: DType, steps: usize) -> GraphDef {
    let graph = GraphBuilder::default();
    Grower::grown(&graph, seed, dtype, steps).values.last().unwrap().0.output("last");
    graph.definition()
}

/// `share` is of the largest magnitude in the graph, plus 1.
async fn check(server: &Server, seeds: std::ops::Range<u64>, dtype: DType, steps: usize, share: f64) {
    let gpu = &server.client().await;
    let check_seed = async |seed| {
        let (launches, outputs, tolerance) = {
            let graph = GraphBuilder::default();
            let mut grower = Grower::grown(&graph, seed, dtype, steps);
            let kept = [grower.values.last().unwrap(), grower.values.choose(&mut grower.random).unwrap()];
            let outputs = [("last", kept[0]), ("other", kept[1])]
                .map(|(name, (value, exact))| (value.output(name), (name, exact.clone())).1);
            // A launch that donates its inputs runs once, and the others show that a second run finds all as the first did.
            let donates = seed % 3 == 0;
            if donates {
                grower.inputs.iter().for_each(|(name, _)| _ = graph.existing(name).donate());
            }
            let launches = [false, true].map(|no_fuse| {
                graph.no_fuse(no_fuse);
                let launch = gpu
                    .build_graph(&graph)
                    .unwrap_or_else(|error| panic!("seed {seed}: {error}"))
                    .launch()
                    .repeat(if donates { 1 } else { 2 });
                (
                    no_fuse,
                    grower.inputs.iter().fold(launch, |launch, (name, values)| launch.input(name, values)),
                )
            });
            let magnitude =
                largest(&Vec::from_iter(grower.values.iter().flat_map(|(_, x)| x.map(f64::abs).values)));
            (launches, outputs, share * (1.0 + magnitude))
        };
        for (no_fuse, launch) in launches {
            let case = format!("seed {seed}, {dtype}, no_fuse {no_fuse}");
            let results = launch.await.unwrap_or_else(|error| panic!("{case}: {error}"));
            outputs.iter().for_each(|(name, exact)| {
                exact.assert_near(results.get(name).unwrap(), &exact.map(|_| tolerance), &case)
            });
        }
    };
    // On a GPU the time goes into compiling, which several plans can do at once.
    futures_util::stream::iter(seeds).for_each_concurrent(4, check_seed).await;
}

async fn graphs_agree_with_f64_fused_and_unfused(backend: Backend) {
    let server = Server::start(backend, "");
    check(&server, 0..sample(backend, 120), F64, 14, 1e-9).await;
    check(&server, 120..120 + sample(backend, 120), F32, 14, 2e-5).await;
    server.assert_unharmed().await;
}

async fn single_operations_agree_with_f64_in_every_type(backend: Backend) {
    let server = Server::start(backend, "");
    for (dtype, share) in [(F32, 1e-6), (F16, 3e-3), (BF16, 2.4e-2)] {
        check(&server, 1000..1000 + sample(backend, 200), dtype, 1, share).await;
    }
}
