//! The cryptography that the server uses.

use tokio_rustls::rustls::crypto;

#[allow(deprecated, reason = "the other provider, aws-lc, needs more than a C compiler to build")]
pub fn provider() -> crypto::CryptoProvider {
    crypto::ring::default_provider()
}
