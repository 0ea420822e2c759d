//! Puts the doctor's findings and verdicts into words.

use std::fmt;

use serde::Serializer;

use crate::v1::{Finding, Severity, Verdict};

impl Finding {
    /// Makes a finding. The message and the remedy must have no full stop at their end.
    pub fn new(
        code: &str,
        severity: Severity,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            code: code.to_owned(),
            severity: severity.into(),
            message: message.into(),
            remedy: remedy.into(),
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity() == Severity::Error
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.code, self.message, self.remedy)
    }
}

impl Severity {
    pub fn word(self) -> &'static str {
        match self {
            Severity::Info => "info",
            Severity::Warning | Severity::Unspecified => "warning",
            Severity::Error => "error",
        }
    }
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Verdict::Pass => "pass",
            Verdict::Fail | Verdict::Unspecified => "fail",
            Verdict::Skip => "skip",
        }
    }
}

pub fn severity<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(Severity::try_from(*number).unwrap_or_default().word())
}

pub fn verdict<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(Verdict::try_from(*number).unwrap_or_default().word())
}
