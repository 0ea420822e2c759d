//! Finds the longest sequence that a model with a table of positions takes.

use std::collections::HashMap;

use super::{Concrete, Graph};
use crate::ops::{Elementwise, Move, Primitive, ReductionKind, Sequence};
use crate::{DType, Dim, Error, InputDef, Known, Reason, Result, TensorSpec};

/// A model that takes this many times a short length has no limit that a request could meet.
const ENDLESS: u64 = 1 << 19;

/// What an input holds, as far as its name and its type tell.
#[derive(Clone, Copy, PartialEq)]
pub enum InputKind {
    Mask,
    Positions,
    /// The count of each row's tokens.
    Lengths,
    Pixels,
    Data,
}

impl InputKind {
    pub fn are_pixels(dtype: DType, rank: usize) -> bool {
        dtype == DType::U8 && rank >= 3
    }

    pub fn of(input: &InputDef) -> Self {
        let name = input.name.to_lowercase();
        let has_word = |words: &[&str]| {
            name.split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word))
        };
        if has_word(&["mask", "masks"]) || name.ends_with("mask") {
            InputKind::Mask
        } else if Self::are_pixels(input.dtype, input.shape.len()) {
            InputKind::Pixels
        } else if !input.dtype.is_integer() {
            InputKind::Data
        } else if has_word(&["pos", "position", "positions"]) {
            InputKind::Positions
        } else if has_word(&["len", "lens", "length", "lengths"]) {
            InputKind::Lengths
        } else {
            InputKind::Data
        }
    }
}

impl Error {
    pub fn can_mean_too_long(&self) -> bool {
        matches!(self.reason(), Reason::ShapeMismatch | Reason::IndexOutOfRange)
    }

    /// A sequence that is too long fails in some inner node, which means nothing to its caller.
    pub fn naming_longest(self, length: u64, longest: Option<u64>) -> Self {
        match longest {
            Some(longest) if length > longest && self.can_mean_too_long() => self.reason().error(format!(
                "the length is {length}, and the longest that the model takes is {longest}; shorten or split the sequence"
            )),
            _ => self,
        }
    }
}

impl Graph {
    /// Rewrites the error of a launch with these inputs, if its cause is a sequence that is too long.
    ///
    /// The sequence is taken to be the longest symbolic axis. This resolves the graph some twenty times.
    pub fn explain_length(&self, inputs: &[Known], error: Error) -> Error {
        if !error.can_mean_too_long()
            || self.check_fit(inputs.iter().map(|input| &input.spec).enumerate()).is_err()
        {
            return error;
        }
        let mut extents = HashMap::new();
        for (declared, given) in self.inputs.iter().zip(inputs) {
            for (dim, &extent) in declared.shape.iter().zip(given.spec.shape()) {
                if let Dim::Symbol(symbol) = dim {
                    extents.insert(symbol.as_str(), extent);
                }
            }
        }
        let Some(&length) = extents.values().max() else { return error };
        let inputs_at = |tried: u64| {
            let extent_of = |symbol: &str| if extents[symbol] == length { tried } else { extents[symbol] };
            let resized = |(declared, given): (&InputDef, &Known)| {
                let spec = declared.spec(extent_of)?;
                Ok(if spec == given.spec { given.clone() } else { spec.into() })
            };
            self.inputs.iter().zip(inputs).map(resized).collect()
        };
        error.naming_longest(length, self.longest_length(2, inputs_at))
    }

    /// Searches upwards from a `short` length that the graph takes. It gives `None` if there is no limit.
    pub fn longest_length(&self, short: u64, inputs_at: impl Fn(u64) -> Result<Vec<Known>>) -> Option<u64> {
        let overruns_at = |length| -> Result<usize> {
            let concrete = self.concretize(&inputs_at(length)?)?;
            Ok(count_overruns(self, &concrete, length))
        };
        // Bounds are rough, so what seems to overrun at a short length is no sign of a limit.
        let usual_overruns = overruns_at(short).ok()?;
        let fits = |length| match overruns_at(length) {
            Ok(overruns) => overruns <= usual_overruns,
            Err(error) => !error.can_mean_too_long(),
        };
        let mut fitting = short;
        let mut too_long = short * ENDLESS;
        if fits(too_long) {
            return None;
        }
        while too_long - fitting > 1 {
            let middle = fitting.midpoint(too_long);
            if fits(middle) {
                fitting = middle;
            } else {
                too_long = middle;
            }
        }
        // The search means nothing for a model that takes only some of the lengths below its limit.
        (fitting > short && fits(fitting - 1) && !fits(2 * fitting)).then_some(fitting)
    }
}

