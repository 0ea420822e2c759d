//! Operations that lay elements out in a pattern, and that take more than one view to do so.

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::inputs::{axis, check_one_number, distinct_axes, extents};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role};
use crate::{DType, Dims, Result, TensorSpec, refuse};

/// A list that is `None` here may come as an input instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ArrangementOp {
    Pad { mode: PadMode, pads: Option<Vec<i64>>, axes: Option<Vec<i64>>, value: f64 },
    Tile { repeats: Option<Vec<i64>> },
    Blocks(Blocks),
    Trilu { keeps_upper: bool },
    OneHot { axis: i64 },
}

#[derive(Clone, Debug)]
pub enum Arrangement {
    /// Each axis has the padding before and after it, of which a negative one cuts elements off. A second operand takes
    /// the place of `value`.
    Pad {
        mode: PadMode,
        pads: Vec<[i64; 2]>,
        value: f64,
    },
    Tile,
    Blocks(Blocks),
    /// A second operand moves the diagonal.
    Trilu {
        keeps_upper: bool,
    },
    /// The operands are the indices, and the two values for off and on.
    OneHot {
        axis: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PadMode {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

/// Moves square blocks of pixels into the channels, or back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    pub size: u64,
    pub to_space: bool,
    /// Whether the pixels of a block are neighbours among the channels.
    pub is_channel_major: bool,
}

fn parse_pad(given: &mut Attributes) -> Result<ArrangementOp> {
    use PadMode::*;
    let modes = [("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)];
    Ok(ArrangementOp::Pad {
        mode: given.choice("mode", &modes)?.unwrap_or(Constant),
        pads: given.ints("pads")?,
        axes: given.ints("axes")?,
        value: given.number("value", 0.0)?,
    })
}

fn parse_blocks(to_space: bool, given: &mut Attributes) -> Result<ArrangementOp> {
    let size = required(given.count("blocksize")?, "blocksize")?;
    let is_channel_major = given.choice("mode", &[("DCR", false), ("CRD", true)])?.unwrap_or(false);
    Ok(ArrangementOp::Blocks(Blocks { size, to_space, is_channel_major }))
}

impl Signature for ArrangementOp {
    type Work = Arrangement;

    const ROWS: &[Row<Self>] = &[
        ("Pad", 1..=4, parse_pad),
        ("Tile", 1..=2, |given| Ok(ArrangementOp::Tile { repeats: given.ints("repeats")? })),
        ("DepthToSpace", 1..=1, |given| parse_blocks(true, given)),
        ("SpaceToDepth", 1..=1, |given| parse_blocks(false, given)),
        ("Trilu", 1..=2, |given| Ok(ArrangementOp::Trilu { keeps_upper: given.flag_or("upper", true)? })),
        ("OneHot", 3..=3, |given| Ok(ArrangementOp::OneHot { axis: given.int("axis")?.unwrap_or(-1) })),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        inputs[if let ArrangementOp::OneHot { .. } = self { 2 } else { 0 }]
    }

    fn role(&self, position: usize) -> Role {
        if position.is_multiple_of(2) || matches!(self, ArrangementOp::Trilu { .. }) {
            Role::Data
        } else {
            Role::Value
        }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Arrangement>)> {
        let input = inputs.spec(0);
        let (shape, arrangement) = match self {
            ArrangementOp::Pad { mode, pads, axes, value } => {
                if let Some(given) = inputs.get(2) {
                    common_dtype(&[input.dtype(), given.spec.dtype()], Accepts::Anything)?;
                    check_one_number("constant_value", &given.spec)?;
                }
                let pads = pads_by_axis(
                    &inputs.required_ints(pads, 1, "pads")?,
                    inputs.ints(axes, 3, "axes")?,
                    input,
                )?;
                (padded(input.shape(), &pads, *mode)?, Arrangement::Pad { mode: *mode, pads, value: *value })
            }
            ArrangementOp::Tile { repeats } => {
                (tiled(input.shape(), &inputs.required_ints(repeats, 1, "repeats")?)?, Arrangement::Tile)
            }
            ArrangementOp::Blocks(blocks) => {
                (blocks.shape_after(input.shape())?, Arrangement::Blocks(*blocks))
            }
            &ArrangementOp::Trilu { keeps_upper } => {
                common_dtype(&[input.dtype()], Accepts::NumbersOrBooleans)?;
                if let Some(diagonal) = inputs.get(1) {
                    common_dtype(&[diagonal.spec.dtype()], Accepts::Integers)?;
                    check_one_number("k", &diagonal.spec)?;
                }
                if input.shape().len() < 2 {
                    refuse!(ShapeMismatch, "the input is {input}; make it a matrix, or a batch of them");
                }
                (input.shape().to_vec(), Arrangement::Trilu { keeps_upper })
            }
            ArrangementOp::OneHot { axis: number } => return one_hot(inputs, *number),
        };
        Ok((input.reshaped(shape)?, Resolved::Computed(arrangement)))
    }
}

fn pads_by_axis(pads: &[i64], axes: Option<Vec<i64>>, input: &TensorSpec) -> Result<Vec<[i64; 2]>> {
    let rank = input.shape().len();
    let axes = axes.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(&axes, rank))?;
    if pads.len() != 2 * axes.len() {
        refuse!(
            ShapeMismatch,
            "pads must hold a number before each of the {} axes, and then one after each",
            axes.len()
        );
    }
    let mut by_axis = vec![[0; 2]; rank];
    for (index, &axis) in axes.iter().enumerate() {
        by_axis[axis] = without_excess(input.shape()[axis], [pads[index], pads[axes.len() + index]]);
    }
    Ok(by_axis)
}

/// Where more is cut off an axis than it has, the rest comes off the padding at its other end.
fn without_excess(extent: u64, [before, after]: [i64; 2]) -> [i64; 2] {
    let [early, late] = [before, after].map(|pad| pad.saturating_add_unsigned(extent).min(0));
    [(before - early).saturating_add(late), (after - late).saturating_add(early)]
}

fn padded(shape: &[u64], pads: &[[i64; 2]], mode: PadMode) -> Result<Vec<u64>> {
    let extent = |(&extent, &[before, after]): (&u64, &[i64; 2])| {
        let kept = extent.checked_add_signed(before.min(0))?.checked_add_signed(after.min(0))?;
        let whole = kept.checked_add(before.max(0) as u64)?.checked_add(after.max(0) as u64)?;
        (kept > 0 || whole == 0 || mode == PadMode::Constant).then_some(whole)
    };
    match shape.iter().zip(pads).map(extent).collect() {
        Some(shape) => Ok(shape),
        None => refuse!(
            ShapeMismatch,
            "{} cannot be padded by {pads:?}: too little of an axis would be left",
            Dims(shape)
        ),
    }
}

fn tiled(shape: &[u64], repeats: &[i64]) -> Result<Vec<u64>> {
    if repeats.len() != shape.len() {
        refuse!(
            ShapeMismatch,
            "repeats has {} numbers, and the input is {}; give one for each axis",
            repeats.len(),
            Dims(shape)
        );
    }
    Ok(extents(repeats)?.iter().zip(shape).map(|(repeats, &extent)| repeats.saturating_mul(extent)).collect())
}

impl Blocks {
    fn shape_after(self, shape: &[u64]) -> Result<Vec<u64>> {
        let size = self.size;
        let area = size.saturating_mul(size);
        Ok(match *shape {
            [batch, channels, height, width] if self.to_space && channels.is_multiple_of(area) => {
                vec![batch, channels / area, height.saturating_mul(size), width.saturating_mul(size)]
            }
            [batch, channels, height, width] if !self.to_space && height % size + width % size == 0 => {
                vec![batch, channels.saturating_mul(area), height / size, width / size]
            }
            _ => refuse!(
                ShapeMismatch,
                "the input is {}; make it batch × channels × height × width, in whole blocks of {size}×{size}",
                Dims(shape)
            ),
        })
    }
}

fn one_hot(inputs: &Inputs, number: i64) -> Result<(TensorSpec, Resolved<Arrangement>)> {
    let [indices, depth, values] = [0, 1, 2].map(|position| inputs.spec(position));
    common_dtype(&[indices.dtype()], Accepts::Numbers)?;
    common_dtype(&[values.dtype()], Accepts::NumbersOrBooleans)?;
    check_one_number("depth", depth)?;
    if values.shape() != [2] {
        refuse!(ShapeMismatch, "the values are {values}; make them a vector of two, for off and on");
    }
    let depth = inputs.value(1, "depth")?.map_or(0, |depth| depth.at(0).to());
    let mut shape = indices.shape().to_vec();
    let axis = axis(number, shape.len() + 1)?;
    shape.insert(axis, extents(&[depth])?[0]);
    Ok((values.reshaped(shape)?, Resolved::Computed(Arrangement::OneHot { axis })))
}
