//! Turns a definition into a graph, by resolving its names and checking what can be known of its shapes.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::ops::Range;

use super::{Graph, Node};
use crate::limits::MAX_NAME_BYTES;
use crate::ops::{Elementwise, Op, Role};
use crate::spec::check_rank;
use crate::{Dim, GraphDef, InputDef, Known, NodeDef, Part, Quoted, Reason, Result, ValueId, refuse};

impl Graph {
    /// Checks all that can be known before a launch.
    pub fn check(definition: &GraphDef) -> Result<Self> {
        for input in &definition.inputs {
            check_input(input)
                .map_err(|error| error.within(format_args!("input {}", Quoted(&input.name))))?;
        }
        let within =
            |node: &NodeDef, error: crate::Error| error.within(format_args!("node {}", Quoted(&node.name)));
        let ops: Vec<_> = definition
            .nodes
            .iter()
            .map(|node| Op::parse(node).map_err(|error| within(node, error)))
            .collect::<Result<_>>()?;
        let names = Names::of(definition, &ops)?;
        let mut graph =
            Self { inputs: definition.inputs.clone(), no_fuse: definition.no_fuse, ..Self::default() };
        graph.nodes.reserve_exact(definition.node_count());
        for (node, op) in definition.nodes.iter().zip(ops) {
            graph.add(node, op, &names).map_err(|error| within(node, error))?;
        }
        graph.outputs = resolve_outputs(definition, &names)?;
        graph.sort()?;
        graph.states = graph.check_states()?;
        graph.flag = graph.find_flag()?;
        graph.donated = graph.find_donated()?;
        if graph.outputs.is_empty() && graph.states.is_empty() {
            refuse!(
                InvalidGraph,
                "the graph has no outputs and writes no state; name at least one node as an output"
            );
        }
        graph.find_stages()?;
        graph.find_shape_values()?;
        graph.try_shapes()?;
        Ok(graph)
    }

