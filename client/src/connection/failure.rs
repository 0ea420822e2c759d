//! Says why a call did not reach the server, and what to do about it.

use std::error::Error as StdError;
use std::time::Duration;

use telegpu_graph::{Error, Reason, printable};
use telegpu_proto::error_from_status;
use tonic::body::Body;
use tonic::codegen::http::header::CONTENT_TYPE;
use tonic::codegen::http::{Response, StatusCode};
use tonic::{Code, ConnectError, Status, TimeoutExpired};

use crate::call::late;

/// How long a server may take to answer a call that does no work.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

const IS_IT_RUNNING: &str = "the address, and that telegpud is running";
const ARE_THEY_READY: &str = "that the servers behind it are running and ready";

/// rustls's errors reach the caller only as text. Each row has words of such a text, and what to check.
const TLS_REMEDIES: [(&str, &str); 5] = [
    ("not valid for name", "that you use one of the names that its certificate lists"),
    ("certificate expired", "this machine's clock, and ask the server's admin to renew its certificate"),
    ("certificate not valid yet", "this machine's clock"),
    (
        "invalid peer certificate",
        "that --ca or TELEGPU_CA names the authority that signed its certificate, which its admin has",
    ),
    ("received fatal alert", "whether it wants a client certificate, which --cert and --key name"),
];

/// What is known about the server of a failed call.
pub(super) struct Peer<'a> {
    pub address: &'a str,
    pub uses_tls: bool,
    /// Whether any call has had an answer, which proves that the scheme is right.
    pub has_answered: bool,
}

impl Peer<'_> {
    pub fn explain(&self, status: &Status) -> Error {
        error_from_status(status).unwrap_or_else(|| match (root_cause(status), status.code()) {
            (Some(root), _) if root.is::<TimeoutExpired>() => late(),
            (None, Code::DeadlineExceeded) => late(),
            (None, Code::Unavailable) => self.unreachable_with(status.message(), ARE_THEY_READY),
            (Some(root), _) => self.transport_failure(status, &root.to_string()),
            (None, Code::Unimplemented) => self.unreachable("what answers there is not a telegpu server"),
            (None, Code::Unauthenticated | Code::PermissionDenied) => Reason::Unauthenticated.error(format!(
                "{} refuses the call: {}. Put a valid token in TELEGPU_TOKEN",
                self.address,
                printable(status.message())
            )),
            (None, code) => self.unreachable(&format!("{code:?}: {}", status.message())),
        })
    }

    pub fn unreachable(&self, why: &str) -> Error {
        self.unreachable_with(why, IS_IT_RUNNING)
    }

    fn transport_failure(&self, status: &Status, why: &str) -> Error {
        let server = self.address;
        let was_accepted = !causes(status).any(|cause| cause.is::<ConnectError>());
        let check = if !self.uses_tls && was_accepted && !self.has_answered {
            format!("whether it serves TLS, since it hangs up on plain text; if so, write https://{server}")
        } else if self.uses_tls && why.contains("corrupt message") {
            format!("whether it serves plain text; if so, and you trust the network, write http://{server}")
        } else {
            let row = TLS_REMEDIES.iter().find(|(words, _)| why.contains(words));
            row.map_or(IS_IT_RUNNING, |(_, check)| check).to_owned()
        };
        self.unreachable_with(why, &check)
    }

    fn unreachable_with(&self, why: &str, check: &str) -> Error {
        Reason::Unreachable.error(format!(
            "cannot reach the server at {}: {}. Check {check}; `telegpu doctor` tells more",
            self.address,
            printable(why)
        ))
    }
}

pub fn runtime_is_gone() -> Error {
    Reason::Unreachable.error(
        "the tokio runtime in which this client connected has been shut down; keep it running, or connect again",
    )
}

/// Turns an answer that is no gRPC, such as a proxy's error page, into a status. The codec would try to decode the page.
pub(super) fn with_grpc_status(response: Response<Body>) -> Response<Body> {
    let headers = response.headers();
    let is_page =
        headers.get(CONTENT_TYPE).is_some_and(|kind| !kind.as_bytes().starts_with(b"application/grpc"));
    if headers.contains_key(Status::GRPC_STATUS) || (response.status().is_success() && !is_page) {
        return response;
    }
    let http = response.status();
    let status = match http {
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT => {
            Status::unavailable(format!("no server is available (a proxy answers with HTTP {http})"))
        }
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Status::unauthenticated(format!("HTTP {http}")),
        StatusCode::OK | StatusCode::NOT_FOUND => Status::unimplemented(""),
        _ => Status::unknown(format!("it answers with HTTP {http}")),
    };
    status.into_http()
}

fn causes(error: &dyn StdError) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    std::iter::successors(error.source(), |&error| error.source())
}

fn root_cause(error: &dyn StdError) -> Option<&(dyn StdError + 'static)> {
    causes(error).last()
}
