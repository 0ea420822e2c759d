//! Errors as HTTP statuses, in the format of each family of routes.

use axum::body::Body;
use axum::http::header::{ALLOW, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use telegpu_graph::{Error, GrpcCode, Reason};
use telegpu_proto::{error_from_status, status_from_error};
use tonic::Status;

pub type Answer = Result<Response, Failure>;

/// These headers of a failed response are still true once it is rewritten.
const KEPT_HEADERS: [HeaderName; 2] = [HeaderName::from_static("x-request-id"), ALLOW];

pub struct Failure {
    error: Error,
    /// This is set where HTTP has a status that says more than the error's reason does.
    status: Option<StatusCode>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    OpenAi,
    TextEmbeddingsInference,
    OpenInference,
}

impl Failure {
    pub fn with_status(status: StatusCode, error: Error) -> Self {
        Self { error, status: Some(status) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, status: None }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response: Response = status_from_error(self.error).into_http();
        if let Some(status) = self.status {
            response.extensions_mut().insert(status);
        }
        response
    }
}

impl Dialect {
    pub fn of(path: &str) -> Self {
        match path.split('/').nth(1) {
            Some("v1" | "embeddings") => Self::OpenAi,
            Some("v2") => Self::OpenInference,
            _ => Self::TextEmbeddingsInference,
        }
    }

    /// Rewrites a response that holds a gRPC status, and returns any other as it is.
    pub fn rewrite(self, old: Response) -> Response {
        let Some(error) = Status::from_header_map(old.headers()).as_ref().and_then(error_from_status) else {
            return old;
        };
        let status = old.extensions().get().copied().unwrap_or_else(|| self.status_of(&error));
        let mut response = (status, Body::from(self.body_of(&error, status).to_string())).into_response();
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-error-reason", HeaderValue::from_static(error.reason().name()));
        headers.extend(
            KEPT_HEADERS
                .into_iter()
                .filter_map(|name| Some((name.clone(), old.headers().get(name)?.clone()))),
        );
        if let Some(wait) = error.retry_after() {
            headers.insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
            // OpenAI's clients prefer this header, since the standard one counts whole seconds.
            headers.insert("retry-after-ms", (wait.as_millis() as u64).into());
        }
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }

    fn status_of(self, error: &Error) -> StatusCode {
        let is_tei = self == Self::TextEmbeddingsInference;
        match (error.reason(), error.grpc_code()) {
            (Reason::LimitExceeded, _) if self == Self::OpenAi => StatusCode::BAD_REQUEST,
            (Reason::LimitExceeded, _) => StatusCode::PAYLOAD_TOO_LARGE,
            (Reason::QueueFull | Reason::QuotaExceeded, _) => StatusCode::TOO_MANY_REQUESTS,
            (Reason::TransferIncomplete, _) => StatusCode::REQUEST_TIMEOUT,
            (Reason::Unsupported, _) if is_tei => StatusCode::FAILED_DEPENDENCY,
            (_, GrpcCode::InvalidArgument) if is_tei => StatusCode::UNPROCESSABLE_ENTITY,
            (_, GrpcCode::InvalidArgument | GrpcCode::FailedPrecondition) => StatusCode::BAD_REQUEST,
            (_, GrpcCode::Unauthenticated) => StatusCode::UNAUTHORIZED,
            (_, GrpcCode::PermissionDenied) => StatusCode::FORBIDDEN,
            (_, GrpcCode::NotFound) => StatusCode::NOT_FOUND,
            (_, GrpcCode::DeadlineExceeded) => StatusCode::GATEWAY_TIMEOUT,
            (_, GrpcCode::Unavailable | GrpcCode::Aborted | GrpcCode::ResourceExhausted) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn body_of(self, error: &Error, status: StatusCode) -> Value {
        let message = error.message();
        match self {
            Self::OpenAi => {
                let kind = match status.as_u16() {
                    401 => "authentication_error",
                    403 => "permission_error",
                    429 if error.reason() == Reason::QuotaExceeded => "insufficient_quota",
                    429 => "rate_limit_error",
                    500.. => "server_error",
                    _ => "invalid_request_error",
                };
                let code = error.reason().name().to_lowercase();
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
            Self::TextEmbeddingsInference => {
                let kind = match status.as_u16() {
                    429 => "Overloaded",
                    503 => "Unhealthy",
                    424 | 500.. => "Backend",
                    _ => "Validation",
                };
                json!({"error": message, "error_type": kind})
            }
            Self::OpenInference => json!({"error": message}),
        }
    }
}
