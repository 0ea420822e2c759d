//! Logs failures, under the request ids that tie a caller's error to a line of the log.

use std::time::{Duration, Instant};

use metrics::{Counter, counter};
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, printable};
use telegpu_proto::TraceParent;

use crate::users::User;

/// At most this many failures are logged each second, since callers can cause them at will.
const LINES_PER_SECOND: u32 = 50;

pub fn has_room() -> bool {
    static WINDOW: Mutex<Option<(Instant, u32)>> = Mutex::new(None);
    let mut window = WINDOW.lock();
    let over = window.take_if(|(start, _)| start.elapsed() >= Duration::from_secs(1));
    if let Some((_, lines)) = over.filter(|&(_, lines)| lines > LINES_PER_SECOND) {
        tracing::warn!(count = lines - LINES_PER_SECOND, "failures came too fast to be logged");
    }
    let (_, lines) = window.get_or_insert_with(|| (Instant::now(), 0));
    *lines += 1;
    *lines <= LINES_PER_SECOND
}

pub(crate) fn successful_commands() -> Counter {
    counter!("telegpu_commands_total", "outcome" => "OK")
}

pub(crate) fn failed_commands(reason: Reason) -> Counter {
    counter!("telegpu_commands_total", "outcome" => reason.name())
}

fn errors(reason: Reason) -> Counter {
    counter!("telegpu_errors_total", "reason" => reason.name())
}

/// Starts each series at 0. Prometheus sees no increase in one that first appears with its first failure.
pub fn register_counters() {
    successful_commands().increment(0);
    for &reason in Reason::ALL {
        failed_commands(reason).increment(0);
        errors(reason).increment(0);
    }
}

/// What the log says of a call or a command.
pub struct CallLog<'a> {
    pub request_id: String,
    pub method: &'a str,
    pub trace: Option<TraceParent>,
}

impl<'a> CallLog<'a> {
    pub fn new(method: &'a str, trace: Option<TraceParent>) -> Self {
        Self { request_id: format!("{:016x}", rand::random::<u64>()), method, trace }
    }

    pub fn traceparent(&self) -> Option<&str> {
        self.trace.as_ref().map(TraceParent::as_str)
    }

    /// Counts and logs a failure, and gives it back with the id under which it was logged.
    pub fn note(&self, error: Error, user: Option<&User>) -> Error {
        let Self { request_id, method, .. } = self;
        let reason = error.reason().name();
        let user = user.map(|user| user.name.as_str());
        let traceparent = self.traceparent();
        errors(error.reason()).increment(1);
        let is_ours = matches!(error.reason(), Reason::Internal | Reason::DeviceFault);
        match has_room().then(|| loggable(&error)) {
            Some(message) if is_ours => {
                tracing::error!(request_id, user, method, reason, traceparent, "{message}")
            }
            Some(message) => tracing::info!(request_id, user, method, reason, traceparent, "{message}"),
            None => {}
        }
        error.with_request_id(request_id.clone())
    }
}

/// Returns an error's message in a form that is safe to log.
///
/// A tensor's values can end up in any message about a command: as an index, or as an axis or an extent that
/// was computed from them. So numbers are left out, except for the reasons that never tell of a tensor's
/// contents.
fn loggable(error: &Error) -> String {
    use Reason::*;
    let message = printable(error.message());
    match error.reason() {
        Unauthenticated | PermissionDenied | LeaseNotFound | LeaseExpired | WorkerLost | DeviceNotFound
        | DeviceUnavailable | DeviceFault | QueueFull | DeadlineExceeded | OutOfSequence | ReplyLost
        | HandleNotFound | HandleInUse | OutOfMemory | QuotaExceeded => message,
        _ => without_numbers(&message),
    }
}

/// Puts `#` for each number, with its sign and its exponent. Digits in a word such as `f32`, or in a quoted name, stay.
fn without_numbers(text: &str) -> String {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || "._-+".contains(letter);
    let mut kept = String::new();
    let mut is_quoted = false;
    let mut is_escaped = false;
    for piece in text.split_inclusive(|letter| !is_in_word(letter)) {
        let word = piece.trim_end_matches(|letter| !is_in_word(letter)).trim_end_matches('.');
        let unsigned = word.trim_start_matches(['-', '+', '.']);
        let is_number =
            unsigned.starts_with(|letter: char| letter.is_ascii_digit()) || matches!(unsigned, "inf" | "NaN");
        kept.push_str(if is_number && !is_quoted { "#" } else { word });
        kept.push_str(&piece[word.len()..]);
        let is_literal = is_escaped && word.is_empty();
        is_quoted ^= piece.ends_with('"') && !is_literal;
        is_escaped = piece.ends_with('\\') && !is_literal;
    }
    kept
}

/// Escapes a name for use as a metric's label, such that different names give different series.
pub fn label_value(name: &str) -> String {
    let mut value = String::with_capacity(name.len());
    for character in name.chars() {
        match character {
            // The exporter treats two backslashes as one that is already escaped, so each must be doubled here.
            '\\' => value.push_str(r"\\"),
            // Prometheus's format cannot escape control characters. No name holds a slash, so this spelling is unique.
            _ if character.is_control() => value.push_str(&format!("/x{:02x}", u32::from(character))),
            _ => value.push(character),
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_go_and_names_stay() {
        assert_eq!(
            without_numbers(
                "a 12×-7 f32 of [1.5e-3, NaN, -inf] in \"layer \\\" 2\\\\\" is past 64. See --max-nodes"
            ),
            "a #×# f32 of [#, #, #] in \"layer \\\" 2\\\\\" is past #. See --max-nodes"
        );
    }
}
