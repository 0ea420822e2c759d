//! Lets `telegpud user add` see that a running server reads a users file, even while that file is missing.
//!
//! The claim is a socket in the abstract namespace, which needs no writable folder and ends with its process.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use super::file::digest_of;

pub struct Claim {
    _socket: UnixDatagram,
}

impl Claim {
    /// Returns `None` if another server has claimed the file already.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let socket = UnixDatagram::bind_addr(&address(path).ok()?).ok()?;
        Some(Self { _socket: socket })
    }

    pub fn exists(path: &Path) -> io::Result<bool> {
        Ok(UnixDatagram::unbound()?.connect_addr(&address(path)?).is_ok())
    }
}

/// Only the folder is resolved, since the file need not exist.
fn address(path: &Path) -> io::Result<SocketAddr> {
    let path = std::path::absolute(path)?;
    let resolved = path.with_file_name("").canonicalize()?.join(path.file_name().unwrap_or_default());
    let digest = digest_of(resolved.as_os_str().as_bytes());
    SocketAddr::from_abstract_name(format!("telegpu-users-{}", hex::encode(digest)))
}
