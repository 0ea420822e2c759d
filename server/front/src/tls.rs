//! The server's side of TLS.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

use crate::{Reload, Watched};

/// The server's TLS settings. New connections get the certificate as its files now have it, and open ones are
/// left alone.
pub struct Tls(Mutex<Current>);

struct Current {
    watched: Watched,
    acceptor: TlsAcceptor,
}

impl Tls {
    /// Loads from `paths` the certificate chain, its key and, for mutual TLS, the authority that signs
    /// clients' certificates.
    pub fn load(paths: Vec<PathBuf>) -> Result<Arc<Self>> {
        let watched = Watched::new("certificate", paths);
        let acceptor = acceptor(watched.paths())?;
        Ok(Arc::new(Self(Mutex::new(Current { watched, acceptor }))))
    }

    /// Returns the acceptor for a new connection. Files that have just changed get time to settle, and if
    /// they go on changing, the old certificate serves.
    pub async fn acceptor(&self) -> TlsAcceptor {
        self.reload(Reload::WhenDue);
        if let Some(time) = self.settles_at() {
            tokio::time::sleep_until(time.into()).await;
            self.reload(Reload::WhenDue);
        }
        self.0.lock().acceptor.clone()
    }

    pub fn reload(&self, when: Reload) {
        let current = &mut *self.0.lock();
        current.watched.notice_change();
        if current.watched.is_due(when) {
            current.watched.reload(acceptor, |new| {
                current.acceptor = new;
                Ok(())
            });
        }
    }

    pub(crate) fn settles_at(&self) -> Option<std::time::Instant> {
        self.0.lock().watched.settles_at()
    }

    /// Returns why the latest certificate files failed to load, if they did.
    pub fn problem(&self) -> Option<String> {
        self.0.lock().watched.problem().cloned()
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found =
        CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    ensure!(!found.is_empty(), "{} holds no certificate in PEM; `telegpud cert` makes one", path.display());
    Ok(found)
}

fn acceptor(paths: &[PathBuf]) -> Result<TlsAcceptor> {
    let chain = certificates(&paths[0])?;
    let key_path = paths[1].display();
    let key = PrivateKeyDer::from_pem_slice(&read(&paths[1])?)
        .ok()
        .with_context(|| format!("{key_path} holds no private key in PEM without a password"))?;
    let provider = Arc::new(provider());
    let clients = match paths.get(2) {
        Some(authority) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(authority)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .with_context(|| format!("{} is no authority's certificate", authority.display()))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key);
    let mut config =
        config.with_context(|| format!("{key_path} is not the key of {}", paths[0].display()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

#[allow(deprecated, reason = "the other provider, aws-lc, needs more than a C compiler to build")]
pub fn provider() -> crypto::CryptoProvider {
    crypto::ring::default_provider()
}
