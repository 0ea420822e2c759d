//! The token that tells the owner of a server with no users file from the machine's other accounts.

use std::fs::DirBuilder;
use std::io;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use telegpu_client::owner_token;
use telegpu_front::auth::file::{Digest, digest_of, new_token};
use telegpu_graph::printable;
use tempfile::NamedTempFile;

/// The owner's token, which is new for each start. Its file is locked while the server runs, and is removed on drop.
pub struct OwnerToken {
    digest: Digest,
    /// The token's file, or the reasons why it could not be written to any folder.
    file: Result<TokenFile, String>,
}

struct TokenFile {
    path: PathBuf,
    _lock: std::fs::File,
}

impl OwnerToken {
    /// Makes a token, and writes its file. `address` must be bound already, so that no other running server
    /// has a file of the same name.
    pub fn create(address: SocketAddr) -> Self {
        let token = new_token();
        let mut problems = Vec::new();
        let file = owner_token::server_folders().iter().find_map(|folder| {
            let written = TokenFile::write(folder, address, &token);
            written.map_err(|error| problems.push(format!("{}: {error}", folder.display()))).ok()
        });
        let file = file.ok_or_else(|| problems.join("; "));
        match &file {
            Ok(file) => tracing::info!("the owner's token is in {}", printable(&file.path.to_string_lossy())),
            Err(problems) => tracing::warn!(
                "nobody may act as an admin or run kernels, as the owner's token cannot be written: {}",
                printable(problems)
            ),
        }
        Self { digest: digest_of(token.as_bytes()), file }
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Returns what a caller who lacks the token is told.
    pub fn remedy(&self) -> String {
        match &self.file {
            Ok(file) => format!(
                "That takes the token in {} on its machine. telegpu's clients find it when they run under the server's \
                 account with no other token; else put it in TELEGPU_TOKEN, or send it as `authorization: Bearer TOKEN`",
                file.path.display()
            ),
            Err(problems) => format!(
                "That takes a token, which the server could not write ({problems}). Restart it with XDG_RUNTIME_DIR \
                 set to a folder of its own, or with --users"
            ),
        }
    }
}

impl TokenFile {
    fn write(folder: &Path, address: SocketAddr, token: &str) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => owner_token::check_folder(folder)?,
        }
        // A temporary file is created with the mode 0600, so no other account can ever read the token.
        let mut file = NamedTempFile::new_in(folder)?;
        file.as_file().lock()?;
        writeln!(file, "{token}")?;
        let path = folder.join(owner_token::file_name(address));
        Ok(Self { _lock: file.persist(&path)?, path })
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
