//! The steps that a library, or a kernel that is not generated, carries out.

use telegpu_graph::DType;
use telegpu_graph::ops::{AttentionShape, Cost, Elementwise, KernelLaunch};

use super::{Access, Affine, Loop, Place, Register, ScalarId, Store};

/// A batch of row-major matrices, which a GEMM reads where they lie. Distances are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrices {
    pub place: Place,
    pub dtype: DType,
    pub offset: u64,
    /// The distance from one stored row to the next.
    pub pitch: u64,
    /// The distance from one matrix to the next, which is 0 if all products share one.
    pub stride: u64,
    /// Whether the product takes the stored rows as columns.
    pub is_transposed: bool,
}

/// A batch of products, `activation(alpha · A · B + beta · C + bias)`, into dense row-major matrices.
///
/// With 8-bit operands, B is transposed and A is not, k and n are multiples of 16, and only fp8 has an alpha.
#[derive(Clone, Debug, PartialEq)]
pub struct GemmStep {
    pub a: Matrices,
    pub b: Matrices,
    pub dtype: DType,
    pub tf32: bool,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub batch: u64,
    pub alpha: ScalarId,
    pub beta: ScalarId,
    /// C is shaped like the output, and may be the output.
    pub c: Option<Place>,
    /// The bias is one row.
    pub bias: Option<Place>,
    pub activation: Option<Elementwise>,
    pub output: Place,
}

impl Matrices {
    /// Describes dense matrices, each of which the product sees in this shape.
    pub fn dense(place: Place, dtype: DType, [rows, columns]: [u64; 2], is_transposed: bool) -> Self {
        let pitch = if is_transposed { rows } else { columns };
        Self { place, dtype, offset: 0, pitch, stride: rows * columns, is_transposed }
    }
}

impl GemmStep {
    pub fn outputs(&self) -> Matrices {
        Matrices::dense(self.output, self.dtype, [self.m, self.n], false)
    }

    pub fn cost(&self) -> Cost {
        let GemmStep { a, b, m, n, k, batch, .. } = *self;
        let [a_bytes, b_bytes] = [(a, m), (b, n)].map(|(operand, side)| {
            bytes_of(&[if operand.stride == 0 { 1 } else { batch }, side, k], operand.dtype.size())
        });
        let passes = 1 + u64::from(self.c.is_some());
        Cost {
            dtype: a.dtype,
            flops: [2, batch, m, n, k].iter().map(|&factor| factor as f64).product(),
            products: batch as f64,
            bytes_moved: a_bytes + b_bytes + bytes_of(&[passes, batch, m, n], self.dtype.size()),
        }
    }

    /// Returns the bias and the activation as a loop in place, for a library that cannot apply them.
    pub fn epilogue(&self) -> Option<Loop> {
        if self.bias.is_none() && self.activation.is_none() {
            return None;
        }
        let shape = [self.batch * self.m, self.n];
        let access = Access { place: self.output, dtype: self.dtype, position: Affine::dense(&shape) };
        let mut epilogue = Loop::over(&shape);
        let product = epilogue.load(access.clone());
        let value = self.apply_epilogue(&mut epilogue, product, Affine::new(0, [0, 1]));
        epilogue.stores.push(Store { access, value });
        epilogue.merge_axes();
        Some(epilogue)
    }

    /// Adds the code of the bias and the activation to a loop, in which `column` gives the output's column.
    pub fn apply_epilogue(&self, code: &mut Loop, mut value: Register, column: Affine) -> Register {
        if let Some(place) = self.bias {
            let bias = code.load(Access { place, dtype: self.dtype, position: column });
            value = code.apply(Elementwise::Add, self.dtype, &[value, bias]);
        }
        self.activation.map_or(value, |function| code.apply(function, self.dtype, &[value]))
    }
}

/// Each access has strides for batch, head, position and width, in that order. The rows of Q, K, V and the output
/// are contiguous, and start at multiples of 16 bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionStep {
    pub shape: AttentionShape,
    /// Q, K, V and perhaps a mask, which has keys in place of a width. Packed sequences have their bounds in its place,
    /// as a dense row of i32: where each starts, where the last one ends, and the number of positions.
    pub operands: Vec<Access>,
    /// One f32 that scales the scores further.
    pub factor: Option<Place>,
    pub output: Access,
}

impl AttentionStep {
    pub fn mask(&self) -> Option<&Access> {
        self.operands.get(3).filter(|_| self.shape.packing.is_none())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelStep {
    pub launch: KernelLaunch,
    pub operands: Vec<Place>,
    /// The operands that it overwrites.
    pub states: Vec<Place>,
    pub output: Place,
}

pub(super) fn bytes_of(extents: &[u64], element_bytes: usize) -> f64 {
    extents.iter().map(|&extent| extent as f64).product::<f64>() * element_bytes as f64
}
