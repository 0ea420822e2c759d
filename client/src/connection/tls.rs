//! TLS on a connection, which needs the crate's `tls` feature.

use telegpu_graph::{Reason, Result};
use tonic::transport::{Endpoint, Uri};

use crate::address::bare_host;
use crate::credentials::Credentials;

/// Turns on TLS for an endpoint, which will expect the certificate of the host in `uri`.
#[cfg(feature = "tls")]
pub fn enable(endpoint: Endpoint, uri: &Uri, credentials: &Credentials) -> Result<Endpoint> {
    endpoint.tls_config(credentials.tls().domain_name(bare_host(uri))).map_err(|error| {
        let cause = super::failure::root_cause(&error).unwrap_or(&error);
        Reason::InvalidRequest.error(format!(
            "TLS cannot be set up: {cause}; name a certificate in PEM with --ca or TELEGPU_CA"
        ))
    })
}

#[cfg(not(feature = "tls"))]
pub fn enable(_: Endpoint, uri: &Uri, _: &Credentials) -> Result<Endpoint> {
    Err(Reason::Unsupported.error(format!(
        "the connection to {} needs TLS, and this program was built without it; \
         turn on the `tls` feature of telegpu-client, or write http://HOST:PORT if you trust the network",
        bare_host(uri)
    )))
}

#[cfg(not(feature = "tls"))]
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_needs_tls_names_the_missing_feature() {
        let uri = Uri::from_static("https://127.0.0.1:1");
        let error = enable(Endpoint::from(uri.clone()), &uri, &Credentials::default()).unwrap_err();
        assert!(error.message().contains("`tls` feature"), "{error}");
    }
}
