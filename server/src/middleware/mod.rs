//! What happens around every call.

mod identity;

use std::time::Instant;

use axum::extract::Request;
use axum::middleware::{Next, from_fn, map_request, map_response};
use axum::response::Response;
use telegpu_proto::{describe_foreign, status_from_error};
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceBuilder;

pub use identity::User;

pub fn around(routes: Routes) -> Routes {
    let stack = ServiceBuilder::new()
        // Outermost, so that it counts what the caller hears.
        .layer(from_fn(measure))
        // Outside the services, since the gRPC library refuses some calls before they get there.
        .layer(map_response(add_reason))
        // Before any decoding, so that no memory is spent on behalf of nobody.
        .layer(map_request(identity::identify));
    routes.into_axum_router().layer(stack).into()
}

/// Counts calls by the status in their headers, so a stream that fails later counts as OK.
async fn measure(request: Request, next: Next) -> Response {
    let (uri, start) = (request.uri().clone(), Instant::now());
    let response = next.run(request).await;
    let code = response
        .headers()
        .get(Status::GRPC_STATUS)
        .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    // A path that names no method is the caller's text, and must not become a label.
    let method = if code == Code::Unimplemented {
        "unknown"
    } else {
        uri.path().rsplit('/').next().unwrap_or_default()
    };
    metrics::counter!("telegpu_calls_total", "method" => method.to_owned(), "code" => format!("{code:?}"))
        .increment(1);
    metrics::histogram!("telegpu_call_seconds", "method" => method.to_owned()).record(start.elapsed());
    response
}

async fn add_reason(response: Response) -> Response {
    let foreign = Status::from_header_map(response.headers()).filter(|status| status.details().is_empty());
    match foreign.as_ref().and_then(describe_foreign) {
        Some(error) => status_from_error(error).into_http(),
        None => response,
    }
}
