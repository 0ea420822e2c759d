//! The one error type that travels from a worker to a caller.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_ERROR_BYTES;

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why something failed. The names are stable, so programs may match on them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Reason::$variant,)*];

            /// The name that `google.rpc.ErrorInfo` carries.
            pub fn name(self) -> &'static str {
                match self {
                    $(Reason::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    /// A field is missing or makes no sense.
    InvalidRequest = "INVALID_REQUEST",
    /// A tensor has an unknown type, or bytes that do not match its type and shape.
    InvalidTensor = "INVALID_TENSOR",
    /// A shape has too many dimensions, or a size that cannot be counted.
    ShapeOverflow = "SHAPE_OVERFLOW",
    /// Shapes do not fit the operation or the graph's inputs.
    ShapeMismatch = "SHAPE_MISMATCH",
    /// Element types do not fit the operation or the graph's inputs.
    TypeMismatch = "TYPE_MISMATCH",
    /// A graph has an unknown name, operation or attribute.
    InvalidGraph = "INVALID_GRAPH",
    /// A graph's nodes depend on each other in a circle.
    GraphCycle = "GRAPH_CYCLE",
    /// A node could overwrite a state tensor while another uses it.
    DataRace = "DATA_RACE",
    /// A `Gather` index lies outside its axis.
    IndexOutOfRange = "INDEX_OUT_OF_RANGE",
    /// A caller's kernel does not compile or load, or its arguments do not fit.
    InvalidKernel = "INVALID_KERNEL",
    /// This lease, back end or card cannot do that.
    Unsupported = "UNSUPPORTED",
    /// The lease has no such tensor or graph.
    HandleNotFound = "HANDLE_NOT_FOUND",
    /// The handle already names something else.
    HandleInUse = "HANDLE_IN_USE",
    /// The server knows no such lease.
    LeaseNotFound = "LEASE_NOT_FOUND",
    /// The lease was not renewed in time, was idle too long, or was ended by an admin.
    LeaseExpired = "LEASE_EXPIRED",
    /// The device's worker ended, and its leases with it.
    WorkerLost = "WORKER_LOST",
    /// The server has no such device.
    DeviceNotFound = "DEVICE_NOT_FOUND",
    /// The device has no working worker at the moment.
    DeviceUnavailable = "DEVICE_UNAVAILABLE",
    /// The driver or a library refused a call.
    DeviceFault = "DEVICE_FAULT",
    /// The device has no room.
    OutOfMemory = "OUT_OF_MEMORY",
    /// The user's quota of device memory has no room.
    QuotaExceeded = "QUOTA_EXCEEDED",
    /// The request is past a limit, and would be again.
    LimitExceeded = "LIMIT_EXCEEDED",
    /// Too much is queued; the same request may pass later.
    QueueFull = "QUEUE_FULL",
    /// An upload or download stopped before its last byte.
    TransferIncomplete = "TRANSFER_INCOMPLETE",
    /// No upload or download is open under that sequence number.
    TransferNotFound = "TRANSFER_NOT_FOUND",
    /// A command skipped a sequence number.
    OutOfSequence = "OUT_OF_SEQUENCE",
    /// A newer command stream took over the lease.
    StreamFenced = "STREAM_FENCED",
    /// The command ran, but its reply is no longer kept.
    ReplyLost = "REPLY_LOST",
    /// The caller withdrew the command.
    Cancelled = "CANCELLED",
    /// The call's deadline passed.
    DeadlineExceeded = "DEADLINE_EXCEEDED",
    /// The server wants a token, or does not know this one.
    Unauthenticated = "UNAUTHENTICATED",
    /// This user may not do that.
    PermissionDenied = "PERMISSION_DENIED",
    /// The client could not reach the server.
    Unreachable = "UNREACHABLE",
    /// telegpu itself has a bug.
    Internal = "INTERNAL",
    /// This version has no name for the failure.
    Unknown = "UNKNOWN",
    /// The server does not serve that model, or not that version.
    ModelNotFound = "MODEL_NOT_FOUND",
    /// A value of a model that runs in f16 is too large for that type.
    Overflow = "OVERFLOW",
}

impl Reason {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        let message = shortened(message.into());
        Error { reason: self, message, inherited: false, retry_after: None, request_id: None }
    }
}

/// A message may quote a list of the caller's, which can be as long as a request. The middle goes, since the
/// start names the cause and the end names the remedy.
fn shortened(message: String) -> Arc<str> {
    const GAP: &str = " … ";
    if message.len() <= MAX_ERROR_BYTES {
        return message.into();
    }
    let kept = (MAX_ERROR_BYTES - GAP.len()) / 2;
    let start = &message[..message.floor_char_boundary(kept)];
    let end = &message[message.ceil_char_boundary(message.len() - kept)..];
    [start, GAP, end].concat().into()
}

/// A failure with its reason. Two errors are equal if they describe the same failure, even if their request ids
/// differ.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct Error {
    reason: Reason,
    /// The message is shared, because every tensor that a failed launch would have written holds the error.
    message: Arc<str>,
    inherited: bool,
    retry_after: Option<Duration>,
    request_id: Option<String>,
}

impl Error {
    /// An inherited error shows this text before its message.
    pub const INHERITED_PREFIX: &str = "a command that this one depends on failed: ";

    /// Reports a failure that is telegpu's own, and that the caller can do nothing about.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Reason::Internal.error(cause.to_string())
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The first cause, with the values at fault.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether the cause lies in an earlier command that this one depended on.
    pub fn is_inherited(&self) -> bool {
        self.inherited
    }

    /// Returns this error as a dependent command reports it.
    pub fn inherited(&self) -> Self {
        Self { inherited: true, ..self.clone() }
    }

    /// How long to wait before trying again, if the server shed the request for its load.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    pub fn with_retry_after(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { retry_after: wait.into(), ..self }
    }

    /// Returns the id under which the server logged the request.
    pub fn request_id(&self) -> Option<&str> {
        self.request_id.as_deref()
    }

    pub fn with_request_id(self, id: impl Into<Option<String>>) -> Self {
        Self { request_id: id.into(), ..self }
    }

    /// Puts the place where the error arose before its message.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: shortened(format!("{place}: {}", self.message)), ..self }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.reason, &self.message, self.inherited, self.retry_after)
            == (other.reason, &other.message, other.inherited, other.retry_after)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.inherited {
            f.write_str(Self::INHERITED_PREFIX)?;
        }
        f.write_str(&self.message)?;
        if let Some(id) = &self.request_id {
            write!(f, " (request {id})")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// Returns early with an [`Error`] of the named [`Reason`] and a formatted message.
#[macro_export]
macro_rules! refuse {
    ($reason:ident, $($message:tt)+) => {
        return Err($crate::Reason::$reason.error(format!($($message)+)))
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_message_keeps_its_cause_and_its_remedy() {
        let error = Reason::ShapeMismatch.error(format!("the cause {}; the remedy", "1×".repeat(1 << 20)));
        let error = error.within("node \"y\"");
        let message = error.message();
        assert!(message.len() <= MAX_ERROR_BYTES, "{}", message.len());
        assert!(message.starts_with("node \"y\": the cause 1×") && message.ends_with("1×; the remedy"));
    }
}
