//! Leads the bodies of transfers past tonic's codec, which would copy every byte, and those of command
//! streams, which it would decode on the connection's thread.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use telegpu_proto::chunks::{EXECUTE_PATH, UPLOAD_PATH};

/// Carries a body past tonic's codec. In a request's extensions it is the real body, and in a response's it
/// replaces the body.
#[derive(Clone)]
pub struct RawBody(Arc<Mutex<tonic::body::Body>>);

impl RawBody {
    pub fn new(body: tonic::body::Body) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }

    pub fn take(&self) -> tonic::body::Body {
        std::mem::take(&mut self.0.lock())
    }
}

pub async fn bypass_codec(mut request: Request, next: Next) -> Response {
    if [UPLOAD_PATH, EXECUTE_PATH].contains(&request.uri().path()) {
        let body = tonic::body::Body::new(std::mem::take(request.body_mut()));
        request.extensions_mut().insert(RawBody::new(body));
    }
    let mut response = next.run(request).await;
    if let Some(raw) = response.extensions_mut().remove::<RawBody>() {
        *response.body_mut() = Body::new(raw.take());
    }
    response
}
