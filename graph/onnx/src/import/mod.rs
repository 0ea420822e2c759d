//! ONNX models as graphs.

mod attention;
mod attributes;
mod draft;
mod extent;
mod fuse;
mod inline;
mod operators;
mod schema;
mod shapes;
mod simplify;
mod tensor;
mod weights;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use prost::Message;
use telegpu_graph::{Attribute, Dim, Graph, InputDef, NodeDef, Quoted, Reason, Result, Size, refuse};

use crate::model::Model;
use draft::Draft;
use schema::{AttributeProto, GraphProto, ModelProto, NodeProto, Opset, TensorType, ValueInfo, is_standard};
use tensor::Folder;

const OPSETS: RangeInclusive<i64> = 7..=29;
/// This is protobuf's own limit. Larger models keep their weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;

impl Model {
    /// Reads and checks an `.onnx` file. With `fuses`, operations that an exporter spelled out are put together again.
    pub fn from_onnx(path: impl AsRef<Path>, fuses: bool) -> Result<Self> {
        let path = path.as_ref();
        let bytes = read_file(path)?;
        let ModelProto { producer, graph, opsets, functions } =
            ModelProto::decode(bytes).map_err(|error| malformed(&error.to_string()))?;
        let graph = inline::flatten(graph.ok_or_else(|| malformed("it has no graph"))?, &functions)?;
        let standard = |opsets: &[Opset]| {
            Vec::from_iter(
                opsets.iter().filter(|opset| is_standard(&opset.domain)).map(|opset| opset.version),
            )
        };
        let mut versions = BTreeSet::from_iter(standard(&opsets));
        // A model that only calls its functions need not name the standard's opset itself.
        if versions.is_empty() {
            versions.extend(functions.iter().flat_map(|function| standard(&function.opsets)));
        }
        check_operators(&graph)?;
        let [opset] = Vec::from_iter(versions)[..] else { return Err(malformed("it must name one opset")) };
        if !OPSETS.contains(&opset) {
            let (oldest, newest) = OPSETS.into_inner();
            refuse!(
                Unsupported,
                "opset {opset} is not supported; export the model with one from {oldest} to {newest}"
            );
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut folder = Folder { path: folder, read: HashMap::new() };
        let draft = translate(graph, opset, &producer, &mut folder)?;
        let finish =
            |draft: Draft| Model { data_files: folder.read.keys().cloned().collect(), ..draft.finish() };
        let mut written = finish(draft.clone());
        written.definition.no_fuse = !fuses;
        Graph::check(&written.definition)?;
        if !fuses {
            return Ok(written);
        }
        let fused = simplify::run(draft).map(finish).and_then(Model::with_weights_laid_out);
        // The original steps broadcast in more ways than a fused operation does, so they are kept if the fused
        // graph fails its check.
        Ok(fused.ok().filter(|fused| Graph::check(&fused.definition).is_ok()).unwrap_or(written))
    }
}

fn read_file(path: &Path) -> Result<bytes::Bytes> {
    let unreadable = |error| Reason::InvalidRequest.error(format!("cannot read the model: {error}"));
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    let size = file.metadata().map_err(unreadable)?.len();
    if size > MAX_FILE_BYTES {
        refuse!(
            LimitExceeded,
            "the file has {}, and ONNX allows 2 GiB; save the weights as external data",
            Size(size)
        );
    }
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.starts_with(b"version https://git-lfs") {
        refuse!(InvalidRequest, "this is a Git LFS pointer, not the model; run `git lfs pull`");
    }
    Ok(bytes.into())
}

fn malformed(why: &str) -> telegpu_graph::Error {
    Reason::InvalidGraph.error(format!("this is not a whole ONNX model ({why}); copy or export it again"))
}

fn check_operators(graph: &GraphProto) -> Result<()> {
    let unknown =
        graph.nodes.iter().filter(|node| !is_standard(&node.domain) || !operators::is_known(&node.op));
    let names = BTreeSet::from_iter(unknown.map(|NodeProto { domain, op, .. }| {
        Quoted(&if is_standard(domain) { op.clone() } else { format!("{domain}.{op}") }).to_string()
    }));
    if !names.is_empty() {
        let is_quantised = |node: &NodeProto| {
            node.domain == "com.microsoft" && (node.op.starts_with('Q') || node.op.contains("Quantize"))
        };
        let remedy = match graph.nodes.iter().any(is_quantised) {
            true => {
                r#"Quantise the model to 8 bits in the QDQ form, or dynamically with op_types_to_quantize=["MatMul"]"#
            }
            false => "Export the model without them",
        };
        refuse!(
            Unsupported,
            "these operators are not supported: {}. {remedy}; docs/guides/models.md lists those that are",
            Vec::from_iter(names).join(", ")
        );
    }
    if !graph.sparse_initializers.is_empty() {
        refuse!(Unsupported, "sparse weights are not supported; export them dense");
    }
    Ok(())
}

fn translate(graph: GraphProto, opset: i64, producer: &str, folder: &mut Folder) -> Result<Draft> {
    let mut draft = Draft::new(opset, graph.outputs.into_iter().map(|output| output.name).collect());
    draft.is_from_pytorch = producer == "pytorch";
    draft.note_uses(graph.nodes.iter().flat_map(|node| node.inputs.iter().cloned()));
    // An input with an initializer may be overridden in ONNX. Older exporters list every weight so.
    let initialized = BTreeSet::from_iter(graph.initializers.iter().map(|tensor| tensor.name.clone()));
    for input in graph.inputs.into_iter().filter(|input| !initialized.contains(&input.name)) {
        let name = input.name.clone();
        input_of(input)
            .and_then(|input| draft.input(input))
            .map_err(|error| error.within(format_args!("input {}", Quoted(&name))))?;
    }
    for initializer in graph.initializers {
        let name = initializer.name.clone();
        if !draft.is_used(&name) {
            continue;
        }
        tensor::read(initializer, folder)
            .and_then(|values| draft.constant(&name, values))
            .map_err(|error| error.within(format_args!("weight {}", Quoted(&name))))?;
    }
    for node in graph.nodes {
        let place = format!("{} {}", node.op, Quoted(node.outputs.first().map_or("", String::as_str)));
        node_of(node, folder)
            .and_then(|node| operators::add(&mut draft, node))
            .map_err(|error| error.within(place))?;
    }
    Ok(draft)
}

fn input_of(ValueInfo { name, kind }: ValueInfo) -> Result<InputDef> {
    let Some(TensorType { dtype, shape: Some(shape) }) = kind.and_then(|kind| kind.tensor) else {
        refuse!(Unsupported, "only tensors of a known rank are supported; export the model with such inputs");
    };
    let dims = shape.dims.into_iter().enumerate().map(|(axis, dim)| match dim.extent.map(u64::try_from) {
        Some(Ok(extent)) => Dim::Fixed(extent),
        _ if dim.symbol.contains(char::is_alphabetic) && dim.symbol != "None" => Dim::Symbol(dim.symbol),
        _ => Dim::Symbol(format!("{name}.{axis}")),
    });
    let shape = Vec::from_iter(dims);
    Ok(InputDef::new(name, tensor::dtype(dtype.into())?, shape))
}

/// Converts a node. The result lists all of its outputs, and is named after the first.
fn node_of(
    NodeProto { mut inputs, outputs, op, attributes, .. }: NodeProto,
    folder: &mut Folder,
) -> Result<NodeDef> {
    while inputs.pop_if(|name| name.is_empty()).is_some() {}
    let mut node = NodeDef::new(outputs.first().cloned().unwrap_or_default(), op, inputs).outputs(outputs);
    for attribute in attributes {
        let value = match attribute.kind {
            AttributeProto::FLOAT => Attribute::Float(attribute.float.into()),
            AttributeProto::INT => Attribute::Int(attribute.int),
            AttributeProto::TEXT => Attribute::Text(String::from_utf8_lossy(&attribute.text).into()),
            AttributeProto::TENSOR => {
                Attribute::Tensor(tensor::read(*attribute.tensor.unwrap_or_default(), folder)?)
            }
            AttributeProto::FLOATS => {
                Attribute::Floats(attribute.floats.into_iter().map(f64::from).collect())
            }
            AttributeProto::INTS => Attribute::Ints(attribute.ints),
            AttributeProto::TEXTS => Attribute::Texts(
                attribute.texts.iter().map(|text| String::from_utf8_lossy(text).into()).collect(),
            ),
            _ => refuse!(
                Unsupported,
                "the attribute {} is not supported: it is no number, text or dense tensor",
                Quoted(&attribute.name)
            ),
        };
        node.attributes.insert(attribute.name, value);
    }
    Ok(node)
}
