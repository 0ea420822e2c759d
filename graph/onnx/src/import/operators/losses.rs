//! The losses of a classifier, whose scores are batch × classes × any further axes.

use telegpu_graph::{DType, NodeDef, Quoted, Result, refuse};

use super::gather;
use super::reductions::log_softmax_along;
use super::steps::given;
use crate::import::attributes::{take_optional_int, take_text};
use crate::import::draft::{Draft, step};

pub fn cross_entropy(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = draft.dtype(&node.inputs[0])?;
    let scores = draft.widened(&node.inputs[0])?;
    let logarithms = log_softmax_along(draft, &scores, 1)?;
    let logarithms = draft.step(logarithms)?;
    draft.further(node, 1, |_| Ok(step("Cast", [&logarithms]).with("to", dtype)))?;
    loss(draft, node, &logarithms)
}

pub fn likelihood(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let logarithms = draft.widened(&node.inputs[0])?;
    loss(draft, node, &logarithms)
}

fn loss(draft: &mut Draft, node: &mut NodeDef, logarithms: &String) -> Result<NodeDef> {
    let ignored = take_optional_int(node, "ignore_index")?.map(|label| draft.integer(label)).transpose()?;
    let labels = draft.cast(&node.inputs[1], DType::I64)?;
    let is_ignored = match ignored {
        Some(ignored) => step("Equal", [&labels, &ignored]),
        None => draft.filled_like(&labels, 0.0, DType::Bool)?,
    };
    let is_ignored = draft.step(is_ignored)?;
    let labels = draft.replaced(&labels, &is_ignored, 0.0)?;
    let column = draft.step(step("Unsqueeze", [&labels]).with("axes", [1]))?;
    let picked = gather::elements(draft, &mut step("GatherElements", [logarithms, &column]).with("axis", 1))?;
    let picked = draft.step(picked)?;
    let picked = draft.step(step("Squeeze", [picked]).with("axes", [1]))?;

    let weights = match given(node, 2) {
        Some(of_classes) => step("Gather", [draft.widened(of_classes)?, labels]),
        None => draft.filled_like(&labels, 1.0, draft.dtype(logarithms)?)?,
    };
    let weights = draft.step(weights)?;
    let losses = draft.apply("Neg", [&picked])?;
    let losses = draft.apply("Mul", [&losses, &weights])?;
    let mut counted = |values: &String| draft.replaced(values, &is_ignored, 0.0);
    let [losses, weights] = [counted(&losses)?, counted(&weights)?];
    let total = |values: &String| step("ReduceSum", [values]).with("keepdims", false);
    let result = match take_text(node, "reduction", "mean")?.as_str() {
        "none" => losses,
        "sum" => draft.step(total(&losses))?,
        "mean" => {
            let totals = [draft.step(total(&losses))?, draft.step(total(&weights))?];
            draft.step(step("Div", totals))?
        }
        other => refuse!(InvalidGraph, "reduction is {}; make it none, sum or mean", Quoted(other)),
    };
    Ok(step("Cast", [result]).with("to", draft.dtype(&node.inputs[0])?))
}
