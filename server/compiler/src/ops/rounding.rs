//! Finds the 16-bit values that must be rounded for all of their readers, although fusion could keep them in f32.
//!
//! Callers rely on `x - max(x)` never being positive, as in a softmax. A maximum is rounded if it is stored, and could
//! then be less than an `x` that was not. So whatever a maximum or a minimum may pick is rounded where it is computed.

use telegpu_graph::ops::Elementwise::{Abs, Clip, Max, Min, Neg, Relu, Where};
use telegpu_graph::ops::Primitive;
use telegpu_graph::{Concrete, Graph};

/// Returns, for each of the graph's values, whether it is one of those.
pub fn compared_values(graph: &Graph, concrete: &Concrete) -> Vec<bool> {
    let mut may_be_picked = vec![false; concrete.values.len()];
    let mut must_round = vec![false; concrete.values.len()];
    for (value, node) in graph.results().rev() {
        let operands_may_be_picked = match &concrete.primitives[value] {
            Primitive::Map(Max | Min | Clip) => true,
            Primitive::Reduction(reduction) if reduction.kind.picks_an_element() => true,
            // These pass an operand's digits on unchanged.
            Primitive::Map(Abs | Neg | Relu | Where)
            | Primitive::Alias
            | Primitive::Move(_)
            | Primitive::Strided(_)
            | Primitive::CheckOverflow { .. } => may_be_picked[value],
            Primitive::Map(_) | Primitive::Reduction(_) => {
                must_round[value] = may_be_picked[value];
                false
            }
            _ => false,
        };
        node.operands().for_each(|operand| may_be_picked[operand] |= operands_may_be_picked);
    }
    must_round
}
