//! Bounds the bytes of a user's messages that are still arriving.
//!
//! The decoder reserves the whole length that a message declares. So a large message's header is let
//! through only when its user has room, and only once the decoder asks for that message.

use axum::body::Body;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{FuturesUnordered, try_unfold};
use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_proto::status_from_error;
use telegpu_runtime::clock;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::users::{Share, User};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::Status;

pub const HEADER_BYTES: usize = 5;
/// A message up to this size needs no room in its user's allowance. The limit on calls bounds such messages,
/// and a renewal must never wait behind an upload.
pub const SMALL_BYTES: u64 = 64 << 10;

struct Meter {
    source: axum::body::BodyDataStream,
    user: User,
    /// In a set, this future has a waker of its own. Otherwise each message would lock a token that all of the user's
    /// calls share.
    revocation: FuturesUnordered<WaitForCancellationFutureOwned>,
    is_stream: bool,
    limits: Limits,
    /// The bytes that have arrived, and have not been passed on yet.
    unread: Bytes,
    /// How many bytes of the current message, its header included, are still to be passed on.
    left: u64,
    share: Option<Share>,
    received: metrics::Counter,
}

/// Counts a request's large messages against its user's allowance. When that is full, a stream waits and a
/// unary call is refused. Either ends when its user's token is revoked.
pub fn metered(body: Body, user: User, is_stream: bool, limits: Limits) -> Body {
    let received = metrics::counter!("telegpu_received_bytes_total");
    let meter = Meter {
        source: body.into_data_stream(),
        revocation: FuturesUnordered::from_iter([user.revoked.clone().cancelled_owned()]),
        user,
        is_stream,
        limits,
        unread: Bytes::new(),
        left: 0,
        share: None,
        received,
    };
    Body::from_stream(try_unfold(meter, async |mut meter| {
        meter.next().await.map(|bytes| bytes.map(|bytes| (bytes, meter)))
    }))
}

/// Adds a remedy to the refusal of a message that is too long, for a call whose tensors can travel another way.
pub fn suggest_chunks(error: Error) -> Error {
    if error.reason() != Reason::LimitExceeded {
        return error;
    }
    error.reason().error(format!("{}. Large tensors can go in chunks, with BeginUpload", error.message()))
}

pub fn declared_length(bytes: &[u8]) -> Option<u64> {
    Some(u32::from_be_bytes(*bytes.get(1..)?.first_chunk()?).into())
}

impl Meter {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        while self.unread.is_empty() || (self.left == 0 && self.unread.len() < HEADER_BYTES) {
            let Some(more) = self.receive().await? else {
                return Ok(Some(std::mem::take(&mut self.unread)).filter(|rest| !rest.is_empty()));
            };
            self.unread =
                if self.unread.is_empty() { more } else { [&self.unread[..], &more].concat().into() };
        }
        if let Some(length) = declared_length(&self.unread).filter(|_| self.left == 0) {
            self.share = self.room_for(length).await.map_err(status_from_error)?;
            self.left = HEADER_BYTES as u64 + length;
        }
        let mut end = self.left;
        while let Some(length) =
            self.unread.get(end as usize..).and_then(declared_length).filter(|&length| length <= SMALL_BYTES)
        {
            end += HEADER_BYTES as u64 + length;
            self.share = None;
        }
        let passed = self.unread.split_to(self.unread.len().min(end as usize));
        self.left = end - passed.len() as u64;
        if self.left == 0 {
            self.share = None;
        }
        Ok(Some(passed))
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Status> {
        let holds_room = self.share.is_some();
        let patience = self.limits.transfer_timeout;
        let more = tokio::select! {
            biased;
            _ = self.revocation.next() => return Err(status_from_error(self.user.removal())),
            more = self.source.next() => more.transpose().map_err(|error| Status::from_error(error.into_inner()))?,
            () = clock::sleep(patience), if holds_room => {
                let stalled = format!("a message stood still for {patience:?} (--transfer-timeout); send it again");
                return Err(status_from_error(Reason::TransferIncomplete.error(stalled)));
            }
        };
        self.received.increment(more.as_ref().map_or(0, |bytes| bytes.len() as u64));
        Ok(more)
    }

    async fn room_for(&mut self, length: u64) -> Result<Option<Share>> {
        let allowance = &self.user.quotas.incoming_bytes;
        if length > self.limits.max_message {
            refuse!(
                LimitExceeded,
                "a message has {length} bytes, and the limit is {} (--max-message); send less at once, or ask the admin for more",
                Size(self.limits.max_message)
            );
        }
        if length <= SMALL_BYTES {
            return Ok(None);
        }
        if self.is_stream {
            return Ok(Some(allowance.take(length).await));
        }
        try_take_room(&self.user, length).map(Some)
    }
}

pub fn try_take_room(user: &User, length: u64) -> Result<Share> {
    let allowance = &user.quotas.incoming_bytes;
    allowance.try_take(length).ok_or_else(|| {
            let arriving = Size(allowance.used());
            let limit = Size(allowance.limit());
            let problem = format!(
                "{arriving} of your messages are still arriving, and the limit is {limit} (--max-incoming-bytes); send fewer at once"
            );
            Reason::QueueFull.error(problem).with_retry_after(std::time::Duration::from_millis(100))
        })
}
