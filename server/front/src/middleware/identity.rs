//! Authenticates a call, and checks that its user has room for another.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use telegpu_graph::Result;
use telegpu_proto::status_from_error;
use telegpu_runtime::users::{Share, User};

use super::incoming;
use super::observe::{METHODS, RestRoute};
use crate::Front;
use crate::listen::Slot;

/// Calls under this path need no token, since health probes and proxies have none.
const OPEN_TO_ALL: &str = "/grpc.health.v1.Health/";

/// A piece of a reply. Its call counts as open until the socket has taken the piece and dropped it.
struct ReplyPiece {
    data: Bytes,
    _places: Arc<[Share; 2]>,
}

impl AsRef<[u8]> for ReplyPiece {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

pub async fn identify(State(front): State<Arc<Front>>, request: Request, next: Next) -> Response {
    if let Some(connection) = request.extensions().get::<Arc<Slot>>() {
        connection.note_request();
    }
    let route = request.extensions().get::<RestRoute>();
    if route.map_or(request.uri().path().starts_with(OPEN_TO_ALL), |route| !route.needs_token) {
        return next.run(request).await;
    }
    let refusal = |error| status_from_error(error).into_http();
    let header = request.headers().get(AUTHORIZATION).map(|header| header.as_bytes());
    match front.users.authenticate(header).await {
        Ok(user) => {
            let mut response: Response = serve(&front, &user, request, next).await.unwrap_or_else(refusal);
            response.extensions_mut().insert(user);
            response
        }
        Err(error) => refusal(error),
    }
}

async fn serve(front: &Front, user: &User, mut request: Request, next: Next) -> Result<Response> {
    if let Some(connection) = request.extensions().get::<Arc<Slot>>() {
        connection.claim(user)?;
    }
    let place = user.open_call()?;
    let is_grpc = request.extensions().get::<RestRoute>().is_none();
    let is_stream = is_grpc && METHODS.get(request.uri().path()).is_some_and(|method| method.takes_a_stream);
    let places = Arc::new([place, user.quotas.single_calls.count((!is_stream).into())]);
    request.extensions_mut().insert(user.clone());
    if is_grpc {
        request = request.map(|body| incoming::metered(body, user.clone(), is_stream, front.limits));
    }
    let response = user.revoked.run_until_cancelled(next.run(request)).await.ok_or_else(|| user.removal())?;
    let sent = metrics::counter!("telegpu_sent_bytes_total");
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            sent.increment(frame.data_ref().map_or(0, |data| data.len() as u64));
            frame.map_data(|data| Bytes::from_owner(ReplyPiece { data, _places: places.clone() }))
        }))
    }))
}
