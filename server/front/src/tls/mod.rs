//! The server's side of TLS.

mod client_verifier;
mod provider;
mod x509;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;

pub use provider::provider;
pub use x509::Certificate;

use crate::{Reload, Watched};
use client_verifier::ClientVerifier;

/// The server's TLS settings. New connections get the certificate as its files now have it, and open ones are
/// left alone.
pub struct Tls(Mutex<Current>);

struct Current {
    watched: Watched,
    loaded: Loaded,
}

struct Loaded {
    acceptor: TlsAcceptor,
    expiry: SystemTime,
}

impl Tls {
    /// Loads from `paths` the certificate chain, its key and, for mutual TLS, the authority that signs
    /// clients' certificates.
    pub fn load(paths: Vec<PathBuf>) -> Result<Arc<Self>> {
        let watched = Watched::new("certificate", paths);
        let loaded = load(watched.paths())?;
        Ok(Arc::new(Self(Mutex::new(Current { watched, loaded }))))
    }

    /// Returns the acceptor for a new connection. Files that have just changed get time to settle, and if
    /// they go on changing, the old certificate serves.
    pub async fn acceptor(&self) -> TlsAcceptor {
        self.reload(Reload::WhenDue);
        if let Some(time) = self.settles_at() {
            tokio::time::sleep_until(time.into()).await;
            self.reload(Reload::WhenDue);
        }
        self.0.lock().loaded.acceptor.clone()
    }

    /// Returns when the certificate that is in use expires.
    pub fn expiry(&self) -> SystemTime {
        self.0.lock().loaded.expiry
    }

    pub fn reload(&self, when: Reload) {
        let current = &mut *self.0.lock();
        current.watched.notice_change();
        if current.watched.is_due(when) {
            current.watched.reload(load, |new| {
                current.loaded = new;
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

/// Returns when a chain expires, and fails if clients would refuse it today. Only the first certificate and its
/// issuer count, since a client may know another way to its root than the rest of the chain.
fn check_dates(chain: &[CertificateDer], path: &Path) -> Result<SystemTime> {
    let path = path.display();
    let validity = |der: &CertificateDer| Certificate::parse(der)?.validity();
    let own =
        validity(&chain[0]).with_context(|| format!("{path} is damaged; `telegpud cert` makes a new one"))?;
    let issuer = chain.get(1).and_then(|der| validity(der).ok()).unwrap_or(own.clone());
    let start = *own.start().max(issuer.start());
    let expiry = *own.end().min(issuer.end());
    let now = SystemTime::now();
    let date = |time: SystemTime| humantime::format_rfc3339_seconds(time.clamp(UNIX_EPOCH, start.max(now)));
    ensure!(now <= expiry, "{path} expired at {}; renew it, as `telegpud cert` does", date(expiry));
    ensure!(start <= now, "{path} is not valid until {}; wait, or check this machine's clock", date(start));
    Ok(expiry)
}

fn load(paths: &[PathBuf]) -> Result<Loaded> {
    let chain = certificates(&paths[0])?;
    let expiry = check_dates(&chain, &paths[0])?;
    let key_path = paths[1].display();
    let key = PrivateKeyDer::from_pem_slice(&read(&paths[1])?)
        .ok()
        .with_context(|| format!("{key_path} holds no private key in PEM without a password"))?;
    let provider = Arc::new(provider());
    let clients = match paths.get(2) {
        Some(authority) => ClientVerifier::trusting(certificates(authority)?, provider.clone())
            .with_context(|| format!("{} is no authority's certificate", authority.display()))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key);
    let mut config =
        config.with_context(|| format!("{key_path} is not the key of {}", paths[0].display()))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Loaded { acceptor: Arc::new(config).into(), expiry })
}
