//! A graph with its weights.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use telegpu_graph::limits::MAX_NAME_BYTES;
use telegpu_graph::ops::{Elementwise, Generator, Op};
use telegpu_graph::{Graph, GraphDef, HostTensor, InputDef, Node, NodeDef, Result, ValueId, refuse};

/// A graph with the tensors to bind to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The weights are the graph's last inputs.
    pub definition: GraphDef,
    /// The values of the inputs that are weights, by their names.
    pub weights: BTreeMap<String, HostTensor>,
    /// The files beside the model's own from which its weights were read.
    pub data_files: Vec<PathBuf>,
}

impl From<GraphDef> for Model {
    fn from(definition: GraphDef) -> Self {
        Self { definition, weights: BTreeMap::new(), data_files: Vec::new() }
    }
}

impl Model {
    /// Leaves out the nodes and weights that no output depends on, and lists the other weights as inputs.
    /// Each node must stand after those that it reads.
    pub(crate) fn pruned(mut self) -> Self {
        let GraphDef { inputs, nodes, outputs, .. } = &mut self.definition;
        let mut needed: HashSet<String> = outputs.iter().cloned().collect();
        nodes.reverse();
        nodes.retain(|node| {
            let is_needed = names_of(node).any(|name| needed.contains(name));
            if is_needed {
                needed.extend(node.inputs.iter().chain(&node.after).cloned());
            }
            is_needed
        });
        nodes.reverse();
        inputs.retain(|input| !self.weights.contains_key(&input.name));
        self.weights.retain(|name, _| needed.contains(name));
        for (name, values) in &self.weights {
            inputs.push(InputDef::new(name, values.dtype(), values.shape().iter().copied()));
        }
        self
    }

    /// Checks the graph, and puts each node after those that it reads. An error names the `change` that needed
    /// this.
    pub(crate) fn sort(&mut self, change: &str) -> Result<Graph> {
        let graph = Graph::check(&self.definition)?;
        if self.definition.has_own_kernels() || !graph.states().is_empty() {
            refuse!(
                Unsupported,
                "a graph with state or with its own kernels cannot be given {change}; write that into the graph"
            );
        }
        let positions: BTreeMap<_, _> = graph.results().map(|(value, node)| (&node.name, value)).collect();
        self.definition.nodes.sort_by_key(|node| positions[node.outputs.first().unwrap_or(&node.name)]);
        Ok(graph)
    }
}

pub(crate) fn names_of(node: &NodeDef) -> impl Iterator<Item = &String> {
    node.outputs.iter().chain([&node.name])
}

/// The values of a model that are the same in every launch: its weights and its `Constant` nodes.
#[derive(Clone, Copy)]
pub(crate) struct Constants<'a> {
    pub graph: &'a Graph,
    pub weights: &'a BTreeMap<String, HostTensor>,
}

impl<'a> Constants<'a> {
    pub(crate) fn get(self, value: ValueId) -> Option<&'a HostTensor> {
        match self.graph.node(value).map(|node| &node.op) {
            None => self.weights.get(self.graph.name(value)),
            Some(Op::Generator(Generator::Constant(values))) => Some(values),
            Some(_) => None,
        }
    }

    /// The exponent of a `Pow`, if it is one constant number.
    pub(crate) fn exponent(self, node: &Node) -> Option<f64> {
        let (Op::Elementwise(Elementwise::Pow), &[_, Some(exponent)]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        self.get(exponent).filter(|values| values.spec().elements() == 1).map(|values| values.at(0).to())
    }
}

/// The names that a graph has taken.
pub(crate) struct Names(HashSet<String>);

impl Names {
    pub(crate) fn of(definition: &GraphDef) -> Self {
        let inputs = definition.inputs.iter().map(|input| &input.name);
        Self(inputs.chain(definition.nodes.iter().flat_map(names_of)).cloned().collect())
    }

    /// Takes the wanted name if it can, or else one like it.
    pub(crate) fn fresh(&mut self, wanted: &str) -> String {
        const ROOM_FOR_A_NUMBER: usize = 21;
        let fitting =
            wanted.char_indices().take_while(|(at, _)| at + 4 + ROOM_FOR_A_NUMBER <= MAX_NAME_BYTES);
        let stem = String::from_iter(fitting.map(|(_, letter)| letter));
        let mut name = stem.clone();
        let mut number = self.0.len();
        while !self.0.insert(name.clone()) {
            name = format!("{stem}#{number}");
            number += 1;
        }
        name
    }
}

/// The position of the mask among the inputs of `Attention`.
pub(crate) const MASK_POSITION: usize = 3;
