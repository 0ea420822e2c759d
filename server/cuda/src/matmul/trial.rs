//! Times two of cuBLASLt's algorithms against each other.
//!
//! A model reads its weights from memory, and a loop of one product finds them in the L2 cache. Other algorithms can win
//! in each case, so a trial times both, and adds them up.

use std::time::Duration;

use telegpu_compiler::ir::GemmStep;
use telegpu_compiler::{Allocate, Buffer};
use telegpu_graph::Result;

use super::call::Call;
use super::lt::{Lt, Solution};
use super::tiling::{ALIGNMENT, Matrix};
use super::types::scalar_words;
use crate::driver::{Device, DeviceBuffer, Event, Graph, GraphExec, Stream};

/// A longer product is not tuned, since others would wait for its trial, and the card's power limit would blur the times.
pub const LONGEST_PRODUCT: Duration = Duration::from_micros(250);
/// A short product is called several times in a row, so that the launch does not decide the time.
const SAMPLE: Duration = Duration::from_micros(50);
const MOST_CALLS: u64 = 8;
/// The quickest of these counts.
const ROUNDS: usize = 3;
/// A candidate must take at most this share of the time, so that noise changes no algorithm.
const WINNING_SHARE: f64 = 0.95;
/// In every type, this byte makes an ordinary number that is not zero.
const FILLING: u8 = 0x35;

pub struct Bench<'a> {
    pub device: &'a Device,
    pub stream: &'a Stream,
    pub allocate: Allocate<'a, DeviceBuffer>,
    /// The estimated time of one product.
    pub estimate: Duration,
}

impl Bench<'_> {
    /// A candidate that the library refuses to run is not quicker.
    pub(super) fn is_quicker(
        &self,
        library: &Lt,
        step: &GemmStep,
        candidate: &Solution,
        best: &Solution,
    ) -> Result<bool> {
        let problem = best.problem;
        let calls = (SAMPLE.div_duration_f64(self.estimate) as u64).clamp(1, MOST_CALLS);
        let bytes_of = |matrix: Matrix| {
            (matrix.span(problem.batch) * matrix.dtype.size() as u64).next_multiple_of(ALIGNMENT)
        };
        let a = (self.allocate)(bytes_of(problem.a))?;
        // Each call has a B of its own, so that all of them miss the cache.
        let b = (self.allocate)(calls * bytes_of(problem.b))?;
        let bias = (self.allocate)(step.n * step.dtype.size() as u64)?;
        let output = (self.allocate)(bytes_of(problem.output))?;
        let workspace = (self.allocate)(candidate.workspace_bytes().max(best.workspace_bytes()))?;
        let evictor = (self.allocate)(2 * self.device.card.l2_bytes()?)?;

        let call = |number: u64| Call {
            problem,
            a: a.address(),
            b: b.address() + number * bytes_of(problem.b),
            c: output.address(),
            output: output.address(),
            bias: best.epilogue.has_bias().then(|| bias.address()),
            scalars: scalar_words(step.dtype, 1.0, f64::from(step.c.is_some())),
            workspace: workspace.address(),
        };
        let capture = |solution| {
            let launch = |number| library.launch(self.stream, &call(number), solution);
            Graph::capture(self.stream, || (0..calls).try_for_each(launch))?.instantiate()
        };
        let Ok(challenger) = capture(candidate) else { return Ok(false) };
        let holder = capture(best)?;
        let filled = [&a, &b, &bias, &output].iter().try_for_each(|buffer| buffer.fill(self.stream, FILLING));
        let times = filled.and_then(|()| self.race([&challenger, &holder], &evictor));
        // The buffers must outlive whatever was started, also after a failure.
        self.stream.synchronize()?;
        times.map(|[challenger, holder]| challenger < holder.mul_f64(WINNING_SHARE))
    }

    fn race(&self, rivals: [&GraphExec; 2], evictor: &DeviceBuffer) -> Result<[Duration; 2]> {
        let start = Event::new(self.device)?;
        let end = Event::new(self.device)?;
        let mut quickest = [Duration::MAX; 2];
        for _ in 0..ROUNDS {
            for (rival, quickest) in rivals.iter().zip(&mut quickest) {
                evictor.fill(self.stream, 0)?;
                self.stream.record(&start)?;
                // The second launch finds in the cache what the first one has read.
                rival.launch(self.stream)?;
                rival.launch(self.stream)?;
                self.stream.record(&end)?;
                self.stream.synchronize()?;
                *quickest = end.since(&start)?.unwrap_or(Duration::MAX).min(*quickest);
            }
        }
        Ok(quickest)
    }
}
