//! Finds out whether a model reads its mask as pooling does, by following the mask's value 0 to the attention scores.
//!
//! A model that lets such a token be seen takes 0 for a token, so pooling would keep only the padding. No check of the
//! values could tell, since a batch without padding is then all zeros.

use telegpu_graph::ops::{Elementwise, Movement, Op, ReductionKind};
use telegpu_graph::{DType, Node, Quoted, Result, refuse};

use crate::model::{Constants, MASK_POSITION};

/// What a value holds for a token whose mask is 0.
#[derive(Clone, Copy, PartialEq)]
enum AtZero {
    Unknown,
    /// A number that does not depend on the mask.
    Constant(f64),
    /// A number that is computed from the mask.
    Number(f64),
    /// Scores that the mask has left as they were.
    Unmasked,
}

use AtZero::*;

pub(super) fn check_that_0_hides(constants: Constants, mask: &str) -> Result<()> {
    let graph = constants.graph;
    let constant = |value| {
        let values = constants.get(value).filter(|values| values.spec().elements() == 1)?;
        Some(Constant(values.at(0).to()))
    };
    let of_input =
        |input| if graph.name(input) == mask { Number(0.0) } else { constant(input).unwrap_or(Unknown) };
    let mut values = Vec::from_iter((0..graph.inputs().len()).map(of_input));
    let mut dtypes = Vec::from_iter(graph.inputs().iter().map(|input| input.dtype));
    for (value, node) in graph.results() {
        let is_seen = match &node.op {
            Op::Attention(_) => node.inputs.get(MASK_POSITION).copied().flatten().is_some_and(|given| {
                let leaves_scores = Number(f64::from(dtypes[given] == DType::Bool));
                [leaves_scores, Unmasked].contains(&values[given])
            }),
            Op::Reduction(op) if op.kind() == ReductionKind::Softmax => {
                node.operands().any(|scores| values[scores] == Unmasked)
            }
            _ => false,
        };
        if is_seen {
            refuse!(
                InvalidRequest,
                "the model attends to the tokens where the mask {} is 0, as it does if it adds that mask to its scores. \
                 Pooling needs one that is 1 for a token and 0 for padding; export the model with such a mask",
                Quoted(mask)
            );
        }
        let inputs = Vec::from_iter(node.inputs.iter().flatten().map(|&input| dtypes[input]));
        dtypes.push(node.op.dtype(&inputs, node.part.index.into()));
        values.push(constant(value).unwrap_or_else(|| of_result(node, &values)));
    }
    Ok(())
}

fn of_result(node: &Node, values: &[AtZero]) -> AtZero {
    use Elementwise::{Add, And, Sub, Where};
    let operands = Vec::from_iter(node.operands().map(|operand| values[operand]));
    match (&node.op, &operands[..]) {
        (Op::Movement(Movement::Concat { .. }), _) => Unknown,
        (Op::Cast(cast), [Number(x)]) if cast.to == DType::Bool => Number(f64::from(*x != 0.0)),
        (Op::Movement(_) | Op::Cast(_), &[first, ..]) => first,
        (Op::Elementwise(Add | Sub), [Unknown, Number(0.0)]) => Unmasked,
        (Op::Elementwise(Add), [Number(0.0), Unknown]) => Unmasked,
        (Op::Elementwise(And), [Number(0.0), _] | [_, Number(0.0)]) => Number(0.0),
        (Op::Elementwise(Where), &[Number(condition), chosen, otherwise]) => {
            match if condition == 0.0 { [otherwise, chosen] } else { [chosen, otherwise] } {
                [Constant(x) | Number(x), _] => Number(x),
                [Unknown, Constant(fill)] if fill < 0.0 => Unmasked,
                _ => Unknown,
            }
        }
        (Op::Elementwise(function), _) => computed(*function, &operands).unwrap_or(Unknown),
        _ => Unknown,
    }
}

fn computed(function: Elementwise, operands: &[AtZero]) -> Option<AtZero> {
    let number = |operand: &AtZero| if let Constant(x) | Number(x) = *operand { Some(x) } else { None };
    let numbers = operands.iter().map(number).collect::<Option<Vec<_>>>()?;
    if numbers.len() != function.arity() {
        return None;
    }
    let [x, y, z] = [0, 1, 2].map(|position| numbers.get(position).copied().unwrap_or_default());
    let follows_the_mask = operands.iter().any(|operand| matches!(operand, Number(_)));
    let result = function.of_floats(x, y, z);
    Some(if follows_the_mask { Number(result) } else { Constant(result) })
}
