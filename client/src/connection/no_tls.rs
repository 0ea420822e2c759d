//! Stands in for TLS in a program that is built without the `tls` feature.

use std::io;

use telegpu_graph::{Result, refuse};
use tonic::transport::Uri;

use crate::address::bare_host;
use crate::credentials::Credentials;

pub enum Tls {}

impl Tls {
    pub fn new(uri: &Uri, _: &Credentials, _: &str) -> Result<Self> {
        refuse!(
            Unsupported,
            "the connection to {} needs TLS, and this program was built without it; \
             turn on the `tls` feature of telegpu-client, or write http://HOST:PORT if you trust the network",
            bare_host(uri)
        )
    }

    pub async fn handshake<S>(&self, _: S) -> io::Result<S> {
        match *self {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_needs_tls_names_the_missing_feature() {
        let Err(error) = Tls::new(&Uri::from_static("https://127.0.0.1:1"), &Credentials::default(), "h2");
        assert!(error.message().contains("`tls` feature"), "{error}");
    }
}
