//! Generated loops on shapes that take every mapping to threads: long and short lines, along and across, whole and split.

use rand::SeedableRng;
use rand::rngs::StdRng;
use telegpu_client::DType::{self, *};
use telegpu_client::{Client, GraphBuilder, HostTensor, Value};
use telegpu_reference::Array;

use crate::support::{Backend, Server, filled, on_both_backends};

on_both_backends!(
    lines_of_every_length_and_direction_agree_with_f64,
    reductions_over_pairs_of_rows_are_exact,
    exponentials_keep_their_digits_over_the_whole_range,
    no_fused_value_exceeds_its_own_maximum,
    transposes_of_every_size_move_each_element,
    long_sums_are_as_accurate_as_pairwise_ones,
    views_concatenations_and_lookups_are_fused_into_their_readers,
    an_optimiser_updates_thousands_of_tensors_in_a_few_steps,
    state_that_is_read_elsewhere_than_it_is_written_keeps_its_old_values,
    products_read_views_in_place_and_pad_awkward_sizes,
);

async fn run(
    gpu: &Client,
    builder: &GraphBuilder,
    inputs: &[(&str, &Array)],
    dtype: DType,
) -> telegpu_client::Outputs {
    let launch = gpu.build_graph(builder).unwrap().launch();
    inputs
        .iter()
        .fold(launch, |launch, (name, array)| launch.input(*name, array.tensor(dtype)))
        .await
        .unwrap()
}

fn input<'g>(builder: &'g GraphBuilder, name: &str, dtype: DType, array: &Array) -> Value<'g> {
    builder.input(name, dtype, array.shape.iter().copied())
}

async fn lines_of_every_length_and_direction_agree_with_f64(backend: Backend) {
    // Each is outer × length × inner.
    const SHAPES: [[u64; 3]; 18] = [
        [3000, 3, 1],
        [3000, 2, 1],
        [900, 10, 1],
        [70, 384, 1],
        [5, 1001, 1],
        [3, 32_000, 1],
        [2, 50_257, 1],
        [1, 200_000, 1],
        [1, 3, 4096],
        [2, 40, 130],
        [1, 700, 64],
        [1, 3001, 33],
        [1, 40_000, 4],
        [3, 9000, 2],
        [200, 20, 3],
        [150, 96, 3],
        [9, 300, 13],
        [4, 1, 5],
    ];
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(0);
    for (shape, dtype) in SHAPES
        .into_iter()
        .flat_map(|shape| [F32, BF16].map(|dtype| (shape, dtype)))
        .chain([([7, 5000, 1], F64)])
        // Only a GPU takes so many short lines in a way of their own.
        .chain((backend == Backend::Cuda).then_some(([400, 3, 701], F32)))
    {
        let x = Array::uniform(random, dtype, &shape);
        let builder = GraphBuilder::default();
        let value = input(&builder, "x", dtype, &x);
        value.reduce_sum(&[1]).output("sum");
        value.arg_max(1).with("select_last_index", true).output("last");
        value.softmax(1).output("softmax");
        value.cum_sum(1).output("forwards");
        value.cum_sum(1).with("reverse", true).with("exclusive", true).output("backwards");
        let outputs = run(&gpu, &builder, &[("x", &x)], dtype).await;

        // In f64, the reference itself is the less accurate.
        let share = (2.0 * dtype.unit_roundoff()).max(if dtype == F64 { 1e-13 } else { 5e-7 });
        let check = |name: &str, exact: Array, slack: f64| {
            let tolerance = exact.map(|value| value.abs() * share + slack);
            exact.assert_near(
                outputs.get(name).unwrap(),
                &tolerance,
                &format!("{name} of {shape:?} in {dtype}"),
            );
        };
        let slack = 16.0 * (shape[1] as f64).sqrt() * dtype.accumulator().unit_roundoff().max(1e-14);
        check("sum", x.by_line(1, &|line| vec![line.iter().sum()]), slack);
        let last_largest =
            |line: &[f64]| (0..line.len()).max_by(|&a, &b| line[a].total_cmp(&line[b])).unwrap() as f64;
        x.by_line(1, &|line| vec![last_largest(line)])
            .assert_equals(outputs.get("last").unwrap(), &format!("{shape:?}"));
        let softmax = |line: &[f64]| {
            let total: f64 = line.iter().map(|value| value.exp()).sum();
            line.iter().map(|value| value.exp() / total).collect()
        };
        check("softmax", x.by_line(1, &softmax), 0.0);
        let sums = |line: &[f64]| {
            Vec::from_iter(line.iter().scan(0.0, |sum, value| {
                *sum += value;
                Some(*sum)
            }))
        };
        check("forwards", x.by_line(1, &sums), slack);
        let sums_of_the_rest = |line: &[f64]| {
            let sums = sums(line);
            sums.iter().map(|sum| sums[line.len() - 1] - sum).collect()
        };
        check("backwards", x.by_line(1, &sums_of_the_rest), 4.0 * slack);
    }
}

