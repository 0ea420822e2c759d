//! Graph definitions, from Python's tuples.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use telegpu_client::{Attribute, Dim, GraphDef, NodeDef, TensorSpec};
use telegpu_graph::InputDef;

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

/// A graph's input, as its name, its type and its shape.
pub type Input = (String, String, Vec<Extent>);
/// A graph's node, as its name, its operation, its inputs, the nodes that it waits for, and its attributes. As in a graph
/// file, `outputs` among those names the results of an operation that has several.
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
        graph.inputs.push(InputDef::new(name, dtype.parse()?, shape));
    }
    for (name, op, inputs, after, mut attributes) in nodes {
        let mut node = after.into_iter().fold(NodeDef::new(name, op, inputs), NodeDef::after);
        if let Some(Setting::Texts(results)) = attributes.remove("outputs") {
            node.outputs = results;
        }
        graph.nodes.push(attributes.into_iter().fold(node, |node, (name, value)| node.with(name, value)));
    }
    graph.outputs = outputs;
    Ok(graph)
}

/// An input of a fixed shape, with its values if they are known.
type Known = (String, String, Vec<u64>, Option<Py<Host>>);

/// Gives the type and shape of each of one node's results, by the server's own rules.
#[pyfunction]
pub fn results_of(
    py: Python<'_>,
    inputs: Vec<Known>,
    node: Node,
    names: Vec<String>,
) -> Result<Vec<(&'static str, Bound<'_, PyTuple>)>> {
    let declare = |(name, dtype, shape, _): &Known| {
        (name.clone(), dtype.clone(), shape.iter().copied().map(Extent::Fixed).collect())
    };
    let graph =
        telegpu_graph::Graph::check(&definition(inputs.iter().map(declare).collect(), vec![node], names)?)?;
    let mut known = Vec::new();
    for (input, (_, dtype, shape, values)) in inputs.into_iter().enumerate() {
        let values = values.as_ref().map(|values| &values.get().0);
        known.push(graph.known_input(input, &TensorSpec::new(dtype.parse()?, shape)?, values)?);
    }
    let results = graph.concretize(&known)?.output_specs(&graph);
    results.iter().map(|result| Ok((result.dtype().name(), PyTuple::new(py, result.shape())?))).collect()
}
