//! Tells a command that is sent again from another one under the same number.
//!
//! The bytes on the wire would not do, since an encoder may write a map's entries in any order. The structs are
//! taken apart in full, so that the compiler points here when the protocol gains a field.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use prost::Message;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::edit::Change;
use telegpu_proto::v1::{
    Compose, CreateGraphRequest, Edit, EditGraphRequest, GemmRequest, Graph, InspectGraphRequest,
    LaunchGraphRequest, Node,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(kind: Option<&Kind>) -> Self {
        Self(hash(kind.map(|kind| (std::mem::discriminant(kind), of_command(kind)))))
    }
}

fn of_command(kind: &Kind) -> u64 {
    match kind {
        Kind::CreateTensor(request) => hash(request),
        Kind::DescribeTensor(request) => hash(request),
        Kind::ReadTensor(request) => hash(request),
        Kind::FreeTensor(request) => hash(request),
        Kind::BeginUpload(request) => hash(request),
        Kind::BeginDownload(request) => hash(request),
        Kind::FreeGraph(request) => hash(request),
        Kind::Gemm(request) => of_gemm(request),
        Kind::LaunchGraph(LaunchGraphRequest {
            lease_id: _,
            handle,
            inputs,
            output_handles,
            repeat_count,
        }) => hash((handle, in_any_order(inputs), in_any_order(output_handles), repeat_count)),
        Kind::CreateGraph(CreateGraphRequest { lease_id: _, handle, graph, bindings }) => {
            hash((handle, graph.as_ref().map(of_graph), in_any_order(bindings)))
        }
        Kind::EditGraph(EditGraphRequest { lease_id: _, handle, edits, bindings }) => {
            hash((handle, Vec::from_iter(edits.iter().map(of_edit)), in_any_order(bindings)))
        }
        Kind::InspectGraph(InspectGraphRequest { lease_id: _, handle, inputs, dims, profile }) => {
            hash((handle, in_any_order(inputs), in_any_order(dims), profile))
        }
    }
}

fn of_gemm(request: &GemmRequest) -> u64 {
    let GemmRequest {
        lease_id: _,
        device_index: _,
        a,
        b,
        c,
        alpha,
        beta,
        scale_a,
        scale_b,
        trans_a,
        trans_b,
        tf32,
        output_handle,
        output_dtype,
    } = request;
    let scalars = [alpha, beta, scale_a, scale_b].map(|scalar| scalar.map(f64::to_bits));
    hash((a, b, c, scalars, trans_a, trans_b, tf32, output_handle, output_dtype))
}

fn of_graph(Graph { inputs, nodes, outputs, no_fuse }: &Graph) -> u64 {
    let inputs = Vec::from_iter(inputs.iter().map(of_encoding));
    let nodes = Vec::from_iter(nodes.iter().map(of_node));
    hash((inputs, nodes, outputs, no_fuse))
}

fn of_node(Node { name, op, inputs, attributes, outputs, after }: &Node) -> u64 {
    let attributes = in_any_order(attributes.iter().map(|(name, value)| (name, of_encoding(value))));
    hash((name, op, inputs, attributes, outputs, after))
}

fn of_edit(edit: &Edit) -> u64 {
    let Some(change) = &edit.change else { return 0 };
    let content = match change {
        Change::AddNode(node) | Change::ReplaceNode(node) => of_node(node),
        Change::Compose(Compose { prefix, graph, connections }) => {
            hash((prefix, graph.as_ref().map(of_graph), in_any_order(connections)))
        }
        _ => of_encoding(edit),
    };
    hash((std::mem::discriminant(change), content))
}

/// Hashes a message's encoded bytes. The message must hold no map, whose entries could come in any order.
fn of_encoding(message: &impl Message) -> u64 {
    hash(message.encode_to_vec())
}

fn in_any_order(entries: impl IntoIterator<Item = impl Hash>) -> u64 {
    entries.into_iter().map(hash).fold(0, u64::wrapping_add)
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
