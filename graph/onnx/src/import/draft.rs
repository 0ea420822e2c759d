//! A model's graph while it is being translated, with what is known of each value before any shape is.

use std::collections::{BTreeMap, HashMap, HashSet};

use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
use telegpu_graph::ops::Op;
use telegpu_graph::{Attribute, DType, Dim, GraphDef, HostTensor, InputDef, NodeDef, Quoted, Result, refuse};

use super::extent::Extent;
use super::shapes::Shapes;
use crate::model::Model;

/// Two nodes with equal keys compute the same. A key has the operation, the inputs and the attributes as text, and
/// the one attribute that may be a tensor.
pub type NodeKey = (String, Option<HostTensor>);

#[derive(Clone, Default)]
pub struct Draft {
    pub opset: i64,
    pub is_from_pytorch: bool,
    /// Each node stands after those that it reads.
    nodes: Vec<NodeDef>,
    pub shapes: Shapes,
    /// The name of the result of each node that is placed already, so that an equal node can reuse it.
    pub computed: HashMap<NodeKey, String>,
    /// The values that exactly one node of the model as written reads, and that are no outputs.
    pub read_once: HashSet<String>,
    inputs: Vec<InputDef>,
    outputs: Vec<String>,
    weights: BTreeMap<String, HostTensor>,
    facts: HashMap<String, Facts>,
    /// Every name that the model reads, or gives out.
    used: HashSet<String>,
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub dtype: DType,
    /// The position of the node that makes the value. Inputs and weights have none.
    node: Option<usize>,
}

impl Draft {
    pub fn new(opset: i64, outputs: Vec<String>) -> Self {
        Self { opset, used: outputs.iter().cloned().collect(), outputs, ..Self::default() }
    }

    pub fn note_uses(&mut self, names: impl Iterator<Item = String>) {
        self.used.extend(names.filter(|name| !name.is_empty()));
    }

    pub fn is_used(&self, name: &str) -> bool {
        self.used.contains(name)
    }

