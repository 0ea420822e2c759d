//! Chooses the cryptography for TLS.
//!
//! This crate turns on neither of rustls's own providers. rustls picks a default only while exactly one is on, so
//! either would make a program that uses the other panic.

use std::sync::Arc;

use telegpu_graph::{Reason, Result};
use tokio_rustls::rustls::crypto::CryptoProvider;

/// Takes the provider that the program has installed, or else Graviola's.
pub fn find() -> Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().or_else(|| graviola().map(Arc::new)).ok_or_else(|| {
        Reason::Unsupported.error(
            "this processor lacks the instructions that the built-in cryptography needs; \
             install a provider of rustls first, with CryptoProvider::install_default",
        )
    })
}

#[cfg(target_arch = "x86_64")]
fn graviola() -> Option<CryptoProvider> {
    use std::arch::is_x86_feature_detected as has;
    let is_supported =
        has!("adx") && has!("aes") && has!("avx2") && has!("bmi1") && has!("bmi2") && has!("pclmulqdq");
    is_supported.then(rustls_graviola::default_provider)
}

#[cfg(target_arch = "aarch64")]
fn graviola() -> Option<CryptoProvider> {
    use std::arch::is_aarch64_feature_detected as has;
    (has!("aes") && has!("neon") && has!("pmull") && has!("sha2")).then(rustls_graviola::default_provider)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn graviola() -> Option<CryptoProvider> {
    None
}
