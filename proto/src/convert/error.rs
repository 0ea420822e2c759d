//! Errors as gRPC statuses and as replies on the command stream.

use std::collections::HashMap;
use std::time::Duration;

use telegpu_graph::{Error, Reason, printable};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1;

const DOMAIN: &str = "telegpu";
const INHERITED: &str = "inherited";
/// A status travels in headers, where its message stands twice, once percent-encoded and once in base64. Some gRPC
/// libraries drop a call whose headers pass 8 KiB.
const MAX_STATUS_MESSAGE_BYTES: usize = 1600;

pub fn grpc_code(reason: Reason) -> Code {
    Code::from_i32(reason.grpc_code() as i32)
}

pub fn status_from_error(error: Error) -> Status {
    let error = error.shortened(MAX_STATUS_MESSAGE_BYTES);
    let metadata =
        HashMap::from_iter(error.is_inherited().then(|| (INHERITED.to_owned(), "true".to_owned())));
    let mut details = ErrorDetails::with_error_info(error.reason().name(), DOMAIN, metadata);
    if let Some(wait) = error.retry_after() {
        details.set_retry_info(Some(wait));
    }
    if let Some(id) = error.request_id() {
        details.set_request_info(id, "");
    }
    Status::with_error_details(grpc_code(error.reason()), error.with_request_id(None).to_string(), details)
}

/// Returns the error that a telegpu server sent, or `None` for a status that came from somewhere else.
pub fn error_from_status(status: &Status) -> Option<Error> {
    let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
    let message = status.message().strip_prefix(Error::INHERITED_PREFIX).unwrap_or(status.message());
    let error = received(&info.reason, message, info.metadata.contains_key(INHERITED));
    let id = status.get_details_request_info().map(|info| printable(&info.request_id));
    Some(
        error
            .with_retry_after(status.get_details_retry_info().and_then(|info| info.retry_delay))
            .with_request_id(id),
    )
}

/// Returns the error that telegpu sent, or makes one for a request that the gRPC library refused before telegpu saw
/// it.
pub fn refusal_in(status: &Status) -> Option<Error> {
    error_from_status(status).or_else(|| describe_foreign(status))
}

fn describe_foreign(status: &Status) -> Option<Error> {
    let detail = printable(status.message());
    match status.code() {
        Code::OutOfRange => Some(Reason::LimitExceeded.error(format!("{detail}; send a shorter message"))),
        Code::Internal if detail.contains("decode") => {
            Some(Reason::InvalidRequest.error(format!("{detail}; check the client's copy of telegpu.v1")))
        }
        _ => None,
    }
}

fn received(reason: &str, message: &str, inherited: bool) -> Error {
    let error = Reason::from_name(reason).unwrap_or(Reason::Unknown).error(printable(message));
    if inherited { error.inherited() } else { error }
}

impl From<Error> for v1::CommandError {
    fn from(error: Error) -> Self {
        Self {
            code: grpc_code(error.reason()).into(),
            reason: error.reason().name().to_owned(),
            message: error.message().to_owned(),
            inherited: error.is_inherited(),
            retry_after_ms: error.retry_after().map(|wait| wait.as_millis() as u64),
            request_id: error.request_id().unwrap_or_default().to_owned(),
        }
    }
}

impl From<v1::CommandError> for Error {
    fn from(error: v1::CommandError) -> Self {
        received(&error.reason, &error.message, error.inherited)
            .with_retry_after(error.retry_after_ms.map(Duration::from_millis))
            .with_request_id(Some(printable(&error.request_id)).filter(|id| !id.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_error_fits_in_the_headers_that_every_client_takes() {
        let error = Reason::Unsupported.error(format!("the cause {} the remedy", "×".repeat(1 << 14)));
        let mut headers = tonic::codegen::http::HeaderMap::new();
        let status = status_from_error(error.inherited().with_request_id("0".repeat(16)));
        status.add_header(&mut headers).unwrap();
        // HTTP/2 counts 32 bytes more for each header.
        let bytes: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum();
        assert!(bytes < 7800, "{bytes}");
        let arrived = error_from_status(&status).unwrap();
        assert!(arrived.message().starts_with("the cause") && arrived.message().ends_with("the remedy"));
    }

    #[test]
    fn every_error_survives_both_ways_of_travel() {
        for reason in Reason::ALL {
            let hinted = reason
                .error("full")
                .with_retry_after(Duration::from_millis(30))
                .with_request_id("f00".to_owned());
            for error in [reason.error("A is 3×4"), reason.error("A is 3×4").inherited(), hinted] {
                for arrived in [
                    error_from_status(&status_from_error(error.clone())).unwrap(),
                    v1::CommandError::from(error.clone()).into(),
                ] {
                    assert_eq!((&arrived, arrived.request_id()), (&error, error.request_id()));
                }
            }
            assert_eq!(grpc_code(*reason) == Code::Unknown, *reason == Reason::Unknown);
        }
    }
}
