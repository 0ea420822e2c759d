//! The standard's `Attention` with past keys, windows and the rest, and its `RotaryEmbedding`.

use telegpu_graph::{Attribute, DType, HostTensor, NodeDef, Result, refuse};

use super::steps::{given, same};
use crate::import::attributes::{take_int, take_number, take_optional_int};
use crate::import::draft::{Draft, step};

/// The positions of the optional inputs.
const MASK: usize = 3;
const PAST_KEYS: usize = 4;
const KEY_COUNTS: usize = 6;
/// The position of the output that shows the scores.
const SCORES: usize = 3;
/// The axes of batch × heads × positions × width, and the order that swaps two of them.
const HEADS: usize = 1;
const POSITIONS: usize = 2;
const WIDTH: usize = 3;
const SWAP_HEADS: [i64; 4] = [0, 2, 1, 3];

/// How the scores are made, if `Attention` itself cannot do that.
struct Scoring {
    cap: f64,
    /// The stage at which the scores are given out: scaled, capped, masked, or as weights.
    shown: i64,
    is_in_f64: bool,
}

pub fn rotary_embedding(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    if let Some(positions) = node.inputs.get(3).cloned() {
        node.inputs.truncate(3);
        for cache in &mut node.inputs[1..] {
            *cache = draft.apply("Gather", [cache, &positions])?;
        }
    }
    Ok(same(node))
}

pub fn attention(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let scoring = Scoring {
        cap: take_number(node, "softcap", 0.0)?,
        shown: take_int(node, "qk_matmul_output_mode", 0)?,
        is_in_f64: DType::from_onnx(take_int(node, "softmax_precision", 0)?) == Some(DType::F64),
    };
    let window = [take_int(node, "left_window_size", -1)?, take_int(node, "right_window_size", -1)?];
    let is_spelled_out = scoring.cap > 0.0 || scoring.is_in_f64 || draft.reads_output(node, SCORES);
    let has_cache =
        node.inputs.len() > PAST_KEYS || draft.reads_output(node, 1) || draft.reads_output(node, 2);
    if !is_spelled_out && !has_cache && window == [-1; 2] {
        if draft.opset >= 24 && node.inputs.len() > MASK {
            node.inputs[MASK] = padded_mask(draft, &node.inputs[MASK], &node.inputs[1])?;
        }
        return Ok(same(node));
    }

    let has_merged_heads = draft.rank(&node.inputs[0])? == 3;
    let [q, k, v] = by_heads(draft, node, has_merged_heads)?;
    let mask = whole_mask(draft, node, [&q, &k], window)?;
    let result = if is_spelled_out {
        spelled_out(draft, node, [&q, &k, &v], mask, scoring)?
    } else {
        draft.step(
            step("Attention", [q, k, v].into_iter().chain(mask))
                .with_attributes(std::mem::take(&mut node.attributes)),
        )?
    };
    if !has_merged_heads {
        return Ok(step("Identity", [result]));
    }
    Ok(step("Reshape", [draft.step(step("Transpose", [result]).with("perm", SWAP_HEADS))?])
        .with("shape", [0, 0, -1]))
}

/// Returns Q, K and V with an axis for their heads, and the past keys and values before the new ones.
fn by_heads(draft: &mut Draft, node: &mut NodeDef, has_merged_heads: bool) -> Result<[String; 3]> {
    let [heads, key_heads] =
        [take_optional_int(node, "q_num_heads")?, take_optional_int(node, "kv_num_heads")?];
    let mut operands = [0, 1, 2].map(|position| node.inputs[position].clone());
    for (operand, heads) in
        operands.iter_mut().zip([heads, key_heads, key_heads]).filter(|_| has_merged_heads)
    {
        let Some(heads @ 1..) = heads else {
            refuse!(InvalidGraph, "inputs of three axes need q_num_heads and kv_num_heads")
        };
        let split = draft.reshape(operand, &[0, 0, heads, -1])?;
        *operand = draft.step(step("Transpose", [split]).with("perm", SWAP_HEADS))?;
    }
    for (position, operand) in operands.iter_mut().enumerate().skip(1) {
        if let Some(past) = given(node, PAST_KEYS + position - 1) {
            *operand = draft.step(step("Concat", [past, operand]).with("axis", POSITIONS as i64))?;
        }
        draft.further(node, position, |_| Ok(step("Identity", [&*operand])))?;
    }
    Ok(operands)
}

