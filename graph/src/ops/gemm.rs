//! `alpha · A · B + beta · C`.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::limits::MAX_GEMM_EXTENT;
use crate::{DType, Dims, Result, TensorSpec, broadcast, refuse};

/// The last two axes of A and B are the matrices, and the axes before them broadcast as batches.
/// A vector is a row on the left and a column on the right, as in NumPy's `matmul`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gemm {
    pub alpha: f64,
    pub beta: f64,
    pub trans_a: bool,
    pub trans_b: bool,
    /// The two scales are what fp8 operands were divided by. They multiply the product, as `alpha` does.
    pub scale_a: f64,
    pub scale_b: f64,
    /// The type of an fp8 product, and of its C. The default is f32.
    pub output_dtype: Option<DType>,
    /// Allows f32 operands to be rounded to TF32, on a card that has it.
    pub tf32: bool,
}

impl Default for Gemm {
    fn default() -> Self {
        Self {
            alpha: 1.0,
            beta: 1.0,
            trans_a: false,
            trans_b: false,
            scale_a: 1.0,
            scale_b: 1.0,
            output_dtype: None,
            tf32: false,
        }
    }
}

/// A GEMM's extents, for operands that fit each other.
#[derive(Clone, Debug, PartialEq)]
pub struct GemmShape {
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub batch: Vec<u64>,
    pub result: TensorSpec,
}

/// An operand after its transposition.
struct Side<'a> {
    batch: &'a [u64],
    /// The extent that stays in the result; a vector has none.
    outer: Option<u64>,
    /// The extent that is summed over.
    inner: u64,
}

impl<'a> Side<'a> {
    fn of(shape: &'a [u64], inner_is_last: bool) -> Option<Self> {
        match *shape {
            [] => None,
            [inner] => Some(Self { batch: &[], outer: None, inner }),
            [ref batch @ .., rows, columns] => {
                let (outer, inner) = if inner_is_last { (rows, columns) } else { (columns, rows) };
                Some(Self { batch, outer: Some(outer), inner })
            }
        }
    }
}

impl Gemm {
    fn parse(attributes: &mut Attributes) -> Result<Self> {
        Ok(Self {
            alpha: attributes.number("alpha", 1.0)?,
            beta: attributes.number("beta", 1.0)?,
            trans_a: attributes.flag("trans_a")?,
            trans_b: attributes.flag("trans_b")?,
            scale_a: attributes.number("scale_a", 1.0)?,
            scale_b: attributes.number("scale_b", 1.0)?,
            output_dtype: attributes.dtype("output_dtype")?,
            tf32: attributes.flag("tf32")?,
        })
    }

    /// Whether a product of these operands has to be a loop.
    pub fn has_no_library(operands: DType) -> bool {
        operands.is_integer() && operands != DType::I8
    }

    /// Returns the whole factor on the product: `alpha` times both scales.
    pub fn factor(&self) -> f64 {
        self.alpha * self.scale_a * self.scale_b
    }

    fn result_dtype(&self, inputs: &[DType]) -> Result<DType> {
        use DType::*;
        let dtype = match (inputs[0], inputs[1], self.output_dtype) {
            (F8E5M2, F8E5M2, _) => {
                refuse!(TypeMismatch, "no card multiplies f8e5m2 by f8e5m2; make one operand f8e4m3")
            }
            (a, b, wanted @ (None | Some(F32 | F16 | BF16))) if a.is_fp8() && b.is_fp8() => {
                wanted.unwrap_or(F32)
            }
            (I8, I8, None | Some(I32)) => I32,
            (a, _, Some(wanted)) if wanted != a || a.is_fp8() || a == I8 => {
                refuse!(
                    TypeMismatch,
                    "a product of {a} cannot be {wanted}; fp8 gives f32, f16 or bf16, i8 gives i32, and the others their own type"
                )
            }
            _ => common_dtype(&inputs[..2], Accepts::Numbers)?,
        };
        if let Some(c) = inputs.get(2).filter(|&&c| c != dtype) {
            refuse!(TypeMismatch, "C is {c} and the product is {dtype}; convert C");
        }
        if self.tf32 && inputs[0] != F32 {
            refuse!(TypeMismatch, "tf32 is for f32 operands, and these are {}; leave it out", inputs[0]);
        }
        let (holder, held): (_, fn(f64) -> f64) = match dtype {
            F64 => (F64, |scalar| scalar),
            _ if dtype.is_integer() => {
                (I32, |scalar| if f64::from(scalar as i32) == scalar { scalar } else { f64::NAN })
            }
            _ => (F32, |scalar| f64::from(scalar as f32)),
        };
        for (name, scalar) in
            [("alpha", self.alpha), ("alpha with the scales", self.factor()), ("beta", self.beta)]
        {
            if !held(scalar).is_finite() || (held(scalar) == 0.0) != (scalar == 0.0) {
                refuse!(
                    InvalidRequest,
                    "{name} is {scalar:e}; with {} operands it must be a finite number that {holder} can hold",
                    inputs[0]
                );
            }
        }
        Ok(dtype)
    }

