//! prost's codec, with a look at each large message before it is decoded.
//!
//! Two bytes on the wire can become a whole struct in memory, so the message limit alone bounds little.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost::{Message, Name};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};
use telegpu_graph::{Size, refuse};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// What a message may take in memory beyond its own bytes.
const MAX_OVERHEAD_BYTES: usize = 256 << 20;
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
        check_overhead::<In>(bytes.chunk()).map_err(crate::status_from_error)?;
        self.0.decode(bytes)
    }
}

pub(crate) fn check_overhead<M: Name>(bytes: &[u8]) -> telegpu_graph::Result<()> {
    let mut overhead = 0;
    if bytes.len() > MAX_OVERHEAD_BYTES / BYTES_PER_MESSAGE {
        // What is malformed is left for prost to report.
        weigh(&format!(".{}", M::full_name()), bytes, &mut overhead);
    }
    if overhead > MAX_OVERHEAD_BYTES {
        refuse!(
            LimitExceeded,
            "the message has so many parts that decoding it would take over {}; split the graph, or send tensors as raw bytes",
            Size(MAX_OVERHEAD_BYTES as u64)
        );
    }
    Ok(())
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

fn weigh(type_name: &str, mut bytes: &[u8], overhead: &mut usize) -> Option<()> {
    let fields = &TYPES.get(type_name)?.field;
    while !bytes.is_empty() && *overhead <= MAX_OVERHEAD_BYTES {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        if wire_type != WireType::LengthDelimited {
            prost::encoding::skip_field(wire_type, number, &mut bytes, Default::default()).ok()?;
            *overhead += BYTES_PER_NUMBER;
            continue;
        }
        let length = decode_varint(&mut bytes).ok()?;
        let content = bytes.split_off(..usize::try_from(length).ok()?)?;
        let Some(field) = fields.iter().find(|field| field.number() as u32 == number) else { continue };
        match field.r#type() {
            Type::Message => {
                *overhead += BYTES_PER_MESSAGE;
                weigh(field.type_name(), content, overhead)?;
            }
            Type::String | Type::Bytes => *overhead += BYTES_PER_STRING,
            _ => *overhead += content.len() * BYTES_PER_NUMBER,
        }
    }
    Some(())
}
