//! ONNX's operators as telegpu's operations. Most are the same, and the others are made of a few.

use telegpu_graph::ops::Op;
use telegpu_graph::{Attribute, DType, HostTensor, NodeDef, Quoted, Result, refuse};

use super::attributes::{take_int, take_number};
use super::draft::{Draft, step};
use super::gather;

/// A rule takes the attributes that it knows out of the node, and returns the last step, which gets the node's
/// name.
type Rule = fn(&mut Draft, &mut NodeDef) -> Result<NodeDef>;

/// Each row has an operator, its least and its most inputs, and its rule.
const RULES: &[(&str, usize, usize, Rule)] = &[
    ("CastLike", 2, 2, cast_like),
    ("Dropout", 1, 3, dropout),
    ("Flatten", 1, 1, flatten),
    ("GatherElements", 2, 2, gather::elements),
    ("GatherND", 2, 2, gather::slices),
    ("IsNaN", 1, 1, |draft, node| Ok(step("Not", [&draft.apply("Equal", [&node.inputs[0]; 2])?]))),
    ("LeakyRelu", 1, 1, leaky_relu),
    ("LogSoftmax", 1, 1, |draft, node| along_one_axis(draft, node, log_softmax)),
    ("Mean", 1, usize::MAX, mean),
    ("Mod", 2, 2, remainder),
    ("ReduceL2", 1, 2, reduce_l2),
    ("Size", 1, 1, |draft, node| {
        let flat = draft.step(step("Reshape", [&node.inputs[0]]).with("shape", [-1]))?;
        Ok(step("Squeeze", [&draft.apply("Shape", [&flat])?]))
    }),
    ("Softmax", 1, 1, |draft, node| {
        along_one_axis(draft, node, |_, x, axis| Ok(step("Softmax", [x]).with("axis", axis)))
    }),
    ("Sum", 1, usize::MAX, sum),
    ("Xor", 2, 2, |draft, node| Ok(step("Not", [&draft.step(step("Equal", &node.inputs))?]))),
];

pub fn is_known(op: &str) -> bool {
    let is_own =
        ["Assign", "CheckMask", "CheckOverflow", "Donate", "Kernel", "PackedAttention", "SpareState"]
            .contains(&op);
    !is_own && Op::names().chain(RULES.iter().map(|rule| rule.0)).any(|known| known == op)
}

pub fn add(draft: &mut Draft, mut node: NodeDef) -> Result<()> {
    if Op::parse(&node).is_ok_and(|op| op.named_results().is_some()) {
        let parts = std::mem::take(&mut node.outputs).into_iter().enumerate();
        node.name = draft.fresh_name(&node.op);
        node.outputs = parts
            .map(|(part, name)| if name.is_empty() { format!("{}.{part}", node.name) } else { name })
            .collect();
        return draft.push(node).map(drop);
    }
    if node.op == "LayerNormalization" && node.outputs.iter().skip(1).any(|name| draft.is_used(name)) {
        statistics(draft, &mut node)?;
    }
    if let Some(further) = std::mem::take(&mut node.outputs).iter().skip(1).find(|name| draft.is_used(name)) {
        refuse!(Unsupported, "only its first output is supported, and the model uses {}", Quoted(further));
    }
    if node.op == "Constant" {
        return draft.constant(&node.name, constant(&node)?);
    }
    let Some(&(_, least, most, rule)) = RULES.iter().find(|rule| rule.0 == node.op) else {
        drop_what_changes_nothing(&mut node);
        if node.op == "Attention" && draft.opset >= 24 && node.inputs.len() == 4 {
            node.inputs[3] = padded_mask(draft, &node.inputs[3], &node.inputs[1])?;
        }
        return draft.push(node).map(drop);
    };
    if !(least..=most).contains(&node.inputs.len()) {
        refuse!(Unsupported, "it is not supported with {} inputs", node.inputs.len());
    }
    let last = rule(draft, &mut node)?;
    if let Some(name) = node.attributes.keys().next() {
        refuse!(Unsupported, "the attribute {} is not supported", Quoted(name));
    }
    draft.push(last.named(node.name)).map(drop)
}

fn drop_what_changes_nothing(node: &mut NodeDef) {
    let op = node.op.as_str();
    node.attributes.retain(|name, value| match (op, name.as_str()) {
        // `round_mode` only matters to a type that is refused anyway, and `qk_matmul_output_mode` only to a refused
        // output.
        ("Cast", "round_mode") | ("Attention", "qk_matmul_output_mode") => false,
        ("Attention", "softcap") => *value != Attribute::Float(0.0),
        _ => true,
    });
}

impl Draft {
    /// Casts a value to f32, or to f64 if f32 would lose anything.
    fn widened(&mut self, x: &String) -> Result<String> {
        let is_narrow = matches!(self.facts(x)?.dtype, DType::F32 | DType::F16 | DType::BF16);
        self.step(step("Cast", [x]).with("to", if is_narrow { DType::F32 } else { DType::F64 }))
    }

    fn scalar_like(&mut self, value: f64, other: &str) -> Result<String> {
        self.literal(HostTensor::new([], [value])?.cast(self.facts(other)?.dtype)?)
    }
}

fn constant(node: &NodeDef) -> Result<HostTensor> {
    match Vec::from_iter(node.attributes.values())[..] {
        [Attribute::Tensor(values)] => Ok(values.clone()),
        [Attribute::Int(value)] => HostTensor::new([], [*value]),
        [Attribute::Ints(values)] => HostTensor::new([values.len() as u64], &values[..]),
        [Attribute::Float(value)] => HostTensor::new([], [*value])?.cast(DType::F32),
        [Attribute::Floats(values)] => HostTensor::new([values.len() as u64], &values[..])?.cast(DType::F32),
        _ => refuse!(Unsupported, "only one value of numbers is supported"),
    }
}