async fn reductions_over_pairs_of_rows_are_exact(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(1);
    for (dtype, rows, others, length) in [
        (F32, 4400, 65, 32),
        (F16, 1026, 70, 13),
        (F64, 2004, 72, 12),
        (F32, 36, 4000, 3),
        (F32, 4001, 72, 8),
    ] {
        let rows = if backend == Backend::Cuda { rows } else { rows / 16 };
        let x = Array::small_integers(random, &[rows, 1, length]);
        let y = Array::small_integers(random, &[others, length]);
        let builder = GraphBuilder::default();
        let difference = input(&builder, "x", dtype, &x) - input(&builder, "y", dtype, &y);
        (difference * difference).reduce_sum(&[2]).output("distance");
        difference.arg_max(2).output("furthest");
        let outputs = run(&gpu, &builder, &[("x", &x), ("y", &y)], dtype).await;

        let difference = x.zip(&y, |x, y| x - y);
        let distance = difference.by_line(2, &|line| vec![line.iter().map(|value| value * value).sum()]);
        let furthest = difference.by_line(2, &|line| {
            let most = line.iter().copied().fold(f64::MIN, f64::max);
            vec![line.iter().position(|&value| value == most).unwrap() as f64]
        });
        for (name, expected) in [("distance", distance), ("furthest", furthest)] {
            assert!(
                outputs.get(name).unwrap().to_f64_vec() == expected.values,
                "{name} of {rows}×{others}×{length} {dtype}"
            );
        }
    }
}

async fn exponentials_keep_their_digits_over_the_whole_range(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let sizes =
        (-8000..=600).map(|step| 1.01_f64.powi(step) as f32).chain([0.0, 1e30, f32::INFINITY, f32::NAN]);
    let numbers = Vec::from_iter(sizes.flat_map(|size| [size, -size]));
    let x = HostTensor::new([numbers.len() as u64], &numbers[..]).unwrap();
    type Exact = fn(f64) -> f64;
    let functions: [(&str, Exact); 5] = [
        ("Exp", f64::exp),
        ("Sigmoid", |x| 1.0 / (1.0 + (-x).exp())),
        ("Tanh", f64::tanh),
        ("Erf", libm::erf),
        ("Gelu", |x| 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2)),
    ];
    for (op, exact) in functions {
        let builder = GraphBuilder::default();
        builder.op(op, [builder.input("x", F32, [numbers.len() as u64])]).output("y");
        let outputs = gpu.build_graph(&builder).unwrap().launch().input("x", &x).await.unwrap();
        for (x, result) in x.iter_f64().zip(outputs.get("y").unwrap().iter_f64()) {
            let expected = f64::from(exact(x) as f32);
            // A GPU works in f32, where GELU's 1 + erf loses the digits of a small result, as it does in PyTorch.
            let (steps, floor) = match backend {
                Backend::Cuda if op == "Gelu" => (4.0, x.abs().min(8.0) * f64::from(f32::EPSILON)),
                Backend::Cuda => (4.0, f32::MIN_POSITIVE.into()),
                Backend::Cpu => (1.0, f32::MIN_POSITIVE.into()),
            };
            let is_near =
                (result - expected).abs() <= steps * f64::from(f32::EPSILON) * expected.abs() + floor;
            let is_same = result == expected || (result.is_nan() && expected.is_nan());
            assert!(
                is_same || (is_near && expected.is_finite()),
                "{op}({x:e}) is {result:e}, not {expected:e}"
            );
        }
    }
}