    /// Adds as many nodes as [`node_count`] says. Where that is several, they form a chain, and only the first
    /// holds the `after` list, since a copy in each would make the graph quadratic in its definition.
    fn add(&mut self, node: &NodeDef, op: Op, names: &Names) -> Result<()> {
        let inputs: Vec<_> = node
            .inputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| names.value(name)).transpose())
            .collect::<Result<_>>()?;
        let mut after: Vec<_> = node.after.iter().map(|name| names.last_node(name)).collect::<Result<_>>()?;
        let count = node.outputs.len();
        match op.named_results() {
            Some(allowed) if !allowed.contains(&count) => {
                let (least, most) = allowed.into_inner();
                let wanted = if least == most { least.to_string() } else { format!("{least} to {most}") };
                refuse!(InvalidGraph, "this {} must name each of its {wanted} results in outputs", node.op);
            }
            Some(_) => {
                // Without an ordering edge at either end, the results stay independent of each other.
                let is_ordered = !after.is_empty() || names.awaited.contains(node.name.as_str());
                let group = self.nodes.len() as u32;
                for (index, name) in (0..).zip(&node.outputs) {
                    let part = Part { index, count: count as u8, group };
                    let value = self.push(name, op.clone(), part, inputs.clone(), take(&mut after));
                    if is_ordered {
                        after.push(value);
                    }
                }
            }
            None if count > 0 => {
                refuse!(
                    InvalidGraph,
                    "{} has one result, which the node's own name names; remove outputs",
                    node.op
                )
            }
            None if node_count(node, &op) > 1 => {
                let mut so_far = inputs[0];
                for &next in &inputs[1..] {
                    so_far = Some(self.push(
                        &node.name,
                        op.clone(),
                        Part::ONLY,
                        vec![so_far, next],
                        take(&mut after),
                    ));
                }
            }
            None => _ = self.push(&node.name, op, Part::ONLY, inputs, after),
        }
        Ok(())
    }

    fn push(
        &mut self,
        name: &str,
        op: Op,
        part: Part,
        inputs: Vec<Option<ValueId>>,
        after: Vec<ValueId>,
    ) -> ValueId {
        self.nodes.push(Node { name: name.to_owned(), op, part, inputs, after });
        self.inputs.len() + self.nodes.len() - 1
    }

    /// Marks the values that the host must know, and computes itself.
    pub(super) fn shape_values(&self) -> Vec<bool> {
        let mut decides = vec![false; self.inputs.len() + self.nodes.len()];
        for (value, node) in self.results().rev() {
            for (position, input) in node.inputs.iter().enumerate() {
                let role = node.op.role(position);
                if let Some(input) =
                    input.filter(|_| role == Role::Value || (role == Role::Data && decides[value]))
                {
                    decides[input] = !self.is_read_back(input);
                }
            }
        }
        decides
    }

    fn find_shape_values(&mut self) -> Result<()> {
        let decides = self.shape_values();
        if let Some(&state) = self.states.iter().find(|&&state| decides[state]) {
            refuse!(
                InvalidGraph,
                "the state {} decides a shape, but it lives on the device; pass that value as an input",
                Quoted(self.name(state))
            );
        }
        self.decides_shape = decides;
        Ok(())
    }

    /// Checks the shapes before any launch. It tries 1 for each symbolic dimension, and then reports only errors
    /// that no other extent would mend.
    pub fn try_shapes(&self) -> Result<()> {
        let is_fixed = |(value, input): (ValueId, &InputDef)| {
            !self.decides_shape[value] && input.shape.iter().all(|dim| matches!(dim, Dim::Fixed(_)))
        };
        let is_exact = self.inputs.iter().enumerate().all(is_fixed);
        let inputs: Vec<_> =
            self.inputs.iter().map(|input| input.spec(|_| 1).map(Known::from)).collect::<Result<_>>()?;
        match self.resolve_all(inputs) {
            Err(error)
                if is_exact || matches!(error.reason(), Reason::TypeMismatch | Reason::InvalidKernel) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

/// An operation with several results is a node for each, and a long `Min` or `Max` is a chain.
fn node_count(node: &NodeDef, op: &Op) -> usize {
    match op {
        _ if op.named_results().is_some() => node.outputs.len(),
        Op::Elementwise(Elementwise::Min | Elementwise::Max) => node.inputs.len().max(2) - 1,
        _ => 1,
    }
}

struct Names<'a> {
    /// The name of a node that has several results stands for all of them, and cannot be read.
    values: HashMap<&'a str, (Range<ValueId>, bool)>,
    first_node: ValueId,
    /// The names that stand in some node's `after` list.
    awaited: HashSet<&'a str>,
}

impl<'a> Names<'a> {
    fn of(definition: &'a GraphDef, ops: &[Op]) -> Result<Self> {
        let mut names = Self {
            values: HashMap::with_capacity(definition.nodes.len()),
            first_node: definition.inputs.len(),
            awaited: definition.nodes.iter().flat_map(|node| &node.after).map(String::as_str).collect(),
        };
        for (value, input) in definition.inputs.iter().enumerate() {
            names.insert(&input.name, value..value + 1, true)?;
        }
        let mut next = names.first_node;
        for (node, op) in definition.nodes.iter().zip(ops) {
            let end = next + node_count(node, op);
            let names_results = op.named_results().is_some();
            names.insert(&node.name, if names_results { next..end } else { end - 1..end }, !names_results)?;
            for (name, value) in node.outputs.iter().zip(next..end) {
                names.insert(name, value..value + 1, true)?;
            }
            next = end;
        }
        Ok(names)
    }

    fn insert(&mut self, name: &'a str, values: Range<ValueId>, is_readable: bool) -> Result<()> {
        check_name(name)?;
        if self.values.insert(name, (values, is_readable)).is_some() {
            refuse!(
                InvalidGraph,
                "the name {} is used twice; give each input and node its own",
                Quoted(name)
            );
        }
        Ok(())
    }

    fn value(&self, name: &str) -> Result<ValueId> {
        match self.values.get(name) {
            Some((values, true)) => Ok(values.start),
            Some(_) => refuse!(InvalidGraph, "{} has several results; read one of its outputs", Quoted(name)),
            None => refuse!(
                InvalidGraph,
                "{} is neither an input nor a node; check the spelling, or declare it",
                Quoted(name)
            ),
        }
    }

    /// Returns the last node of the chain that a name stands for. To wait for that node is to wait for the whole
    /// chain.
    fn last_node(&self, name: &str) -> Result<ValueId> {
        match self.values.get(name) {
            // Only a node that fails to name its results has an empty range, and it is refused when its turn comes.
            Some((values, _)) if values.start >= self.first_node => Ok(values.end.saturating_sub(1)),
            _ => {
                refuse!(InvalidGraph, "after names {}, which is not a node; check the spelling", Quoted(name))
            }
        }
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        refuse!(InvalidGraph, "the name {} must have 1 to {MAX_NAME_BYTES} bytes", Quoted(name));
    }
    Ok(())
}

fn check_input(input: &InputDef) -> Result<()> {
    check_rank(input.shape.len())?;
    for dim in &input.shape {
        let Dim::Symbol(symbol) = dim else { continue };
        check_name(symbol)?;
        // Taken as a name, a quoted "384" would match any extent.
        if symbol.trim().parse::<i64>().is_ok() {
            refuse!(
                InvalidGraph,
                "the dimension {} is text; write a number without quotes, or a name",
                Quoted(symbol)
            );
        }
    }
    Ok(())
}

fn resolve_outputs(definition: &GraphDef, names: &Names) -> Result<Vec<ValueId>> {
    let mut seen = HashSet::new();
    if let Some(name) = definition.outputs.iter().find(|&name| !seen.insert(name)) {
        refuse!(InvalidGraph, "the output {} is listed twice; keep one", Quoted(name));
    }
    definition.outputs.iter().map(|name| names.value(name).map_err(|error| error.within("outputs"))).collect()
}