    pub fn facts(&self, name: &str) -> Result<Facts> {
        match self.facts.get(name) {
            Some(&facts) => Ok(facts),
            None => refuse!(
                InvalidGraph,
                "{} is read, but nothing before makes it; export the model again",
                Quoted(name)
            ),
        }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_output(&self, name: &str) -> bool {
        self.outputs.iter().any(|output| output == name)
    }

    pub fn shape(&self, name: &str) -> Option<&[Extent]> {
        self.shapes.of(name)
    }

    pub fn producer(&self, name: &str) -> Option<&NodeDef> {
        Some(&self.nodes[self.facts.get(name)?.node?])
    }

    /// Returns the elements of a weight or a constant.
    pub fn values(&self, name: &str) -> Option<&HostTensor> {
        match self
            .producer(name)
            .filter(|node| node.op == "Constant")
            .and_then(|node| node.attributes.get("value"))
        {
            Some(Attribute::Tensor(values)) => Some(values),
            _ => self.weights.get(name),
        }
    }

    pub fn input(&mut self, input: InputDef) -> Result<()> {
        self.define(&input.name, Facts { dtype: input.dtype, node: None })?;
        self.shapes.note_input(&input.name, &input.shape);
        self.inputs.push(input);
        Ok(())
    }

    /// Adds a constant. A small one is stored in the graph, since it may decide a shape, and a large one becomes a
    /// weight.
    pub fn constant(&mut self, name: &str, values: HostTensor) -> Result<()> {
        let is_small = values.spec().elements() <= MAX_FOLDED_ELEMENTS;
        let node = is_small.then_some(self.nodes.len());
        self.define(name, Facts { dtype: values.dtype(), node })?;
        self.shapes.note_constant(name, &values);
        if is_small {
            self.nodes.push(NodeDef::new(name, "Constant", [""; 0]).with("value", values));
        } else {
            self.weights.insert(name.to_owned(), values);
        }
        Ok(())
    }

    /// Makes an unused name, for one step of an operator that takes several.
    pub fn fresh_name(&self, op: &str) -> String {
        let mut names = (self.nodes.len()..).map(|number| format!("{op}#{number}"));
        names.find(|name| !self.is_used(name) && !self.facts.contains_key(name)).unwrap_or_default()
    }

    /// Adds a node, and returns its name.
    pub fn push(&mut self, node: NodeDef) -> Result<String> {
        let inputs = node.inputs.iter().filter(|name| !name.is_empty()).map(|name| self.facts(name));
        let inputs: Vec<_> = inputs.map(|facts| Ok(facts?.dtype)).collect::<Result<_>>()?;
        if let ("Cast", Some(&Attribute::Int(number))) = (node.op.as_str(), node.attributes.get("to")) {
            // This names a type that is not supported, where the node's own check knows only its number.
            super::tensor::dtype(number)?;
        }
        let op = Op::parse(&node)?;
        for (result, name) in node.outputs.iter().enumerate().chain([(0, &node.name)]) {
            self.define(name, Facts { dtype: op.dtype(&inputs, result), node: Some(self.nodes.len()) })?;
        }
        self.shapes.note_node(&node, &op, op.dtype(&inputs, 0));
        self.nodes.push(node);
        Ok(self.nodes[self.nodes.len() - 1].name.clone())
    }

    /// Adds one of several steps, under a name of its own.
    pub fn step(&mut self, node: NodeDef) -> Result<String> {
        let name = self.fresh_name(&node.op);
        self.push(node.named(name))
    }

    pub fn apply<const N: usize>(&mut self, op: &str, inputs: [&String; N]) -> Result<String> {
        self.step(step(op, inputs))
    }

    pub fn literal(&mut self, values: HostTensor) -> Result<String> {
        let name = self.fresh_name("Constant");
        self.constant(&name, values).map(|()| name)
    }

    /// Frees the name of a node that nothing reads.
    pub fn withdraw(&mut self, name: &str) {
        let unread = self.fresh_name("Withdrawn");
        if let Some(facts @ Facts { node: Some(position), .. }) = self.facts.remove(name) {
            self.facts.insert(unread.clone(), facts);
            self.nodes[position].name = unread;
        }
    }

    /// Takes the nodes out, so that they can be added again.
    pub fn without_nodes(mut self) -> (Self, Vec<NodeDef>) {
        self.used.extend(self.facts.keys().cloned());
        self.facts.retain(|_, facts| facts.node.is_none());
        let nodes = std::mem::take(&mut self.nodes);
        (self, nodes)
    }

    fn define(&mut self, name: &str, facts: Facts) -> Result<()> {
        if self.facts.insert(name.to_owned(), facts).is_some() {
            refuse!(InvalidGraph, "two values are named {}; export the model again", Quoted(name));
        }
        Ok(())
    }

    /// Exporters often give the channels of an image a symbol, although the first convolution takes only one number of them.
    fn pin_channels(&mut self) {
        // The convolution of a branch says nothing of the inputs that take the other one.
        if self.nodes.iter().any(|node| node.op == "If") {
            return;
        }
        let pins = HashMap::<_, _>::from_iter(
            self.nodes.iter().filter_map(|node| self.shapes.needed_channels(node)),
        );
        for input in &mut self.inputs {
            for (dim, extent) in input.shape.iter_mut().zip(self.shapes.of(&input.name).unwrap_or_default()) {
                if let (Dim::Symbol(_), Some(&channels)) = (&dim, pins.get(extent)) {
                    *dim = Dim::Fixed(channels);
                }
            }
        }
    }

    /// Leaves out the nodes and weights that no output depends on.
    pub fn finish(mut self) -> Model {
        self.pin_channels();
        let Self { inputs, nodes, outputs, weights, .. } = self;
        let mut definition = GraphDef::default();
        definition.inputs = inputs;
        definition.nodes = nodes;
        definition.outputs = outputs;
        Model { definition, weights, data_files: Vec::new() }.pruned()
    }
}

/// Makes a node that has no name yet.
pub fn step(op: &str, inputs: impl IntoIterator<Item = impl Into<String>>) -> NodeDef {
    NodeDef::new("", op, inputs)
}
