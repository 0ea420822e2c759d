//! Checks a server's certificate.

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Accepts a certificate that a trusted one has signed, and also a trusted one itself. `openssl req -x509` marks a
/// self-signed certificate as an authority's, and the usual rules let no server show such a one.
#[derive(Debug)]
pub struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn trusting(trusted: Vec<CertificateDer<'static>>, algorithms: WebPkiSupportedAlgorithms) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.clone());
        Self { trusted, roots, algorithms }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        host: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForNameContext, Other, UnknownIssuer};
        let is_trusted_itself = self.trusted.iter().any(|trusted| trusted == shown);
        let parsed = ParsedCertificate::try_from(shown)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // The dates are checked first, so these failures say that they hold.
            Err(Error::InvalidCertificate(Other(_) | UnknownIssuer)) if is_trusted_itself => {}
            verdict => verdict?,
        }
        match verify_server_name(&parsed, host) {
            // Unless it is asked to, openssl lists no names at all.
            Err(Error::InvalidCertificate(NotValidForNameContext { presented, .. }))
                if is_trusted_itself && presented.is_empty() => {}
            verdict => verdict?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_certificate_that_is_trusted_itself_still_expires() {
        let algorithms = super::super::provider::find().unwrap().signature_verification_algorithms;
        for (last_year, is_accepted) in [(2999, true), (2001, false)] {
            let mut parameters = CertificateParams::new([]).unwrap();
            parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            parameters.not_after = date_time_ymd(last_year, 1, 1);
            let shown = parameters.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone();
            let verifier = Verifier::trusting(vec![shown.clone()], algorithms);
            let verdict =
                verifier.verify_server_cert(&shown, &[], &"gpu".try_into().unwrap(), &[], UnixTime::now());
            assert_eq!(verdict.is_ok(), is_accepted, "{verdict:?}");
        }
    }
}
