//! The operators on quantised integers that are made of `QuantizeLinear` and a product.

use telegpu_graph::{DType, NodeDef, Result};

use super::steps::given;
use crate::import::draft::{Draft, step};

const LARGEST_U8: f64 = 255.0;

/// The range always includes 0, so that 0 is exact. A tensor of zeros gets the scale 1.
pub fn quantize_dynamically(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let x = node.inputs[0].clone();
    let mut bound = |reduction, function| {
        let extreme = draft.step(step(reduction, [&x]).with("keepdims", false))?;
        draft.apply_with(function, &extreme, 0.0)
    };
    let [least, most] = [bound("ReduceMin", "Min")?, bound("ReduceMax", "Max")?];
    let range = draft.apply("Sub", [&most, &least])?;
    let scale = draft.apply_with("Div", &range, LARGEST_U8)?;
    let is_flat = draft.apply_with("Equal", &scale, 0.0)?;
    let scale = draft.replaced(&scale, &is_flat, 1.0)?;
    let below_zero = draft.apply("Neg", [&least])?;
    let zero_point = draft.apply("QuantizeLinear", [&below_zero, &scale])?;
    draft.further(node, 1, |_| Ok(step("Identity", [&scale])))?;
    draft.further(node, 2, |_| Ok(step("Identity", [&zero_point])))?;
    Ok(step("QuantizeLinear", [x, scale, zero_point]))
}

pub fn product(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let sums = draft.apply("MatMulInteger", [0, 3, 2, 5].map(|position| &node.inputs[position]))?;
    let mut scales = [1, 4].map(|position| node.inputs[position].clone());
    // A vector has a scale for each row of A.
    if draft.rank(&scales[0])? == 1 {
        scales[0] = draft.reshape(&scales[0], &[-1, 1])?;
    }
    requantized(draft, node, &sums, scales)
}

pub fn integer_convolution(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    Ok(step("Cast", [exact_convolution(draft, node, [[0, 2], [1, 3]], None)?]).with("to", DType::I32))
}

pub fn convolution(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let bias = given(node, 8).cloned();
    let sums = exact_convolution(draft, node, [[0, 2], [3, 5]], bias)?;
    let spatial_axes = draft.rank(&node.inputs[3])?.saturating_sub(2);
    let of_filters = followed_by_axes(draft, &node.inputs[4], spatial_axes)?;
    requantized(draft, node, &sums, [node.inputs[1].clone(), of_filters])
}

/// `positions` has those of the input and of the weights, each with that of its zero point. f64 holds every sum exactly.
fn exact_convolution(
    draft: &mut Draft,
    node: &mut NodeDef,
    positions: [[usize; 2]; 2],
    bias: Option<String>,
) -> Result<String> {
    let inner_axes = draft.rank(&node.inputs[positions[1][0]])?.saturating_sub(1);
    let mut operands = Vec::new();
    for [values, zero_point] in positions {
        let mut values = draft.cast(&node.inputs[values], DType::F64)?;
        if let Some(zero_point) = given(node, zero_point) {
            let zero_point = draft.cast(zero_point, DType::F64)?;
            let zero_point = followed_by_axes(draft, &zero_point, inner_axes)?;
            values = draft.apply("Sub", [&values, &zero_point])?;
        }
        operands.push(values);
    }
    operands.extend(bias.map(|bias| draft.cast(&bias, DType::F64)).transpose()?);
    draft.step(step("Conv", operands).with_attributes(std::mem::take(&mut node.attributes)))
}

fn followed_by_axes(draft: &mut Draft, vector: &String, count: usize) -> Result<String> {
    draft.reshape(vector, &[vec![-1], vec![1; count]].concat())
}

/// Inputs 6 and 7 are the result's scale and zero point.
fn requantized(
    draft: &mut Draft,
    node: &NodeDef,
    sums: &String,
    [left, right]: [String; 2],
) -> Result<NodeDef> {
    let mut in_f32 = |values: &String| draft.cast(values, DType::F32);
    let [sums, left, right, own] = [in_f32(sums)?, in_f32(&left)?, in_f32(&right)?, in_f32(&node.inputs[6])?];
    let both = draft.apply("Mul", [&left, &right])?;
    let factor = draft.apply("Div", [&both, &own])?;
    let scaled = draft.apply("Mul", [&sums, &factor])?;
    Ok(step("QuantizeLinear", [&scaled, &draft.scalar_like(1.0, &own)?, &node.inputs[7]]))
}
