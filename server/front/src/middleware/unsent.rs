//! Keeps a reply in its user's backlog until its bytes have left, and gives it up if its caller stops reading.
//!
//! A small request can have a large reply. What the connection has taken cannot be taken back, so it gets a reply in
//! small pieces, and only as fast as the caller reads.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;
use telegpu_graph::Reason;
use telegpu_proto::status_from_error;
use telegpu_runtime::clock;
use telegpu_runtime::leases::Charge;
use telegpu_runtime::logging::CallLog;
use telegpu_runtime::users::User;
use tokio_util::task::AbortOnDropHandle;

use super::observe::{METHODS, name_of};

const PIECE_BYTES: usize = 256 << 10;
/// A reply is looked at this often within its time limit.
const LOOKS: u32 = 4;

/// Collects the backlog charges of replies that are about to be encoded. It travels in a response's extensions.
#[derive(Clone, Default)]
pub struct Unsent(Arc<Mutex<Vec<Arc<Charge>>>>);

impl Unsent {
    pub fn add(&self, charge: Arc<Charge>) {
        self.0.lock().push(charge);
    }
}

/// What the connection has not taken yet.
#[derive(Default)]
struct Rest {
    replies: Body,
    unsent: Unsent,
    /// These bytes are encoded, and `charges` are theirs.
    encoded: Bytes,
    charges: Vec<Arc<Charge>>,
    /// How many looks have passed since the connection took a piece. It is `None` while the connection waits for one.
    idle_looks: Option<u32>,
    /// The status of a call that was given up.
    trailers: Option<HeaderMap>,
}

struct PacedBody {
    rest: Arc<Mutex<Rest>>,
    is_stream: bool,
    /// This is taken when the watch starts. A single small reply needs none.
    watch: Option<Watch>,
    _watching: Option<AbortOnDropHandle<()>>,
}

struct Watch {
    patience: Duration,
    method: &'static str,
    user: Option<User>,
}

pub async fn keep_charged(State(patience): State<Duration>, request: Request, next: Next) -> Response {
    let method = name_of(&request);
    let is_stream = METHODS.get(request.uri().path()).is_some_and(|method| method.takes_a_stream);
    let user = request.extensions().get::<User>().cloned();
    let mut response = next.run(request).await;
    let Some(unsent) = response.extensions_mut().remove::<Unsent>() else { return response };
    response.map(|replies| {
        Body::new(PacedBody {
            rest: Arc::new(Mutex::new(Rest { replies, unsent, ..Rest::default() })),
            is_stream,
            watch: Some(Watch { patience, method, user }),
            _watching: None,
        })
    })
}

impl HttpBody for PacedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let body = self.get_mut();
        let mut rest = body.rest.lock();
        let frame = rest.poll_frame(context);
        rest.idle_looks = frame.is_ready().then_some(0);
        if let Some(watch) = body.watch.take_if(|_| body.is_stream || !rest.encoded.is_empty()) {
            body._watching =
                Some(AbortOnDropHandle::new(tokio::spawn(watch.run(Arc::downgrade(&body.rest)))));
        }
        frame
    }
}

impl Rest {
    fn poll_frame(&mut self, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if let Some(trailers) = self.trailers.take() {
            return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
        }
        if self.encoded.is_empty() {
            let frame = ready!(Pin::new(&mut self.replies).poll_frame(context));
            let charges = std::mem::take(&mut *self.unsent.0.lock());
            let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            let Some(data) = data.filter(|data| data.len() > PIECE_BYTES) else { return Poll::Ready(frame) };
            self.encoded = data.clone();
            self.charges = charges;
        }
        // A slice would keep the whole reply in memory.
        let piece = Bytes::copy_from_slice(&self.encoded.split_to(PIECE_BYTES.min(self.encoded.len())));
        if self.encoded.is_empty() {
            self.encoded = Bytes::new();
            self.charges.clear();
        }
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }
}

impl Watch {
    /// This is a task of its own, since a body that nobody reads is never polled.
    async fn run(self, rest: Weak<Mutex<Rest>>) {
        let Self { patience, method, user } = self;
        loop {
            clock::sleep(patience / LOOKS).await;
            let Some(rest) = rest.upgrade() else { return };
            let mut rest = rest.lock();
            rest.idle_looks = rest.idle_looks.map(|looks| looks + 1);
            if rest.idle_looks > Some(LOOKS) {
                let error = Reason::TransferIncomplete.error(format!(
                    "the call's replies were not read for {patience:?} (--transfer-timeout), and were dropped; read them as they come"
                ));
                let mut trailers = HeaderMap::new();
                let status = status_from_error(CallLog::new(method, None).note(error, user.as_ref()));
                *rest = Rest {
                    trailers: status.add_header(&mut trailers).ok().map(|()| trailers),
                    ..Rest::default()
                };
                return;
            }
        }
    }
}
