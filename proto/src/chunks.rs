//! The messages of `Upload` and `Download`, framed and read without tonic's codec.
//!
//! The bytes on the wire are the same. The codec would copy every chunk once more on each side, which halves the speed.
//! The server reads other calls this way too, so that it can choose where each message is decoded.

use std::pin::Pin;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use prost::{Message, Name};
use tonic::codegen::http::HeaderMap;
use tonic::{Code, Status};

use crate::v1::upload_request::Part;
use crate::v1::{Chunk, DownloadResponse, TransferRange, UploadRequest};

pub const UPLOAD_PATH: &str = "/telegpu.v1.TensorService/Upload";
pub const DOWNLOAD_PATH: &str = "/telegpu.v1.TensorService/Download";
pub const EXECUTE_PATH: &str = "/telegpu.v1.LeaseService/Execute";

const PREFIX_BYTES: usize = 5;
/// The longest header that can precede a chunk's bytes: three keys, two lengths and an offset.
const LONGEST_HEAD: usize = 3 + 2 * 5 + 10;
/// Pieces shorter than this are copied together, since each would keep a larger buffer alive.
const SHORTEST_PIECE: usize = 64 << 10;
const OFFSET_FIELD: u32 = 1;
const DATA_FIELD: u32 = 2;

/// A message whose only field is a chunk or, in an upload, a range.
pub trait ChunkMessage: Message + Name + Default {
    const CHUNK_FIELD: u32;

    fn into_part(self) -> Option<Part>;
}

impl ChunkMessage for UploadRequest {
    const CHUNK_FIELD: u32 = 2;

    fn into_part(self) -> Option<Part> {
        self.part
    }
}

impl ChunkMessage for DownloadResponse {
    const CHUNK_FIELD: u32 = 1;

    fn into_part(self) -> Option<Part> {
        self.chunk.map(Part::Chunk)
    }
}

#[derive(Debug)]
pub enum Received {
    Range(TransferRange),
    Chunk { offset_bytes: u64, data: Pieces },
    Empty,
}

/// A message's bytes, in the pieces in which the connection delivered them.
#[derive(Debug, Default)]
pub struct Pieces(pub Vec<Bytes>);

impl Pieces {
    pub fn size(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    /// Takes off the first `count` bytes, or all that there are.
    pub fn split_to(&mut self, mut count: usize) -> Self {
        let mut front = Vec::new();
        self.0.retain_mut(|piece| {
            let taken = piece.split_to(count.min(piece.len()));
            count -= taken.len();
            if !taken.is_empty() {
                front.push(taken);
            }
            !piece.is_empty()
        });
        Self(front)
    }
}

pub fn frame(message: &impl Message) -> Bytes {
    let mut bytes = Vec::new();
    append_frame(&mut bytes, |bytes| message.encode_raw(bytes));
    bytes.into()
}

/// Appends one message with its prefix. `write` appends the message itself.
pub fn append_frame(frames: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    frames.extend_from_slice(&[0; PREFIX_BYTES]);
    let start = frames.len();
    write(frames);
    let length = ((frames.len() - start) as u32).to_be_bytes();
    frames[start - length.len()..start].copy_from_slice(&length);
}

/// Returns gRPC's prefix for an uncompressed message of this length.
pub fn prefix(length: usize) -> Vec<u8> {
    [0].into_iter().chain((length as u32).to_be_bytes()).collect()
}

/// Frames a chunk as two pieces, its head and its bytes, so that the bytes are not copied.
pub fn frame_chunk<M: ChunkMessage>(Chunk { offset_bytes, data }: Chunk) -> [Bytes; 2] {
    let mut inner = Chunk { offset_bytes, data: Bytes::new() }.encode_to_vec();
    let mut outer = Vec::new();
    encode_key(DATA_FIELD, WireType::LengthDelimited, &mut inner);
    encode_varint(data.len() as u64, &mut inner);
    encode_key(M::CHUNK_FIELD, WireType::LengthDelimited, &mut outer);
    encode_varint((inner.len() + data.len()) as u64, &mut outer);
    [[prefix(outer.len() + inner.len() + data.len()), outer, inner].concat().into(), data]
}

pub fn request_body(frames: impl Stream<Item = Bytes> + Send + 'static) -> tonic::body::Body {
    tonic::body::Body::new(StreamBody::new(frames.map(|bytes| Ok::<_, Status>(Frame::data(bytes)))))
}

/// Makes a response that sends the chunks, and then the outcome as the call's status.
pub fn download_body(
    chunks: impl Stream<Item = Chunk> + Send + 'static,
    outcome: impl Future<Output = Result<(), Status>> + Send + 'static,
) -> tonic::body::Body {
    let data = chunks.flat_map(|chunk| futures_util::stream::iter(frame_chunk::<DownloadResponse>(chunk)));
    let trailers = futures_util::stream::once(async {
        let mut trailers = HeaderMap::new();
        outcome
            .await
            .err()
            .unwrap_or_else(|| Status::ok(""))
            .add_header(&mut trailers)
            .map(|()| Frame::trailers(trailers))
    });
    tonic::body::Body::new(StreamBody::new(data.map(|bytes| Ok(Frame::data(bytes))).chain(trailers)))
}

/// Returns the status in headers or trailers, if they have one.
pub fn status_in(headers: &HeaderMap) -> Option<Result<(), Status>> {
    Status::from_header_map(headers)
        .map(|status| if status.code() == Code::Ok { Ok(()) } else { Err(status) })
}

pub struct Reader {
    body: Pin<Box<dyn Body<Data = Bytes, Error = Status> + Send>>,
    max_message_bytes: usize,
    unread: Bytes,
    has_succeeded: bool,
}

impl Reader {
    pub fn new(body: tonic::body::Body, max_message_bytes: usize) -> Self {
        Self { body: Box::pin(body), max_message_bytes, unread: Bytes::new(), has_succeeded: false }
    }

