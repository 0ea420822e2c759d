//! Converts a graph's definition.

use telegpu_graph::{Attribute, Dim, Error, GraphDef, InputDef, NodeDef, Quoted, Result};

use super::{required, tensor};
use crate::v1;
use crate::v1::attribute::Value;
use crate::v1::dimension::Kind;

impl From<&GraphDef> for v1::Graph {
    fn from(graph: &GraphDef) -> Self {
        Self {
            inputs: graph.inputs.iter().map(input).collect(),
            nodes: graph.nodes.iter().map(node).collect(),
            outputs: graph.outputs.clone(),
            no_fuse: graph.no_fuse,
        }
    }
}

fn input(input: &InputDef) -> v1::GraphInput {
    let kind = |dim: &Dim| match dim {
        Dim::Fixed(extent) => Kind::Extent(*extent),
        Dim::Symbol(symbol) => Kind::Symbol(symbol.clone()),
    };
    v1::GraphInput {
        name: input.name.clone(),
        dtype: v1::DataType::from(input.dtype).into(),
        shape: input.shape.iter().map(|dim| v1::Dimension { kind: Some(kind(dim)) }).collect(),
    }
}

pub fn node(node: &NodeDef) -> v1::Node {
    let attributes = node.attributes.iter().map(|(name, value)| (name.clone(), attribute(value))).collect();
    v1::Node {
        name: node.name.clone(),
        op: node.op.clone(),
        inputs: node.inputs.clone(),
        outputs: node.outputs.clone(),
        after: node.after.clone(),
        attributes,
    }
}

pub fn attribute(attribute: &Attribute) -> v1::Attribute {
    let value = match attribute.clone() {
        Attribute::Int(value) => Value::IntValue(value),
        Attribute::Float(value) => Value::FloatValue(value),
        Attribute::Text(text) => Value::TextValue(text),
        Attribute::Ints(values) => Value::IntList(v1::IntList { values }),
        Attribute::Floats(values) => Value::FloatList(v1::FloatList { values }),
        Attribute::Texts(values) => Value::TextList(v1::TextList { values }),
        Attribute::Tensor(tensor) => Value::TensorValue((&tensor).into()),
        // The other side refuses an attribute that has no value.
        _ => return v1::Attribute::default(),
    };
    v1::Attribute { value: Some(value) }
}

impl TryFrom<v1::Graph> for GraphDef {
    type Error = Error;

    fn try_from(message: v1::Graph) -> Result<Self> {
        let mut graph = GraphDef::default();
        for input in message.inputs {
            let within = |error: Error| error.within(format_args!("input {}", Quoted(&input.name)));
            let dtype = tensor::dtype(input.dtype).map_err(within)?;
            let shape = input.shape.into_iter().map(dim).collect::<Result<Vec<_>>>().map_err(within)?;
            graph.inputs.push(InputDef::new(input.name, dtype, shape));
        }
        graph.nodes = message.nodes.into_iter().map(node_def).collect::<Result<_>>()?;
        graph.outputs = message.outputs;
        graph.no_fuse = message.no_fuse;
        Ok(graph)
    }
}

fn dim(dimension: v1::Dimension) -> Result<Dim> {
    Ok(match required(dimension.kind, "a dimension's extent or symbol")? {
        Kind::Extent(extent) => Dim::Fixed(extent),
        Kind::Symbol(symbol) => Dim::Symbol(symbol),
    })
}

pub fn node_def(message: v1::Node) -> Result<NodeDef> {
    let mut node = NodeDef::new(message.name, message.op, message.inputs).outputs(message.outputs);
    node.after = message.after;
    for (name, attribute) in message.attributes {
        let place = format_args!("node {}, attribute {}", Quoted(&node.name), Quoted(&name));
        let value = attribute_def(attribute).map_err(|error| error.within(place))?;
        node.attributes.insert(name, value);
    }
    Ok(node)
}

pub fn attribute_def(attribute: v1::Attribute) -> Result<Attribute> {
    Ok(match required(attribute.value, "the value")? {
        Value::IntValue(value) => Attribute::Int(value),
        Value::FloatValue(value) => Attribute::Float(value),
        Value::TextValue(text) => Attribute::Text(text),
        Value::IntList(list) => Attribute::Ints(list.values),
        Value::FloatList(list) => Attribute::Floats(list.values),
        Value::TextList(list) => Attribute::Texts(list.values),
        Value::TensorValue(tensor) => {
            // A graph lives long, and a constant that shared its message's bytes would keep all of them.
            let data = bytes::Bytes::copy_from_slice(&tensor.data);
            Attribute::Tensor(v1::Tensor { data, ..tensor }.try_into()?)
        }
    })
}
