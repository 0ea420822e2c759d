//! The one error type that travels from a worker to a caller.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_ERROR_BYTES;
use crate::{GrpcCode, Reason};

/// A result whose error is telegpu's own, unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Reason {
    /// Finds the reason that has this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }

    /// Makes an error of this reason. The message should name the cause and the remedy.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error {
            reason: self,
            message: shortened(message.into(), MAX_ERROR_BYTES),
            inherited: false,
            is_lease_lost: matches!(self, Self::LeaseNotFound | Self::LeaseExpired | Self::WorkerLost),
            retry_after: None,
            request_id: None,
        }
    }
}

/// A message may quote a list of the caller's, which can be as long as a request. The middle goes, since the
/// start names the cause and the end names the remedy.
fn shortened(message: String, max_bytes: usize) -> Arc<str> {
    const GAP: &str = " … ";
    if message.len() <= max_bytes {
        return message.into();
    }
    let kept = max_bytes.saturating_sub(GAP.len()) / 2;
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
    is_lease_lost: bool,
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

    /// Why it failed, for a program to match on.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The status code that gRPC gives this failure.
    pub fn grpc_code(&self) -> GrpcCode {
        self.reason.grpc_code()
    }

    /// Whether the same call may succeed later, with no other step in between.
    ///
    /// After `Unreachable` or `DeadlineExceeded`, a command that writes a tensor on the device may still run. Do
    /// not repeat one that must run only once.
    pub fn is_retryable(&self) -> bool {
        use Reason::*;
        let is_transient = matches!(
            self.reason,
            Unreachable | DeviceUnavailable | QueueFull | DeadlineExceeded | TransferIncomplete | WorkerLost
        );
        is_transient && !self.is_lease_lost && !self.inherited
    }

    /// Whether the call's lease has ended, with its tensors and graphs. They must be made again in a new one.
    pub fn is_lease_lost(&self) -> bool {
        self.is_lease_lost
    }

    /// Corrects [`is_lease_lost`](Self::is_lease_lost), which otherwise follows from the reason.
    pub fn with_lease_lost(self, is_lease_lost: bool) -> Self {
        Self { is_lease_lost, ..self }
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

    /// Sets [`retry_after`](Self::retry_after).
    pub fn with_retry_after(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { retry_after: wait.into(), ..self }
    }

    /// Returns the id under which the server logged the request.
    pub fn request_id(&self) -> Option<&str> {
        self.request_id.as_deref()
    }

    /// Sets [`request_id`](Self::request_id).
    pub fn with_request_id(self, id: impl Into<Option<String>>) -> Self {
        Self { request_id: id.into(), ..self }
    }

    /// Puts the place where the error arose before its message.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: shortened(format!("{place}: {}", self.message), MAX_ERROR_BYTES), ..self }
    }

    /// Adds a sentence to the message.
    pub fn followed_by(self, sentence: impl fmt::Display) -> Self {
        Self { message: shortened(format!("{}. {sentence}", self.message), MAX_ERROR_BYTES), ..self }
    }

    /// Cuts the middle out of a message that has more than this many bytes.
    pub fn shortened(self, max_bytes: usize) -> Self {
        Self { message: shortened(self.message.to_string(), max_bytes), ..self }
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
    fn a_retry_helps_only_where_nothing_must_be_made_again() {
        let lost = Reason::WorkerLost.error("it ended");
        let classify = |error: Error| (error.is_retryable(), error.is_lease_lost(), error.grpc_code() as i32);
        assert_eq!(classify(lost.clone()), (false, true, 10));
        assert_eq!(classify(lost.with_lease_lost(false)), (true, false, 10));
        assert_eq!(classify(Reason::QueueFull.error("wait")), (true, false, 8));
        assert_eq!(classify(Reason::LimitExceeded.error("too large")), (false, false, 8));
        assert_eq!(classify(Reason::TransferIncomplete.error("cut").inherited()), (false, false, 10));
    }

    #[test]
    fn a_huge_message_keeps_its_cause_and_its_remedy() {
        let error = Reason::ShapeMismatch.error(format!("the cause {}; the remedy", "1×".repeat(1 << 20)));
        let error = error.within("node \"y\"");
        let message = error.message();
        assert!(message.len() <= MAX_ERROR_BYTES, "{}", message.len());
        assert!(message.starts_with("node \"y\": the cause 1×") && message.ends_with("1×; the remedy"));
    }
}
