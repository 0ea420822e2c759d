//! Holds a message of a command stream between its arrival and its admission.

use bytes::Bytes;
use telegpu_graph::Result;
use telegpu_proto::codec::{decode_copying, decode_shared, has_many_parts};
use telegpu_proto::envelope::Envelope;
use telegpu_proto::http2;
use telegpu_proto::v1::ExecuteRequest;

use crate::users::{Share, User};

const REQUEST_TYPE: &str = "telegpu.v1.ExecuteRequest";

/// A message of a command stream that has arrived.
pub struct StreamMessage {
    pub(super) content: Content,
    /// The encoded command if it is a short launch, which is the key for recognising its repeats.
    pub(super) launch: Option<Box<[u8]>>,
    /// Counts the message among its user's incoming bytes until it has been taken.
    _waiting: Option<Share>,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost every launch an allocation")]
pub(super) enum Content {
    Decoded(ExecuteRequest),
    /// The message has so many parts that it must be decoded on a background thread.
    Encoded(Bytes),
}

impl StreamMessage {
    pub fn new(bytes: Bytes, user: &User) -> Result<Self> {
        let size = bytes.len();
        let launch = launch_in(&bytes);
        let content = if has_many_parts(REQUEST_TYPE, &bytes) {
            Content::Encoded(bytes)
        } else {
            Content::Decoded(decode_shared(bytes)?)
        };
        Ok(Self::charged(content, launch, size, user))
    }

    pub fn copied_from(bytes: &[u8], user: &User) -> Result<Self> {
        let content = if has_many_parts(REQUEST_TYPE, bytes) {
            Content::Encoded(Bytes::copy_from_slice(bytes))
        } else {
            Content::Decoded(decode_copying(bytes)?)
        };
        Ok(Self::charged(content, launch_in(bytes), bytes.len(), user))
    }

    /// Charges a large message to its user's incoming bytes. One that fits in HTTP/2's stream window is not
    /// charged, since the limit on calls already bounds those.
    fn charged(content: Content, launch: Option<Box<[u8]>>, size: usize, user: &User) -> Self {
        let is_large = size > http2::STREAM_WINDOW as usize;
        Self { content, launch, _waiting: is_large.then(|| user.quotas.incoming_bytes.count(size as u64)) }
    }

    /// Returns the request, or `None` if the message is still encoded.
    pub fn decoded(self) -> Option<ExecuteRequest> {
        if let Content::Decoded(request) = self.content { Some(request) } else { None }
    }
}

fn launch_in(bytes: &[u8]) -> Option<Box<[u8]>> {
    Envelope::open_launch(bytes).map(|(_, launch)| launch.into())
}