    /// Estimates the work for operands that have passed the shape rule.
    pub fn cost(&self, operands: &[&TensorSpec]) -> Cost {
        let Ok(GemmShape { m, n, k, batch, result }) = self.shape(operands) else { return Cost::default() };
        if Self::has_no_library(operands[0].dtype()) {
            return Cost::moving(result.bytes() as f64 * k as f64);
        }
        let count = batch.iter().product::<u64>() as f64;
        let bytes = |operand: &TensorSpec, rows: u64, columns: u64| {
            let matrices = (operand.elements() / (rows * columns).max(1)) as f64;
            // 8-bit operands are padded, and one that broadcasts along only some batch axes is expanded.
            let padded = if operand.dtype().size() == 1 {
                rows as f64 * (columns + 15) as f64 * matrices
            } else {
                operand.bytes() as f64
            };
            if matrices > 1.0 && matrices < count { 3.0 * padded / matrices * count } else { padded }
        };
        Cost {
            dtype: operands[0].dtype(),
            flops: 2.0 * result.elements() as f64 * k as f64,
            bytes_moved: bytes(operands[0], m, k) + bytes(operands[1], n, k) + result.bytes() as f64,
            products: if operands[1].elements() == k * n && !self.trans_a { 1.0 } else { count },
        }
    }

    /// Checks A, B and an optional C against each other.
    pub fn shape(&self, operands: &[&TensorSpec]) -> Result<GemmShape> {
        let ([a, b] | [a, b, _]) = operands else {
            refuse!(InvalidRequest, "a GEMM takes A, B and optionally C, not {} operands", operands.len());
        };
        let dtype = self.result_dtype(&operands.iter().map(|spec| spec.dtype()).collect::<Vec<_>>())?;
        let a = a.shape();
        let b = b.shape();
        let mismatch = |rule: &str| format!("A is {} and B is {}: {rule}", Dims(a), Dims(b));

        let (Some(left), Some(right)) = (Side::of(a, !self.trans_a), Side::of(b, self.trans_b)) else {
            refuse!(
                ShapeMismatch,
                "{}",
                mismatch("a GEMM needs matrices or vectors. Scale with alpha instead")
            );
        };
        if left.inner != right.inner {
            refuse!(ShapeMismatch, "{}", mismatch(&self.inner_rule(a, b)));
        }
        let Some(batch) = broadcast(left.batch, right.batch) else {
            refuse!(
                ShapeMismatch,
                "{}",
                mismatch("the batch extents, before the last two, must be equal or 1")
            );
        };
        let m = left.outer.unwrap_or(1);
        let n = right.outer.unwrap_or(1);
        let k = left.inner;
        let result = TensorSpec::new(
            dtype,
            batch.iter().copied().chain(left.outer).chain(right.outer).collect::<Vec<_>>(),
        )?;
        if m.max(n).max(k) > MAX_GEMM_EXTENT {
            refuse!(
                LimitExceeded,
                "{}",
                mismatch(&format!("m, n and k may each be {MAX_GEMM_EXTENT} at most. Split the product"))
            );
        }
        if let Some(c) = operands.get(2)
            && broadcast(c.shape(), result.shape()).as_deref() != Some(result.shape())
        {
            refuse!(
                ShapeMismatch,
                "C is {} and the product is {}: C must have the product's shape, or broadcast to it",
                Dims(c.shape()),
                Dims(result.shape())
            );
        }
        Ok(GemmShape { m, n, k, batch, result })
    }

    /// Words the rule that the inner extents break, and suggests a transposition if one would mend it.
    fn inner_rule(&self, a: &[u64], b: &[u64]) -> String {
        let fits = |trans_a: bool, trans_b| {
            Side::of(a, !trans_a).map(|side| side.inner) == Side::of(b, trans_b).map(|side| side.inner)
        };
        let flip =
            |is_set, name| if is_set { format!("to leave out {name}") } else { format!("to set {name}") };
        let hint = if fits(self.trans_a, !self.trans_b) {
            format!(". Did you mean {}?", flip(self.trans_b, "trans_b"))
        } else if fits(!self.trans_a, self.trans_b) {
            format!(". Did you mean {}?", flip(self.trans_a, "trans_a"))
        } else if fits(!self.trans_a, !self.trans_b) {
            ". Did you mean to swap A and B?".to_owned()
        } else {
            String::new()
        };
        let axis = |shape: &[u64], is_last| match (shape.len(), is_last) {
            (1, _) => "length",
            (_, true) => "columns",
            (_, false) => "rows",
        };
        format!("A's {} must equal B's {}{hint}", axis(a, !self.trans_a), axis(b, self.trans_b))
    }
}

impl Signature for Gemm {
    type Work = Self;

    const ROWS: &[Row<Self>] = &[
        ("Gemm", 2..=3, Gemm::parse),
        ("MatMul", 2..=2, |given| Ok(Gemm { tf32: given.flag("tf32")?, ..Gemm::default() })),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        Ok((self.shape(&inputs.specs())?.result, Resolved::Computed(*self)))
    }

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        self.result_dtype(inputs).unwrap_or(inputs[0])
    }
}
