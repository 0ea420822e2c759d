//! The rules of operators that take only a few steps.

use telegpu_graph::{Attribute, DType, NodeDef, Result, refuse};

use super::steps::{given, same};
use crate::import::attributes::take_int;
use crate::import::draft::{Draft, step};
use crate::import::tensor;

/// A random operator without a seed gets one from here on, which no model is likely to name.
const FIRST_OWN_SEED: i64 = 1 << 40;

pub fn cast_like(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let cast = step("Cast", [&node.inputs[0]]).with_attributes(std::mem::take(&mut node.attributes));
    Ok(cast.with("to", draft.dtype(&node.inputs[1])?))
}

pub fn dropout(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let is_off = |mode: &String| draft.values(mode).is_some_and(|mode| mode.to_f64_vec() == [0.0]);
    if !given(node, 2).is_none_or(is_off) {
        refuse!(Unsupported, "training is not supported; export the model for inference");
    }
    node.attributes.retain(|name, _| name != "seed" && name != "ratio");
    let x = node.inputs[0].clone();
    let kept = if draft.opset < 10 { draft.dtype(&x)? } else { DType::Bool };
    draft.further(node, 1, |draft| draft.filled_like(&x, 1.0, kept))?;
    Ok(step("Identity", [x]))
}

/// Merges the axes before `axis` into rows, and the rest into columns.
pub fn as_matrix(draft: &mut Draft, x: &String, axis: i64) -> Result<NodeDef> {
    if let Some(rank) = draft.shape(x).map(<[_]>::len).filter(|&rank| axis.unsigned_abs() > rank as u64) {
        refuse!(ShapeMismatch, "there is no axis {axis} among {rank} dimensions; export the model again");
    }
    // A -1 could not be worked out for an empty tensor. The tensors that are counted here are never made.
    let mut count = |bound| {
        let extents = draft.step(step("Shape", [x]).with(bound, axis))?;
        let block = draft.apply("ConstantOfShape", [&extents])?;
        let flat = draft.step(step("Reshape", [block]).with("shape", [-1]))?;
        draft.apply("Shape", [&flat])
    };
    let shape = step("Concat", [count("end")?, count("start")?]).with("axis", 0);
    Ok(step("Reshape", [x, &draft.step(shape)?]).with("allowzero", true))
}

pub fn flatten(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let axis = take_int(node, "axis", 1)?;
    as_matrix(draft, &node.inputs[0], axis)
}

pub fn sum(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let total = node.inputs[1..]
        .iter()
        .try_fold(node.inputs[0].clone(), |total, next| draft.apply("Add", [&total, next]))?;
    Ok(step("Identity", [&total]))
}

pub fn mean(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let total = sum(draft, node)?;
    let count = draft.scalar_like(node.inputs.len() as f64, &node.inputs[0])?;
    Ok(step("Div", [&draft.step(total)?, &count]))
}

pub fn size(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let flat = draft.reshape(&node.inputs[0], &[-1])?;
    Ok(step("Squeeze", [draft.apply("Shape", [&flat])?]))
}

pub fn xor(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    Ok(step("Not", [draft.step(step("Equal", &node.inputs))?]))
}

pub fn is_nan(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    Ok(step("Not", [draft.apply("Equal", [&node.inputs[0]; 2])?]))
}

pub fn is_infinite(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let x = draft.widened(&node.inputs[0])?;
    let mut sides = Vec::new();
    for (name, infinity) in [("detect_positive", f64::INFINITY), ("detect_negative", f64::NEG_INFINITY)] {
        // Nothing equals NaN.
        let sought = if take_int(node, name, 1)? != 0 { infinity } else { f64::NAN };
        sides.push(draft.apply_with("Equal", &x, sought)?);
    }
    Ok(step("Or", sides))
}

/// An integer that is raised to a float is truncated again.
pub fn power(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = draft.dtype(&node.inputs[0])?;
    if !dtype.is_integer() || !draft.dtype(&node.inputs[1])?.is_float() {
        return Ok(same(node));
    }
    let base = draft.cast(&node.inputs[0], DType::F64)?;
    Ok(step("Cast", [draft.apply("Pow", [&base, &node.inputs[1]])?]).with("to", dtype))
}

