//! Operations that work along lines of a tensor: reductions, scans and normalisations.

use serde::{Deserialize, Serialize};

use super::elementwise::check_broadcasts;
use super::inputs::{axis, distinct_axes};
use super::{Accepts, Attributes, Form, Inputs, Op, common_dtype};
use crate::{DType, Result, Scalar, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LineKind {
    Sum,
    Mean,
    Max,
    ArgMax {
        takes_last: bool,
    },
    CumSum {
        exclusive: bool,
        reverse: bool,
    },
    Softmax,
    /// A softmax in which a line that is masked whole gives zeros. With `queries` above 0, line `i`
    /// sees only the positions up to `i % queries`.
    AttentionWeights {
        queries: u64,
    },
    /// Layer normalisation if it `centers`, else RMS normalisation.
    Normalize {
        centers: bool,
        epsilon: f64,
    },
}

impl LineKind {
    pub fn reduces(self) -> bool {
        matches!(self, LineKind::Sum | LineKind::Mean | LineKind::Max | LineKind::ArgMax { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LineOp {
    pub(super) kind: LineKind,
    axes: Option<Vec<i64>>,
    keeps_axes: bool,
    no_axes_means_none: bool,
}

/// The operand seen as `outer × length × inner`, with lines along the middle.
#[derive(Clone, Debug, PartialEq)]
pub struct Lines {
    pub kind: LineKind,
    pub outer: u64,
    pub length: u64,
    pub inner: u64,
    /// The order into which the operand's axes must be put first, if the chosen ones are not neighbours.
    pub order: Option<Vec<usize>>,
}

impl Lines {
    /// Several passes, and a few long lines cannot keep a device busy.
    pub(super) fn slowness(&self) -> f64 {
        const LINES_THAT_FILL_A_DEVICE: u64 = 128;
        let passes = if self.kind.reduces() { 2.0 } else { 6.0 };
        passes * (LINES_THAT_FILL_A_DEVICE / (self.outer * self.inner).max(1)).clamp(1, 32) as f64
    }
}

impl LineOp {
    pub fn kind(&self) -> LineKind {
        self.kind
    }

    fn along(kind: LineKind, axis: Option<i64>, keeps_axes: bool) -> Result<Op> {
        Ok(Op::Lines(Self { kind, axes: axis.map(|axis| vec![axis]), keeps_axes, no_axes_means_none: false }))
    }

    pub(super) fn reduction(kind: LineKind, given: &mut Attributes) -> Result<Op> {
        let (axes, keeps_axes) = (given.ints("axes")?, given.flag_or("keepdims", true)?);
        Ok(Op::Lines(Self {
            kind,
            axes,
            keeps_axes,
            no_axes_means_none: given.flag("noop_with_empty_axes")?,
        }))
    }

    pub(super) fn arg_max(given: &mut Attributes) -> Result<Op> {
        let kind = LineKind::ArgMax { takes_last: given.flag("select_last_index")? };
        Self::along(kind, given.int("axis")?.or(Some(0)), given.flag_or("keepdims", true)?)
    }

    pub(super) fn cumulative_sum(given: &mut Attributes) -> Result<Op> {
        Self::along(
            LineKind::CumSum { exclusive: given.flag("exclusive")?, reverse: given.flag("reverse")? },
            given.int("axis")?,
            true,
        )
    }

    pub(super) fn softmax(given: &mut Attributes) -> Result<Op> {
        Self::along(LineKind::Softmax, given.int("axis")?.or(Some(-1)), true)
    }

    pub(super) fn normalization(centers: bool, given: &mut Attributes) -> Result<Op> {
        if given.int("stash_type")?.is_some_and(|stash_type| stash_type != 1) {
            refuse!(InvalidGraph, "stash_type must be 1: statistics are kept in f32, or in f64 for f64");
        }
        let kind = LineKind::Normalize { centers, epsilon: given.number("epsilon", 1e-5)? };
        Self::along(kind, given.int("axis")?.or(Some(-1)), true)
    }

    fn chosen_axes(&self, inputs: &Inputs, rank: usize) -> Result<Vec<usize>> {
        let mut axes = match self.kind {
            LineKind::Normalize { .. } => {
                (axis(self.axes.as_ref().map_or(-1, |axes| axes[0]), rank)?..rank).collect()
            }
            LineKind::CumSum { .. } => match inputs.required_ints(&self.axes, 1, "axis")?[..] {
                [number] => vec![axis(number, rank)?],
                _ => refuse!(ShapeMismatch, "axis must be one number"),
            },
            _ => distinct_axes(&inputs.ints(&self.axes, 1, "axes")?.unwrap_or_default(), rank)?,
        };
        if axes.is_empty() && !self.no_axes_means_none {
            axes.extend(0..rank);
        }
        axes.sort();
        Ok(axes)
    }

    pub(super) fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Form)> {
        let (input, kind) = (inputs.spec(0), self.kind);
        let dtype = match kind {
            LineKind::Normalize { .. } => common_dtype(&inputs.dtypes(), Accepts::Floats)?,
            LineKind::Softmax => common_dtype(&[input.dtype()], Accepts::Floats)?,
            LineKind::Max => common_dtype(&[input.dtype()], Accepts::NumbersOrBooleans)?,
            _ => common_dtype(&[input.dtype()], Accepts::Numbers)?,
        };
        if let LineKind::Normalize { .. } = kind {
            let mut named = inputs.specs().into_iter().skip(1).zip(["the scale", "the bias"]);
            named.try_for_each(|(spec, name)| check_broadcasts(name, spec.shape(), input.shape()))?;
        }
        let shape = input.shape();
        let axes = self.chosen_axes(inputs, shape.len())?;
        let (Some(&first), Some(&last)) = (axes.first(), axes.last()) else {
            return Ok((input.clone(), Form::Alias));
        };
        let others: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
        let size = |axes: &mut dyn Iterator<Item = &usize>| axes.map(|&axis| shape[axis]).product();
        let order = (last - first >= axes.len()).then(|| [&others[..], &axes].concat());
        let is_outer = |&&axis: &&usize| order.is_some() || axis < first;
        let (outer, inner) = (
            size(&mut others.iter().filter(is_outer)),
            size(&mut others.iter().filter(|axis| !is_outer(axis))),
        );
        let lines = Lines { kind, outer, length: size(&mut axes.iter()), inner, order };
        if !kind.reduces() {
            return Ok((input.clone(), Form::Lines(lines)));
        }

        let extent =
            |axis| if axes.contains(&axis) { self.keeps_axes.then_some(1) } else { Some(shape[axis]) };
        let dtype = if let LineKind::ArgMax { .. } = kind { DType::I64 } else { dtype };
        let form = if lines.length == 0 { Form::Fill(of_nothing(kind, dtype)?) } else { Form::Lines(lines) };
        Ok((TensorSpec::new(dtype, Vec::from_iter((0..shape.len()).filter_map(extent)))?, form))
    }
}

fn of_nothing(kind: LineKind, dtype: DType) -> Result<Scalar> {
    Ok(match kind {
        LineKind::ArgMax { .. } => refuse!(ShapeMismatch, "the axis is empty, so it has no largest element"),
        LineKind::Max if dtype.is_integer() => Scalar::Int(-1 << (8 * dtype.size() - 1)),
        LineKind::Max if dtype.is_float() => Scalar::Float(f64::NEG_INFINITY),
        LineKind::Mean if dtype.is_float() => Scalar::Float(f64::NAN),
        _ => Scalar::Int(0),
    })
}
