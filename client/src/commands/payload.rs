//! A command as it is kept until the server has answered it.

use bytes::Bytes;
use telegpu_proto::envelope::write_command;
use telegpu_proto::v1::command::Kind;

/// This is the room for the sequence numbers around a command.
pub(super) const ENVELOPE_BYTES: usize = 64;
/// A larger command shares the bytes of its tensors, so encoding it early would double its memory.
const ENCODED_AT_ONCE_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Payload {
    content: Content,
    pub(super) bytes: usize,
    pub(super) is_free: bool,
}

#[derive(Clone)]
enum Content {
    Encoded(Bytes),
    Message(Box<Kind>),
}

impl From<Kind> for Payload {
    fn from(kind: Kind) -> Self {
        let bytes = kind.encoded_len();
        let is_free = matches!(kind, Kind::FreeTensor(_) | Kind::FreeGraph(_));
        let content = if bytes <= ENCODED_AT_ONCE_BYTES {
            let mut encoded = Vec::with_capacity(bytes);
            kind.encode(&mut encoded);
            Content::Encoded(encoded.into())
        } else {
            Content::Message(kind.into())
        };
        Self { content, bytes, is_free }
    }
}

impl Payload {
    /// Whether a clone of it costs no more than a reference count.
    pub fn is_encoded(&self) -> bool {
        matches!(self.content, Content::Encoded(_))
    }

    /// Appends the `ExecuteRequest` that carries this command.
    pub(super) fn write(&self, sequence: u64, acknowledged_sequence: u64, message: &mut Vec<u8>) {
        let write_kind = |message: &mut Vec<u8>| match &self.content {
            Content::Encoded(encoded) => message.extend_from_slice(encoded),
            Content::Message(kind) => {
                message.reserve(self.bytes + ENVELOPE_BYTES);
                kind.encode(message);
            }
        };
        write_command(sequence, acknowledged_sequence, self.bytes, write_kind, message);
    }
}