/// A maximum that is returned is rounded to 16 bits, so the values that it is taken from must be too.
async fn no_fused_value_exceeds_its_own_maximum(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let maxima: [for<'g> fn(&'g GraphBuilder, Value<'g>) -> Value<'g>; 3] = [
        |_, x| x.reduce_max(&[0]),
        |builder, x| builder.op("Neg", [x]).abs().reshape(&[2, 1]).reduce_max(&[0]),
        |builder, x| builder.op("Max", [x, builder.op("Neg", [x])]),
    ];
    for (dtype, factor) in [(F16, 200.875), (BF16, 203.0)] {
        for (number, maximum) in maxima.iter().enumerate() {
            let [a, b] = [200.0, factor].map(|value| Array::from_fn(&[2], |_| value));
            let builder = GraphBuilder::default();
            let product = input(&builder, "a", dtype, &a) * input(&builder, "b", dtype, &b);
            (product - maximum(&builder, product).output("largest")).output("gap");
            let outputs = run(&gpu, &builder, &[("a", &a), ("b", &b)], dtype).await;
            assert_eq!(outputs.get("gap").unwrap().to_f64_vec(), [0.0; 2], "maximum {number} in {dtype}");
        }
    }
}

async fn transposes_of_every_size_move_each_element(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(1);
    for shape in
        [[1, 128, 256], [3, 67, 130], [2, 3, 1000], [2, 1000, 3], [5, 40, 24], [1, 33, 64], [700, 8, 16]]
    {
        for dtype in [F64, F32, F16] {
            let x = Array::small_integers(random, &shape);
            let y = Array::small_integers(random, &[shape[2], shape[1]]);
            let builder = GraphBuilder::default();
            (input(&builder, "x", dtype, &x).transpose(&[0, 2, 1]) + input(&builder, "y", dtype, &y))
                .output("sum");
            let outputs = run(&gpu, &builder, &[("x", &x), ("y", &y)], dtype).await;
            x.transposed(true)
                .zip(&y, |x, y| x + y)
                .assert_equals(outputs.get("sum").unwrap(), &format!("{shape:?} {dtype}"));
        }
    }
}

async fn long_sums_are_as_accurate_as_pairwise_ones(backend: Backend) {
    let server = Server::start(backend, "--max-operation-time 1h");
    let gpu = server.client().await;
    let count: i64 = if backend == Backend::Cpu { 1 << 25 } else { 1 << 28 };
    for (shape, axis) in [([1, count], 1), ([count / 4, 4], 0)] {
        let builder = GraphBuilder::default();
        builder.input("x", F32, [1]).expand(builder.ints(&shape)).reduce_sum(&[axis]).output("sum");
        let outputs =
            gpu.build_graph(&builder).unwrap().launch().input("x", filled(F32, &[1], 0.1)).await.unwrap();
        let exact = f64::from(0.1_f32) * shape[axis as usize] as f64;
        let sums = outputs.get("sum").unwrap().to_f64_vec();
        assert!(sums.iter().all(|sum| (sum / exact - 1.0).abs() < 2e-7), "{sums:?}, not {exact}");
    }
}

async fn views_concatenations_and_lookups_are_fused_into_their_readers(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(2);
    for (width, cut) in [(64, 32), (24, 5)] {
        let table = Array::small_integers(random, &[50, 2 * width]);
        let rows = Vec::from_iter((0..37_i64).map(|row| row * 7 % 100 - 50));
        let builder = GraphBuilder::default();
        let picked = input(&builder, "table", F16, &table).gather(builder.input("rows", I64, [37]), 0);
        let heads = picked.reshape(&[37, 2, -1]).transpose(&[1, 0, 2]);
        let turned =
            heads.slice(2, cut, i64::MAX).concat(heads.slice(2, 0, cut) * builder.scalar(F16, -1.0), 2);
        turned.output("turned");
        let graph = gpu.build_graph(&builder).unwrap();
        // The other step checks the indices.
        assert_eq!(graph.inspect().await.unwrap().running.nodes.len(), 2);
        let launch = graph
            .launch()
            .input("table", table.tensor(F16))
            .input("rows", HostTensor::new([37], &rows[..]).unwrap());
        let exact = Array::from_fn(&[2, 37, width], |index| {
            let column = index[2] + cut as u64;
            let sign = if column < width { 1.0 } else { -1.0 };
            sign * table
                .at(&[rows[index[1] as usize].rem_euclid(50) as u64, index[0] * width + column % width])
        });
        exact.assert_equals(launch.await.unwrap().get("turned").unwrap(), &format!("a cut at {cut}"));
    }
}