pub fn gated(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let gate = step(if node.op == "GeGLU" { "Gelu" } else { "Swish" }, [&node.inputs[0]]);
    let gate = draft.step(gate.with_attributes(std::mem::take(&mut node.attributes)))?;
    Ok(step("Mul", [&gate, &node.inputs[1]]))
}

/// A condition that is the same in every launch leaves only one branch.
pub fn choice(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let condition = &node.inputs[0];
    let constant = draft
        .values(condition)
        .filter(|values| values.spec().elements() == 1)
        .map(|values| values.at(0).to());
    Ok(match constant.or_else(|| draft.shapes.integer(condition)) {
        Some(holds) => step("Identity", [&node.inputs[if holds != 0 { 1 } else { 2 }]]),
        None => same(node),
    })
}

pub fn max_pool(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let order = take_int(node, "storage_order", 0)?;
    let pool = same(node);
    let positions = step("MaxPoolIndices", &pool.inputs).with_attributes(pool.attributes.clone());
    draft.further(node, 1, |_| Ok(positions.with("storage_order", order)))?;
    Ok(pool)
}

pub fn center_crop_pad(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let axes = match node.attributes.remove("axes") {
        Some(Attribute::Ints(axes)) => axes,
        Some(_) => refuse!(InvalidGraph, "axes must be a list of whole numbers"),
        None => (0..draft.rank(&node.inputs[0])? as i64).collect(),
    };
    let [shape, picks] = [draft.apply("Shape", [&node.inputs[0]])?, draft.list(&axes)?];
    let [own, wanted] = [draft.apply("Gather", [&shape, &picks])?, draft.cast(&node.inputs[1], DType::I64)?];
    let growth = draft.apply("Sub", [&wanted, &own])?;
    let before = draft.apply_with("Div", &growth, 2.0)?;
    let after = draft.apply("Sub", [&growth, &before])?;
    let pads = draft.step(step("Concat", [before, after]).with("axis", 0))?;
    Ok(step("Pad", [&node.inputs[0], &pads]).with("axes", axes))
}

/// Reads the attribute `dtype`, which is that of the first input by default.
fn take_dtype(draft: &Draft, node: &mut NodeDef) -> Result<DType> {
    match (take_int(node, "dtype", 0)?, node.inputs.first()) {
        (0, Some(x)) => draft.dtype(x),
        (0, None) => Ok(DType::F32),
        (number, _) => tensor::dtype(number),
    }
}

pub fn eye_like(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = take_dtype(draft, node)?;
    let diagonal = draft.integer(take_int(node, "k", 0)?)?;
    let ones = draft.filled_like(&node.inputs[0], 1.0, dtype)?;
    let ones = draft.step(ones)?;
    Ok(step("Trilu", [&draft.apply("Trilu", [&ones, &diagonal])?, &diagonal]).with("upper", false))
}

pub fn random(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = take_dtype(draft, node)?;
    let op = if node.op.starts_with("RandomNormal") { "RandomNormal" } else { "RandomUniform" };
    drawn(draft, node, op, dtype)
}

pub fn bernoulli(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = take_dtype(draft, node)?;
    let chances = draft.widened(&node.inputs[0])?;
    let draws = drawn(draft, node, "RandomUniform", draft.dtype(&chances)?)?;
    let draws = draft.step(draws)?;
    Ok(step("Cast", [draft.apply("Less", [&draws, &chances])?]).with("to", dtype))
}

fn drawn(draft: &mut Draft, node: &mut NodeDef, op: &str, dtype: DType) -> Result<NodeDef> {
    let shape = node.inputs.first().map(|x| draft.apply("Shape", [x])).transpose()?;
    node.attributes
        .entry("seed".to_owned())
        .or_insert(Attribute::Int(FIRST_OWN_SEED + draft.node_count() as i64));
    Ok(step(op, shape).with_attributes(std::mem::take(&mut node.attributes)).with("dtype", dtype))
}
