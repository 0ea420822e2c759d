//! The operators whose results have a size that depends on data. Each is an operation with room for the most that it can
//! find, and a `Slice` down to what it has found.

use telegpu_graph::{NodeDef, Result};

use super::steps::same;
use crate::import::attributes::take_optional_int;
use crate::import::draft::{Draft, step};

/// Adds the padded form of an operator, and returns its results. The last one counts what it has found.
fn padded<const N: usize>(draft: &mut Draft, node: &mut NodeDef) -> Result<[String; N]> {
    let mut padded = same(node);
    padded.op.insert_str(0, "Padded");
    let name = draft.fresh_name(&node.op);
    let results = std::array::from_fn(|part| format!("{name}.{part}"));
    draft.push(padded.named(name).outputs(results.clone()))?;
    Ok(results)
}

fn found(draft: &mut Draft, padded: &String, count: &String, axis: i64) -> Result<NodeDef> {
    Ok(step("Slice", [padded, &draft.list(&[0])?, count, &draft.list(&[axis])?]))
}

pub fn non_zero(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let [positions, count] = padded(draft, node)?;
    found(draft, &positions, &count, 1)
}

pub fn suppression(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let [kept, count] = padded(draft, node)?;
    found(draft, &kept, &count, 0)
}

pub fn unique(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let axis = take_optional_int(&mut node.clone(), "axis")?;
    let [values, firsts, inverse, counts, count] = padded(draft, node)?;
    draft.further(node, 1, |draft| found(draft, &firsts, &count, 0))?;
    draft.further(node, 2, |_| Ok(step("Identity", [inverse])))?;
    draft.further(node, 3, |draft| found(draft, &counts, &count, 0))?;
    found(draft, &values, &count, axis.unwrap_or(0))
}

pub fn compress(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let axis = take_optional_int(node, "axis")?;
    let x = if axis.is_some() { node.inputs[0].clone() } else { draft.reshape(&node.inputs[0], &[-1])? };
    let positions = non_zero(draft, &mut step("NonZero", [&node.inputs[1]]))?;
    let positions = draft.step(positions)?;
    let positions = draft.step(step("Squeeze", [positions]).with("axes", [0]))?;
    Ok(step("Gather", [x, positions]).with("axis", axis.unwrap_or(0)))
}
