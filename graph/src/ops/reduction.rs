//! Reductions, and the operations that are built on one: scans, softmax and normalisations.
//!
//! All of them work on one *line* at a time, which is the elements that differ only along the chosen axes.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::elementwise::check_broadcasts;
use super::inputs::{axis, distinct_axes};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role};
use crate::{DType, Result, Scalar, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReductionKind {
    Sum,
    Mean,
    Product,
    Max,
    Min,
    ArgMax {
        takes_last: bool,
    },
    ArgMin {
        takes_last: bool,
    },
    CumSum {
        exclusive: bool,
        reverse: bool,
    },
    CumProd {
        exclusive: bool,
        reverse: bool,
    },
    LogCumSumExp,
    Softmax,
    /// This is layer normalisation if it `centers`, and RMS normalisation otherwise.
    Normalize {
        centers: bool,
        epsilon: f64,
    },
}

impl ReductionKind {
    /// Whether each line becomes one element. The other kinds keep the shape of their input.
    pub fn collapses_axes(self) -> bool {
        matches!(self, ReductionKind::Sum | ReductionKind::Mean | ReductionKind::Product)
            || self.picks_an_element()
            || self.gives_a_position()
    }

    /// Whether the result is one of the line's elements, as it is.
    pub fn picks_an_element(self) -> bool {
        matches!(self, ReductionKind::Max | ReductionKind::Min)
    }

    pub(super) fn can_be_folded(self) -> bool {
        self.picks_an_element()
            || matches!(
                self,
                ReductionKind::Sum | ReductionKind::Product | ReductionKind::CumSum { reverse: false, .. }
            )
    }

    pub fn gives_a_position(self) -> bool {
        matches!(self, ReductionKind::ArgMax { .. } | ReductionKind::ArgMin { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReductionOp {
    kind: ReductionKind,
    axes: Option<Vec<i64>>,
    keeps_axes: bool,
    no_axes_means_none: bool,
}

/// A reduction whose axes are known.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduction {
    pub kind: ReductionKind,
    /// The axes are in rising order, and there is at least one.
    pub axes: Vec<usize>,
}

impl ReductionOp {
    pub fn kind(&self) -> ReductionKind {
        self.kind
    }

    fn along(kind: ReductionKind, axis: Option<i64>, keeps_axes: bool) -> Result<Self> {
        Ok(Self { kind, axes: axis.map(|axis| vec![axis]), keeps_axes, no_axes_means_none: false })
    }

    fn reduction(kind: ReductionKind, given: &mut Attributes) -> Result<Self> {
        let axes = given.ints("axes")?;
        let keeps_axes = given.flag_or("keepdims", true)?;
        let no_axes_means_none = given.flag("noop_with_empty_axes")?;
        Ok(Self { kind, axes, keeps_axes, no_axes_means_none })
    }

    fn position(kind: fn(bool) -> ReductionKind, given: &mut Attributes) -> Result<Self> {
        let kind = kind(given.flag("select_last_index")?);
        Self::along(kind, given.int("axis")?.or(Some(0)), given.flag_or("keepdims", true)?)
    }

    fn cumulative(kind: fn(bool, bool) -> ReductionKind, given: &mut Attributes) -> Result<Self> {
        Self::along(kind(given.flag("exclusive")?, given.flag("reverse")?), given.int("axis")?, true)
    }

    fn softmax(given: &mut Attributes) -> Result<Self> {
        Self::along(ReductionKind::Softmax, given.int("axis")?.or(Some(-1)), true)
    }

    fn normalization(centers: bool, given: &mut Attributes) -> Result<Self> {
        if given.int("stash_type")?.is_some_and(|stash_type| stash_type != 1) {
            refuse!(InvalidGraph, "stash_type must be 1: statistics are kept in f32, or in f64 for f64");
        }
        let kind = ReductionKind::Normalize { centers, epsilon: given.number("epsilon", 1e-5)? };
        Self::along(kind, given.int("axis")?.or(Some(-1)), true)
    }

    fn chosen_axes(&self, inputs: &Inputs, rank: usize) -> Result<Vec<usize>> {
        let mut axes = match self.kind {
            ReductionKind::Normalize { .. } => {
                (axis(self.axes.as_ref().map_or(-1, |axes| axes[0]), rank)?..rank).collect()
            }
            ReductionKind::CumSum { .. } | ReductionKind::CumProd { .. } => {
                match inputs.required_ints(&self.axes, 1, "axis")?[..] {
                    [number] => vec![axis(number, rank)?],
                    _ => refuse!(ShapeMismatch, "axis must be one number"),
                }
            }
            _ => distinct_axes(&inputs.ints(&self.axes, 1, "axes")?.unwrap_or_default(), rank)?,
        };
        if axes.is_empty() && !self.no_axes_means_none {
            axes.extend(0..rank);
        }
        axes.sort();
        Ok(axes)
    }
}

impl Signature for ReductionOp {
    type Work = Reduction;

    const ROWS: &[Row<Self>] = &[
        ("ReduceSum", 1..=2, |given| ReductionOp::reduction(ReductionKind::Sum, given)),
        ("ReduceMean", 1..=2, |given| ReductionOp::reduction(ReductionKind::Mean, given)),
        ("ReduceProd", 1..=2, |given| ReductionOp::reduction(ReductionKind::Product, given)),
        ("ReduceMax", 1..=2, |given| ReductionOp::reduction(ReductionKind::Max, given)),
        ("ReduceMin", 1..=2, |given| ReductionOp::reduction(ReductionKind::Min, given)),
        ("ArgMax", 1..=1, |given| {
            ReductionOp::position(|takes_last| ReductionKind::ArgMax { takes_last }, given)
        }),
        ("ArgMin", 1..=1, |given| {
            ReductionOp::position(|takes_last| ReductionKind::ArgMin { takes_last }, given)
        }),
        ("CumSum", 1..=2, |given| {
            ReductionOp::cumulative(|exclusive, reverse| ReductionKind::CumSum { exclusive, reverse }, given)
        }),
        ("CumProd", 1..=2, |given| {
            ReductionOp::cumulative(|exclusive, reverse| ReductionKind::CumProd { exclusive, reverse }, given)
        }),
        ("LogCumSumExp", 1..=1, |given| {
            ReductionOp::along(ReductionKind::LogCumSumExp, given.int("axis")?.or(Some(0)), true)
        }),
        ("Softmax", 1..=1, ReductionOp::softmax),
        ("LayerNormalization", 2..=3, |given| ReductionOp::normalization(true, given)),
        ("RMSNormalization", 2..=2, |given| ReductionOp::normalization(false, given)),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        if self.kind.gives_a_position() { DType::I64 } else { inputs[0] }
    }

    fn role(&self, position: usize) -> Role {
        if position == 0 || matches!(self.kind, ReductionKind::Normalize { .. }) {
            Role::Data
        } else {
            Role::Value
        }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let input = inputs.spec(0);
        let kind = self.kind;
        let dtype = match kind {
            ReductionKind::Normalize { .. } => common_dtype(&inputs.dtypes(), Accepts::Floats)?,
            ReductionKind::Softmax | ReductionKind::LogCumSumExp => {
                common_dtype(&[input.dtype()], Accepts::Floats)?
            }
            _ if kind.picks_an_element() => common_dtype(&[input.dtype()], Accepts::NumbersOrBooleans)?,
            _ => common_dtype(&[input.dtype()], Accepts::Numbers)?,
        };
        if let ReductionKind::Normalize { .. } = kind {
            for (spec, name) in inputs.specs().into_iter().skip(1).zip(["the scale", "the bias"]) {
                check_broadcasts(name, spec.shape(), input.shape())?;
            }
        }
        let shape = input.shape();
        let axes = self.chosen_axes(inputs, shape.len())?;
        if axes.is_empty() {
            return Ok((input.clone(), Resolved::Alias));
        }
        let reduction = Reduction { kind, axes: axes.clone() };
        if !kind.collapses_axes() {
            return Ok((input.clone(), Resolved::Computed(reduction)));
        }

        let extent =
            |axis| if axes.contains(&axis) { self.keeps_axes.then_some(1) } else { Some(shape[axis]) };
        let dtype = self.dtype(&[dtype], 0);
        let resolved = if axes.iter().any(|&axis| shape[axis] == 0) {
            Resolved::Fill(result_of_empty_axes(kind, dtype)?)
        } else {
            Resolved::Computed(reduction)
        };
        Ok((TensorSpec::new(dtype, Vec::from_iter((0..shape.len()).filter_map(extent)))?, resolved))
    }
}

fn result_of_empty_axes(kind: ReductionKind, dtype: DType) -> Result<Scalar> {
    Ok(match kind {
        ReductionKind::ArgMax { .. } => {
            refuse!(ShapeMismatch, "the axis is empty, so it has no largest element")
        }
        ReductionKind::Max => Scalar::lowest(dtype),
        ReductionKind::ArgMin { .. } => {
            refuse!(ShapeMismatch, "the axis is empty, so it has no smallest element")
        }
        ReductionKind::Min => Scalar::highest(dtype),
        ReductionKind::Product => Scalar::Int(1),
        ReductionKind::Mean if dtype.is_float() => Scalar::Float(f64::NAN),
        _ => Scalar::Int(0),
    })
}
