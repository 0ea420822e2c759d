//! A graph as somebody wrote it, not yet checked.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, HostTensor, printable};

/// Named inputs, named nodes in any order, and the names whose values come out.
///
/// It is plain data, as a file or a message holds it. Code writes one with a [`GraphBuilder`](crate::GraphBuilder).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GraphDef {
    pub inputs: Vec<InputDef>,
    pub nodes: Vec<NodeDef>,
    pub outputs: Vec<String>,
    /// Runs every operation as a step of its own, as written.
    pub no_fuse: bool,
}

impl GraphDef {
    /// Counts the nodes as the limits do: each result of a node that has several, and each link of a long `Min` or `Max`, is a
    /// node.
    pub fn node_count(&self) -> usize {
        let is_chain = |node: &NodeDef| ["Min", "Max"].iter().any(|op| op.eq_ignore_ascii_case(&node.op));
        self.nodes
            .iter()
            .map(|node| {
                if is_chain(node) { node.inputs.len().saturating_sub(1) } else { node.outputs.len() }.max(1)
            })
            .sum()
    }

    pub fn has_own_kernels(&self) -> bool {
        self.nodes.iter().any(|node| node.op.eq_ignore_ascii_case("Kernel"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputDef {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl InputDef {
    pub fn new(
        name: impl Into<String>,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Self {
        Self { name: name.into(), dtype, shape: shape.into_iter().map(Into::into).collect() }
    }
}

/// One extent of an input. A symbol takes its value from the tensors of each launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dim {
    Fixed(u64),
    Symbol(String),
}

impl From<u64> for Dim {
    fn from(extent: u64) -> Self {
        Dim::Fixed(extent)
    }
}

impl From<&str> for Dim {
    fn from(symbol: &str) -> Self {
        Dim::Symbol(symbol.to_owned())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dim::Fixed(extent) => extent.fmt(f),
            Dim::Symbol(symbol) => printable(symbol).fmt(f),
        }
    }
}

/// One operation. Other nodes refer to its result by its name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NodeDef {
    pub name: String,
    pub op: String,
    /// An empty name leaves an optional input out.
    pub inputs: Vec<String>,
    /// The names of the results, for an operation that has several, such as `Split`.
    pub outputs: Vec<String>,
    /// Nodes that must finish first, although this one does not read them.
    pub after: Vec<String>,
    pub attributes: BTreeMap<String, Attribute>,
}

impl NodeDef {
    pub fn new(
        name: impl Into<String>,
        op: impl Into<String>,
        inputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let inputs = inputs.into_iter().map(Into::into).collect();
        Self {
            name: name.into(),
            op: op.into(),
            inputs,
            outputs: Vec::new(),
            after: Vec::new(),
            attributes: BTreeMap::new(),
        }
    }

    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Replaces all of the node's attributes.
    pub fn with_attributes(mut self, attributes: BTreeMap<String, Attribute>) -> Self {
        self.attributes = attributes;
        self
    }

    pub fn after(mut self, node: impl Into<String>) -> Self {
        self.after.push(node.into());
        self
    }

    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.outputs = names.into_iter().map(Into::into).collect();
        self
    }

    pub fn with(mut self, attribute: impl Into<String>, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(attribute.into(), value.into());
        self
    }
}

/// A setting of a node. As in ONNX, a flag is the integer 0 or 1.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Tensor(HostTensor),
}

macro_rules! attribute_from {
    ($($(const $length:ident:)? [$type:ty] => $convert:expr,)*) => {$(
        impl$(<const $length: usize>)? From<$type> for Attribute {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

attribute_from! {
    [bool] => |flag: bool| Attribute::Int(flag.into()),
    [i64] => Attribute::Int,
    [f64] => Attribute::Float,
    [String] => Attribute::Text,
    [&str] => |text: &str| Attribute::Text(text.to_owned()),
    [DType] => |dtype: DType| dtype.name().into(),
    [Vec<i64>] => Attribute::Ints,
    [&[i64]] => |values: &[i64]| Attribute::Ints(values.to_vec()),
    const N: [[i64; N]] => |values: [i64; N]| Attribute::Ints(values.to_vec()),
    const N: [[&str; N]] => |texts: [&str; N]| Attribute::Texts(texts.map(str::to_owned).to_vec()),
    [HostTensor] => Attribute::Tensor,
}
