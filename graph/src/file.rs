//! Graph files: JSON that a person can write by hand.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, de};
use serde_json::Value;

use crate::limits::MAX_KERNEL_BYTES;
use crate::{
    Attribute, DType, Dim, GraphDef, InputDef, NodeDef, Quoted, Reason, Result, Size, file_inside, printable,
    refuse,
};

const FORMAT_VERSION: u64 = 1;
/// This is far more than the largest graph that a server takes.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The version is read first and alone, so that a newer file is reported as newer, and not as malformed.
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
    #[serde(default)]
    inputs: Vec<String>,
    #[serde(default)]
    outputs: Vec<String>,
    #[serde(default)]
    after: Vec<String>,
    #[serde(rename = "comment")]
    _comment: Option<String>,
    #[serde(flatten, deserialize_with = "attributes")]
    attributes: BTreeMap<String, Attribute>,
}

impl GraphDef {
    /// Reads a graph file, and the kernels that it names with `source_file` or `ptx_file`.
    /// Those must lie in the graph's folder or below it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut graph = Self::from_json(read(path, MAX_FILE_BYTES)?)?;
        for node in &mut graph.nodes {
            for (key, attribute) in [("source_file", "source"), ("ptx_file", "ptx")] {
                let Some(Attribute::Text(name)) = node.attributes.get(key) else { continue };
                let text = read_kernel(&path.with_file_name(""), name);
                let text = text.map_err(|error| {
                    error.within(format_args!("node {}, {}", Quoted(&node.name), Quoted(name)))
                })?;
                node.attributes.remove(key);
                if node.attributes.insert(attribute.to_owned(), text.into()).is_some() {
                    refuse!(
                        InvalidGraph,
                        "node {} has both {attribute} and {key}; keep one",
                        Quoted(&node.name)
                    );
                }
            }
        }
        Ok(graph)
    }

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
            graph.inputs.push(InputDef::new(input.name, input.dtype, dims));
        }
        for FileNode { name, op, inputs, outputs, after, attributes, .. } in file.nodes {
            graph.nodes.push(NodeDef { name, op, inputs, outputs, after, attributes });
        }
        Ok(graph)
    }
}

fn read_kernel(folder: &Path, name: &str) -> Result<String> {
    let path = file_inside(folder, name).map_err(|error| Reason::InvalidGraph.error(error.to_string()))?;
    let Some(path) = path else {
        refuse!(InvalidGraph, "it is not a file inside the graph's folder; copy it there, without a link");
    };
    decode(&read(&path, MAX_KERNEL_BYTES as u64)?)
}

fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Reason::InvalidGraph.error(error.to_string()))? as u64 > limit {
        refuse!(
            LimitExceeded,
            "the file is past the limit of {}; split it, and pass tensors as inputs",
            Size(limit)
        );
    }
    Ok(bytes)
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

fn attribute(value: Value) -> Option<Attribute> {
    let text = |item: &Value| item.as_str().map(str::to_owned).or(item.as_number().map(ToString::to_string));
    match value {
        Value::Bool(flag) => Some(flag.into()),
        Value::Number(number) => {
            number.as_i64().map(Attribute::Int).or(number.as_f64().map(Attribute::Float))
        }
        Value::String(text) => Some(text.into()),
        Value::Array(items) => {
            let whole = |item: &Value| item.as_i64().or(item.as_bool().map(i64::from));
            let ints = items.iter().map(whole).collect::<Option<_>>().map(Attribute::Ints);
            let floats = || items.iter().map(Value::as_f64).collect::<Option<_>>().map(Attribute::Floats);
            ints.or_else(floats)
                .or_else(|| items.iter().map(text).collect::<Option<_>>().map(Attribute::Texts))
        }
        Value::Null | Value::Object(_) => None,
    }
}

/// Reads a node's remaining keys as its attributes. A plain map would silently let a repeated key win.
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
                let Some(attribute) = attribute(value) else {
                    let name = Quoted(&name);
                    return Err(de::Error::custom(format!(
                        "{name} is read as an attribute, so it must be a number, a flag, text, or a flat list"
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

fn decode(file: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(file);
    if is_malformed {
        refuse!(InvalidGraph, "the file is not UTF-8 text; save it as UTF-8");
    }
    Ok(text.into_owned())
}
