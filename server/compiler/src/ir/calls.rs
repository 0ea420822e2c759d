//! The steps that a library, or a kernel that is not generated, carries out.

use telegpu_graph::DType;
use telegpu_graph::ops::{AttentionShape, Combination, Convolution, Cost, Elementwise, KernelLaunch};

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
    /// The random numbers of a dropout, as [`Draws`] describes them.
    pub draws: Option<Place>,
    /// For the gradients, this has the attention's result and that one's gradient, whose rows are like those of Q.
    pub backward: Vec<Access>,
    pub output: Access,
}

/// A dropout has one dense row of u32 for each head. A weight stays if the product of its query's and its key's, which
/// wraps, is at least the threshold.
#[derive(Clone, Copy)]
pub struct Draws {
    /// The queries' numbers come first. Both kinds are padded to whole tiles.
    pub first_key: u64,
    pub count: u64,
    pub threshold: u32,
}

impl Draws {
    pub fn of(shape: &AttentionShape) -> Self {
        const LARGEST_TILE: u64 = 128;
        let [queries, keys] = [shape.q[2], shape.k[2]].map(|count| count.next_multiple_of(LARGEST_TILE));
        Self { first_key: queries, count: queries + keys, threshold: (shape.dropout * 2_f64.powi(32)) as u32 }
    }
}

impl AttentionStep {
    pub fn mask(&self) -> Option<&Access> {
        self.operands.get(3).filter(|_| self.shape.packing.is_none())
    }

    /// The gradients of Q, K and V follow one another in the output, each as batch × positions × heads × width.
    pub fn gradients(&self) -> [Access; 3] {
        let mut start = 0;
        [self.shape.q, self.shape.k, self.shape.v].map(|[batch, heads, positions, width]| {
            let mut position = Affine::dense(&[batch, positions, heads, width]);
            position.strides.swap(1, 2);
            position.offset = start;
            start += (batch * heads * positions * width) as i64;
            Access { position, ..self.output }
        })
    }
}

/// `activation(input ⋆ weights + residual + bias)`. Every tensor is dense, and has its channels last. Only a forward
/// convolution has more than two operands.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvolutionStep {
    pub shape: Convolution,
    pub input: Place,
    pub weights: Place,
    pub residual: Option<Place>,
    pub bias: Option<Place>,
    pub activation: Option<Elementwise>,
    pub output: Place,
}

impl ConvolutionStep {
    /// Returns all that follows the convolution as a loop in place, for a library that cannot apply it.
    pub fn epilogue(&self) -> Loop {
        let Convolution { dtype, batch, filters, .. } = self.shape;
        let shape = [batch * self.shape.along(|slide| slide.steps).iter().product::<u64>(), filters];
        let access = Access { place: self.output, dtype, position: Affine::dense(&shape) };
        let mut code = Loop::over(&shape);
        let mut value = code.load(access.clone());
        for (place, position) in [(self.residual, Affine::dense(&shape)), (self.bias, Affine::new(0, [0, 1]))]
        {
            if let Some(place) = place {
                let addend = code.load(Access { place, dtype, position });
                value = code.apply(Elementwise::Add, dtype, &[value, addend]);
            }
        }
        let value = self.activation.map_or(value, |function| code.apply(function, dtype, &[value]));
        code.stores.push(Store { access, value });
        code.merge_axes();
        code
    }
}

/// Combines each of `count` dense updates with the row of the output that an i64 names. A row outside it is left out.
///
/// Updates of one row come in any order. Unless they replace it, the type is f32, f64, i32, i64 or u64.
#[derive(Clone, Debug, PartialEq)]
pub struct ScatterStep {
    /// This is never a mean.
    pub combination: Combination,
    pub dtype: DType,
    /// The output has this many rows, each of `width` elements.
    pub length: u64,
    pub width: u64,
    pub count: u64,
    pub rows: Place,
    pub updates: Place,
    pub output: Place,
}

/// Keeps the box with the best score, drops those that overlap it too much, and goes on so with the rest, for each class.
#[derive(Clone, Debug, PartialEq)]
pub struct SuppressionStep {
    pub batch: u64,
    pub classes: u64,
    pub boxes: u64,
    /// A class keeps at most this many boxes.
    pub most: u64,
    /// These f32 are batch × boxes × 4, with a box's two least coordinates first.
    pub corners: Place,
    /// These f32 are batch × classes × boxes. Of equal scores the first is the better, and a box with NaN is never kept.
    pub scores: Place,
    /// This one f32 is the largest intersection over union that two kept boxes may have.
    pub overlap: Place,
    /// These i64 are batch × classes × most. Each class has its boxes from the best on, and then -1.
    pub output: Place,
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
