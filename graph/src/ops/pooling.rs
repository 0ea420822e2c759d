//! Pools, which reduce a window of each channel to one element.

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::cost::volume;
use super::signature::{Resolved, Row, Signature};
use super::sliding::{Slide, Sliding, spatial_extents};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::{DType, Dims, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PoolKind {
    Max,
    /// Gives the position in the whole input of each window's first maximum, which is what its gradient needs.
    PositionOfMax {
        is_column_major: bool,
    },
    Average {
        counts_padding: bool,
    },
    Norm {
        order: f64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolOp {
    pub kind: PoolKind,
    /// A global pool has none.
    sliding: Option<Box<Sliding>>,
    rounds_up: bool,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub kind: PoolKind,
    /// A global pool has none.
    pub slides: Vec<Slide>,
}

impl PoolOp {
    /// Whether no element of the input is left out, whatever its extents are.
    pub fn reads_every_element(&self) -> bool {
        self.sliding
            .as_ref()
            .is_none_or(|sliding| sliding.kernel.iter().all(|taps| sliding.reads_every_element(taps)))
    }

    fn sliding(kind: PoolKind, given: &mut Attributes) -> Result<Self> {
        let sliding = Sliding::parse(given)?;
        required(sliding.kernel.as_ref(), "kernel_shape")?;
        Ok(Self { kind, sliding: Some(Box::new(sliding)), rounds_up: given.flag("ceil_mode")? })
    }

    fn global(kind: PoolKind) -> Result<Self> {
        Ok(Self { kind, sliding: None, rounds_up: false })
    }
}

fn norm(given: &mut Attributes) -> Result<PoolKind> {
    Ok(PoolKind::Norm { order: given.count("p")?.unwrap_or(2) as f64 })
}

impl Signature for PoolOp {
    type Work = Pool;

    const ROWS: &[Row<Self>] = &[
        ("MaxPool", 1..=1, |given| PoolOp::sliding(PoolKind::Max, given)),
        ("MaxPoolIndices", 1..=1, |given| {
            PoolOp::sliding(PoolKind::PositionOfMax { is_column_major: given.flag("storage_order")? }, given)
        }),
        ("AveragePool", 1..=1, |given| {
            PoolOp::sliding(PoolKind::Average { counts_padding: given.flag("count_include_pad")? }, given)
        }),
        ("LpPool", 1..=1, |given| PoolOp::sliding(norm(given)?, given)),
        ("GlobalMaxPool", 1..=1, |_| PoolOp::global(PoolKind::Max)),
        ("GlobalAveragePool", 1..=1, |_| PoolOp::global(PoolKind::Average { counts_padding: false })),
        ("GlobalLpPool", 1..=1, |given| PoolOp::global(norm(given)?)),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        if let PoolKind::PositionOfMax { .. } = self.kind { DType::I64 } else { inputs[0] }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Pool>)> {
        let input = inputs.spec(0);
        let picks = matches!(self.kind, PoolKind::Max | PoolKind::PositionOfMax { .. });
        let dtype = common_dtype(&[input.dtype()], if picks { Accepts::Numbers } else { Accepts::Floats })?;
        let spatial = spatial_extents(input)?;
        let slides = match self.sliding.as_ref().and_then(|sliding| Some((sliding, sliding.kernel.as_ref()?)))
        {
            Some((sliding, taps)) if taps.len() == spatial.len() => {
                sliding.over(spatial, taps, self.rounds_up)?
            }
            Some((_, taps)) => {
                refuse!(
                    ShapeMismatch,
                    "kernel_shape is {}, and the input's spatial axes are {}",
                    Dims(taps),
                    Dims(spatial)
                )
            }
            None if spatial.contains(&0) => {
                refuse!(ShapeMismatch, "the input is {input}, so there is nothing to pool")
            }
            None => Vec::new(),
        };
        let overhangs = |slide: &Slide| {
            ((slide.steps - 1) * slide.stride + slide.reach()) as i64
                > slide.length as i64 + slide.before + slide.after
        };
        if self.kind == (PoolKind::Average { counts_padding: true })
            && slides.iter().any(|slide| slide.dilation > 1 && overhangs(slide))
        {
            refuse!(
                Unsupported,
                "count_include_pad is not supported where ceil_mode lets a dilated window reach past the padding, since ONNX's cases and ONNX Runtime disagree there; pad the input"
            );
        }
        let steps = (0..spatial.len()).map(|axis| slides.get(axis).map_or(1, |slide| slide.steps));
        let shape = Vec::from_iter(input.shape()[..2].iter().copied().chain(steps));
        Ok((
            TensorSpec::new(self.dtype(&[dtype], 0), shape)?,
            Resolved::Computed(Pool { kind: self.kind, slides }),
        ))
    }
}

impl Pool {
    pub(super) fn cost(&self, input: &TensorSpec, result: &TensorSpec) -> Cost {
        let taps = volume(&Vec::from_iter(self.slides.iter().map(|slide| slide.taps)));
        // Most taps are found in the cache.
        Cost::moving(input.bytes() as f64 + result.bytes() as f64 * (1.0 + taps / 2.0))
    }
}
