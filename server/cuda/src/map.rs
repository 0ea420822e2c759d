//! Elementwise steps, on the kernels of `kernels/map.cu`.

use std::collections::HashMap;

use telegpu_compute::plan::{Function, MapStep};
use telegpu_compute::{Bindings, Buffer};
use telegpu_graph::limits::MAX_RANK;
use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Result};

use crate::driver::{Device, DeviceBuffer, Kernel, Module, Stream};

const PACK_BYTES: u64 = 16;
const THREADS: u32 = 256;
/// Past this, each thread takes several packs.
const MAX_BLOCKS: u64 = 1 << 20;

#[repr(i32)]
enum Code {
    Zero,
    Copy,
    Scale,
    Add,
    Mul,
    Relu,
}

#[repr(C)]
struct Arguments {
    output: u64,
    inputs: [u64; 2],
    packs: u64,
    extents: [u64; MAX_RANK],
    strides: [[u64; MAX_RANK]; 2],
    scalar: f64,
    rank: i32,
    function: Code,
}

/// For each type, the kernel that moves single elements and the one that moves 16 bytes at a time.
pub struct MapKernels(HashMap<DType, [Kernel; 2]>);

impl MapKernels {
    pub fn load(device: &Device) -> Result<Self> {
        let module = Module::load(device, include_str!("../kernels/map.ptx"))?;
        let pair = |dtype| {
            Ok((
                dtype,
                [module.kernel(&format!("map_{dtype}"))?, module.kernel(&format!("map_packed_{dtype}"))?],
            ))
        };
        DType::FLOATS.into_iter().map(pair).collect::<Result<_>>().map(Self)
    }

    pub fn launch(&self, stream: &Stream, step: &MapStep, bindings: &Bindings<DeviceBuffer>) -> Result<()> {
        let pack = PACK_BYTES / step.dtype.size() as u64;
        let is_packed = step.extents[0].is_multiple_of(pack);
        let arguments = arguments(step, bindings, if is_packed { pack } else { 1 });
        let blocks = arguments.packs.div_ceil(THREADS.into()).min(MAX_BLOCKS) as u32;
        // SAFETY: `Arguments` mirrors the kernels' parameter.
        unsafe { self.0[&step.dtype][usize::from(is_packed)].launch(stream, blocks, THREADS, &arguments) }
    }
}

fn arguments(step: &MapStep, bindings: &Bindings<DeviceBuffer>, pack: u64) -> Arguments {
    let (function, scalar) = match step.function {
        Function::Zero => (Code::Zero, 0.0),
        Function::Copy => (Code::Copy, 0.0),
        Function::Scale(factor) => (Code::Scale, bindings.scalars[factor]),
        Function::Apply(Elementwise::Add) => (Code::Add, 0.0),
        Function::Apply(Elementwise::Mul) => (Code::Mul, 0.0),
        Function::Apply(Elementwise::Relu) => (Code::Relu, 0.0),
    };
    let rank = step.extents.len();
    let mut arguments = Arguments {
        output: bindings.buffer(step.output).address(),
        inputs: [0; 2],
        packs: step.elements() / pack,
        extents: [1; MAX_RANK],
        strides: [[0; MAX_RANK]; 2],
        scalar,
        rank: rank as i32,
        function,
    };
    arguments.extents[..rank].copy_from_slice(&step.extents);
    arguments.extents[0] /= pack;
    for (index, input) in step.inputs.iter().enumerate() {
        arguments.inputs[index] = bindings.buffer(input.place).address();
        arguments.strides[index][..rank].copy_from_slice(&input.strides);
        arguments.strides[index][0] *= pack;
    }
    arguments
}
