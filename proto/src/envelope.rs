//! Reads and writes the sequence numbers around a command, without touching the command itself.
//!
//! A repeated launch has the same bytes each time, apart from these numbers. So the client encodes it once,
//! and the server recognises it without decoding it. The wire format is ordinary protobuf, so the server's
//! saving applies to any client.

use prost::encoding::{
    WireType, decode_key, decode_varint, encode_key, encode_varint, encoded_len_varint, uint64,
};

use crate::TraceParent;

// These are the numbers of fields of `ExecuteRequest`.
const COMMAND: u32 = 2;
const ACKNOWLEDGED_SEQUENCE: u32 = 4;
// These are the numbers of fields of `Command`.
const SEQUENCE: u32 = 1;
const GEMM: u32 = 7;
const LAUNCH_GRAPH: u32 = 9;
const TIMEOUT_US: u32 = 14;
const TRACEPARENT: u32 = 15;

/// A longer launch is not cached, since it has inline tensors or very many names and would gain little.
const LONGEST_LAUNCH: usize = 4096;

/// What an `ExecuteRequest` holds besides the command's kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Envelope {
    pub sequence: u64,
    pub acknowledged_sequence: u64,
    /// This is 0 for a command with no deadline.
    pub timeout_us: u64,
    pub trace: Option<TraceParent>,
}

impl Envelope {
    /// Splits a short GEMM or graph launch into its envelope and its encoded kind. Returns `None` for any other
    /// message, and for one whose fields are repeated or out of their usual order.
    pub fn open_launch(mut message: &[u8]) -> Option<(Self, &[u8])> {
        if message.len() > LONGEST_LAUNCH {
            return None;
        }
        let (COMMAND, mut command) = take_nested(&mut message)? else { return None };
        let sequence = take_number(SEQUENCE, &mut command)?;
        let mut rest = command;
        let (GEMM | LAUNCH_GRAPH, _) = take_nested(&mut rest)? else { return None };
        let launch = &command[..command.len() - rest.len()];
        let timeout_us = take_number(TIMEOUT_US, &mut rest).unwrap_or(0);
        let mut trace = None;
        if !rest.is_empty() {
            let (TRACEPARENT, text) = take_nested(&mut rest)? else { return None };
            trace = Some(TraceParent::parse(text)?);
        }
        let acknowledged_sequence = take_number(ACKNOWLEDGED_SEQUENCE, &mut message).unwrap_or(0);
        let envelope = Self { sequence, acknowledged_sequence, timeout_us, trace };
        (rest.is_empty() && message.is_empty()).then_some((envelope, launch))
    }

    /// Appends an `ExecuteRequest` with a command. `write_kind` appends the `kind_bytes` of the command's encoded kind.
    pub fn write(&self, kind_bytes: usize, write_kind: impl FnOnce(&mut Vec<u8>), bytes: &mut Vec<u8>) {
        let trace = self.trace.as_ref().map(TraceParent::as_str);
        let timeout_bytes = if self.timeout_us > 0 { 1 + encoded_len_varint(self.timeout_us) } else { 0 };
        let trace_bytes = trace.map_or(0, |text| 2 + text.len());
        let command_bytes = 1 + encoded_len_varint(self.sequence) + kind_bytes + timeout_bytes + trace_bytes;
        encode_key(COMMAND, WireType::LengthDelimited, bytes);
        encode_varint(command_bytes as u64, bytes);
        uint64::encode(SEQUENCE, &self.sequence, bytes);
        write_kind(bytes);
        if self.timeout_us > 0 {
            uint64::encode(TIMEOUT_US, &self.timeout_us, bytes);
        }
        if let Some(text) = trace {
            encode_key(TRACEPARENT, WireType::LengthDelimited, bytes);
            encode_varint(text.len() as u64, bytes);
            bytes.extend_from_slice(text.as_bytes());
        }
        uint64::encode(ACKNOWLEDGED_SEQUENCE, &self.acknowledged_sequence, bytes);
    }
}

fn take_nested<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (field, WireType::LengthDelimited) = decode_key(bytes).ok()? else { return None };
    let length = usize::try_from(decode_varint(bytes).ok()?).ok()?;
    Some((field, bytes.split_off(..length)?))
}

/// Takes the field if it comes next, and otherwise leaves the bytes alone.
fn take_number(field: u32, bytes: &mut &[u8]) -> Option<u64> {
    let mut rest = *bytes;
    if rest.is_empty() || decode_key(&mut rest).ok()? != (field, WireType::Varint) {
        return None;
    }
    let number = decode_varint(&mut rest).ok()?;
    *bytes = rest;
    Some(number)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::v1::command::Kind;
    use crate::v1::execute_request::Action;
    use crate::v1::{Command, ExecuteRequest, FreeTensorRequest, GemmRequest, LaunchGraphRequest};

    fn request(envelope: Envelope, kind: &Kind) -> ExecuteRequest {
        let Envelope { sequence, acknowledged_sequence, timeout_us, trace } = envelope;
        let traceparent = trace.map(|trace| trace.as_str().to_owned()).unwrap_or_default();
        let command = Command { sequence, kind: Some(kind.clone()), timeout_us, traceparent };
        ExecuteRequest { action: Some(Action::Command(command)), acknowledged_sequence }
    }

    #[test]
    fn it_agrees_with_the_generated_code() {
        let gemm = Kind::Gemm(GemmRequest { output_handle: 300, ..Default::default() });
        let launch = Kind::LaunchGraph(LaunchGraphRequest::default().with_output("y".repeat(200), 3));
        let trace = TraceParent::parse(b"00-0123456789abcdef0123456789abcdef-00000000000000a1-01");
        let first = Envelope { sequence: 1, ..Envelope::default() };
        for (envelope, kind) in [
            (first, &gemm),
            (Envelope { timeout_us: 1, ..first }, &gemm),
            (Envelope { trace, ..first }, &gemm),
            (Envelope { sequence: 1 << 40, acknowledged_sequence: 999, timeout_us: 1 << 30, trace }, &launch),
        ] {
            let expected = request(envelope, kind);
            let mut launch = Vec::new();
            kind.encode(&mut launch);
            let mut written = Vec::new();
            envelope.write(launch.len(), |bytes| bytes.extend(&launch), &mut written);
            assert_eq!(ExecuteRequest::decode(&written[..]).unwrap(), expected);
            assert_eq!(Envelope::open_launch(&expected.encode_to_vec()), Some((envelope, &launch[..])));
        }
    }

    #[test]
    fn anything_unusual_is_left_to_the_decoder() {
        let envelope = Envelope { sequence: 5, acknowledged_sequence: 4, ..Envelope::default() };
        let gemm = request(envelope, &Kind::Gemm(GemmRequest::default())).encode_to_vec();
        let free = request(envelope, &Kind::FreeTensor(FreeTensorRequest::default())).encode_to_vec();
        let second_sequence = vec![0x12, 6, 0x08, 5, 0x3A, 0, 0x08, 6];
        for message in [gemm.repeat(2), gemm[..3].to_vec(), free, second_sequence, Vec::new()] {
            assert_eq!(Envelope::open_launch(&message), None, "{message:?}");
        }
    }
}
