//! Errors as gRPC statuses and as replies on the command stream.

use std::collections::HashMap;

use telegpu_graph::{Error, Reason, printable};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1;

const DOMAIN: &str = "telegpu";
const INHERITED: &str = "inherited";

pub fn grpc_code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidRequest | InvalidTensor | ShapeOverflow | ShapeMismatch | TypeMismatch | InvalidGraph
        | GraphCycle | DataRace | IndexOutOfRange | InvalidKernel | OutOfSequence => Code::InvalidArgument,
        HandleNotFound | LeaseNotFound | DeviceNotFound | TransferNotFound => Code::NotFound,
        HandleInUse => Code::AlreadyExists,
        LeaseExpired | Unsupported => Code::FailedPrecondition,
        WorkerLost | TransferIncomplete | StreamFenced => Code::Aborted,
        OutOfMemory | LimitExceeded | QueueFull => Code::ResourceExhausted,
        DeviceUnavailable | Unreachable => Code::Unavailable,
        Unauthenticated => Code::Unauthenticated,
        PermissionDenied => Code::PermissionDenied,
        ReplyLost => Code::DataLoss,
        Cancelled => Code::Cancelled,
        DeviceFault | Internal => Code::Internal,
        _ => Code::Unknown,
    }
}

pub fn status_from_error(error: Error) -> Status {
    let metadata =
        HashMap::from_iter(error.is_inherited().then(|| (INHERITED.to_owned(), "true".to_owned())));
    let details = ErrorDetails::with_error_info(error.reason().name(), DOMAIN, metadata);
    Status::with_error_details(grpc_code(error.reason()), error.to_string(), details)
}

/// The error that a telegpu server sent, or `None` for a status that came from somewhere else.
pub fn error_from_status(status: &Status) -> Option<Error> {
    let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
    let message = status.message().strip_prefix(Error::INHERITED_PREFIX).unwrap_or(status.message());
    Some(received(&info.reason, message, info.metadata.contains_key(INHERITED)))
}

/// The error for a request that the gRPC library refused before telegpu saw it, if that is the case.
pub fn describe_foreign(status: &Status) -> Option<Error> {
    let detail = printable(status.message());
    match status.code() {
        Code::OutOfRange => Some(
            Reason::LimitExceeded.error(format!("{detail}; send large tensors in chunks, with BeginUpload")),
        ),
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
        }
    }
}

impl From<v1::CommandError> for Error {
    fn from(error: v1::CommandError) -> Self {
        received(&error.reason, &error.message, error.inherited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_error_survives_both_ways_of_travel() {
        for reason in Reason::ALL {
            for error in [reason.error("A is 3×4"), reason.error("A is 3×4").inherited()] {
                assert_eq!(error_from_status(&status_from_error(error.clone())), Some(error.clone()));
                assert_eq!(Error::from(v1::CommandError::from(error.clone())), error);
            }
            assert_eq!(grpc_code(*reason) == Code::Unknown, *reason == Reason::Unknown);
        }
    }
}
