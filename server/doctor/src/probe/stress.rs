//! The extra stages of `telegpud doctor --full`, which test memory, bandwidth and sustained GEMMs.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_compiler::harness::{ARENA_BYTES, Harness};
use telegpu_compiler::{Backend, Work};
use telegpu_graph::DType::*;
use telegpu_graph::{DType, Dim, Graph, GraphBuilder, HostTensor, Result, Size, refuse};
use telegpu_ipc::messages::BackendKind;

use super::Event;
use super::samples::{expect, integers, matrix, product, relu};
use super::stages::{stage, tell};

pub const STAGES: [&str; 4] = ["memory pattern", "bandwidth", "sustained f32", "sustained f16"];
const ROW: u64 = 4096;
const BEST_OF: usize = 5;

struct Scale {
    /// The size of one piece of test memory, which is well beyond the device's caches.
    piece_bytes: u64,
    most_bytes: u64,
    gemm_size: u64,
    gemm_time: Duration,
}

pub fn run<B: Backend>(harness: &Harness<B>, backend: BackendKind) {
    let scale = match backend {
        BackendKind::Cuda => Scale {
            piece_bytes: 256 << 20,
            most_bytes: u64::MAX,
            gemm_size: 4096,
            gemm_time: Duration::from_secs(2),
        },
        BackendKind::Cpu => Scale {
            piece_bytes: 4 << 20,
            most_bytes: 32 << 20,
            gemm_size: 256,
            gemm_time: Duration::from_millis(200),
        },
    };
    let report =
        |name, work: &dyn Fn() -> Result<String>| stage(name, |detail| work().map(|text| *detail = text));
    report(STAGES[0], &|| memory_pattern(harness, &scale));
    report(STAGES[1], &|| bandwidth(harness, &scale));
    report(STAGES[2], &|| sustained(harness, &scale, F32));
    report(STAGES[3], &|| sustained(harness, &scale, F16));
}

/// Makes the pattern of one piece of memory or, with `compares`, counts the words of each row that still match it.
fn pattern_graph(shape: [u64; 2], compares: bool) -> Result<Graph> {
    let graph: GraphBuilder = GraphBuilder::default();
    let noise = graph.input("noise", I64, shape);
    let [sign, offset] = ["sign", "offset"].map(|name| graph.input(name, I64, [] as [Dim; 0]));
    let pattern = noise * sign + offset;
    if compares {
        graph.input("piece", I64, shape).equal(pattern).cast(I32).reduce_sum(&[1]).output("matches");
    } else {
        pattern.output("pattern");
    }
    Graph::check(&graph.definition())
}

/// Fills memory with random words, different in each piece, and checks them once all is written. It then does
/// the same with every bit flipped.
fn memory_pattern<B: Backend>(harness: &Harness<B>, scale: &Scale) -> Result<String> {
    let shape = [scale.piece_bytes / 8 / ROW, ROW];
    let noise = SmallRng::seed_from_u64(0).random_iter().take((shape[0] * ROW) as usize);
    let noise = HostTensor::new(shape, noise.collect::<Vec<i64>>())?;
    let inputs = [noise.clone(), HostTensor::new([], [0_i64])?, HostTensor::new([], [0_i64])?, noise];
    let mut fill = harness.prepare(&pattern_graph(shape, false)?, &inputs[..3])?;
    let mut check = harness.prepare(&pattern_graph(shape, true)?, &inputs)?;

    // Whoever else is on the card must still be able to allocate.
    let memory = harness.backend.memory()?;
    let share = if memory.total - memory.free > (memory.total / 20).max(2 << 30) {
        memory.free / 2
    } else {
        memory.free / 10 * 9
    };
    // On a busy card this stage takes minutes, so each step forward starts its time limit again.
    let go_on = || tell(Event::Began(STAGES[0].to_owned()));
    let pieces = (0..share.min(scale.most_bytes) / scale.piece_bytes)
        .map_while(|_| harness.allocate(scale.piece_bytes).inspect(|_| go_on()).ok());
    let pieces = Vec::from_iter(pieces.chain([fill.bindings.outputs[0].clone()]));
    for sign in [1_i64, -1] {
        let choose = |inputs: &[std::rc::Rc<B::Buffer>], piece: usize| {
            go_on();
            let offset = if sign > 0 { piece as i64 } else { !(piece as i64) };
            harness
                .write(&inputs[1], &sign.to_le_bytes())
                .and_then(|()| harness.write(&inputs[2], &offset.to_le_bytes()))
        };
        for (index, piece) in pieces.iter().enumerate() {
            fill.bindings.outputs[0] = piece.clone();
            choose(&fill.bindings.inputs, index).and_then(|()| harness.finish(fill.body()))?;
        }
        for (index, piece) in pieces.iter().enumerate() {
            check.bindings.inputs[3] = piece.clone();
            choose(&check.bindings.inputs, index).and_then(|()| harness.finish(check.body()))?;
            let wrong = (shape[0] * ROW) as f64 - harness.result(&check)?.iter_f64().sum::<f64>();
            if wrong != 0.0 {
                refuse!(
                    DeviceFault,
                    "{wrong} words read back wrong in piece {} of {}",
                    index + 1,
                    pieces.len()
                );
            }
        }
    }
    let tested = Size(pieces.len() as u64 * scale.piece_bytes);
    drop(pieces);
    harness.backend.trim().map(|()| format!("{tested} of {}", Size(memory.total)))
}

