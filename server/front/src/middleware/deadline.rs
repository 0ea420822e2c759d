//! Enforces the deadline in a call's `grpc-timeout` header.

use std::time::Duration;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use telegpu_graph::Reason;
use telegpu_proto::status_from_error;

/// This timer fires so much earlier than tonic's own, which would answer CANCELLED in place of
/// DEADLINE_EXCEEDED. Timers tick in milliseconds.
const HEAD_START: Duration = Duration::from_millis(2);

pub async fn enforce(request: Request, next: Next) -> Response {
    let Some(allowed) = request.headers().get("grpc-timeout").and_then(|header| parse(header.to_str().ok()?))
    else {
        return next.run(request).await;
    };
    tokio::time::timeout(allowed.saturating_sub(HEAD_START).max(allowed / 2), next.run(request)).await.unwrap_or_else(|_| {
        let problem = format!("the call's deadline of {allowed:?} passed, and what had not reached the device was dropped; allow more time");
        status_from_error(Reason::DeadlineExceeded.error(problem)).into_http()
    })
}

fn parse(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