    /// Returns whether a response has ended with the status OK.
    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded
    }

    /// Reads the next message, or returns `None` when the body ends, even in the midst of a message. The errors are
    /// those of tonic's own decoder.
    pub async fn next<M: ChunkMessage>(&mut self) -> Result<Option<Received>, Status> {
        let Some(length) = self.next_length().await? else { return Ok(None) };
        let Some(mut message) = self.take(length).await? else { return Ok(None) };
        let head = Vec::from_iter(message.0.iter().flatten().copied().take(LONGEST_HEAD));
        if let Some((offset_bytes, head_bytes)) = usual_head::<M>(&head, length) {
            message.split_to(head_bytes);
            return Ok(Some(Received::Chunk { offset_bytes, data: message }));
        }
        let message = Bytes::from(message.0.concat());
        if crate::codec::has_many_parts(&M::full_name(), &message) {
            return Err(Status::internal("failed to decode a message: it has far more fields than a chunk"));
        }
        let decoded = M::decode(message).map_err(|error| Status::internal(error.to_string()))?;
        Ok(Some(match decoded.into_part() {
            Some(Part::Range(range)) => Received::Range(range),
            Some(Part::Chunk(Chunk { offset_bytes, data })) => {
                Received::Chunk { offset_bytes, data: Pieces(vec![data]) }
            }
            None => Received::Empty,
        }))
    }

    /// Reads the next message of any type, without decoding it.
    pub async fn next_encoded(&mut self) -> Result<Option<Bytes>, Status> {
        let Some(length) = self.next_length().await? else { return Ok(None) };
        self.take_contiguous(length).await
    }

    async fn next_length(&mut self) -> Result<Option<usize>, Status> {
        let Some(mut prefix) = self.take_contiguous(PREFIX_BYTES).await? else { return Ok(None) };
        if prefix.get_u8() != 0 {
            return Err(Status::internal("failed to decode a message: it is marked as compressed"));
        }
        let length = prefix.get_u32() as usize;
        if length > self.max_message_bytes {
            let limit = self.max_message_bytes;
            return Err(Status::out_of_range(format!(
                "a message has {length} bytes, and the limit is {limit}"
            )));
        }
        Ok(Some(length))
    }

    /// Waits for unread bytes, and returns `false` if the body has ended instead.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await.transpose()? else { return Ok(false) };
            self.has_succeeded |= frame.trailers_ref().and_then(status_in).transpose()?.is_some();
            self.unread = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    /// Takes the next `count` bytes as one buffer. They are copied only if they come in several frames.
    async fn take_contiguous(&mut self, count: usize) -> Result<Option<Bytes>, Status> {
        if count > 0 && !self.fill().await? {
            return Ok(None);
        }
        if count <= self.unread.len() {
            return Ok(Some(self.unread.split_to(count)));
        }
        let mut bytes = BytesMut::with_capacity(count);
        while bytes.len() < count {
            if !self.fill().await? {
                return Ok(None);
            }
            bytes.put(self.unread.split_to(self.unread.len().min(count - bytes.len())));
        }
        Ok(Some(bytes.freeze()))
    }