/// Joins the node's mask with all else that hides keys. The queries stand behind the past keys, or else at the end of the
/// keys that count.
fn whole_mask(
    draft: &mut Draft,
    node: &mut NodeDef,
    [q, k]: [&String; 2],
    [left, right]: [i64; 2],
) -> Result<Option<String>> {
    let right = if take_int(node, "is_causal", 0)? != 0 { 0 } else { right };
    let counts = given(node, KEY_COUNTS).map(|counts| draft.reshape(counts, &[-1, 1, 1, 1])).transpose()?;
    let first_query = match (given(node, PAST_KEYS), &counts) {
        (Some(past), _) => draft.extent(past, POSITIONS)?,
        (None, Some(counts)) => {
            let queries = draft.extent(q, POSITIONS)?;
            draft.apply("Sub", [counts, &queries])?
        }
        (None, None) => draft.integer(0)?,
    };
    let [queries, keys] = [draft.counting(q, POSITIONS)?, draft.counting(k, POSITIONS)?];
    let queries = draft.reshape(&queries, &[-1, 1])?;
    let queries = draft.apply("Add", [&queries, &first_query])?;
    let mut conditions = Vec::from_iter(counts.map(|counts| step("Less", [&keys, &counts])));
    for (reach, [later, earlier]) in [(left, [&queries, &keys]), (right, [&keys, &queries])] {
        if reach >= 0 {
            conditions
                .push(step("LessOrEqual", [draft.apply("Sub", [later, earlier])?, draft.integer(reach)?]));
        }
    }

    let mut mask = given(node, MASK).cloned();
    if let Some(own) = mask.as_mut().filter(|_| draft.opset >= 24) {
        *own = padded_mask(draft, own, k)?;
    }
    for condition in conditions {
        let is_seen = draft.step(condition)?;
        mask = Some(match mask {
            Some(mask) => hiding(draft, &mask, &is_seen)?,
            None => is_seen,
        });
    }
    Ok(mask)
}

fn hiding(draft: &mut Draft, values: &String, is_seen: &String) -> Result<String> {
    if draft.dtype(values)? == DType::Bool {
        return draft.apply("And", [values, is_seen]);
    }
    let hidden = draft.scalar_like(f64::NEG_INFINITY, values)?;
    draft.apply("Where", [is_seen, values, &hidden])
}

fn spelled_out(
    draft: &mut Draft,
    node: &mut NodeDef,
    operands: [&String; 3],
    mask: Option<String>,
    scoring: Scoring,
) -> Result<String> {
    let dtype = draft.dtype(operands[0])?;
    let wide = if scoring.is_in_f64 { DType::F64 } else { dtype.accumulator() };
    let q = draft.cast(operands[0], wide)?;
    let [k, v] = [for_each_head(draft, operands[1], &q)?, for_each_head(draft, operands[2], &q)?];
    let keys = draft.step(step("Transpose", [k]).with("perm", [0, 1, 3, 2]))?;
    let products = draft.apply("MatMul", [&q, &keys])?;
    let scaled = match node.attributes.remove("scale") {
        Some(Attribute::Float(scale)) => draft.apply_with("Mul", &products, scale)?,
        Some(_) => refuse!(InvalidGraph, "scale must be a number"),
        None => {
            let width = draft.extent(&q, WIDTH)?;
            let width = draft.cast(&width, wide)?;
            let root = draft.apply("Sqrt", [&width])?;
            draft.apply("Div", [&products, &root])?
        }
    };
    let mut capped = scaled.clone();
    if scoring.cap > 0.0 {
        capped = draft.apply_with("Div", &capped, scoring.cap)?;
        capped = draft.apply("Tanh", [&capped])?;
        capped = draft.apply_with("Mul", &capped, scoring.cap)?;
    }
    let masked = match mask {
        Some(mask) if draft.dtype(&mask)? == DType::Bool => hiding(draft, &capped, &mask)?,
        Some(mask) => {
            let addends = draft.cast(&mask, wide)?;
            draft.apply("Add", [&capped, &addends])?
        }
        None => capped.clone(),
    };
    let best = draft.step(step("ReduceMax", [&masked]).with("axes", [-1]))?;
    let sees_nothing = draft.apply_with("Equal", &best, f64::NEG_INFINITY)?;
    let weights = draft.step(step("Softmax", [&masked]).with("axis", -1))?;
    let weights = draft.replaced(&weights, &sees_nothing, 0.0)?;
    let stages = [&scaled, &capped, &masked, &weights];
    let Some(&shown) = stages.get(scoring.shown as usize) else {
        refuse!(InvalidGraph, "qk_matmul_output_mode must be from 0 to 3")
    };
    draft.further(node, SCORES, |_| Ok(step("Cast", [shown]).with("to", dtype)))?;
    let result = draft.apply("MatMul", [&weights, &v])?;
    draft.cast(&result, dtype)
}

/// Repeats each head of the keys or the values for the heads of Q that share it, in the type of Q.
fn for_each_head(draft: &mut Draft, shared: &String, q: &str) -> Result<String> {
    let [heads, shared_heads] = [draft.extent(q, HEADS)?, draft.extent(shared, HEADS)?];
    let [numbers, group] = [draft.counting(q, HEADS)?, draft.apply("Div", [&heads, &shared_heads])?];
    let picks = draft.apply("Div", [&numbers, &group])?;
    let repeated = draft.step(step("Gather", [shared, &picks]).with("axis", HEADS as i64))?;
    draft.cast(&repeated, draft.dtype(q)?)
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
