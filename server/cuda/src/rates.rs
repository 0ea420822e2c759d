//! Measures how fast the library multiplies each type on this card.
//!
//! A card's attributes do not tell: a T4 has tensor cores for f16 and none for bf16, and a MIG instance or a vGPU
//! has a share of them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use telegpu_compiler::ir::{Plan, Segment, Step, Task};
use telegpu_compiler::{Bindings, Compiler, Ledger};
use telegpu_graph::device::Rates;
use telegpu_graph::{DType, Reason, Result};

use crate::driver::{Device, DeviceBuffer, Event, Pool, Stream};
use crate::matmul::dense_step;
use crate::program::Launcher;

/// The sizes of the square products that are tried in turn, so that a slow type never gets a large one.
const SIZES: [u64; 3] = [16, 1024, 4096];
/// A product that takes this long hides the cost of its launch.
const LONG_ENOUGH: Duration = Duration::from_micros(250);
/// The quickest of these counts. The first run loads the kernel, and another process may interrupt any.
const RUNS: u32 = 6;

/// No rate falls below that in `least`, which also stands for a type that the card cannot multiply.
pub fn measure(device: &Device, launcher: &Launcher, pool: &Rc<Pool>, least: Rates) -> Result<Rates> {
    let bench = Bench {
        device,
        launcher,
        pool,
        stream: Stream::new(device)?,
        start: Event::new(device)?,
        end: Event::new(device)?,
    };
    let rates = Rates {
        f64_flops: bench.flops(DType::F64).max(least.f64_flops),
        f32_flops: bench.flops(DType::F32).max(least.f32_flops),
        f16_flops: bench.flops(DType::F16).max(least.f16_flops),
        bf16_flops: bench.flops(DType::BF16).max(least.bf16_flops),
        i8_flops: bench.flops(DType::I8).max(least.i8_flops),
        fp8_flops: bench.flops(DType::F8E4M3).max(least.fp8_flops),
        ..least
    };
    // A failure that has ruined the context shows here.
    bench.stream.synchronize()?;
    pool.trim()?;
    Ok(rates)
}

struct Bench<'a> {
    device: &'a Device,
    launcher: &'a Launcher,
    pool: &'a Rc<Pool>,
    stream: Stream,
    start: Event,
    end: Event,
}

impl Bench<'_> {
    /// The best rate of the sizes that ran, or 0 if the card lacks the type or the memory for all of them.
    fn flops(&self, dtype: DType) -> f64 {
        let mut best = 0_f64;
        for size in SIZES {
            let Ok(time) = self.quickest_run(dtype, size) else { break };
            best = best.max(2.0 * size.pow(3) as f64 / time.as_secs_f64());
            if time >= LONG_ENOUGH {
                break;
            }
        }
        best
    }

    fn quickest_run(&self, dtype: DType, size: u64) -> Result<Duration> {
        let step = dense_step(dtype, [1, size, size, size]);
        let result_bytes = size * size * step.dtype.size() as u64;
        let task = Task { step: Step::Gemm(Box::new(step)), origins: Vec::new(), after: Vec::new(), lane: 0 };
        let segments = vec![Arc::new(Segment { tasks: vec![task], setup: 0 })];
        let code = self.launcher.compiler.compile(&Plan { segments, ..Plan::default() })?.remove(0);
        let compiled = self.launcher.load(self.device, code)?;
        let operand = self.allocate(size * size * dtype.size() as u64)?;
        let bindings = Bindings {
            inputs: vec![operand.clone(), operand.clone()],
            outputs: vec![self.allocate(result_bytes)?],
            scratch: Vec::new(),
            workspace: self.allocate(compiled.workspace_bytes)?,
            scalars: Rc::new([1.0, 0.0]),
        };
        operand.fill(&self.stream, 0)?;
        let mut quickest = Duration::MAX;
        for _ in 0..RUNS {
            let started = self.stream.record(&self.start);
            let launched =
                started.and_then(|()| self.launcher.launch(&self.stream, &compiled.program, 0, &bindings));
            let ended = launched.and_then(|()| self.stream.record(&self.end));
            // The buffers must outlive whatever was started, also after a failure.
            self.stream.synchronize().and(ended)?;
            let time = self.end.since(&self.start)?.filter(|time| !time.is_zero());
            quickest = quickest.min(time.unwrap_or(Duration::MAX));
        }
        Ok(quickest)
    }

    fn allocate(&self, bytes: u64) -> Result<Rc<DeviceBuffer>> {
        let buffer = Ledger::new(bytes, None).charge(bytes).map(|charge| self.pool.allocate(charge));
        let no_room = || Reason::OutOfMemory.error("the device has no room to measure its speed");
        buffer.transpose()?.flatten().map(Rc::new).ok_or_else(no_room)
    }
}
