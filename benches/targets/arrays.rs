//! Everyday array computations, against the better of eager PyTorch and `torch.compile`, all as CUDA graphs.
//!
//! `scripts/array_peers.py` has each case under the same name, and gets its shapes from here.

use anyhow::{Context, Result};
use telegpu_client::DType::{self, BF16, F16, F32, F64, I64};
use telegpu_client::{Client, GraphBuilder, Tensor, Value};

use crate::child::Child;
use crate::{Bench, geometric_mean, median, report};

const REPEATS: u32 = 20;
const SQUARE: &[u64] = &[8192, 8192];
const IMAGES: &[u64] = &[64, 256, 56, 56];
const HEADS: &[u64] = &[2, 32, 4096, 128];
const CACHE: &[u64] = &[4, 8, 16_384, 128];

/// Gives the results of a computation on these inputs.
type Expression = for<'g> fn(&'g GraphBuilder, &[Value<'g>], DType) -> Vec<Value<'g>>;

struct Case {
    name: &'static str,
    dtype: DType,
    shapes: Vec<&'static [u64]>,
    expression: Expression,
}

#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let case = |name, dtype, shapes: &[&'static [u64]], expression: Expression| Case { name, dtype, shapes: shapes.to_vec(), expression };
    vec![
        case("add", BF16, &[SQUARE, SQUARE], |_, x, _| vec![x[0] + x[1]]),
        case("add", F16, &[&[4097, 8191], &[4097, 8191]], |_, x, _| vec![x[0] + x[1]]),
        case("swiglu", BF16, &[SQUARE, SQUARE], |_, x, _| vec![x[0] * x[0].sigmoid() * x[1]]),
        case("gelu", BF16, &[SQUARE], |_, x, _| vec![x[0].gelu()]),
        case("wave", F64, &[&[4096, 4096]], |_, x, _| vec![x[0].sin() * x[0].exp()]),
        case("scale_relu", F16, &[IMAGES, &[256, 1, 1], &[256, 1, 1]], |_, x, _| vec![(x[0] * x[1] + x[2]).relu()]),
        case("adam", F32, &[&[1 << 24]; 4].map(|shape| &shape[..]), adam),
        case("adam", F32, &[&[20_000]; 800].map(|shape| &shape[..]), adam),
        case("stencil", F32, &[SQUARE], stencil),
        case("rotary", BF16, &[HEADS, &[4096, 128], &[4096, 128]], rotary),
        case("transpose", F32, &[SQUARE], |_, x, _| vec![x[0].transpose(&[1, 0])]),
        case("transpose", F16, &[&[8191, 4099]], |_, x, _| vec![x[0].transpose(&[1, 0])]),
        case("channels_last", F16, &[IMAGES], |_, x, _| vec![x[0].transpose(&[0, 2, 3, 1])]),
        case("sum_all", F32, &[SQUARE], |_, x, _| vec![x[0].reduce_sum(&[0, 1])]),
        case("sum_rows", BF16, &[SQUARE], |_, x, _| vec![x[0].reduce_sum(&[1])]),
        case("sum_rows", F32, &[&[1 << 22, 6]], |_, x, _| vec![x[0].reduce_sum(&[1])]),
        case("sum_columns", F32, &[SQUARE], |_, x, _| vec![x[0].reduce_sum(&[0])]),
        case("sum_columns", F64, &[&[1 << 22, 3]], |_, x, _| vec![x[0].reduce_sum(&[0])]),
        case("channel_means", F16, &[IMAGES], |_, x, _| vec![x[0].reduce_mean(&[0, 2, 3])]),
        case("standardise", F32, &[&[65_536, 512]], standardise),
        case("distances", F32, &[&[65_536, 1, 32], &[64, 32]], |_, x, _| vec![((x[0] - x[1]) * (x[0] - x[1])).reduce_sum(&[2])]),
        case("argmax", F16, &[&[2048, 50_257]], |_, x, _| vec![x[0].arg_max(1)]),
        case("scan_rows", F32, &[&[1, 1 << 24]], |_, x, _| vec![x[0].cum_sum(1)]),
        case("scan_rows", F32, &[SQUARE], |_, x, _| vec![x[0].cum_sum(1)]),
        case("scan_columns", F32, &[SQUARE], |_, x, _| vec![x[0].cum_sum(0)]),
        case("softmax", BF16, &[&[2048, 32_000]], |_, x, _| vec![x[0].softmax(-1)]),
        case("softmax", F32, &[&[262_144, 128]], |_, x, _| vec![x[0].softmax(-1)]),
        case("layer_norm", F16, &[&[32_768, 768], &[32_768, 768], &[768], &[768]], |_, x, _| vec![(x[0] + x[1]).layer_norm(x[2], x[3])]),
        case("rms_norm", BF16, &[&[16_384, 4096], &[4096]], |_, x, _| vec![x[0].rms_norm(x[1])]),
        case("lookup", BF16, &[&[50_000, 1024], &[65_536]], lookup),
        case("causal_attention", BF16, &[HEADS; 3], |graph, x, _| vec![graph.op("Attention", x.to_vec()).with("is_causal", true)]),
        case("cached_attention", BF16, &[&[4, 32, 1, 128], CACHE, CACHE], |_, x, _| vec![x[0].attention(x[1], x[2])]),
        case("product", F16, &[&[4097, 4093], &[4093, 4095]], |_, x, _| vec![x[0].matmul(x[1])]),
        case("product", BF16, &[&[8, 8192], SQUARE], |_, x, _| vec![x[0].matmul(x[1])]),
        case("gram", F64, &[&[1 << 20, 64]], |_, x, _| vec![x[0].transpose(&[1, 0]).matmul(x[0])]),
    ]
}

