//! Builds a checked model again, node by node, without what changes nothing and with patterns fused.
//!
//! Only a pattern's last node is replaced. The others go if nothing else reads them.

use std::collections::HashMap;

use telegpu_graph::{Attribute, NodeDef, Result};

use super::draft::{Draft, step};
use super::shapes::index;

/// This is more reshapes in a row than any exporter writes.
const RESHAPES_IN_A_ROW: usize = 4;

pub fn run(written: Draft) -> Result<Draft> {
    let (mut draft, nodes) = written.without_nodes();
    let mut readers = HashMap::<&String, usize>::new();
    nodes.iter().flat_map(|node| &node.inputs).for_each(|name| *readers.entry(name).or_default() += 1);
    draft.read_once = readers
        .into_iter()
        .filter(|&(name, count)| count == 1 && !draft.is_output(name))
        .map(|(name, _)| name.clone())
        .collect();
    let mut aliases: HashMap<String, String> = HashMap::new();
    for mut node in nodes {
        for input in &mut node.inputs {
            if let Some(alias) = aliases.get(input) {
                input.clone_from(alias);
            }
        }
        let name = node.name.clone();
        let result = draft.place(node)?;
        if result != name && draft.is_output(&name) {
            draft.push(NodeDef::new(&name, "Identity", [&result]))?;
        }
        aliases.insert(name, result);
    }
    Ok(draft)
}

impl Draft {
    /// Adds a node in its simplest form, and returns the name of its result. If that is another name, the node's
    /// own is free again.
    pub fn place(&mut self, mut node: NodeDef) -> Result<String> {
        if !node.outputs.is_empty() {
            return self.push(node);
        }
        let value = if let Some(Attribute::Tensor(value)) = node.attributes.get("value") {
            Some(value)
        } else {
            None
        };
        let key = (format!("{:?}", (&node.op, &node.inputs, &node.attributes)), value.cloned());
        if let Some(twin) = self.computed.get(&key) {
            return Ok(twin.clone());
        }
        if node.name.is_empty() {
            node.name = self.fresh_name(&node.op);
        }
        let name = self.push(node)?;
        let result = if let Some(same) = self.same_as(&name).map(str::to_owned) {
            self.withdraw(&name);
            same
        } else if let Some(better) = self.transposed_once(&name).or_else(|| self.fused(&name)) {
            self.withdraw(&name);
            let marked_name = name.clone() + &better.name;
            self.place(better.named(marked_name))?
        } else {
            name
        };
        self.computed.insert(key, result.clone());
        Ok(result)
    }

    fn same_as(&self, name: &str) -> Option<&str> {
        let node = self.producer(name)?;
        let input = node.inputs.first()?.as_str();
        let has_its_shape =
            |other: &&str| self.shape(name).is_some_and(|shape| self.shape(other) == Some(shape));
        match node.op.as_str() {
            "Identity" => Some(input),
            "Cast" => (self.facts(input).ok()?.dtype == self.facts(name).ok()?.dtype).then_some(input),
            "Expand" => Some(input).filter(has_its_shape),
            "Reshape" => {
                let earlier = std::iter::successors(Some(input), |later| self.reshaped(later));
                earlier.take(RESHAPES_IN_A_ROW).filter(has_its_shape).last()
            }
            "Transpose" => self.transposed(name)?.1.is_sorted().then_some(input),
            _ => None,
        }
    }

    pub fn reshaped(&self, name: &str) -> Option<&str> {
        Some(self.producer(name).filter(|node| node.op == "Reshape")?.inputs.first()?)
    }

    /// The input of a `Transpose`, and its order.
    pub fn transposed(&self, name: &str) -> Option<(&str, Vec<usize>)> {
        let node = self.producer(name).filter(|node| node.op == "Transpose")?;
        let input = node.inputs.first()?;
        let Attribute::Ints(order) = node.attributes.get("perm")? else { return None };
        let axes: Vec<_> = order.iter().map(|&axis| index(axis, order.len())).collect::<Option<_>>()?;
        let is_whole = (0..axes.len()).all(|axis| axes.contains(&axis));
        (is_whole && self.shape(input).is_none_or(|shape| shape.len() == axes.len())).then_some((input, axes))
    }

    fn transposed_once(&self, name: &str) -> Option<NodeDef> {
        if let Some(x) = self.matrices_turned(name) {
            return Some(step("Transpose", [x]).with("perm", [0, 1, 3, 2]));
        }
        let (between, second) = self.transposed(name)?;
        let (x, first) = self.transposed(between)?;
        let order = second.iter().map(|&axis| Some(*first.get(axis)? as i64)).collect::<Option<Vec<_>>>()?;
        Some(step("Transpose", [x]).with("perm", order))
    }

    /// PyTorch transposes keys with their batch and heads merged, and parts those again.
    fn matrices_turned(&self, name: &str) -> Option<&str> {
        let (merged, order) = self.transposed(self.reshaped(name)?)?;
        let x = self.reshaped(merged)?;
        let ([batch, heads, rows, columns], [_, matrix @ ..]) = (self.shape(x)?, self.shape(merged)?) else {
            return None;
        };
        let fits =
            matrix.iter().eq([rows, columns]) && self.shape(name)?.iter().eq([batch, heads, columns, rows]);
        (fits && order == [0, 2, 1]).then_some(x)
    }
}
