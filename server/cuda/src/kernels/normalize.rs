//! Mirrors `kernels/normalize.cu`.

use telegpu_compute::plan::LineStep;
use telegpu_compute::{Bindings, Buffer};
use telegpu_graph::Result;
use telegpu_graph::ops::LineKind;

use super::{BuiltIns, PACK};
use crate::driver::{DeviceBuffer, Geometry, Stream};

const WARP: u64 = 32;
const PACKS_PER_THREAD: u64 = 8;
const ROWS_PER_BLOCK: u64 = 4;

#[repr(C)]
pub(super) struct Arguments {
    output: u64,
    input: u64,
    scale: u64,
    bias: u64,
    rows: u64,
    packs: i32,
    centers: i32,
    epsilon: f32,
}

impl BuiltIns {
    /// `None` if the step is anything else than this kernel does.
    pub(super) fn normalize(
        &self,
        stream: &Stream,
        step: &LineStep,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Option<Result<()>> {
        let LineKind::Normalize { centers, epsilon } = step.kind else { return None };
        let fits = step.inner == 1
            && step.length.is_multiple_of(PACK)
            && step.length <= PACK * PACKS_PER_THREAD * WARP;
        let kernel = self.normalize.get(step.dtype).filter(|_| fits)?;
        let blocks = i32::try_from(step.outer.div_ceil(ROWS_PER_BLOCK)).ok()?;
        let address = |place| bindings.buffer(place).address();
        let arguments = Arguments {
            output: address(step.output),
            input: address(step.input),
            scale: address(step.scale?),
            bias: step.bias.map_or(0, address),
            rows: step.outer,
            packs: (step.length / PACK) as i32,
            centers: centers.into(),
            epsilon: epsilon as f32,
        };
        let geometry = Geometry {
            grid: [blocks as u32, 1, 1],
            block: [(ROWS_PER_BLOCK * WARP) as u32, 1, 1],
            shared_bytes: 0,
        };
        // SAFETY: `Arguments` mirrors the kernel's parameter.
        Some(unsafe { kernel.launch(stream, geometry, &[arguments]) })
    }
}
