//! Records every call in the metrics and the log, and gives every error a reason and a request id.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use telegpu_proto::{Method, refusal_in, status_from_error};
use telegpu_runtime::logging;
use telegpu_runtime::users::User;
use tonic::{Code, Status};

const REQUEST_ID_HEADER: &str = "x-request-id";

/// The known methods, by their paths. Any other path is the caller's text, and must not become a metric's label.
pub static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let sets = [telegpu_proto::FILE_DESCRIPTOR_SET, tonic_health::pb::FILE_DESCRIPTOR_SET];
    sets.into_iter().flat_map(telegpu_proto::methods).map(|method| (method.path.clone(), method)).collect()
});

/// Logs and counts a call by the status in its response's headers. A stream that fails later must log that itself.
pub async fn observe(request: Request, next: Next) -> Response {
    let method = METHODS.get(request.uri().path()).map_or("other", |method| method.name.as_str());
    let id = logging::new_request_id();
    let start = Instant::now();
    let mut response = next.run(request).await;
    let user = response.extensions_mut().remove::<User>();
    let status = Status::from_header_map(response.headers());
    let mut code = status.as_ref().map_or(Code::Ok, Status::code);
    // The gRPC library refuses some calls before telegpu sees them.
    if let Some(error) = status.and_then(|status| refusal_in(&status)) {
        let status = status_from_error(logging::noted(error, id.clone(), user.as_ref(), method));
        code = status.code();
        response = status.into_http();
    }
    let time = start.elapsed();
    let code = format!("{code:?}");
    tracing::debug!(
        request_id = id,
        user = user.as_ref().map(|user| user.name.as_str()),
        method,
        code,
        ?time,
        "call"
    );
    metrics::counter!("telegpu_calls_total", "method" => method, "code" => code).increment(1);
    metrics::histogram!("telegpu_call_seconds", "method" => method).record(time);
    response
        .headers_mut()
        .extend(id.parse().ok().map(|id| (axum::http::HeaderName::from_static(REQUEST_ID_HEADER), id)));
    response
}