/// The least and the most that an integer value holds.
type Bounds = (f64, f64);

/// Counts the `Gather`s whose indices, being made from positions, reach past their table.
fn count_overruns(graph: &Graph, concrete: &Concrete, length: u64) -> usize {
    let input_bounds = |input: &InputDef| match InputKind::of(input) {
        // An input of a fixed shape is a weight, or else does not grow with the length.
        _ if input.shape.iter().all(|dim| matches!(dim, Dim::Fixed(_))) => None,
        InputKind::Mask => Some((0.0, 1.0)),
        InputKind::Positions => Some((0.0, length as f64 - 1.0)),
        _ => None,
    };
    let mut bounds = Vec::from_iter(graph.inputs().iter().map(input_bounds));
    let mut overruns = 0;
    for (value, node) in graph.results() {
        let operands = Vec::from_iter(node.operands());
        let primitive = &concrete.primitives[value];
        if let (Primitive::Move(Move::Gather { axis }), &[table, indices]) = (primitive, &operands[..])
            && let Some((_, most)) = bounds[indices]
        {
            overruns += usize::from(most >= concrete.spec(table).shape()[*axis] as f64);
        }
        let operand_bounds = Vec::from_iter(operands.iter().map(|&operand| bounds[operand]));
        bounds.push(bounds_of(primitive, concrete.spec(value), &operand_bounds));
    }
    overruns
}

/// Bounds a node's result for the few ways in which models count positions, and gives `None` for all others.
fn bounds_of(primitive: &Primitive, result: &TensorSpec, operands: &[Option<Bounds>]) -> Option<Bounds> {
    if result.dtype() == DType::Bool {
        return Some((0.0, 1.0));
    }
    let operand = |position: usize| operands.get(position).copied().flatten();
    let corners = |function: fn(f64, f64) -> f64| {
        let left = operand(0)?;
        let right = operand(1)?;
        span([left.0, left.1].into_iter().flat_map(|x| [function(x, right.0), function(x, right.1)]))
    };
    match primitive {
        Primitive::Literal(values) if !values.dtype().is_float() || values.spec().elements() == 1 => {
            span(values.iter_f64())
        }
        Primitive::Fill(value) => span([value.to()]),
        Primitive::Sequence(Sequence { start, step }) => {
            let steps = result.elements().checked_sub(1)? as f64;
            span([start.to(), start.to::<f64>() + steps * step.to::<f64>()])
        }
        Primitive::Alias | Primitive::Move(Move::View { .. }) | Primitive::Map(Elementwise::Cast) => {
            operand(0)
        }
        Primitive::Map(Elementwise::Add) => corners(|x, y| x + y),
        Primitive::Map(Elementwise::Sub) => corners(|x, y| x - y),
        Primitive::Map(Elementwise::Mul) => corners(|x, y| x * y),
        Primitive::Map(Elementwise::Max) => corners(f64::max),
        Primitive::Map(Elementwise::Min) => corners(f64::min),
        Primitive::Map(Elementwise::Where) => {
            span([operand(1)?, operand(2)?].into_iter().flat_map(<[f64; 2]>::from))
        }
        Primitive::Map(Elementwise::Clip) => {
            let (least, most) = corners(f64::max)?;
            let (_, limit) = operand(2)?;
            span([least.min(limit), most.min(limit)])
        }
        Primitive::Reduction(reduction) => {
            let ReductionKind::CumSum { exclusive, .. } = reduction.kind else { return None };
            let (least, most) = operand(0)?;
            let length = result.shape()[reduction.axes[0]];
            let terms = length.saturating_sub(exclusive.into()) as f64;
            span([0.0, least * terms, most * terms])
        }
        _ => None,
    }
}

fn span(values: impl IntoIterator<Item = f64>) -> Option<Bounds> {
    values.into_iter().map(|value| (value, value)).reduce(|all, next| (all.0.min(next.0), all.1.max(next.1)))
}
