//! Records every call in the metrics and the log, and gives every error a reason and a request id.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use telegpu_graph::Reason;
use telegpu_proto::{Method, TraceParent, grpc_code, refusal_in, status_from_error};
use telegpu_runtime::logging::CallLog;
use telegpu_runtime::users::User;
use tonic::{Code, Status};

const REQUEST_ID_HEADER: &str = "x-request-id";

/// The known methods, by their paths. Any other path is the caller's text, and must not become a metric's label.
pub static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let sets = [telegpu_proto::FILE_DESCRIPTOR_SET, tonic_health::pb::FILE_DESCRIPTOR_SET];
    sets.into_iter().flat_map(telegpu_proto::methods).map(|method| (method.path.clone(), method)).collect()
});

/// Marks a request that is no gRPC call.
#[derive(Clone, Copy)]
pub struct RestRoute {
    /// It takes the place of a method's name in the metrics and the log.
    pub name: &'static str,
    pub needs_token: bool,
}

pub fn name_of(request: &Request) -> &'static str {
    match request.extensions().get::<RestRoute>() {
        Some(route) => route.name,
        None => METHODS.get(request.uri().path()).map_or("other", |method| method.name.as_str()),
    }
}

/// Starts each series at 0. Prometheus sees no increase in one that first appears with its first failure.
pub fn register_call_counters(rest_routes: impl Iterator<Item = &'static str>) {
    let codes =
        HashSet::<_>::from_iter(Reason::ALL.iter().map(|&reason| grpc_code(reason)).chain([Code::Ok]));
    for name in METHODS.values().map(|method| method.name.as_str()).chain(rest_routes) {
        codes.iter().for_each(|&code| calls(name, code).increment(0));
    }
}

fn calls(method: &'static str, code: Code) -> metrics::Counter {
    metrics::counter!("telegpu_calls_total", "method" => method, "code" => format!("{code:?}"))
}

/// Records a call when it is dropped, so that one whose caller has left is recorded too.
struct Observation {
    log: CallLog<'static>,
    start: Instant,
    user: Option<User>,
    code: Code,
}

impl Drop for Observation {
    fn drop(&mut self) {
        let Self { log, start, user, code } = &*self;
        let method = log.method;
        let time = start.elapsed();
        tracing::debug!(
            request_id = log.request_id,
            user = user.as_ref().map(|user| user.name.as_str()),
            method,
            code = format!("{code:?}"),
            traceparent = log.traceparent(),
            ?time,
            "call"
        );
        calls(method, *code).increment(1);
        metrics::histogram!("telegpu_call_seconds", "method" => method).record(time);
    }
}

/// Logs and counts a call by the status in its response's headers. A stream that fails later must log that itself.
pub async fn observe(mut request: Request, next: Next) -> Response {
    let method = name_of(&request);
    let trace =
        request.headers().get(TraceParent::HEADER).and_then(|header| TraceParent::parse(header.as_bytes()));
    if let Some(trace) = trace {
        request.extensions_mut().insert(trace);
    }
    let log = CallLog::new(method, trace);
    let mut call = Observation { log, start: Instant::now(), user: None, code: Code::Cancelled };
    let mut response = next.run(request).await;
    call.user = response.extensions_mut().remove::<User>();
    let status = Status::from_header_map(response.headers());
    call.code = status.as_ref().map_or(Code::Ok, Status::code);
    // The gRPC library refuses some calls before telegpu sees them.
    if let Some(error) = status.and_then(|status| refusal_in(&status)) {
        let status = status_from_error(call.log.note(error, call.user.as_ref()));
        call.code = status.code();
        let extensions = std::mem::take(response.extensions_mut());
        response = status.into_http();
        *response.extensions_mut() = extensions;
    }
    if let Ok(id) = call.log.request_id.parse() {
        response.headers_mut().insert(REQUEST_ID_HEADER, id);
    }
    response
}