/// Each four inputs are a weight, its gradient and its two moments.
fn adam<'g>(graph: &'g GraphBuilder, x: &[Value<'g>], dtype: DType) -> Vec<Value<'g>> {
    let number = |value| graph.scalar(dtype, value);
    for &[weight, gradient, first, second] in x.as_chunks().0 {
        let first = first.assign(first * number(0.9) + gradient * number(0.1));
        let second = second.assign(second.abs() * number(0.999) + gradient * gradient * number(0.001));
        weight.assign(weight - first * number(1e-3) / (second.sqrt() + number(1e-8)));
    }
    Vec::new()
}

fn stencil<'g>(graph: &'g GraphBuilder, x: &[Value<'g>], dtype: DType) -> Vec<Value<'g>> {
    let end = |start| if start == 2 { i64::MAX } else { start - 2 };
    let at = |row, column| x[0].slice(0, row, end(row)).slice(1, column, end(column));
    vec![at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - at(1, 1) * graph.scalar(dtype, 4.0)]
}

fn rotary<'g>(graph: &'g GraphBuilder, x: &[Value<'g>], _: DType) -> Vec<Value<'g>> {
    let [low, high] = x[0].split(-1);
    vec![x[0] * x[1] + graph.op("Neg", [high]).concat(low, -1) * x[2]]
}

fn standardise<'g>(_: &'g GraphBuilder, x: &[Value<'g>], _: DType) -> Vec<Value<'g>> {
    let centred = x[0] - x[0].reduce_mean(&[0]);
    vec![centred / (centred * centred).reduce_mean(&[0]).sqrt()]
}

fn lookup<'g>(graph: &'g GraphBuilder, x: &[Value<'g>], _: DType) -> Vec<Value<'g>> {
    vec![x[0].gather((x[1].cast(F32).abs() * graph.scalar(F32, 49_999.0)).cast(I64), 0)]
}

pub async fn run(bench: &Bench) -> Result<()> {
    let mut peers = Child::python("array_peers.py")?;
    let mut ratios = Vec::new();
    for case in cases() {
        let own = microseconds(&bench.gpu, &case).await.context(case.name)?;
        let shapes = serde_json::to_string(&case.shapes)?;
        let [eager, compiled] = ["eager", "compiled"].map(|style| {
            peers
                .ask(&format!("graphed {style} {} {} {shapes}", case.name, case.dtype))
                .map(|seconds| seconds * 1e6)
        });
        let [eager, compiled] = [eager?, compiled?];
        let ratio = own / eager.min(compiled);
        let shape = Vec::from_iter(case.shapes[0].iter().map(u64::to_string)).join("×");
        let measured =
            format!("{ratio:.2}× ({own:.0} µs, against {eager:.0} eager and {compiled:.0} compiled)");
        report(&format!("`{}` of {shape} {}", case.name, case.dtype), measured, "≤ 1.5×", ratio <= 1.5);
        ratios.push(ratio);
    }
    let mean = geometric_mean(&ratios);
    report(
        &format!("the geometric mean of these {}", ratios.len()),
        format!("{mean:.2}×"),
        "≤ 1.05×",
        mean <= 1.05,
    );
    Ok(())
}

async fn microseconds(gpu: &Client, case: &Case) -> Result<f64> {
    let builder = GraphBuilder::default();
    let tensors = scattered_values(gpu, case)?;
    let inputs =
        tensors.iter().enumerate().map(|(number, tensor)| builder.bound(&format!("x{number}"), tensor));
    for (number, result) in
        (case.expression)(&builder, &Vec::from_iter(inputs), case.dtype).into_iter().enumerate()
    {
        result.output(&format!("y{number}"));
    }
    let graph = gpu.build_graph(&builder)?;
    let outputs = graph.launch().resident()?;
    let mut times = Vec::new();
    for _ in 0..6 {
        let launch =
            outputs.iter().fold(graph.launch(), |launch, (name, tensor)| launch.output(name, tensor));
        times.push(launch.repeat(REPEATS).await?.run.device_time.as_secs_f64() * 1e6 / f64::from(REPEATS));
    }
    Ok(median(times.split_off(1)))
}

/// Makes inputs between -1 and 1 on the device, since a card works faster on zeros than on data.
fn scattered_values(gpu: &Client, case: &Case) -> Result<Vec<Tensor>> {
    let builder = GraphBuilder::default();
    let seed = builder.input("seed", F64, [1]);
    for (number, shape) in case.shapes.iter().enumerate() {
        let limits = [number as f64, (number as u64 + shape.iter().product::<u64>()) as f64, 1.0];
        let counts = builder.op("Range", limits.map(|limit| builder.scalar(F64, limit))) + seed;
        let shape = Vec::from_iter(shape.iter().map(|&extent| extent as i64));
        (counts * counts).sin().cast(case.dtype).reshape(&shape).output(&number.to_string());
    }
    let launch =
        gpu.build_graph(&builder)?.launch().input("seed", telegpu_client::HostTensor::new([1], [0.5])?);
    let mut made = launch.resident()?;
    (0..case.shapes.len()).map(|number| made.remove(&number.to_string()).context("no output")).collect()
}
