//! Graph definitions, from Python's tuples.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use telegpu_client::{Attribute, Dim, GraphDef, NodeDef, TensorSpec};

use crate::error::Result;
use crate::host::Host;

#[derive(FromPyObject, IntoPyObject)]
pub enum Extent {
    Fixed(u64),
    Symbol(String),
}

#[derive(FromPyObject)]
pub enum Setting {
    Int(i64),
    Float(f64),
    Text(String),
    Tensor(Py<Host>),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
}

/// A name, a type and a shape.
pub type Input = (String, String, Vec<Extent>);
/// A name, an operation, inputs, the nodes that it waits for, and attributes.
pub type Node = (String, String, Vec<String>, Vec<String>, HashMap<String, Setting>);

impl From<Extent> for Dim {
    fn from(extent: Extent) -> Self {
        match extent {
            Extent::Fixed(extent) => Dim::Fixed(extent),
            Extent::Symbol(symbol) => Dim::Symbol(symbol),
        }
    }
}

impl From<Dim> for Extent {
    fn from(dim: Dim) -> Self {
        match dim {
            Dim::Fixed(extent) => Extent::Fixed(extent),
            Dim::Symbol(symbol) => Extent::Symbol(symbol),
        }
    }
}

impl From<Setting> for Attribute {
    fn from(setting: Setting) -> Self {
        match setting {
            Setting::Int(value) => Attribute::Int(value),
            Setting::Float(value) => Attribute::Float(value),
            Setting::Text(text) => Attribute::Text(text),
            Setting::Tensor(values) => Attribute::Tensor(values.get().0.clone()),
            Setting::Ints(values) => Attribute::Ints(values),
            Setting::Floats(values) => Attribute::Floats(values),
            Setting::Texts(texts) => Attribute::Texts(texts),
        }
    }
}

pub fn definition(inputs: Vec<Input>, nodes: Vec<Node>, outputs: Vec<String>) -> Result<GraphDef> {
    let mut graph = GraphDef::default();
    for (name, dtype, shape) in inputs {
        graph = graph.input(name, dtype.parse()?, shape);
    }
    for (name, op, inputs, after, attributes) in nodes {
        let node = after.into_iter().fold(NodeDef::new(name, op, inputs), NodeDef::after);
        graph = graph.node(attributes.into_iter().fold(node, |node, (name, value)| node.with(name, value)));
    }
    graph.outputs = outputs;
    Ok(graph)
}

/// An input of a fixed shape, with its values if they are known.
type Known = (String, String, Vec<u64>, Option<Py<Host>>);

/// The type and shape of one node's result, by the server's own rules.
#[pyfunction]
pub fn result_of(
    py: Python<'_>,
    inputs: Vec<Known>,
    node: Node,
) -> Result<(&'static str, Bound<'_, PyTuple>)> {
    let declare = |(name, dtype, shape, _): &Known| {
        (name.clone(), dtype.clone(), shape.iter().copied().map(Extent::Fixed).collect())
    };
    let outputs = vec![node.0.clone()];
    let graph =
        telegpu_graph::Graph::check(&definition(inputs.iter().map(declare).collect(), vec![node], outputs)?)?;
    let mut known = Vec::new();
    for (input, (_, dtype, shape, values)) in inputs.into_iter().enumerate() {
        let values = values.as_ref().map(|values| &values.get().0);
        known.push(graph.known_input(input, &TensorSpec::new(dtype.parse()?, shape)?, values)?);
    }
    let result = graph.concretize(&known)?.spec(graph.outputs()[0]).clone();
    Ok((result.dtype().name(), PyTuple::new(py, result.shape())?))
}
