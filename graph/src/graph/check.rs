//! From a definition to a graph: names, order and types.

use std::collections::{HashMap, HashSet};

use super::{Graph, Node, ValueId};
use crate::limits::MAX_NAME_BYTES;
use crate::ops::Op;
use crate::spec::check_rank;
use crate::{DType, Dim, GraphDef, InputDef, Quoted, Result, TensorSpec, quoted_list, refuse};

impl Graph {
    /// Checks all that can be known before a launch. Shapes wait for the launch if a dimension is symbolic.
    pub fn check(definition: &GraphDef) -> Result<Self> {
        for input in &definition.inputs {
            check_input(input)
                .map_err(|error| error.within(format_args!("input {}", Quoted(&input.name))))?;
        }
        let names = Names::of(definition)?;
        let nodes = resolve_nodes(definition, &names)?;
        let outputs = resolve_outputs(definition, &names)?;
        let graph = Self { inputs: definition.inputs.clone(), nodes, outputs }.sorted()?;
        graph.check_dtypes()?;
        if let Some(specs) = graph.inputs.iter().map(fixed_spec).collect::<Option<Result<Vec<_>>>>() {
            graph.value_specs(&specs?)?;
        }
        Ok(graph)
    }

    /// Renumbers the nodes so that each follows what it reads. A sorted list keeps its order.
    fn sorted(self) -> Result<Self> {
        let first_node = self.inputs.len();
        let mut renumbered: Vec<_> =
            (0..first_node).map(Some).chain(self.nodes.iter().map(|_| None)).collect();
        let mut is_on_path = vec![false; renumbered.len()];
        let mut nodes = Vec::with_capacity(self.nodes.len());
        for (root, _) in self.results() {
            // An explicit stack, since a chain may be longer than the call stack is deep.
            let mut path = Vec::from_iter(renumbered[root].is_none().then_some(root));
            while let Some(&value) = path.last() {
                is_on_path[value] = true;
                let node = &self.nodes[value - first_node];
                match node.inputs.iter().find(|&&input| renumbered[input].is_none()) {
                    Some(input) if is_on_path[*input] => {
                        let cycle =
                            path.iter().skip_while(|&value| value != input).map(|&value| self.name(value));
                        refuse!(
                            GraphCycle,
                            "these nodes read each other in a cycle: {}; remove one of the links",
                            quoted_list(cycle)
                        );
                    }
                    Some(&input) => path.push(input),
                    None => {
                        let inputs = node.inputs.iter().filter_map(|&input| renumbered[input]).collect();
                        renumbered[value] = Some(first_node + nodes.len());
                        nodes.push(Node { inputs, ..node.clone() });
                        path.pop();
                    }
                }
            }
        }
        let outputs = self.outputs.iter().filter_map(|&output| renumbered[output]).collect();
        Ok(Self { inputs: self.inputs, nodes, outputs })
    }

    fn check_dtypes(&self) -> Result<()> {
        let mut dtypes: Vec<DType> = self.inputs.iter().map(|input| input.dtype).collect();
        for node in &self.nodes {
            let inputs: Vec<_> = node.inputs.iter().map(|&input| dtypes[input]).collect();
            dtypes.push(
                node.op
                    .result_dtype(&inputs)
                    .map_err(|error| error.within(format_args!("node {}", Quoted(&node.name))))?,
            );
        }
        Ok(())
    }
}

struct Names<'a>(HashMap<&'a str, ValueId>);

impl<'a> Names<'a> {
    fn of(definition: &'a GraphDef) -> Result<Self> {
        let inputs = definition.inputs.iter().map(|input| input.name.as_str());
        let mut values = HashMap::new();
        for name in inputs.chain(definition.nodes.iter().map(|node| node.name.as_str())) {
            check_name(name)?;
            if values.insert(name, values.len()).is_some() {
                refuse!(
                    InvalidGraph,
                    "the name {} is used twice; give each input and node its own",
                    Quoted(name)
                );
            }
        }
        Ok(Self(values))
    }

    fn find(&self, name: &str) -> Result<ValueId> {
        match self.0.get(name) {
            Some(&value) => Ok(value),
            None => refuse!(
                InvalidGraph,
                "{} is neither an input nor a node; check the spelling, or declare it",
                Quoted(name)
            ),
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

fn fixed_spec(input: &InputDef) -> Option<Result<TensorSpec>> {
    let fixed = |dim: &Dim| if let Dim::Fixed(extent) = dim { Some(*extent) } else { None };
    let shape: Vec<u64> = input.shape.iter().map(fixed).collect::<Option<_>>()?;
    Some(
        TensorSpec::new(input.dtype, shape)
            .map_err(|error| error.within(format_args!("input {}", Quoted(&input.name)))),
    )
}

fn resolve_nodes(definition: &GraphDef, names: &Names) -> Result<Vec<Node>> {
    let resolve = |node: &crate::NodeDef| -> Result<Node> {
        let op = Op::parse(node)?;
        let inputs = node.inputs.iter().map(|name| names.find(name)).collect::<Result<_>>()?;
        Ok(Node { name: node.name.clone(), op, inputs })
    };
    let nodes = definition.nodes.iter();
    nodes
        .map(|node| resolve(node).map_err(|error| error.within(format_args!("node {}", Quoted(&node.name)))))
        .collect()
}

fn resolve_outputs(definition: &GraphDef, names: &Names) -> Result<Vec<ValueId>> {
    if definition.outputs.is_empty() {
        refuse!(InvalidGraph, "the graph has no outputs; name at least one node as an output");
    }
    let mut seen = HashSet::new();
    if let Some(name) = definition.outputs.iter().find(|&name| !seen.insert(name)) {
        refuse!(InvalidGraph, "the output {} is listed twice; keep one", Quoted(name));
    }
    definition.outputs.iter().map(|name| names.find(name).map_err(|error| error.within("outputs"))).collect()
}
