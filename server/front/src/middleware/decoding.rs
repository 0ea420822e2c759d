//! Decides where a call's message is decoded.
//!
//! One with many parts stays encoded until its user has a turn on the background threads, and the whole call then runs there.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use telegpu_graph::Reason;
use telegpu_proto::chunks::{Reader, prefix};
use telegpu_proto::codec::has_many_parts;
use telegpu_proto::{Method, refusal_in, status_from_error};
use telegpu_runtime::users::{Share, User};
use tonic::Status;

use super::observe::METHODS;
use super::suggest_chunks;
use crate::Front;

/// The calls whose tensors could have come in chunks instead.
const WITH_INLINE_TENSORS: [&str; 4] = ["CreateTensor", "Gemm", "InspectGraph", "LaunchGraph"];

pub async fn place(State(front): State<Arc<Front>>, mut request: Request, next: Next) -> Response {
    let method = METHODS.get(request.uri().path()).filter(|method| !method.takes_a_stream);
    let Some((method, user)) = method.zip(request.extensions().get::<User>().cloned()) else {
        return next.run(request).await;
    };
    // The gRPC library refuses the encodings that are left, in the words that its clients expect.
    if request.headers().get("grpc-encoding").is_some_and(|encoding| encoding != "identity") {
        return next.run(request).await;
    }
    let message = match only_message(std::mem::take(request.body_mut()), front.limits.max_message).await {
        Ok(message) => message,
        Err(status) => return explained(status, method).into_http(),
    };
    if !has_many_parts(&method.request_type, &message) {
        *request.body_mut() = body_with(message, None);
        return next.run(request).await;
    }
    let waiting = user.quotas.incoming_bytes.count(message.len() as u64);
    *request.body_mut() = body_with(message, Some(waiting));
    let call = front.leases.background(&user).run(next.run(request));
    call.await.unwrap_or_else(|error| status_from_error(error).into_http())
}

async fn only_message(body: Body, max_bytes: u64) -> Result<Bytes, Status> {
    let mut reader = Reader::new(tonic::body::Body::new(body), max_bytes as usize);
    if let Some(message) = reader.next_encoded().await?
        && reader.next_encoded().await?.is_none()
    {
        return Ok(message);
    }
    Err(status_from_error(
        Reason::InvalidRequest.error("this call takes one whole message; send exactly one"),
    ))
}

fn explained(status: Status, method: &Method) -> Status {
    match refusal_in(&status) {
        Some(error) if WITH_INLINE_TENSORS.contains(&method.name.as_str()) => {
            status_from_error(suggest_chunks(error))
        }
        _ => status,
    }
}

/// Rebuilds a request's body from its message. The share is released when the body is dropped, which is once
/// it has been decoded.
fn body_with(message: Bytes, share: Option<Share>) -> Body {
    let frames = stream::iter([prefix(message.len()).into(), message]);
    Body::from_stream(frames.map(move |frame| {
        let _held = &share;
        Ok::<Bytes, Infallible>(frame)
    }))
}