    async fn take(&mut self, mut count: usize) -> Result<Option<Pieces>, Status> {
        let mut pieces = Vec::new();
        let mut short = BytesMut::new();
        while count > 0 {
            if !self.fill().await? {
                return Ok(None);
            }
            let piece = self.unread.split_to(count.min(self.unread.len()));
            count -= piece.len();
            if piece.len() < SHORTEST_PIECE {
                short.put(piece);
            } else {
                pieces.extend([short.split().freeze(), piece]);
            }
        }
        pieces.push(short.freeze());
        Ok(Some(Pieces(pieces)))
    }
}

/// Returns the chunk's offset and the size of its head, if the message is one chunk that ends with its bytes, as
/// every encoder writes it.
fn usual_head<M: ChunkMessage>(head: &[u8], length: usize) -> Option<(u64, usize)> {
    let mut rest = head;
    let mut offset_bytes = 0;
    let runs_to_the_end = |rest: &mut &[u8], field| {
        (decode_key(rest).ok()? == (field, WireType::LengthDelimited)
            && decode_varint(rest).ok()? == (length - (head.len() - rest.len())) as u64)
            .then_some(())
    };
    runs_to_the_end(&mut rest, M::CHUNK_FIELD)?;
    if decode_key(&mut { rest }).ok()? == (OFFSET_FIELD, WireType::Varint) {
        offset_bytes = decode_key(&mut rest).and_then(|_| decode_varint(&mut rest)).ok()?;
    }
    runs_to_the_end(&mut rest, DATA_FIELD).map(|()| (offset_bytes, head.len() - rest.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(offset_bytes: u64, length: usize) -> Chunk {
        Chunk { offset_bytes, data: (0..length).map(|position| (position % 251) as u8).collect() }
    }

    fn upload(chunk: Chunk) -> UploadRequest {
        UploadRequest { part: Some(Part::Chunk(chunk)) }
    }

    async fn read(wire: &[u8], frame_bytes: usize) -> Result<Vec<Chunk>, Status> {
        let frames = Vec::from_iter(wire.chunks(frame_bytes).map(Bytes::copy_from_slice));
        let mut reader = Reader::new(request_body(futures_util::stream::iter(frames)), 1 << 20);
        let mut chunks = Vec::new();
        while let Some(Received::Chunk { offset_bytes, data }) = reader.next::<UploadRequest>().await? {
            chunks.push(Chunk { offset_bytes, data: data.0.concat().into() });
        }
        Ok(chunks)
    }

    #[test]
    fn a_chunk_is_framed_as_prost_frames_it() {
        for chunk in [chunk(0, 1), chunk(127, 120), chunk(u64::MAX, 70_000)] {
            assert_eq!(frame_chunk::<UploadRequest>(chunk.clone()).concat(), frame(&upload(chunk.clone())));
            let download = frame(&DownloadResponse { chunk: Some(chunk.clone()) });
            assert_eq!(frame_chunk::<DownloadResponse>(chunk).concat(), download);
        }
    }

    #[tokio::test]
    async fn chunks_are_read_wherever_the_frames_are_cut() {
        let chunks = [chunk(0, 3), chunk(3, 0), chunk(1 << 40, 200_000), chunk(9, 1)];
        let wire = chunks.clone().map(|chunk| frame(&upload(chunk))).concat();
        for frame_bytes in [1, 7, 16_384, 70_000, usize::MAX] {
            assert_eq!(read(&wire, frame_bytes).await.unwrap(), chunks);
        }
        assert_eq!(
            read(&wire[..wire.len() - 1], 999).await.unwrap(),
            chunks[..3],
            "a cut message is no chunk"
        );
    }

    #[tokio::test]
    async fn an_unusual_message_means_what_protobuf_says() {
        let data_first = [0x12, 6, 0x12, 2, 10, 20, 0x08, 5];
        let unknown_field_last = [0x12, 6, 0x08, 5, 0x12, 2, 10, 20, 0x78, 1];
        for message in [&data_first[..], &unknown_field_last] {
            let wire = [&prefix(message.len()), message].concat();
            assert_eq!(
                read(&wire, 64).await.unwrap(),
                [Chunk { offset_bytes: 5, data: vec![10, 20].into() }]
            );
        }
        assert_eq!(read(&prefix((1 << 20) + 1), 64).await.unwrap_err().code(), Code::OutOfRange);
        assert_eq!(read(&[0, 0, 0, 0, 2, 0x12, 9], 64).await.unwrap_err().code(), Code::Internal);
    }
}
