//! What a client shows to a server, and whom it trusts.

use std::fmt;

use telegpu_graph::{Reason, Result};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig};
use tonic::{Request, Status};

/// A token, and the certificates for TLS. By default there is no token, and the system's authorities are trusted.
#[derive(Clone, Default)]
pub struct Credentials {
    token: Option<String>,
    authority: Option<Vec<u8>>,
}

impl Credentials {
    pub fn token(mut self, token: impl Into<Option<String>>) -> Self {
        self.token = token.into();
        self
    }

    /// Trusts only this certificate, in PEM.
    pub fn authority(mut self, pem: impl Into<Option<Vec<u8>>>) -> Self {
        self.authority = pem.into();
        self
    }

    pub(super) fn tls(&self) -> ClientTlsConfig {
        match &self.authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        }
    }

    pub(super) fn bearer(&self) -> Result<Bearer> {
        let header = |token: &str| {
            let mut value =
                AsciiMetadataValue::try_from(format!("Bearer {token}")).ok().filter(|_| token.is_ascii())?;
            value.set_sensitive(true);
            Some(value)
        };
        let unfit =
            || Reason::InvalidRequest.error("the token holds a character that no token has; copy it again");
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        token.map(|token| header(token).ok_or_else(unfit)).transpose().map(Bearer)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// Puts the token on every call.
#[derive(Clone, Debug)]
pub struct Bearer(pub(super) Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}
