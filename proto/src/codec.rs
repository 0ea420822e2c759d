//! Wraps prost's codec, and estimates the memory that each large message will take before it is decoded.
//!
//! Two bytes on the wire can become a whole struct in memory, so the message limit alone bounds little.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use bytes::{Buf, Bytes};
use prost::encoding::{WireType, decode_key, decode_varint};
use prost::{Message, Name};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};
use telegpu_graph::{Reason, Result, Size, refuse};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// A decoded message may take this much memory beyond its own bytes.
const MAX_OVERHEAD_BYTES: usize = 256 << 20;
/// A message up to this size is quick to decode, whatever it holds.
const SHORT_MESSAGE_BYTES: usize = 16 << 10;
/// A message of any length is quick to decode, if its parts take no more memory than this.
const PLAIN_OVERHEAD_BYTES: usize = 256 << 10;
const BYTES_PER_MESSAGE: usize = 160;
const BYTES_PER_STRING: usize = 32;
const BYTES_PER_NUMBER: usize = 8;

pub struct CheckedCodec<Out, In>(PhantomData<(Out, In)>);

pub struct CheckedDecoder<In>(ProstDecoder<In>);

impl<Out, In> Default for CheckedCodec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + 'static, In: Message + Name + Default + 'static> Codec for CheckedCodec<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = CheckedDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        CheckedDecoder(ProstDecoder::new(BufferSettings::default()))
    }
}

impl<In: Message + Name + Default> Decoder for CheckedDecoder<In> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        if bytes.remaining() <= SHORT_MESSAGE_BYTES {
            return self.0.decode(bytes);
        }
        decode_shared(bytes.copy_to_bytes(bytes.remaining())).map(Some).map_err(crate::status_from_error)
    }
}

/// Returns whether the message has so many parts that decoding it would hold up a connection's thread. This
/// looks at a bounded number of them. `type_name` is the type's full name, as [`Name::full_name`] gives it.
pub fn has_many_parts(type_name: &str, bytes: &[u8]) -> bool {
    bytes.len() > SHORT_MESSAGE_BYTES && overhead_exceeds(type_name, bytes, PLAIN_OVERHEAD_BYTES)
}

/// Decodes a message whose tensors get copies of their bytes.
pub fn decode_copying<M: Message + Name + Default>(bytes: &[u8]) -> Result<M> {
    check_overhead::<M>(bytes)?;
    M::decode(bytes).map_err(malformed)
}

/// Decodes a message whose tensors share `bytes`, if they fill most of it.
pub fn decode_shared<M: Message + Name + Default>(bytes: Bytes) -> Result<M> {
    if bytes.len() <= SHORT_MESSAGE_BYTES {
        return decode_copying(&bytes);
    }
    check_overhead::<M>(&bytes)?;
    let message = M::decode(bytes.clone()).map_err(malformed)?;
    // The limits count only what a message holds, so its tensors are copied if sharing would keep large
    // skipped fields in memory.
    if message.encoded_len() < bytes.len() / 2 {
        return M::decode(&bytes[..]).map_err(malformed);
    }
    Ok(message)
}

fn malformed(cause: prost::DecodeError) -> telegpu_graph::Error {
    Reason::InvalidRequest.error(format!("{cause}; check the client's copy of telegpu.v1"))
}

fn check_overhead<M: Name>(bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_OVERHEAD_BYTES / BYTES_PER_MESSAGE
        && overhead_exceeds(&M::full_name(), bytes, MAX_OVERHEAD_BYTES)
    {
        refuse!(
            LimitExceeded,
            "the message has so many parts that decoding it would take over {}; split the graph, or send tensors as raw bytes",
            Size(MAX_OVERHEAD_BYTES as u64)
        );
    }
    Ok(())
}

fn overhead_exceeds(type_name: &str, bytes: &[u8], limit: usize) -> bool {
    let mut overhead = 0;
    // A malformed message is left for prost to report.
    weigh(&format!(".{type_name}"), bytes, &mut overhead, limit);
    overhead > limit
}

/// Every message type by its full name. None contains itself, so `weigh` recurses only a few levels.
static TYPES: LazyLock<HashMap<String, DescriptorProto>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(crate::FILE_DESCRIPTOR_SET).expect("the build made these").file;
    let mut types = HashMap::new();
    for file in &files {
        for message in &file.message_type {
            let name = format!(".{}.{}", file.package(), message.name());
            types.extend(
                message.nested_type.iter().map(|entry| (format!("{name}.{}", entry.name()), entry.clone())),
            );
            types.insert(name, message.clone());
        }
    }
    types
});

/// Adds the memory that the message's parts will take to `overhead`, and stops once that is past the limit.
fn weigh(type_name: &str, mut bytes: &[u8], overhead: &mut usize, limit: usize) -> Option<()> {
    let fields = &TYPES.get(type_name)?.field;
    while !bytes.is_empty() && *overhead <= limit {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        if wire_type != WireType::LengthDelimited {
            // A group states no length, so skipping it may mean reading all that is left.
            *overhead += if wire_type == WireType::StartGroup { bytes.len() } else { BYTES_PER_NUMBER };
            if *overhead <= limit {
                prost::encoding::skip_field(wire_type, number, &mut bytes, Default::default()).ok()?;
            }
            continue;
        }
        let length = decode_varint(&mut bytes).ok()?;
        let content = bytes.split_off(..usize::try_from(length).ok()?)?;
        let Some(field) = fields.iter().find(|field| field.number() as u32 == number) else {
            *overhead += BYTES_PER_NUMBER;
            continue;
        };
        match field.r#type() {
            Type::Message => {
                *overhead += BYTES_PER_MESSAGE;
                weigh(field.type_name(), content, overhead, limit)?;
            }
            Type::String | Type::Bytes => *overhead += BYTES_PER_STRING,
            _ => *overhead += content.len() * BYTES_PER_NUMBER,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{Graph, Node, Tensor};

    /// Returns a field of this size, with a number that no message uses.
    fn unknown_field(size: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(1000, &vec![0_u8; size], &mut bytes);
        bytes
    }

    #[test]
    fn parts_make_a_message_slow_and_a_tensors_bytes_do_not() {
        let tensor = Tensor { data: vec![0; 1 << 20].into(), ..Tensor::default() };
        assert!(!has_many_parts(&Tensor::full_name(), &tensor.encode_to_vec()));
        let graph = Graph { nodes: vec![Node::default(); 10_000], ..Graph::default() };
        assert!(has_many_parts(&Graph::full_name(), &graph.encode_to_vec()));
        assert!(has_many_parts(&Graph::full_name(), &unknown_field(0).repeat(40_000)));
    }

    #[test]
    fn a_tensor_shares_a_message_only_if_it_fills_most_of_it() {
        for (tensor_bytes, is_shared) in [(4, false), (1 << 20, true)] {
            let tensor = Tensor { data: vec![7; tensor_bytes].into(), ..Tensor::default() };
            let message = Bytes::from([tensor.encode_to_vec(), unknown_field(1 << 18)].concat());
            let decoded: Tensor = decode_shared(message.clone()).unwrap();
            assert_eq!(decoded, tensor);
            assert_eq!(message.as_ptr_range().contains(&decoded.data.as_ptr()), is_shared);
        }
    }
}
