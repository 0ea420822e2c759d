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
    /// The tensors that a launch supplies.
    pub inputs: Vec<InputDef>,
    /// The operations.
    pub nodes: Vec<NodeDef>,
    /// The names of the values that a launch gives back.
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

    /// Says whether a node runs a caller's own kernel, which needs a lease that allows those.
    pub fn has_own_kernels(&self) -> bool {
        self.nodes.iter().any(|node| node.op.eq_ignore_ascii_case("Kernel"))
    }
}

/// One input of a graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputDef {
    /// The name by which nodes and launches know it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its extents, outermost first.
    pub shape: Vec<Dim>,
}

impl InputDef {
    /// Declares an input. Each extent is a number, or the name of a symbol.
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
    /// Every launch has this extent.
    Fixed(u64),
    /// All extents with this name are equal within a launch.
    Symbol(String),
}

impl From<u64> for Dim {
    fn from(extent: u64) -> Self {
        Dim::Fixed(extent)
    }
}

impl From<usize> for Dim {
    fn from(extent: usize) -> Self {
        Dim::Fixed(extent as u64)
    }
}

/// A literal that nothing else gives a type is an `i32`. A negative one makes an extent that no tensor has, so the
/// graph's check refuses it.
impl From<i32> for Dim {
    fn from(extent: i32) -> Self {
        Dim::Fixed(extent.try_into().unwrap_or(u64::MAX))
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
    /// The name of the node, and of its result if it has only one.
    pub name: String,
    /// The operation, such as `Gemm`.
    pub op: String,
    /// An empty name leaves an optional input out.
    pub inputs: Vec<String>,
    /// The names of the results, for an operation that has several, such as `Split`.
    pub outputs: Vec<String>,
    /// Nodes that must finish first, although this one does not read them.
    pub after: Vec<String>,
    /// The operation's settings, by their names.
    pub attributes: BTreeMap<String, Attribute>,
}

impl NodeDef {
    /// Makes a node that applies `op` to the values with these names.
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

    /// Gives the node another name.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Replaces all of the node's attributes.
    pub fn with_attributes(mut self, attributes: BTreeMap<String, Attribute>) -> Self {
        self.attributes = attributes;
        self
    }

    /// Makes the node wait for another, whose result it need not read.
    pub fn after(mut self, node: impl Into<String>) -> Self {
        self.after.push(node.into());
        self
    }

    /// Names the results of an operation that has several.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.outputs = names.into_iter().map(Into::into).collect();
        self
    }

    /// Sets an attribute.
    pub fn with(mut self, attribute: impl Into<String>, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(attribute.into(), value.into());
        self
    }
}

/// A setting of a node. As in ONNX, a flag is the integer 0 or 1.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// A whole number.
    Int(i64),
    /// A real number.
    Float(f64),
    /// A word, such as the name of a type.
    Text(String),
    /// A list of whole numbers, such as axes.
    Ints(Vec<i64>),
    /// A list of real numbers.
    Floats(Vec<f64>),
    /// A list of words.
    Texts(Vec<String>),
    /// A tensor, such as a constant's value.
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
