//! The stages of `--full`.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_compute::rig::{ARENA_BYTES, Rig};
use telegpu_compute::{Backend, Work};
use telegpu_graph::DType::{self, *};
use telegpu_graph::{Dim, Graph, GraphDef, HostTensor, NodeDef, Result, Size, refuse};

use super::self_test::{expect, integers, matrix, product};
use super::{Event, stage, tell};
use crate::messages::BackendKind;

pub const STAGES: [&str; 4] = ["memory pattern", "bandwidth", "sustained f32", "sustained f16"];
const ROW: u64 = 4096;
const BEST_OF: usize = 5;

struct Scale {
    /// Well past the device's caches.
    piece_bytes: u64,
    most_bytes: u64,
    gemm_size: u64,
    gemm_time: Duration,
}

pub fn run<B: Backend>(rig: &Rig<B>, backend: BackendKind) {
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
    report(STAGES[0], &|| memory_pattern(rig, &scale));
    report(STAGES[1], &|| bandwidth(rig, &scale));
    report(STAGES[2], &|| sustained(rig, &scale, F32));
    report(STAGES[3], &|| sustained(rig, &scale, F16));
}

/// Fills memory with random words, different in each piece, and checks them once all is written.
/// Then the same with every bit flipped.
fn memory_pattern<B: Backend>(rig: &Rig<B>, scale: &Scale) -> Result<String> {
    let shape = [scale.piece_bytes / 8 / ROW, ROW];
    let pattern = GraphDef::default()
        .input("noise", I64, shape)
        .input("sign", I64, [] as [Dim; 0])
        .input("offset", I64, [] as [Dim; 0])
        .node(NodeDef::new("signed", "Mul", ["noise", "sign"]))
        .node(NodeDef::new("pattern", "Add", ["signed", "offset"]));
    let comparison = pattern
        .clone()
        .input("piece", I64, shape)
        .node(NodeDef::new("same", "Equal", ["piece", "pattern"]))
        .node(NodeDef::new("counted", "Cast", ["same"]).with("to", I32))
        .node(NodeDef::new("matches", "ReduceSum", ["counted"]).with("axes", vec![1_i64]));
    let noise = SmallRng::seed_from_u64(0).random_iter().take((shape[0] * ROW) as usize);
    let noise = HostTensor::new(shape, noise.collect::<Vec<i64>>())?;
    let inputs = [noise.clone(), HostTensor::new([], [0_i64])?, HostTensor::new([], [0_i64])?, noise];
    let mut fill = rig.prepare(&Graph::check(&pattern.output("pattern"))?, &inputs[..3])?;
    let mut check = rig.prepare(&Graph::check(&comparison.output("matches"))?, &inputs)?;

    // Whoever else is on the card must still be able to allocate.
    let memory = rig.backend.memory()?;
    let share = if memory.total - memory.free > (memory.total / 20).max(2 << 30) {
        memory.free / 2
    } else {
        memory.free / 10 * 9
    };
    // On a busy card this stage takes minutes, so each step forward starts its time limit again.
    let go_on = || tell(Event::Began(STAGES[0].to_owned()));
    let pieces = (0..share.min(scale.most_bytes) / scale.piece_bytes)
        .map_while(|_| rig.allocate(scale.piece_bytes).inspect(|_| go_on()).ok());
    let pieces = Vec::from_iter(pieces.chain([fill.bindings.outputs[0].clone()]));
    for sign in [1_i64, -1] {
        let choose = |inputs: &[std::rc::Rc<B::Buffer>], piece: usize| {
            go_on();
            let offset = if sign > 0 { piece as i64 } else { !(piece as i64) };
            rig.write(&inputs[1], &sign.to_le_bytes())
                .and_then(|()| rig.write(&inputs[2], &offset.to_le_bytes()))
        };
        for (index, piece) in pieces.iter().enumerate() {
            fill.bindings.outputs[0] = piece.clone();
            choose(&fill.bindings.inputs, index).and_then(|()| rig.finish(fill.body()))?;
        }
        for (index, piece) in pieces.iter().enumerate() {
            check.bindings.inputs[3] = piece.clone();
            choose(&check.bindings.inputs, index).and_then(|()| rig.finish(check.body()))?;
            let wrong = (shape[0] * ROW) as f64 - rig.result(&check)?.iter_f64().sum::<f64>();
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
    rig.backend.trim().map(|()| format!("{tested} of {}", Size(memory.total)))
}

fn bandwidth<B: Backend>(rig: &Rig<B>, scale: &Scale) -> Result<String> {
    let elements = scale.piece_bytes / 4;
    let graph =
        GraphDef::default().input("x", F32, [elements]).node(NodeDef::new("y", "Relu", ["x"])).output("y");
    let job = rig
        .prepare(&Graph::check(&graph)?, &[HostTensor::new([elements], vec![1.0_f32; elements as usize])?])?;
    let buffer = &*rig.allocate(ARENA_BYTES as u64)?;
    let speed = |bytes: u64, time: &dyn Fn() -> Result<Duration>| {
        let best = (0..BEST_OF).try_fold(Duration::MAX, |best, _| time().map(|time| time.min(best)));
        best.map(|time| bytes as f64 / time.as_secs_f64() / 1e9)
    };
    let up = speed(ARENA_BYTES as u64, &|| {
        rig.finish(Work::Write { buffer, offset: 0, host: &rig.pinned, range: 0..ARENA_BYTES })
    })?;
    let down = speed(ARENA_BYTES as u64, &|| {
        rig.finish(Work::Read { buffer, offset: 0, host: &rig.pinned, range: 0..ARENA_BYTES })
    })?;
    let within = speed(2 * 4 * elements, &|| rig.finish(job.body()))?;
    Ok(format!("{up:.1} GB/s to the device, {down:.1} from it, {within:.1} within it"))
}

/// Checks every element of a result after each burst, by comparing `C·v` with `A·(Bᵀ·v)`.
fn sustained<B: Backend>(rig: &Rig<B>, scale: &Scale, dtype: DType) -> Result<String> {
    const BURSTS: u32 = 4;
    let (size, width) = (scale.gemm_size, scale.gemm_size as usize);
    let (a, b) = (integers(1, size, 1), integers(2, size, 1));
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

    let job = rig.prepare(&product(dtype, dtype, size)?, &[matrix(&a, dtype)?, matrix(&b, dtype)?])?;
    let instance = rig.backend.instantiate(&job.program, &job.bindings)?;
    let replay = |times| rig.finish(Work::Replay { instance: &instance, times, status: None });
    let (mut runs, mut busy) = (0, replay(1).map(|_| Duration::ZERO)?);
    for _ in 0..BURSTS {
        let start = Instant::now();
        while start.elapsed() < scale.gemm_time / BURSTS {
            (runs, busy) = (runs + 10, busy + replay(10)?);
        }
        let sums = HostTensor::new([size], times(&rig.result(&job)?.to_f64_vec(), &weights))?;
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
