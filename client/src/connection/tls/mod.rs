//! TLS on a connection.

mod provider;
mod verifier;

use std::io;
use std::sync::Arc;

use telegpu_graph::{Reason, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tonic::transport::Uri;
use tower::BoxError;

use crate::address::bare_host;
use crate::credentials::Credentials;
use verifier::Verifier;

pub struct Tls {
    connector: TlsConnector,
    host: ServerName<'static>,
}

impl Tls {
    /// It will expect the certificate of the host in `uri`, and ask for that version of HTTP.
    pub fn new(uri: &Uri, credentials: &Credentials, protocol: &str) -> Result<Self> {
        Self::set_up(uri, credentials, protocol, provider::find()?).map_err(|cause| {
            Reason::InvalidRequest.error(format!(
                "TLS cannot be set up: {cause}; name a certificate in PEM with --ca or TELEGPU_CA"
            ))
        })
    }

    fn set_up(
        uri: &Uri,
        credentials: &Credentials,
        protocol: &str,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self, BoxError> {
        let certificates =
            |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        let trusted = match &credentials.authority {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let verifier = Arc::new(Verifier::trusting(trusted, provider.signature_verification_algorithms));
        let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.dangerous().with_custom_certificate_verifier(verifier);
        let mut config = match &credentials.identity {
            Some(pem) => config
                .with_client_auth_cert(certificates(pem)?, PrivateKeyDer::from_pem_slice(pem.as_bytes())?)?,
            None => config.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        Ok(Self { connector: Arc::new(config).into(), host: bare_host(uri).to_owned().try_into()? })
    }

    pub async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(&self, socket: S) -> io::Result<TlsStream<S>> {
        self.connector.connect(self.host.clone(), socket).await
    }
}
