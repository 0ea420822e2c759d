//! Sends a call again if it never began, as when a proxy retires a connection just then.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::Frame;
use parking_lot::Mutex;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, Request, Response};
use tonic::transport::{Channel, Error};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use super::failure::with_grpc_status;

const ATTEMPTS: u32 = 4;
/// At most this much of a request is kept for resending. A peer that has taken more has begun on the call,
/// and keeping it all would hold a whole streamed upload in memory.
const MAX_KEPT_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Resending {
    pub channel: Channel,
    /// The caller's own headers. One that a call has already is left as it is.
    pub headers: Arc<HeaderMap>,
    /// Whether any call has had an answer, which proves that the server speaks this scheme.
    pub has_answered: Arc<AtomicBool>,
}

/// A call's body, which its attempts share.
struct SharedBody {
    unsent: Body,
    /// The frames are kept for another attempt until the answer begins, or until they are too many.
    sent_frames: Option<Vec<Bytes>>,
    sent_bytes: usize,
    attempt: u32,
}

struct Attempt {
    number: u32,
    replayed: std::vec::IntoIter<Bytes>,
    body: Arc<Mutex<SharedBody>>,
}

impl Service<Request<Body>> for Resending {
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Body>, Error>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { mut channel, headers, has_answered } = self.clone();
        let (mut head, unsent) = request.into_parts();
        for (name, value) in headers.iter() {
            head.headers.entry(name).or_insert_with(|| value.clone());
        }
        let span = tracing::debug_span!("call", path = head.uri.path());
        let body = Arc::new(Mutex::new(SharedBody {
            unsent,
            sent_frames: Some(Vec::new()),
            sent_bytes: 0,
            attempt: 1,
        }));
        let attempts = async move {
            let mut attempt = Attempt { number: 1, replayed: Vec::new().into_iter(), body: body.clone() };
            loop {
                let request = Request::from_parts(head.clone(), Body::new(attempt));
                let answer = channel.ready().await?.call(request).await;
                match answer.as_ref().is_err_and(never_began).then(|| Attempt::next(&body)).flatten() {
                    Some(next) => attempt = next,
                    None => {
                        body.lock().sent_frames = None;
                        return answer.inspect(|_| has_answered.store(true, Relaxed)).map(with_grpc_status);
                    }
                }
            }
        };
        Box::pin(attempts.instrument(span))
    }
}

/// Says whether the call was never written, or HTTP/2 promises that the peer did nothing with it.
fn never_began(error: &Error) -> bool {
    let is_declined = |error: &h2::Error| {
        let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.is_remote() && error.reason() == Some(reason)
    };
    std::iter::successors(std::error::Error::source(error), |error| error.source()).any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || cause.downcast_ref().is_some_and(is_declined)
    })
}

impl Attempt {
    fn next(body: &Arc<Mutex<SharedBody>>) -> Option<Self> {
        let SharedBody { sent_frames, attempt, .. } = &mut *body.lock();
        let replayed = sent_frames.clone().filter(|_| *attempt < ATTEMPTS)?.into_iter();
        *attempt += 1;
        Some(Self { number: *attempt, replayed, body: body.clone() })
    }
}

impl http_body::Body for Attempt {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(data) = self.replayed.next() {
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let SharedBody { unsent, sent_frames, sent_bytes, attempt } = &mut *self.body.lock();
        if *attempt != self.number {
            return Poll::Ready(Some(Err(Status::cancelled("the call was sent again"))));
        }
        // A body must not be polled past its end, so the end is remembered.
        let frame = ready!(Pin::new(&mut *unsent).poll_frame(context));
        match (&frame, sent_frames) {
            (None, _) => *unsent = Body::empty(),
            (Some(Ok(_)), sent_frames) if *sent_bytes > MAX_KEPT_BYTES => *sent_frames = None,
            (Some(Ok(frame)), Some(sent_frames)) => {
                *sent_bytes += frame.data_ref().map_or(0, Bytes::len);
                sent_frames.extend(frame.data_ref().cloned());
            }
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let body = self.body.lock();
        self.replayed.len() == 0 && body.attempt == self.number && body.unsent.is_end_stream()
    }
}
