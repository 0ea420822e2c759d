//! What a back end is asked to run.

use telegpu_graph::DType;
use telegpu_graph::ops::Elementwise;

/// One of a launch's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input(usize),
    Output(usize),
    Scratch(usize),
}

/// An index into a launch's scalars.
pub type ScalarId = usize;

/// No step is empty, and none writes a place that it reads, except for a GEMM's C.
#[derive(Clone, Debug)]
pub enum Step {
    Gemm(GemmStep),
    Map(MapStep),
}

impl Step {
    /// The places that are read, and last the one that is written.
    pub(super) fn places_mut(&mut self) -> Vec<&mut Place> {
        match self {
            Step::Gemm(gemm) => {
                let c = gemm.c.as_mut().map(|(place, _)| place);
                [&mut gemm.a, &mut gemm.b].into_iter().chain(c).chain([&mut gemm.output]).collect()
            }
            Step::Map(map) => {
                map.inputs.iter_mut().map(|input| &mut input.place).chain([&mut map.output]).collect()
            }
        }
    }
}

/// A strided batch of dense row-major products.
#[derive(Clone, Debug)]
pub struct GemmStep {
    pub dtype: DType,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub batch: u64,
    pub trans_a: bool,
    pub trans_b: bool,
    /// Elements from one matrix of A to the next; 0 repeats one matrix. Likewise for B.
    pub stride_a: u64,
    pub stride_b: u64,
    pub alpha: ScalarId,
    pub a: Place,
    pub b: Place,
    /// C, shaped like the output, with its beta.
    pub c: Option<(Place, ScalarId)>,
    pub output: Place,
}

/// Writes a dense output, each element from the inputs' elements at the same position.
#[derive(Clone, Debug)]
pub struct MapStep {
    pub dtype: DType,
    pub function: Function,
    /// The output's extents, innermost first, merged wherever every input allows. Never empty.
    pub extents: Vec<u64>,
    pub inputs: Vec<Operand>,
    pub output: Place,
}

#[derive(Clone, Debug)]
pub struct Operand {
    pub place: Place,
    /// Elements per step along each of the extents; 0 broadcasts. The first is 0 or 1.
    pub strides: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Zero,
    Copy,
    Scale(ScalarId),
    Apply(Elementwise),
}

impl MapStep {
    /// Broadcasts inputs of the given shapes to `shape`.
    pub(super) fn new(
        dtype: DType,
        function: Function,
        inputs: &[(Place, &[u64])],
        shape: &[u64],
        output: Place,
    ) -> Self {
        let mut extents: Vec<u64> = Vec::new();
        let mut operands: Vec<_> =
            inputs.iter().map(|&(place, _)| Operand { place, strides: Vec::new() }).collect();
        for (axis, &extent) in shape.iter().rev().enumerate().filter(|&(_, &extent)| extent != 1) {
            let strides: Vec<u64> = inputs.iter().map(|(_, shape)| broadcast_stride(shape, axis)).collect();
            let continues = |inner: u64| {
                operands
                    .iter()
                    .zip(&strides)
                    .all(|(operand, &stride)| operand.strides.last().map(|last| last * inner) == Some(stride))
            };
            match extents.last_mut() {
                Some(inner) if continues(*inner) => *inner *= extent,
                _ => {
                    extents.push(extent);
                    operands
                        .iter_mut()
                        .zip(strides)
                        .for_each(|(operand, stride)| operand.strides.push(stride));
                }
            }
        }
        if extents.is_empty() {
            extents.push(1);
            operands.iter_mut().for_each(|operand| operand.strides.push(0));
        }
        Self { dtype, function, extents, inputs: operands, output }
    }

    pub fn elements(&self) -> u64 {
        self.extents.iter().product()
    }
}

/// A dense tensor's stride along an axis that is counted from the innermost.
fn broadcast_stride(shape: &[u64], axis: usize) -> u64 {
    match shape.iter().rev().nth(axis) {
        None | Some(1) => 0,
        Some(_) => shape.iter().rev().take(axis).product(),
    }
}
