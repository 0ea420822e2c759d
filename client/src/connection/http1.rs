//! Sockets for HTTP/1.1, which trust the same certificates and show the same token as a connection does.

use std::fmt;
use std::sync::Arc;

use hyper::rt::{Read, Write};
use telegpu_graph::{Reason, Result};
use tonic::transport::Uri;

use super::bearer::Bearer;
use super::dial::Dialer;
use crate::address::parse_address;
use crate::credentials::Credentials;

/// The load tester sends its HTTP requests on this type's sockets.
pub struct Http1Dialer {
    dialer: Arc<Dialer>,
    bearer: Bearer,
    uri: Uri,
}

impl Http1Dialer {
    /// Takes the address as a connection does.
    pub fn new(address: &str, credentials: &Credentials) -> Result<Self> {
        let uri = parse_address(address)?;
        let dialer = Arc::new(Dialer::for_protocol(&uri, &uri, credentials, "http/1.1")?);
        Ok(Self { dialer, bearer: Bearer::new(credentials)?, uri })
    }

    /// Returns the value for the header `host`.
    pub fn host(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }

    /// Returns the value for the header `authorization`, if there is a token.
    pub fn authorization(&self) -> Option<&[u8]> {
        self.bearer.header_value()
    }

    /// Opens a socket, with TLS if the address calls for it.
    pub async fn dial(&self) -> Result<impl Read + Write + Send + Unpin + use<>> {
        self.dialer.clone().socket().await.map_err(|error| {
            let cause = error.source().map_or(error.to_string(), |cause| cause.to_string());
            Reason::Unreachable
                .error(format!("cannot reach {}: {cause}; check the address and the certificate", self.uri))
        })
    }
}

impl fmt::Debug for Http1Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http1Dialer").field("uri", &self.uri).finish_non_exhaustive()
    }
}
