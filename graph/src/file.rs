//! Graph files: JSON that a person can write by hand.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use crate::{Attribute, DType, Dim, GraphDef, NodeDef, Quoted, Reason, Result, printable, refuse};

const FORMAT_VERSION: u64 = 1;

/// Read first and alone, so that a newer file is reported as newer, not as malformed.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object with version, inputs, nodes and outputs")]
struct Versioned {
    version: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: u64,
    #[serde(rename = "comment")]
    _comment: Option<String>,
    inputs: Vec<FileInput>,
    nodes: Vec<FileNode>,
    outputs: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an input with name, dtype and shape")]
struct FileInput {
    name: String,
    #[serde(deserialize_with = "dtype")]
    dtype: DType,
    shape: Vec<FileDim>,
    #[serde(rename = "comment")]
    _comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a dimension is a whole number from 0 up, or a name such as \"batch\"")]
enum FileDim {
    Fixed(u64),
    Symbol(String),
}

#[derive(Deserialize)]
#[serde(expecting = "a node with name, op and inputs")]
struct FileNode {
    name: String,
    op: String,
    inputs: Vec<String>,
    #[serde(rename = "comment")]
    _comment: Option<String>,
    #[serde(flatten, deserialize_with = "attributes")]
    attributes: BTreeMap<String, Attribute>,
}

impl GraphDef {
    /// Reads a graph file: UTF-8, or UTF-16 with its byte order mark, as Windows tools save it.
    pub fn from_json(file: impl AsRef<[u8]>) -> Result<Self> {
        let text = decode(file.as_ref())?;
        match parse::<Versioned>(&text)?.version {
            Some(version) if version == FORMAT_VERSION => {}
            Some(version) if version.as_u64() > Some(FORMAT_VERSION) => {
                refuse!(
                    InvalidGraph,
                    "the file has format version {version}, and this program reads {FORMAT_VERSION}; upgrade telegpu"
                )
            }
            Some(version) => refuse!(
                InvalidGraph,
                "the version is {}; write \"version\": {FORMAT_VERSION}, a whole number",
                Quoted(&version.to_string())
            ),
            None => refuse!(InvalidGraph, "the file must state its format as \"version\": {FORMAT_VERSION}"),
        }
        let file: File = parse(&text)?;
        let mut graph = GraphDef { outputs: file.outputs, ..GraphDef::default() };
        for input in file.inputs {
            let dims = input.shape.into_iter().map(|dim| match dim {
                FileDim::Fixed(extent) => Dim::Fixed(extent),
                FileDim::Symbol(symbol) => Dim::Symbol(symbol),
            });
            graph = graph.input(input.name, input.dtype, dims);
        }
        for FileNode { name, op, inputs, attributes, .. } in file.nodes {
            graph.nodes.push(NodeDef { name, op, inputs, attributes });
        }
        Ok(graph)
    }
}

fn decode(file: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match file {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| {
        Reason::InvalidGraph.error("the file is not UTF-8 text; a graph file is JSON, saved as UTF-8")
    })
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let remedy = if error.is_data() {
            ""
        } else {
            "; a graph file is strict JSON, with notes in \"comment\" fields"
        };
        Reason::InvalidGraph.error(format!("{}{remedy}", printable(&error.to_string())))
    })
}

fn dtype<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
}

/// A node's remaining keys. A plain map would let a repeated key win in silence.
fn attributes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Attribute>, D::Error> {
    struct Keys;

    impl<'de> Visitor<'de> for Keys {
        type Value = BTreeMap<String, Attribute>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a node's attributes")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut attributes = BTreeMap::new();
            while let Some((name, value)) = map.next_entry::<String, Value>()? {
                let attribute = value.as_bool().map(Attribute::from).or(value.as_i64().map(Attribute::Int));
                let Some(attribute) = attribute.or(value.as_f64().map(Attribute::Float)) else {
                    let name = Quoted(&name);
                    return Err(de::Error::custom(format!(
                        "{name} is read as an attribute, so it must be a number, true or false"
                    )));
                };
                if attributes.insert(name.clone(), attribute).is_some() {
                    return Err(de::Error::custom(format!("the attribute {} is given twice", Quoted(&name))));
                }
            }
            Ok(attributes)
        }
    }

    deserializer.deserialize_map(Keys)
}