async fn an_optimiser_updates_thousands_of_tensors_in_a_few_steps(backend: Backend) {
    const PARAMETERS: u64 = 1000;
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    let rate = builder.input("rate", F32, [1]);
    let mut weights = Vec::new();
    for number in 0..PARAMETERS {
        let shape = [4 * (1 + number % 300)];
        let tensors = [number as f64, 0.0, 2.0].map(|value| gpu.upload(&filled(F32, &shape, value)).unwrap());
        let [weight, momentum, gradient] =
            [0, 1, 2].map(|part| builder.bound(&format!("{part}_{number}"), &tensors[part]));
        let moved = momentum.assign(momentum * builder.scalar(F32, 0.5) + gradient);
        weight.assign(weight - rate * moved);
        weights.push(tensors[0].clone());
    }
    let graph = gpu.build_graph(&builder).unwrap();
    assert_eq!(graph.inspect().await.unwrap().running.nodes.len() as u64, PARAMETERS.div_ceil(32));
    graph.launch().input("rate", filled(F32, &[1], 0.25)).repeat(2).await.unwrap();
    for (number, weight) in weights.iter().enumerate().step_by(7) {
        let values = weight.download().await.unwrap();
        assert_eq!(values, filled(F32, values.shape(), number as f64 - 0.25 * (2.0 + 3.0)));
    }
}

async fn state_that_is_read_elsewhere_than_it_is_written_keeps_its_old_values(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let x = Array::small_integers(&mut StdRng::seed_from_u64(3), &[96, 96]);
    let state = gpu.upload(&x.tensor(F32)).unwrap();
    let builder = GraphBuilder::default();
    let value = builder.bound("state", &state);
    let old = value.transpose(&[1, 0]);
    let new = value.assign(old + value.reduce_sum(&[1]));
    (new - old).output("change");
    let outputs = gpu.build_graph(&builder).unwrap().launch().await.unwrap();
    let sums = x.by_line(1, &|line| vec![line.iter().sum()]);
    x.zip(&sums, |_, sum| sum).assert_equals(outputs.get("change").unwrap(), "the change");
    x.transposed(true)
        .zip(&sums, |x, sum| x + sum)
        .assert_equals(&state.download().await.unwrap(), "the state");
}

async fn products_read_views_in_place_and_pad_awkward_sizes(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut StdRng::seed_from_u64(4);
    let x = Array::small_integers(random, &[3, 40, 64]);
    for dtype in [F32, F16] {
        let builder = GraphBuilder::default();
        let value = input(&builder, "x", dtype, &x);
        value.slice(2, 8, 24).transpose(&[0, 2, 1]).matmul(value.slice(2, 32, 56)).output("y");
        assert_eq!(
            crate::inspection::steps(&gpu.build_graph(&builder).unwrap().inspect().await.unwrap()).len(),
            1
        );
        let columns = |first, count| {
            Array::from_fn(&[3, 40, count], |index| x.at(&[index[0], index[1], first + index[2]]))
        };
        let exact = columns(8, 16).transposed(true).matmul(&columns(32, 24));
        exact.assert_equals(run(&gpu, &builder, &[("x", &x)], dtype).await.get("y").unwrap(), "slices");
    }

    // Each row of A picks one row of B, so that the reference is cheap.
    let [m, n, k] = [1001, 803, 805];
    let a = Array::from_fn(&[m, k], |index| f64::from(index[0] * 7 % k == index[1]));
    let b = Array::small_integers(random, &[k, n]);
    let c = Array::small_integers(random, &[n]);
    let builder = GraphBuilder::default();
    input(&builder, "a", F16, &a)
        .gemm(input(&builder, "b", F16, &b), input(&builder, "c", F16, &c))
        .output("y");
    let outputs = run(&gpu, &builder, &[("a", &a), ("b", &b), ("c", &c)], F16).await;
    let exact = Array::from_fn(&[m, n], |index| b.at(&[index[0] * 7 % k, index[1]]) + c.at(index));
    exact.assert_equals(outputs.get("y").unwrap(), "awkward sizes");
}