fn bandwidth<B: Backend>(harness: &Harness<B>, scale: &Scale) -> Result<String> {
    let elements = scale.piece_bytes / 4;
    let job = harness
        .prepare(&relu(&[elements])?, &[HostTensor::new([elements], vec![1.0_f32; elements as usize])?])?;
    let buffer = &*harness.allocate(ARENA_BYTES as u64)?;
    let speed = |bytes: u64, time: &dyn Fn() -> Result<Duration>| {
        let best = (0..BEST_OF).try_fold(Duration::MAX, |best, _| time().map(|time| time.min(best)));
        best.map(|time| bytes as f64 / time.as_secs_f64() / 1e9)
    };
    let up = speed(ARENA_BYTES as u64, &|| {
        harness.finish(Work::Write { buffer, offset: 0, host: &harness.pinned, range: 0..ARENA_BYTES })
    })?;
    let down = speed(ARENA_BYTES as u64, &|| {
        harness.finish(Work::Read { buffer, offset: 0, host: &harness.pinned, range: 0..ARENA_BYTES })
    })?;
    let within = speed(2 * 4 * elements, &|| harness.finish(job.body()))?;
    Ok(format!("{up:.1} GB/s to the device, {down:.1} from it, {within:.1} within it"))
}

/// Measures the speed of sustained GEMMs. After each burst it checks the whole result, by comparing `C·v`
/// with `A·(Bᵀ·v)`.
fn sustained<B: Backend>(harness: &Harness<B>, scale: &Scale, dtype: DType) -> Result<String> {
    const BURSTS: u32 = 4;
    let size = scale.gemm_size;
    let width = scale.gemm_size as usize;
    let a = integers(1, size, 1);
    let b = integers(2, size, 1);
    let weights = Vec::from_iter((1..=size).map(|weight| weight as f64));
    let times = |matrix: &[f64], vector: &[f64]| {
        Vec::from_iter(
            matrix.chunks(width).map(|row| row.iter().zip(vector).map(|(x, y)| x * y).sum::<f64>()),
        )
    };
    let mut weighted_b = vec![0.0; width];
    for (row, weight) in b.chunks(width).zip(&weights) {
        weighted_b.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
    }
    let expected = times(&a, &weighted_b);

    let job = harness.prepare(&product(dtype, dtype, size)?, &[matrix(&a, dtype)?, matrix(&b, dtype)?])?;
    let instance = harness.backend.instantiate(&job.program, &job.bindings)?;
    let replay = |times| harness.finish(Work::Replay { instance: &instance, times, status: None });
    // The first run warms up, and is not timed.
    replay(1)?;
    let mut runs = 0;
    let mut busy = Duration::ZERO;
    for _ in 0..BURSTS {
        let start = Instant::now();
        while start.elapsed() < scale.gemm_time / BURSTS {
            runs += 10;
            busy += replay(10)?;
        }
        let sums = HostTensor::new([size], times(&harness.result(&job)?.to_f64_vec(), &weights))?;
        expect(&sums, expected.iter().copied())
            .map_err(|error| error.within("among the sums of the result's rows"))?;
    }
    let gigaflops = 2.0 * (size as f64).powi(3) * f64::from(runs) / busy.as_secs_f64() / 1e9;
    Ok(if gigaflops < 1e3 {
        format!("{gigaflops:.0} GFLOP/s at {size}³")
    } else {
        format!("{:.1} TFLOP/s at {size}³", gigaflops / 1e3)
    })
}
