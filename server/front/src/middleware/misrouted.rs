//! Tells a caller whose lease is not here that another server opened it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use telegpu_graph::{Quoted, Reason};
use telegpu_proto::{SERVER_ID_HEADER, error_from_status, status_from_error};
use tonic::Status;

use crate::Front;

const RETRY_AFTER: Duration = Duration::from_secs(1);

fn name_in(id: &str) -> &str {
    id.split_once('/').map_or(id, |(name, _)| name)
}

pub async fn explain(State(front): State<Arc<Front>>, request: Request, next: Next) -> Response {
    let header = request.headers().get(SERVER_ID_HEADER).filter(|&id| id != &front.id).cloned();
    let response = next.run(request).await;
    let own = name_in(&front.id);
    let wanted = header.as_ref().and_then(|id| id.to_str().ok()).map(name_in).filter(|&name| name != own);
    let Some(wanted) = wanted.map(Quoted) else { return response };
    let error = Status::from_header_map(response.headers()).and_then(|status| error_from_status(&status));
    if error.is_none_or(|error| error.reason() != Reason::LeaseNotFound) {
        return response;
    }
    let error = Reason::LeaseNotFound.error(format!(
        "the lease was on the server {wanted}, but the call reached {}. That server has stopped, or the proxy does not know it by that name. Open a new lease, and upload again",
        Quoted(own)
    ));
    // The hint tells a client that has heard of a restart that this is not its own server's word.
    status_from_error(error.with_retry_after(RETRY_AFTER)).into_http()
}
