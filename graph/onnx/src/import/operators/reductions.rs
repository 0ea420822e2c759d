//! The operators that are made of sums and maxima. They are computed in at least f32, since squares and powers soon pass
//! what 16 bits hold.

use telegpu_graph::{Attribute, DType, HostTensor, NodeDef, Result, refuse};

use super::simple::as_matrix;
use super::steps::same;
use crate::import::attributes::{take_int, take_number};
use crate::import::draft::{Draft, step};

pub fn softmax(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    along_one_axis(draft, node, |_, x, axis| Ok(step("Softmax", [x]).with("axis", axis)))
}

pub fn log_softmax(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    along_one_axis(draft, node, log_softmax_along)
}

pub fn hardmax(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    along_one_axis(draft, node, |draft, x, axis| {
        let best = draft.step(step("ArgMax", [x]).with("axis", axis).with("keepdims", false))?;
        let [shape, pick] = [draft.apply("Shape", [x])?, draft.integer(axis)?];
        let depth = draft.apply("Gather", [&shape, &pick])?;
        let values = draft.literal(HostTensor::new([2], [0.0, 1.0])?.cast(draft.dtype(x)?)?)?;
        Ok(step("OneHot", [best, depth, values]).with("axis", axis))
    })
}

/// Before opset 13, the axis and all after it count as one, and it is 1 by default.
fn along_one_axis(
    draft: &mut Draft,
    node: &mut NodeDef,
    along: fn(&mut Draft, &String, i64) -> Result<NodeDef>,
) -> Result<NodeDef> {
    let axis = take_int(node, "axis", if draft.opset < 13 { 1 } else { -1 })?;
    let x = &node.inputs[0];
    if axis == -1 || draft.shape(x).is_some_and(|shape| shape.len() as i64 - 1 == axis) {
        return along(draft, x, -1);
    }
    if draft.opset >= 13 {
        return along(draft, x, axis);
    }
    let merged = as_matrix(draft, x, axis)?;
    let merged = draft.step(merged)?;
    let result = along(draft, &merged, -1)?;
    Ok(step("Reshape", [&draft.step(result)?, &draft.apply("Shape", [x])?]).with("allowzero", true))
}

/// The total of the powers is 1 and a rest, which is kept apart: a small one would vanish in the 1.
pub fn log_softmax_along(draft: &mut Draft, x: &String, axis: i64) -> Result<NodeDef> {
    let dtype = draft.facts(x)?.dtype;
    let x = draft.widened(x)?;
    let wide = draft.facts(&x)?.dtype;
    let one = draft.scalar_like(1.0, &x)?;
    let along = |op, input: &String| step(op, [input]).with("axes", [axis]);
    let largest = draft.step(along("ReduceMax", &x))?;
    let shifted = draft.apply("Sub", [&x, &largest])?;
    let is_peak = draft.apply("Equal", [&x, &largest])?;
    let powers = draft.apply("Exp", [&shifted])?;
    let peaks = draft.step(step("Cast", [&is_peak]).with("to", wide))?;
    let lesser = draft.apply("Sub", [&powers, &peaks])?;
    let count = draft.step(along("ReduceSum", &peaks))?;
    let lesser = draft.step(along("ReduceSum", &lesser))?;
    let ties = draft.apply("Sub", [&count, &one])?;
    let rest = draft.apply("Add", [&lesser, &ties])?;
    let logarithm = draft.apply("Log1p", [&rest])?;
    Ok(step("Cast", [&draft.apply("Sub", [&shifted, &logarithm])?]).with("to", dtype))
}

pub fn layer_normalization(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    if draft.reads_output(node, 1) || draft.reads_output(node, 2) {
        statistics(draft, node)?;
    }
    Ok(same(node))
}

/// Takes over a layer normalisation's second and third output: the mean, and 1 over the deviation.
fn statistics(draft: &mut Draft, node: &mut NodeDef) -> Result<()> {
    let Some(x) = node.inputs.first() else { refuse!(InvalidGraph, "it has no input") };
    let mut settings = node.clone();
    let axis = take_int(&mut settings, "axis", -1)?;
    let epsilon = take_number(&mut settings, "epsilon", 1e-5)?;
    let x = draft.step(step("Cast", [x]).with("to", DType::F32))?;
    let extents = draft.step(step("Shape", [&x]).with("start", axis))?;
    let count = draft.apply("Shape", [&extents])?;
    let first = draft.apply("Neg", [&count])?;
    let zero = draft.scalar_like(0.0, &count)?;
    let one = draft.scalar_like(1.0, &count)?;
    let axes = draft.apply("Range", [&first, &zero, &one])?;
    let mean = draft.apply("ReduceMean", [&x, &axes])?;
    let centered = draft.apply("Sub", [&x, &mean])?;
    let squares = draft.apply("Mul", [&centered; 2])?;
    let epsilon = draft.scalar_like(epsilon, &x)?;
    let variance = draft.apply("ReduceMean", [&squares, &axes])?;
    let padded = draft.apply("Add", [&variance, &epsilon])?;
    let lasts = [step("Identity", [&mean]), step("Reciprocal", [&draft.apply("Sqrt", [&padded])?])];
    for (name, last) in node.outputs.drain(1..).zip(lasts).filter(|(name, _)| !name.is_empty()) {
        draft.push(last.named(name))?;
    }
    Ok(())
}

