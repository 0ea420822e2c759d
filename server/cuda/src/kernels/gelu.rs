//! Mirrors `kernels/gelu.cu`.

use telegpu_compute::plan::{Instruction, MapStep};
use telegpu_compute::{Bindings, Buffer};
use telegpu_graph::Result;
use telegpu_graph::ops::Elementwise;

use super::{BuiltIns, PACK, THREADS, blocks_for};
use crate::driver::{DeviceBuffer, Stream};

/// A thread that takes several packs hides more of the memory's latency than a new block does.
const MAX_THREADS: u64 = 1 << 19;

#[repr(C)]
pub(super) struct Arguments {
    output: u64,
    input: u64,
    packs: u64,
}

impl BuiltIns {
    /// `None` if the step is anything else than this kernel does.
    pub(super) fn gelu(
        &self,
        stream: &Stream,
        step: &MapStep,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Option<Result<()>> {
        let ([input], &[elements], output) = (&step.inputs[..], &step.extents[..], &step.output) else {
            return None;
        };
        let fits = step.program == [Instruction::Load(0), Elementwise::Gelu.into()]
            && [input, output]
                .iter()
                .all(|view| view.offset == 0 && view.strides == [1] && view.dtype == output.dtype)
            && elements.is_multiple_of(PACK);
        let kernel = self.gelu.get(output.dtype).filter(|_| fits)?;
        let [output, input] = [output, input].map(|view| bindings.buffer(view.place).address());
        let packs = elements / PACK;
        let geometry = blocks_for(packs.min(MAX_THREADS), THREADS, THREADS);
        // SAFETY: `Arguments` mirrors the kernel's parameter.
        Some(unsafe { kernel.launch(stream, geometry, &[Arguments { output, input, packs }]) })
    }
}
