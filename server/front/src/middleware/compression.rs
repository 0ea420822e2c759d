//! Expands compressed messages, so that every later step sees and limits them at their true size.

use std::io::Read;
use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use futures_util::stream::try_unfold;
use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_proto::chunks::prefix;
use telegpu_proto::status_from_error;
use telegpu_runtime::users::{Share, User};
use tonic::Status;

use super::incoming::{HEADER_BYTES, SMALL_BYTES, declared_length, try_take_room};
use crate::Front;

const ENCODING: &str = "grpc-encoding";

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    /// In gRPC as in HTTP, "deflate" has zlib's framing.
    Deflate,
}

/// The gRPC library refuses any other encoding, in the words that its clients expect.
pub async fn expand(State(front): State<Arc<Front>>, mut request: Request, next: Next) -> Response {
    let Some(encoding) = request.headers().get(ENCODING).and_then(|name| Encoding::named(name.as_bytes()))
    else {
        return next.run(request).await;
    };
    let Some(user) = request.extensions().get::<User>().cloned() else { return next.run(request).await };
    request.headers_mut().remove(ENCODING);
    let source = std::mem::take(request.body_mut()).into_data_stream();
    let expander = Expander { front, user, encoding, source, unread: BytesMut::new() };
    *request.body_mut() = Body::from_stream(try_unfold(expander, async |mut expander| {
        expander.next().await.map(|message| message.map(|message| (message, expander)))
    }));
    next.run(request).await
}

struct Expander {
    front: Arc<Front>,
    user: User,
    encoding: Encoding,
    source: BodyDataStream,
    unread: BytesMut,
}

/// An expanded message, which has its room in its user's allowance until it is dropped.
struct Expanded {
    bytes: Vec<u8>,
    _room: Option<Share>,
}

impl AsRef<[u8]> for Expanded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Expander {
    /// Gives the next message with its header. The sender may leave any of them uncompressed.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let end = loop {
            let end = declared_length(&self.unread).map(|length| HEADER_BYTES + length as usize);
            if let Some(end) = end.filter(|&end| end <= self.unread.len()) {
                break end;
            }
            match self.source.next().await {
                Some(more) => self
                    .unread
                    .extend_from_slice(&more.map_err(|error| Status::from_error(error.into_inner()))?),
                // What is left of a message that was cut off goes on to the decoder, which says so.
                None => return Ok(Some(self.unread.split().freeze()).filter(|rest| !rest.is_empty())),
            }
        };
        let message = self.unread.split_to(end).freeze();
        // A large buffer is not kept for as long as a stream lasts.
        if end as u64 > SMALL_BYTES {
            self.unread = BytesMut::from(&self.unread[..]);
        }
        if message[0] == 0 {
            return Ok(Some(message));
        }
        let waiting = self.user.quotas.incoming_bytes.count(end as u64);
        let encoding = self.encoding;
        let user = self.user.clone();
        let max_bytes = self.front.limits.max_message;
        let work = async move {
            drop(waiting);
            encoding.expand(&message[HEADER_BYTES..], prefix, max_bytes, &user)
        };
        let expanded = self.front.leases.background(&self.user).run(work).await;
        expanded.flatten().map(Some).map_err(status_from_error)
    }
}

impl Encoding {
    pub fn named(name: &[u8]) -> Option<Self> {
        match name {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            _ => None,
        }
    }

    fn reader(self, compressed: &[u8]) -> Box<dyn Read + '_> {
        match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(compressed)),
            Self::Deflate => Box::new(ZlibDecoder::new(compressed)),
        }
    }

    /// A first pass only measures the message, so that one which is too large takes no memory. `header` gives
    /// the bytes that go before a message of that length.
    pub fn expand(
        self,
        compressed: &[u8],
        header: fn(usize) -> Vec<u8>,
        max_bytes: u64,
        user: &User,
    ) -> Result<Bytes> {
        let length = std::io::copy(&mut self.reader(compressed).take(max_bytes + 1), &mut std::io::sink());
        let length = length.map_err(|error| {
            Reason::InvalidRequest.error(format!("a compressed message is damaged ({error}); send it again"))
        })?;
        if length > max_bytes {
            let limit = Size(max_bytes);
            refuse!(
                LimitExceeded,
                "a compressed message expands past the limit of {limit} (--max-message); send less at once"
            );
        }
        let room = (length > SMALL_BYTES).then(|| try_take_room(user, length)).transpose()?;
        let mut bytes = header(length as usize);
        let start = bytes.len();
        bytes.resize(start + length as usize, 0);
        self.reader(compressed).read_exact(&mut bytes[start..]).map_err(Error::internal)?;
        Ok(Bytes::from_owner(Expanded { bytes, _room: room }))
    }
}
