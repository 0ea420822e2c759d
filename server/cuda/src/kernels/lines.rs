//! Mirrors `kernels/lines.cu`.

use telegpu_compute::plan::LineStep;
use telegpu_compute::{Bindings, Buffer};
use telegpu_graph::Result;
use telegpu_graph::ops::LineKind;

use super::{BuiltIns, THREADS, blocks_for};
use crate::driver::{DeviceBuffer, Stream};

#[derive(Default)]
#[repr(i32)]
enum Kind {
    #[default]
    Sum,
    Mean,
    Max,
    ArgMax,
    CumSum,
    Softmax,
    Normalize,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Arguments {
    output: u64,
    input: u64,
    scale: u64,
    bias: u64,
    lines: u64,
    length: u64,
    inner: u64,
    causal_queries: u64,
    epsilon: f64,
    kind: Kind,
    dtype: i32,
    team: u32,
    takes_last: i32,
    exclusive: i32,
    reverse: i32,
    zeroes_masked: i32,
    centers: i32,
}

impl BuiltIns {
    pub fn lines(&self, stream: &Stream, step: &LineStep, bindings: &Bindings<DeviceBuffer>) -> Result<()> {
        if let Some(launched) = self.normalize(stream, step, bindings) {
            return launched;
        }
        let address = |place| bindings.buffer(place).address();
        let common = Arguments {
            output: address(step.output),
            input: address(step.input),
            scale: step.scale.map_or(0, address),
            bias: step.bias.map_or(0, address),
            lines: step.outer * step.inner,
            length: step.length,
            inner: step.inner,
            dtype: step.dtype as i32,
            team: team(step),
            ..Arguments::default()
        };
        let arguments = match step.kind {
            LineKind::Sum => Arguments { kind: Kind::Sum, ..common },
            LineKind::Mean => Arguments { kind: Kind::Mean, ..common },
            LineKind::Max => Arguments { kind: Kind::Max, ..common },
            LineKind::ArgMax { takes_last } => {
                Arguments { kind: Kind::ArgMax, takes_last: takes_last.into(), ..common }
            }
            LineKind::CumSum { exclusive, reverse } => Arguments {
                kind: Kind::CumSum,
                exclusive: exclusive.into(),
                reverse: reverse.into(),
                ..common
            },
            LineKind::Softmax => Arguments { kind: Kind::Softmax, ..common },
            LineKind::AttentionWeights { queries } => {
                Arguments { kind: Kind::Softmax, causal_queries: queries, zeroes_masked: 1, ..common }
            }
            LineKind::Normalize { centers, epsilon } => {
                Arguments { kind: Kind::Normalize, centers: centers.into(), epsilon, ..common }
            }
        };
        let threads = arguments.team.max(THREADS);
        let geometry = blocks_for(arguments.lines, threads / arguments.team, threads);
        // SAFETY: `Arguments` mirrors the kernel's parameter.
        unsafe { self.lines.get(step.dtype.domain()).launch(stream, geometry, &[arguments]) }
    }
}

/// The threads that share a line. Where lines lie side by side, single threads read neighbouring bytes.
fn team(step: &LineStep) -> u32 {
    const LINES_THAT_FILL_A_DEVICE: u64 = 32_768;
    let is_wide = step.inner >= 16 && step.outer * step.inner >= LINES_THAT_FILL_A_DEVICE;
    match step.length {
        _ if is_wide => 1,
        ..=8 => 1,
        9..=256 => 32,
        257..=8192 => 256,
        _ => 1024,
    }
}
