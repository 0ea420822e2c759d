//! Where a server with no users file keeps its owner's token. This is shared with the server, and is no public API.
//!
//! The server makes a new token at each start, and locks its file for as long as it runs. A file that is not
//! locked is left from a crash, and any account may have taken the port since.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

/// The `RuntimeDirectory` of the systemd unit. It is trusted, since only root can make a folder in `/run`.
const SERVICE_FOLDER: &str = "/run/telegpu";
const MAX_TOKEN_BYTES: u64 = 256;

/// The file of a token that was found.
#[derive(Debug)]
pub(crate) struct TokenFile(File);

impl TokenFile {
    /// Finds the token of the server that runs at exactly this address, if this account can read it.
    pub fn find(address: SocketAddr) -> Option<(String, Self)> {
        let mut folders = server_folders();
        // A job that cron or sudo starts lacks the variables of a login session.
        folders.extend(account_id().map(|id| PathBuf::from(format!("/run/user/{id}/telegpu"))));
        folders.push(SERVICE_FOLDER.into());
        folders.iter().find_map(|folder| {
            check_folder(folder).ok()?;
            let file = File::open(folder.join(file_name(address))).ok()?;
            let token = io::read_to_string((&file).take(MAX_TOKEN_BYTES)).ok()?;
            let file = Self(file);
            file.is_server_running().then_some((token, file))
        })
    }

    pub fn is_server_running(&self) -> bool {
        matches!(self.0.try_lock_shared(), Err(TryLockError::WouldBlock))
    }
}

/// Lists the folders for a token. A server takes the first that it can write to.
pub fn server_folders() -> Vec<PathBuf> {
    let first_path = |name| {
        let path = std::env::split_paths(&std::env::var_os(name)?).next()?;
        path.is_absolute().then_some(path)
    };
    let folders = [
        first_path("RUNTIME_DIRECTORY"),
        first_path("XDG_RUNTIME_DIR").map(|folder| folder.join("telegpu")),
        account_id().map(|id| PathBuf::from(format!("/tmp/telegpu-{id}"))),
    ];
    folders.into_iter().flatten().collect()
}

/// Returns the name of a token's file. It holds the host too, since another account may listen on the same
/// port of another loopback address.
pub fn file_name(address: SocketAddr) -> String {
    format!("{}-{}.token", address.ip().to_canonical(), address.port())
}

/// Fails if another account could put a file or a link there.
#[cfg(target_os = "linux")]
pub fn check_folder(folder: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let found = folder.symlink_metadata()?;
    let is_trusted = Some(found.uid()) == account_id() || folder == Path::new(SERVICE_FOLDER);
    if found.is_dir() && is_trusted && found.mode() & 0o022 == 0 {
        Ok(())
    } else {
        Err(io::Error::other("it is not a folder that only this account can write to"))
    }
}

#[cfg(not(target_os = "linux"))]
pub fn check_folder(_: &Path) -> io::Result<()> {
    Err(io::Error::other("the server runs only on Linux"))
}

#[cfg(target_os = "linux")]
fn account_id() -> Option<u32> {
    Some(rustix::process::geteuid().as_raw())
}

#[cfg(not(target_os = "linux"))]
fn account_id() -> Option<u32> {
    None
}
