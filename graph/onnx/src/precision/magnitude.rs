//! How large a model's values are, as far as its constants tell.
//!
//! Inputs count as ordinary. What is multiplied by 1e-8, or has -1e9 added to it, is far from ordinary until
//! something scales it back or bounds it.

use telegpu_graph::ops::{Elementwise, Generator, Movement, Op, QuantizationOp, ReductionKind};
use telegpu_graph::{HostTensor, Node, f16};

/// Below this, f16 has fewer digits, and soon none.
const SMALLEST: f64 = f16::MIN_POSITIVE.to_f64_const();
/// This is the gentlest mask in common use. In 16 bits, it rounds away any score that it is added to.
const LARGEST: f64 = 1e4;
/// From here up to `LARGEST`, a factor counts as 1. Otherwise the estimates would drift in a deep model.
const SMALLEST_ORDINARY: f64 = 1e-3;

#[derive(Clone, Copy)]
pub struct Magnitude {
    /// The size of the largest element.
    largest: f64,
    /// The size of the smallest element, which decides how large a quotient gets.
    smallest: f64,
    pub subnormals: Subnormals,
}

/// How many of a constant's elements, zeros aside, are too small for f16. Any trained matrix has a few.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subnormals {
    None,
    Few,
    Many,
}

impl Magnitude {
    pub const ORDINARY: Self = Self { largest: 1.0, smallest: 1.0, subnormals: Subnormals::None };

    fn about(size: f64) -> Self {
        let size = rounded(size);
        Self { largest: size, smallest: size, subnormals: Subnormals::None }
    }

    pub fn is_too_large(self) -> bool {
        self.largest >= LARGEST
    }

    pub fn is_too_small(self) -> bool {
        is_subnormal(self.largest)
    }

    pub fn of_constant(values: &HostTensor) -> Self {
        let mut largest = 0.0_f64;
        let mut smallest = f64::INFINITY;
        let mut nonzeros = 0_u64;
        let mut subnormals = 0_u64;
        for value in values.iter_f64() {
            let size = if value.is_nan() { f64::INFINITY } else { value.abs() };
            largest = largest.max(size);
            smallest = smallest.min(size);
            nonzeros += u64::from(size > 0.0);
            subnormals += u64::from(is_subnormal(size));
        }
        let subnormals = match subnormals {
            0 => Subnormals::None,
            _ if subnormals <= nonzeros / 4 => Subnormals::Few,
            _ => Subnormals::Many,
        };
        Self { largest: rounded(largest), smallest: rounded(smallest), subnormals }
    }

    /// `known` has the magnitudes of the earlier values. `exponent` is the constant exponent of a `Pow`.
    pub fn of_result(node: &Node, known: &[Self], exponent: Option<f64>) -> Self {
        use Elementwise::*;
        let input = |position: usize| node.inputs.get(position).copied().flatten().map(|input| known[input]);
        let size = |position| input(position).map_or(0.0, |input| input.largest);
        let first = input(0).unwrap_or(Self::ORDINARY);
        match &node.op {
            Op::Generator(Generator::Constant(value) | Generator::ConstantOfShape { value, .. }) => {
                Self::of_constant(value)
            }
            Op::Movement(Movement::Concat { .. }) => {
                node.operands().map(|part| known[part]).fold(first, Self::joined)
            }
            Op::Movement(_) | Op::Cast(_) | Op::CheckOverflow(_) | Op::Elementwise(Neg | Abs) => first,
            Op::Gemm(gemm) => {
                let product = rounded(size(0) * size(1) * rounded(gemm.factor().abs()));
                Self::about(product.max(size(2) * gemm.beta.abs()))
            }
            Op::Sorting(_) if node.part.index == 0 => Self::about(size(0)),
            Op::Attention(_) => Self::about(size(2)),
            Op::Convolution(_) => Self::about(rounded(size(0) * size(1)).max(size(2))),
            Op::Einsum(_) => Self::about(node.operands().map(|operand| known[operand].largest).product()),
            Op::Activation(_) | Op::Pool(_) | Op::Resize(_) | Op::GridSample(_) | Op::Rotary(_) => {
                Self::about(size(0))
            }
            Op::Arrangement(_) | Op::Scatter(_) => Self::about(size(0).max(size(2))),
            Op::Strided(_) => Self::about(size(0).max(size(1))),
            Op::Choice(_) => Self::about(size(1).max(size(2))),
            Op::Quantization(QuantizationOp::Dequantize(_)) => Self::about(size(1) * f64::from(i8::MAX)),
            Op::Reduction(op) => match op.kind() {
                ReductionKind::Normalize { .. } => Self::about(size(1).max(size(2))),
                kind if kind == ReductionKind::Softmax || kind.gives_a_position() => Self::ORDINARY,
                _ => Self::about(size(0)),
            },
            Op::Elementwise(function) => Self::about(match function {
                Add | Sub | Min | Max => size(0).max(size(1)),
                Where => size(1).max(size(2)),
                Mul => size(0) * size(1),
                Div => size(0) / input(1).map_or(1.0, |divisor| divisor.smallest),
                Reciprocal => 1.0 / first.smallest,
                Sqrt => size(0).sqrt(),
                Pow => exponent.map_or(1.0, |exponent| size(0).powf(exponent)),
                Clip if input(1).is_some() && input(2).is_some() => size(0).min(size(1).max(size(2))),
                Clip | Relu | Gelu | GeluTanh | Floor | Ceil | Round => size(0),
                Tanh | Erf | Sin | Tan | Asin | Atan | Sinh | Asinh | Atanh | Log1p | Expm1 => {
                    size(0).min(1.0)
                }
                _ => 1.0,
            }),
            Op::Normalization(_)
            | Op::Quantization(_)
            | Op::Random(_)
            | Op::Recurrent(_)
            | Op::Selection(_) => Self::ORDINARY,
            Op::CheckMask(_)
            | Op::Generator(_)
            | Op::Sorting(_)
            | Op::State(_)
            | Op::Kernel(_)
            | Op::AttentionGradient(_) => Self::ORDINARY,
        }
    }

    fn joined(self, other: Self) -> Self {
        Self {
            largest: self.largest.max(other.largest),
            smallest: self.smallest.min(other.smallest),
            subnormals: self.subnormals.max(other.subnormals),
        }
    }
}

/// Whether some row, or else some column, of a constant's matrices has no element that f16 holds well.
pub fn has_subnormal_line(matrices: &HostTensor, are_rows: bool) -> bool {
    let [.., rows, columns] = *matrices.shape() else { return false };
    if matrices.spec().elements() == 0 {
        return false;
    }
    let mut largest = vec![0.0_f64; if are_rows { rows } else { columns } as usize];
    for (position, value) in (0_u64..).zip(matrices.iter_f64()) {
        let line = if are_rows { position / columns % rows } else { position % columns } as usize;
        largest[line] = largest[line].max(value.abs());
    }
    largest.into_iter().any(is_subnormal)
}

fn is_subnormal(size: f64) -> bool {
    size > 0.0 && size < SMALLEST
}

fn rounded(size: f64) -> f64 {
    match size {
        SMALLEST_ORDINARY..LARGEST => 1.0,
        _ if size.is_nan() => f64::INFINITY,
        _ => size,
    }
}
