//! A command as it is kept until the server has answered it.

use bytes::Bytes;
use prost::Message;
use telegpu_proto::envelope::Envelope;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::operand::Source;
use telegpu_proto::v1::{Command, Operand};

/// This is the room for the sequence numbers, the deadline and the trace context around a command.
pub(super) const ENVELOPE_BYTES: usize = 128;
/// A larger command shares the bytes of its tensors, so encoding it early would double its memory.
const ENCODED_AT_ONCE_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Payload {
    content: Content,
    pub(super) bytes: usize,
    /// What `tracing` calls the command.
    pub(super) name: &'static str,
}

#[derive(Clone)]
enum Content {
    Encoded(Bytes),
    Message(Box<Kind>),
}

impl From<Kind> for Payload {
    fn from(kind: Kind) -> Self {
        let bytes = kind.encoded_len();
        let name = name_of(&kind);
        let content = if bytes <= ENCODED_AT_ONCE_BYTES {
            let mut encoded = Vec::with_capacity(bytes);
            kind.encode(&mut encoded);
            Content::Encoded(encoded.into())
        } else {
            Content::Message(kind.into())
        };
        Self { content, bytes, name }
    }
}

impl Payload {
    /// Whether a clone of it costs no more than a reference count.
    pub fn is_encoded(&self) -> bool {
        matches!(self.content, Content::Encoded(_))
    }

    /// Appends the `ExecuteRequest` that carries this command.
    pub(super) fn write(&self, envelope: &Envelope, message: &mut Vec<u8>) {
        let write_kind = |message: &mut Vec<u8>| match &self.content {
            Content::Encoded(encoded) => message.extend_from_slice(encoded),
            Content::Message(kind) => {
                message.reserve(self.bytes + ENVELOPE_BYTES);
                kind.encode(message);
            }
        };
        envelope.write(self.bytes, write_kind, message);
    }

    /// This decodes the command again, so it is only for the rare one that may be withdrawn.
    pub(super) fn handles(&self) -> Handles {
        match &self.content {
            Content::Message(kind) => Handles::of(kind),
            Content::Encoded(encoded) => {
                let kind = Command::decode(encoded.clone()).ok().and_then(|command| command.kind);
                kind.as_ref().map(Handles::of).unwrap_or_default()
            }
        }
    }
}

/// The tensors that a command names.
#[derive(Default)]
pub(super) struct Handles {
    pub read: Vec<u64>,
    pub written: Vec<u64>,
}

impl Handles {
    fn of(kind: &Kind) -> Self {
        let resident = |operand: &Operand| match operand.source {
            Some(Source::Handle(handle)) => Some(handle),
            _ => None,
        };
        let reading = |read| Self { read, written: Vec::new() };
        let writing = |handle| Self { read: Vec::new(), written: vec![handle] };
        match kind {
            Kind::CreateTensor(request) => writing(request.handle),
            Kind::BeginUpload(request) => writing(request.handle),
            Kind::DescribeTensor(request) => reading(vec![request.handle]),
            Kind::ReadTensor(request) => reading(vec![request.handle]),
            Kind::BeginDownload(request) => reading(vec![request.handle]),
            Kind::CreateGraph(request) => reading(request.bindings.values().copied().collect()),
            Kind::EditGraph(request) => reading(request.bindings.values().copied().collect()),
            Kind::InspectGraph(request) => reading(request.inputs.values().filter_map(resident).collect()),
            Kind::Gemm(gemm) => Self {
                read: [&gemm.a, &gemm.b, &gemm.c].into_iter().flatten().filter_map(resident).collect(),
                written: Vec::from_iter(Some(gemm.output_handle).filter(|&handle| handle != 0)),
            },
            Kind::LaunchGraph(launch) => Self {
                read: launch.inputs.iter().filter_map(|input| resident(input.value.as_ref()?)).collect(),
                written: launch.output_handles.iter().map(|output| output.value).collect(),
            },
            Kind::FreeTensor(_) | Kind::FreeGraph(_) => Self::default(),
        }
    }
}

fn name_of(kind: &Kind) -> &'static str {
    match kind {
        Kind::CreateTensor(_) | Kind::BeginUpload(_) => "upload",
        Kind::ReadTensor(_) | Kind::BeginDownload(_) => "download",
        Kind::DescribeTensor(_) => "describe",
        Kind::FreeTensor(_) | Kind::FreeGraph(_) => "free",
        Kind::Gemm(_) => "gemm",
        Kind::CreateGraph(_) => "build_graph",
        Kind::LaunchGraph(_) => "launch",
        Kind::EditGraph(_) => "edit",
        Kind::InspectGraph(_) => "inspect",
    }
}
