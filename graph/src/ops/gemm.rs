//! `alpha · A · B + beta · C`.

use serde::{Deserialize, Serialize};

use super::{Attributes, common_dtype};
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
}

impl Default for Gemm {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 1.0, trans_a: false, trans_b: false }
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
    pub(super) fn parse(attributes: &mut Attributes) -> Result<Self> {
        Ok(Self {
            alpha: attributes.number("alpha", 1.0)?,
            beta: attributes.number("beta", 1.0)?,
            trans_a: attributes.flag("trans_a")?,
            trans_b: attributes.flag("trans_b")?,
        })
    }

    pub(super) fn result_dtype(&self, inputs: &[DType]) -> Result<DType> {
        let dtype = common_dtype(inputs)?;
        let held = |scalar: f64| if dtype == DType::F64 { scalar } else { f64::from(scalar as f32) };
        for (name, scalar) in [("alpha", self.alpha), ("beta", self.beta)] {
            if !held(scalar).is_finite() || (held(scalar) == 0.0) != (scalar == 0.0) {
                refuse!(
                    InvalidRequest,
                    "{name} is {scalar:e}; with {dtype} operands it must be a finite number in the range of {}",
                    dtype.accumulator()
                );
            }
        }
        Ok(dtype)
    }

    pub(super) fn inner_extent(&self, a: &[u64]) -> u64 {
        Side::of(a, !self.trans_a).map_or(0, |side| side.inner)
    }

    /// The separate products in a batch, and the bytes of operands that must be expanded to it.
    pub(super) fn batch_effort(&self, operands: &[&TensorSpec]) -> (f64, f64) {
        let Ok(GemmShape { m, n, k, batch, .. }) = self.shape(operands) else { return (0.0, 0.0) };
        let count = batch.iter().product::<u64>() as f64;
        let expanded = |operand: &TensorSpec, matrix: u64| {
            let matrices = (operand.elements() / matrix.max(1)) as f64;
            if matrices > 1.0 && matrices < count { operand.bytes() as f64 / matrices * count } else { 0.0 }
        };
        let is_one_product = operands[1].elements() == k * n && !self.trans_a;
        (
            if is_one_product { 1.0 } else { count },
            expanded(operands[0], m * k) + expanded(operands[1], k * n),
        )
    }

    /// Checks A, B and an optional C against each other.
    pub fn shape(&self, operands: &[&TensorSpec]) -> Result<GemmShape> {
        let ([a, b] | [a, b, _]) = operands else {
            refuse!(InvalidRequest, "a GEMM takes A, B and optionally C, not {} operands", operands.len());
        };
        let dtype = self.result_dtype(&operands.iter().map(|spec| spec.dtype()).collect::<Vec<_>>())?;
        let (a, b) = (a.shape(), b.shape());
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
        let (m, n, k) = (left.outer.unwrap_or(1), right.outer.unwrap_or(1), left.inner);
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

    /// The broken rule, and the transposition that would mend it, if one would.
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
