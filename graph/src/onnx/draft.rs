//! A model's graph while it is being translated, with what is known of each value before any shape is.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::{Attribute, DType, GraphDef, HostTensor, InputDef, Model, NodeDef, Quoted, Result, refuse};

#[derive(Clone)]
pub struct Draft {
    pub opset: i64,
    /// Each after those that it reads.
    pub nodes: Vec<NodeDef>,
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
    pub rank: Option<usize>,
    /// The position of the node that makes it.
    node: Option<usize>,
}

impl Draft {
    pub fn new(opset: i64, outputs: Vec<String>) -> Self {
        let (used, facts) = (outputs.iter().cloned().collect(), HashMap::new());
        Self { opset, nodes: Vec::new(), inputs: Vec::new(), outputs, weights: BTreeMap::new(), facts, used }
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

    pub fn maker(&self, name: &str) -> Option<&NodeDef> {
        Some(&self.nodes[self.facts.get(name)?.node?])
    }

    /// Of a weight or a constant.
    pub fn values(&self, name: &str) -> Option<&HostTensor> {
        match self
            .maker(name)
            .filter(|node| node.op == "Constant")
            .and_then(|node| node.attributes.get("value"))
        {
            Some(Attribute::Tensor(values)) => Some(values),
            _ => self.weights.get(name),
        }
    }

    pub fn input(&mut self, input: InputDef) -> Result<()> {
        self.define(&input.name, Facts { dtype: input.dtype, rank: Some(input.shape.len()), node: None })?;
        self.inputs.push(input);
        Ok(())
    }

    /// A small one is part of the graph, as it may decide a shape. A large one is bound.
    pub fn constant(&mut self, name: &str, values: HostTensor) -> Result<()> {
        let is_small = values.spec().elements() <= MAX_FOLDED_ELEMENTS;
        let node = is_small.then_some(self.nodes.len());
        self.define(name, Facts { dtype: values.dtype(), rank: Some(values.shape().len()), node })?;
        if is_small {
            self.nodes.push(NodeDef::new(name, "Constant", [""; 0]).with("value", values));
        } else {
            self.weights.insert(name.to_owned(), values);
        }
        Ok(())
    }

    /// For a step of an operator that takes several.
    pub fn fresh_name(&self, op: &str) -> String {
        let mut names = (self.nodes.len()..).map(|number| format!("{op}#{number}"));
        names.find(|name| !self.is_used(name) && !self.facts.contains_key(name)).unwrap_or_default()
    }

    /// Gives its name.
    pub fn push(&mut self, node: NodeDef) -> Result<String> {
        let inputs = node.inputs.iter().filter(|name| !name.is_empty()).map(|name| self.facts(name));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let facts = Facts {
            dtype: dtype_of(&node, &inputs)?,
            rank: rank_of(&node, &inputs),
            node: Some(self.nodes.len()),
        };
        node.outputs.iter().chain([&node.name]).try_for_each(|name| self.define(name, facts))?;
        self.nodes.push(node);
        Ok(self.nodes[self.nodes.len() - 1].name.clone())
    }

    fn define(&mut self, name: &str, facts: Facts) -> Result<()> {
        if self.facts.insert(name.to_owned(), facts).is_some() {
            refuse!(InvalidGraph, "two values are named {}; export the model again", Quoted(name));
        }
        Ok(())
    }

    /// Leaves out the nodes and weights that no output depends on.
    pub fn finish(self) -> Model {
        let Self { inputs, nodes, outputs, weights, .. } = self;
        Model { definition: GraphDef { inputs, nodes, outputs, no_fuse: false }, weights }.pruned()
    }
}

/// Only a guide for choosing constants. The graph's check has the last word.
fn dtype_of(node: &NodeDef, inputs: &[Facts]) -> Result<DType> {
    Ok(match (node.op.as_str(), node.attributes.get("to").or(node.attributes.get("value"))) {
        ("Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual", _) => DType::Bool,
        ("Shape" | "ArgMax", _) => DType::I64,
        ("Cast", Some(&Attribute::Int(number))) => super::tensor::dtype(number)?,
        ("Cast", Some(Attribute::Text(name))) => name.parse()?,
        ("ConstantOfShape", Some(Attribute::Tensor(value))) => value.dtype(),
        ("ConstantOfShape", _) => DType::F32,
        (op, _) => inputs.get(usize::from(op == "Where")).map_or(DType::F32, |input| input.dtype),
    })
}

fn rank_of(node: &NodeDef, inputs: &[Facts]) -> Option<usize> {
    let listed = |name| {
        if let Some(Attribute::Ints(list)) = node.attributes.get(name) { Some(list.len()) } else { None }
    };
    let widest = || inputs.iter().try_fold(0, |widest, input| Some(input.rank?.max(widest)));
    match node.op.as_str() {
        "Transpose" => listed("perm").or(inputs.first()?.rank),
        "Unsqueeze" => Some(inputs.first()?.rank? + listed("axes")?),
        "MatMul" if inputs.iter().all(|input| input.rank >= Some(2)) => widest(),
        "Add" | "Sub" | "Mul" | "Div" | "Where" => widest(),
        "Cast" | "Identity" | "Softmax" | "Relu" | "Tanh" | "Sqrt" | "Slice" => inputs.first()?.rank,
        _ => None,
    }
}