fn cast_like(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let cast = step("Cast", [&node.inputs[0]]).with_attributes(std::mem::take(&mut node.attributes));
    let mut cast = cast.with("to", draft.facts(&node.inputs[1])?.dtype);
    drop_what_changes_nothing(&mut cast);
    Ok(cast)
}

fn dropout(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let is_off = |mode: &String| draft.values(mode).is_some_and(|mode| mode.to_f64_vec() == [0.0]);
    if !node.inputs.get(2).is_none_or(is_off) {
        refuse!(Unsupported, "training is not supported; export the model for inference");
    }
    node.attributes.retain(|name, _| name != "seed" && name != "ratio");
    Ok(step("Identity", [&node.inputs[0]]))
}

/// From opset 24 on, a mask with fewer columns than there are keys hides the rest, and does not broadcast.
fn padded_mask(draft: &mut Draft, mask: &String, keys: &String) -> Result<String> {
    let rows = draft.step(step("Shape", [mask]).with("end", -1))?;
    let columns = draft.step(step("Shape", [mask]).with("start", -1))?;
    let positions = draft.step(step("Shape", [keys]).with("start", -2).with("end", -1))?;
    let missing = draft.apply("Sub", [&positions, &columns])?;
    let shape = draft.step(step("Concat", [&rows, &missing]).with("axis", 0))?;
    let dtype = draft.facts(mask)?.dtype;
    let hidden =
        HostTensor::new([], [if dtype.is_float() { f64::NEG_INFINITY } else { 0.0 }])?.cast(dtype)?;
    let padding = draft.step(step("ConstantOfShape", [&shape]).with("value", hidden))?;
    draft.step(step("Concat", [mask, &padding]).with("axis", -1))
}

/// Merges the axes before `axis` into rows, and the rest into columns.
fn as_matrix(draft: &mut Draft, x: &String, axis: i64) -> Result<NodeDef> {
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

fn flatten(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let axis = take_int(node, "axis", 1)?;
    as_matrix(draft, &node.inputs[0], axis)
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
fn log_softmax(draft: &mut Draft, x: &String, axis: i64) -> Result<NodeDef> {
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
    let logarithm = log_of_1_plus(draft, &rest, &one)?;
    Ok(step("Cast", [&draft.apply("Sub", [&shifted, &logarithm])?]).with("to", dtype))
}

/// Corrects the logarithm by the ratio of `x` to what the addition kept of it.
fn log_of_1_plus(draft: &mut Draft, x: &String, one: &String) -> Result<String> {
    let total = draft.apply("Add", [x, one])?;
    let is_lost = draft.apply("Equal", [&total, one])?;
    let kept = draft.apply("Sub", [&total, one])?;
    let logarithm = draft.apply("Log", [&total])?;
    let ratio = draft.apply("Div", [x, &kept])?;
    let corrected = draft.apply("Mul", [&logarithm, &ratio])?;
    draft.apply("Where", [&is_lost, x, &corrected])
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

fn leaky_relu(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let alpha = take_number(node, "alpha", 0.01)?;
    let x = &node.inputs[0];
    let zero = draft.scalar_like(0.0, x)?;
    let alpha = draft.scalar_like(alpha, x)?;
    Ok(step("Where", [&draft.apply("Less", [x, &zero])?, &draft.apply("Mul", [x, &alpha])?, x]))
}

/// The remainder has the sign of the divisor or, with `fmod`, that of the dividend.
fn remainder(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let truncates = take_int(node, "fmod", 0)? != 0;
    let x = &node.inputs[0];
    let y = &node.inputs[1];
    if !draft.facts(x)?.dtype.is_integer() {
        refuse!(Unsupported, "it is not supported for {}, only for integers", draft.facts(x)?.dtype);
    }
    let quotient = draft.apply("Div", [x, y])?;
    let rest = step("Sub", [x, &draft.apply("Mul", [&quotient, y])?]);
    if truncates {
        return Ok(rest);
    }
    let rest = draft.step(rest)?;
    let zero = draft.scalar_like(0.0, x)?;
    let is_below = draft.apply("Less", [&rest, &zero])?;
    let is_above = draft.apply("Greater", [&rest, &zero])?;
    let is_negative = draft.apply("Less", [y, &zero])?;
    let is_opposed = draft.apply("Where", [&is_negative, &is_above, &is_below])?;
    Ok(step("Where", [&is_opposed, &draft.apply("Add", [&rest, y])?, &rest]))
}

fn sum(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let total = node.inputs[1..]
        .iter()
        .try_fold(node.inputs[0].clone(), |total, next| draft.apply("Add", [&total, next]))?;
    Ok(step("Identity", [&total]))
}

fn mean(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let total = sum(draft, node)?;
    let count = draft.scalar_like(node.inputs.len() as f64, &node.inputs[0])?;
    Ok(step("Div", [&draft.step(total)?, &count]))
}

/// The norm is computed in at least f32, since squares soon pass what 16 bits hold.
fn reduce_l2(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let dtype = draft.facts(&node.inputs[0])?.dtype;
    let x = draft.widened(&node.inputs[0])?;
    let squares = draft.apply("Mul", [&x, &x])?;
    let total = step("ReduceSum", [&squares].into_iter().chain(node.inputs.get(1)));
    let total = draft.step(total.with_attributes(std::mem::take(&mut node.attributes)))?;
    Ok(step("Cast", [&draft.apply("Sqrt", [&total])?]).with("to", dtype))
}
