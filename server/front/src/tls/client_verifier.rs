//! Checks clients' certificates, for mutual TLS.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::x509::Certificate;

/// Admits a certificate that a trusted one has signed, and also a trusted one itself. `openssl req -x509` marks a
/// self-signed certificate as an authority's, and the usual rules let no client show such a one.
#[derive(Debug)]
pub struct ClientVerifier {
    trusted: Vec<CertificateDer<'static>>,
    usual: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub fn trusting(
        trusted: Vec<CertificateDer<'static>>,
        provider: Arc<CryptoProvider>,
    ) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.clone());
        let usual = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build()?;
        Ok(Arc::new(Self { trusted, usual }))
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let is_current = || {
            let validity = Certificate::parse(shown).and_then(|certificate| certificate.validity());
            validity.is_ok_and(|validity| validity.contains(&std::time::SystemTime::now()))
        };
        if self.trusted.iter().any(|trusted| trusted == shown) && is_current() {
            return Ok(ClientCertVerified::assertion());
        }
        self.usual.verify_client_cert(shown, intermediates, now)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
