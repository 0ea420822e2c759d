//! Operations that find a number of things that depends on the data.
//!
//! Each result has room for as many as there can be, and the last result counts them. A `Slice` up to that count gives
//! what the ONNX operator does, at the price of a further [stage](crate::Stage).

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::cost::volume;
use super::inputs::{axis, check_one_number};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs, Role, Sorting};
use crate::{DType, Result, Scalar, TensorSpec, refuse};

/// Slices are ordered by one sort for each of their elements.
const MOST_ELEMENTS_OF_A_SLICE: u64 = 32;
/// The boxes of a class are taken one after another, and each is compared with all others. That takes seconds at this limit.
const MOST_COMPARISONS: f64 = (1_u64 << 32) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SelectionOp {
    NonZero,
    Unique { axis: Option<i64>, is_sorted: bool },
    NonMaxSuppression { has_centers: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum Selection {
    NonZero,
    Unique {
        axis: Option<usize>,
        is_sorted: bool,
    },
    /// The operands are the boxes, the scores, and those of the two thresholds that are given.
    NonMaxSuppression {
        has_centers: bool,
        most_per_class: u64,
        has_thresholds: [bool; 2],
    },
}

fn parse_unique(given: &mut Attributes) -> Result<SelectionOp> {
    Ok(SelectionOp::Unique { axis: given.int("axis")?, is_sorted: given.flag_or("sorted", true)? })
}

impl SelectionOp {
    fn results(self) -> usize {
        if let SelectionOp::Unique { .. } = self { 5 } else { 2 }
    }
}

impl Signature for SelectionOp {
    type Work = Selection;

    const ROWS: &[Row<Self>] = &[
        ("PaddedNonZero", 1..=1, |_| Ok(SelectionOp::NonZero)),
        ("PaddedUnique", 1..=1, parse_unique),
        ("PaddedNonMaxSuppression", 2..=5, |given| {
            Ok(SelectionOp::NonMaxSuppression { has_centers: given.flag("center_point_box")? })
        }),
    ];

    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        Some(self.results()..=self.results())
    }

    fn dtype(&self, inputs: &[DType], result: usize) -> DType {
        if matches!(self, SelectionOp::Unique { .. }) && result == 0 { inputs[0] } else { DType::I64 }
    }

    fn role(&self, position: usize) -> Role {
        if position == 2 { Role::Value } else { Role::Data }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Selection>)> {
        let input = inputs.spec(0);
        common_dtype(&[input.dtype()], Accepts::NumbersOrBooleans)?;
        let result = usize::from(inputs.part.index);
        let (room, shape, selection) = match *self {
            SelectionOp::NonZero => {
                (input.elements(), vec![input.shape().len() as u64, input.elements()], Selection::NonZero)
            }
            SelectionOp::Unique { axis: number, is_sorted } => {
                let axis = number.map(|number| axis(number, input.shape().len())).transpose()?;
                let room = axis.map_or(input.elements(), |axis| input.shape()[axis]);
                if room > 0 && !(1..=MOST_ELEMENTS_OF_A_SLICE).contains(&(input.elements() / room)) {
                    refuse!(
                        Unsupported,
                        "the input is {input}, and only slices of 1 to {MOST_ELEMENTS_OF_A_SLICE} elements are supported"
                    );
                }
                let shape = if result == 0 && axis.is_some() { input.shape().to_vec() } else { vec![room] };
                (room, shape, Selection::Unique { axis, is_sorted })
            }
            SelectionOp::NonMaxSuppression { has_centers } => {
                let [batch, classes, most_per_class] = suppression_extents(inputs)?;
                let room = batch * classes * most_per_class;
                let has_thresholds = [3, 4].map(|position| inputs.get(position).is_some());
                (
                    room,
                    vec![room, 3],
                    Selection::NonMaxSuppression { has_centers, most_per_class, has_thresholds },
                )
            }
        };
        let shape = if result == self.results() - 1 { vec![1] } else { shape };
        let spec = TensorSpec::new(self.dtype(&[input.dtype()], result), shape)?;
        Ok((spec, if room == 0 { Resolved::Fill(Scalar::Int(0)) } else { Resolved::Computed(selection) }))
    }
}

/// Returns the batch, the classes, and the most boxes that one class can keep.
fn suppression_extents(inputs: &Inputs) -> Result<[u64; 3]> {
    let [boxes, scores] = [0, 1].map(|position| inputs.spec(position));
    let (&[batch, classes, count], &[same_batch, same_count, 4]) = (scores.shape(), boxes.shape()) else {
        refuse!(
            ShapeMismatch,
            "the boxes are {boxes} and the scores {scores}; make them batch × boxes × 4 and batch × classes × boxes"
        );
    };
    if [batch, count] != [same_batch, same_count] {
        refuse!(
            ShapeMismatch,
            "the boxes are {boxes} and the scores {scores}; they must agree in the batch and the boxes"
        );
    }
    for (position, name) in [(0, "boxes"), (1, "scores"), (3, "iou_threshold"), (4, "score_threshold")] {
        let Some(given) = inputs.get(position) else { continue };
        common_dtype(&[given.spec.dtype()], Accepts::Floats)?;
        if position > 1 {
            check_one_number(name, &given.spec)?;
        }
    }
    let most = match inputs.ints(&None, 2, "max_output_boxes_per_class")?.as_deref() {
        None => 0,
        Some(&[most]) => count.min(most.max(0) as u64),
        Some(_) => refuse!(ShapeMismatch, "max_output_boxes_per_class must be one number"),
    };
    if volume(&[most, count]) > MOST_COMPARISONS
        || count > i32::MAX as u64
        || batch * classes > i32::MAX as u64
    {
        refuse!(
            LimitExceeded,
            "keeping up to {most} of {scores} scores would take too long; keep fewer, or pick the best with TopK first"
        );
    }
    Ok([batch, classes, most])
}

impl Selection {
    /// Estimates the share of one result.
    pub(super) fn cost(&self, operands: &[&TensorSpec]) -> Cost {
        const BYTES_PER_ELEMENT: f64 = 32.0;
        const BYTES_PER_COMPARISON: f64 = 8.0;
        let elements = operands[0].elements();
        match *self {
            Selection::NonZero => Cost::moving(BYTES_PER_ELEMENT * elements as f64),
            Selection::Unique { .. } => Sorting::cost_of_lines(operands[0], elements, elements),
            Selection::NonMaxSuppression { most_per_class, .. } => {
                Cost::moving(BYTES_PER_COMPARISON * volume(&[operands[1].elements(), most_per_class]))
            }
        }
    }
}