/// Returns a reduction of other values, over the node's axes.
fn over_the_axes(op: &str, values: &String, node: &NodeDef) -> NodeDef {
    step(op, [values].into_iter().chain(node.inputs.get(1))).with_attributes(node.attributes.clone())
}

pub fn around_a_sum(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = draft.dtype(&node.inputs[0])?;
    let after = match node.op.as_str() {
        "ReduceL2" => "Sqrt",
        "ReduceLogSum" => "Log",
        _ => "Identity",
    };
    let is_exact = dtype.is_integer() && after == "Identity";
    let x = if is_exact { node.inputs[0].clone() } else { draft.widened(&node.inputs[0])? };
    let terms = match node.op.as_str() {
        "ReduceL1" => draft.apply("Abs", [&x])?,
        "ReduceLogSum" => x,
        _ => draft.apply("Mul", [&x, &x])?,
    };
    let total = draft.step(over_the_axes("ReduceSum", &terms, node))?;
    node.attributes.clear();
    Ok(step("Cast", [draft.apply(after, [&total])?]).with("to", dtype))
}

/// The largest element is taken out of the powers, unless it is infinite.
pub fn log_sum_exp(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let x = draft.widened(&node.inputs[0])?;
    let largest = draft.step(over_the_axes("ReduceMax", &x, node).with("keepdims", true))?;
    let size = draft.apply("Abs", [&largest])?;
    let is_infinite = draft.apply_with("Equal", &size, f64::INFINITY)?;
    let shift = draft.replaced(&largest, &is_infinite, 0.0)?;
    let shifted = draft.apply("Sub", [&x, &shift])?;
    let powers = draft.apply("Exp", [&shifted])?;
    let total = draft.step(over_the_axes("ReduceSum", &powers, node))?;
    node.attributes.clear();
    let [logarithm, shape] = [draft.apply("Log", [&total])?, draft.apply("Shape", [&total])?];
    let shift = draft.step(step("Reshape", [shift, shape]).with("allowzero", true))?;
    Ok(step("Cast", [draft.apply("Add", [&logarithm, &shift])?]).with("to", draft.dtype(&node.inputs[0])?))
}

/// A line of zeros stays as it is.
pub fn unit_norm(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let op = match take_int(node, "p", 2)? {
        1 => "ReduceL1",
        2 => "ReduceL2",
        order => refuse!(Unsupported, "p is {order}, and only 1 and 2 are supported"),
    };
    let x = draft.widened(&node.inputs[0])?;
    let norm = around_a_sum(draft, &mut step(op, [&x]).with("axes", [take_int(node, "axis", -1)?]))?;
    let norm = draft.step(norm)?;
    let is_zero = draft.apply_with("Equal", &norm, 0.0)?;
    let divisor = draft.replaced(&norm, &is_zero, 1.0)?;
    Ok(step("Cast", [draft.apply("Div", [&x, &divisor])?]).with("to", draft.dtype(&node.inputs[0])?))
}

pub fn standardize(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let epsilon = take_number(node, "epsilon", 1e-9)?;
    let axes = node.attributes.remove("axes").unwrap_or(Attribute::Ints(vec![0, 2, 3]));
    let mean_of = |values: &String| step("ReduceMean", [values]).with("axes", axes.clone());
    let x = draft.widened(&node.inputs[0])?;
    let mean = draft.step(mean_of(&x))?;
    let centered = draft.apply("Sub", [&x, &mean])?;
    let squares = draft.apply("Mul", [&centered; 2])?;
    let variance = draft.step(mean_of(&squares))?;
    let deviation = draft.apply("Sqrt", [&variance])?;
    let divisor = draft.apply_with("Add", &deviation, epsilon)?;
    Ok(step("Cast", [draft.apply("Div", [&centered, &divisor])?]).with("to", draft.dtype(&node.inputs[0])?))
}
