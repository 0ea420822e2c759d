//! Reads and writes the sequence numbers around a command, without touching the command itself.
//!
//! A repeated launch has the same bytes each time, apart from these numbers. So the client encodes it once,
//! and the server recognises it without decoding it. The wire format is ordinary protobuf, so the server's
//! saving applies to any client.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint, encoded_len_varint};

// These are the numbers of fields of `ExecuteRequest`.
const COMMAND: u32 = 2;
const ACKNOWLEDGED_SEQUENCE: u32 = 4;
// These are the numbers of fields of `Command`.
const SEQUENCE: u32 = 1;
const GEMM: u32 = 7;
const LAUNCH_GRAPH: u32 = 9;

/// A longer launch is not cached, since it has inline tensors or very many names and would gain little.
const LONGEST_LAUNCH: usize = 4096;

/// An `ExecuteRequest` that holds a short GEMM or graph launch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LaunchEnvelope<'a> {
    pub sequence: u64,
    pub acknowledged_sequence: u64,
    /// The encoded `kind` of the command.
    pub launch: &'a [u8],
}

impl<'a> LaunchEnvelope<'a> {
    /// Splits an encoded launch from its sequence numbers. Returns `None` for any other message, and for one
    /// whose fields are repeated or out of their usual order.
    pub fn open(mut message: &'a [u8]) -> Option<Self> {
        if message.len() > LONGEST_LAUNCH {
            return None;
        }
        let (COMMAND, mut launch) = take_nested(&mut message)? else { return None };
        let sequence = take_number(SEQUENCE, &mut launch)?;
        let mut rest = launch;
        let (GEMM | LAUNCH_GRAPH, _) = take_nested(&mut rest)? else { return None };
        let acknowledged_sequence =
            if message.is_empty() { 0 } else { take_number(ACKNOWLEDGED_SEQUENCE, &mut message)? };
        (rest.is_empty() && message.is_empty()).then_some(Self { sequence, acknowledged_sequence, launch })
    }
}

fn take_nested<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (field, WireType::LengthDelimited) = decode_key(bytes).ok()? else { return None };
    let length = usize::try_from(decode_varint(bytes).ok()?).ok()?;
    Some((field, bytes.split_off(..length)?))
}

fn take_number(field: u32, bytes: &mut &[u8]) -> Option<u64> {
    (decode_key(bytes).ok()? == (field, WireType::Varint)).then(|| decode_varint(bytes).ok())?
}

/// Appends an `ExecuteRequest` with a command. `write_kind` appends the `kind_bytes` of the command's encoded kind.
pub fn write_command(
    sequence: u64,
    acknowledged_sequence: u64,
    kind_bytes: usize,
    write_kind: impl FnOnce(&mut Vec<u8>),
    bytes: &mut Vec<u8>,
) {
    encode_key(COMMAND, WireType::LengthDelimited, bytes);
    encode_varint((1 + encoded_len_varint(sequence) + kind_bytes) as u64, bytes);
    prost::encoding::uint64::encode(SEQUENCE, &sequence, bytes);
    write_kind(bytes);
    prost::encoding::uint64::encode(ACKNOWLEDGED_SEQUENCE, &acknowledged_sequence, bytes);
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::v1::command::Kind;
    use crate::v1::execute_request::Action;
    use crate::v1::{Command, ExecuteRequest, FreeTensorRequest, GemmRequest, LaunchGraphRequest};

    fn request(sequence: u64, acknowledged_sequence: u64, kind: &Kind) -> ExecuteRequest {
        let action = Some(Action::Command(Command { sequence, kind: Some(kind.clone()) }));
        ExecuteRequest { action, acknowledged_sequence }
    }

    #[test]
    fn it_agrees_with_the_generated_code() {
        let gemm = Kind::Gemm(GemmRequest { output_handle: 300, ..Default::default() });
        let launch = Kind::LaunchGraph(LaunchGraphRequest::default().with_output("y".repeat(200), 3));
        for (sequence, acknowledged_sequence, kind) in [(1, 0, &gemm), (1 << 40, 999, &launch)] {
            let expected = request(sequence, acknowledged_sequence, kind);
            let mut launch = Vec::new();
            kind.encode(&mut launch);
            let mut written = Vec::new();
            write_command(
                sequence,
                acknowledged_sequence,
                launch.len(),
                |bytes| bytes.extend(&launch),
                &mut written,
            );
            assert_eq!(ExecuteRequest::decode(&written[..]).unwrap(), expected);
            let envelope = LaunchEnvelope { sequence, acknowledged_sequence, launch: &launch };
            assert_eq!(LaunchEnvelope::open(&expected.encode_to_vec()), Some(envelope));
        }
    }

    #[test]
    fn anything_unusual_is_left_to_the_decoder() {
        let gemm = request(5, 4, &Kind::Gemm(GemmRequest::default())).encode_to_vec();
        let free = request(5, 4, &Kind::FreeTensor(FreeTensorRequest::default())).encode_to_vec();
        let second_sequence = vec![0x12, 6, 0x08, 5, 0x3A, 0, 0x08, 6];
        for message in [gemm.repeat(2), gemm[..3].to_vec(), free, second_sequence, Vec::new()] {
            assert_eq!(LaunchEnvelope::open(&message), None, "{message:?}");
        }
    }
}
