//! What a client shows to a server, and whom it trusts.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use telegpu_graph::{Result, refuse};

use crate::certificate::read_certificate;

/// A token, and the certificates for TLS. By default there is no token, and the system's authorities are trusted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    token: Option<String>,
    pub(crate) authority: Option<String>,
    /// The client's certificate and its key for mutual TLS, in one PEM text.
    pub(crate) identity: Option<String>,
    /// Whether the token of this account's own server may be used, where there is no other.
    #[serde(skip)]
    finds_owner_token: bool,
}

impl Credentials {
    /// Reads the authority to trust and, for mutual TLS, the client's certificate and key.
    pub fn of_files([authority, certificate, key]: [Option<&Path>; 3]) -> Result<Self> {
        let trusting = Self::default().authority(authority.map(read_certificate).transpose()?);
        match (certificate, key) {
            (None, None) => Ok(trusting),
            (Some(certificate), Some(key)) => match std::fs::read_to_string(key) {
                Ok(key) => Ok(trusting.identity(&read_certificate(certificate)?, &key)),
                Err(error) => refuse!(InvalidRequest, "cannot read the key {}: {error}", key.display()),
            },
            _ => refuse!(InvalidRequest, "mutual TLS needs both a certificate (--cert) and its key (--key)"),
        }
    }

    /// Fills in from `others` whatever these credentials lack.
    pub fn or(self, others: Self) -> Self {
        Self {
            token: self.token.or(others.token),
            authority: self.authority.or(others.authority),
            identity: self.identity.or(others.identity),
            finds_owner_token: self.finds_owner_token || others.finds_owner_token,
        }
    }

    /// Shows this certificate for mutual TLS. The certificate and its key are in PEM.
    pub fn identity(mut self, certificate: &str, key: &str) -> Self {
        self.identity = Some(format!("{certificate}\n{key}"));
        self
    }

    /// Shows this token with every call.
    pub fn token(mut self, token: impl Into<Option<String>>) -> Self {
        self.token = token.into();
        self
    }

    /// Trusts only this certificate, in PEM.
    pub fn authority(mut self, pem: impl Into<Option<String>>) -> Self {
        self.authority = pem.into();
        self
    }

    /// Says whether there is a token that is not blank.
    pub fn has_token(&self) -> bool {
        self.trimmed_token().is_some()
    }

    pub(crate) fn finding_owner_token(self) -> Self {
        Self { finds_owner_token: true, ..self }
    }

    pub(crate) fn wants_owner_token(&self) -> bool {
        self.finds_owner_token && !self.has_token()
    }

    /// Returns the token without the white space that copying adds, or `None` if it is empty.
    pub(crate) fn trimmed_token(&self) -> Option<&str> {
        self.token.as_deref().map(str::trim).filter(|token| !token.is_empty())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
