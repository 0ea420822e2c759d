//! Finds out who a caller is, from the token that they show.

mod claim;
pub mod file;
mod user_table;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use telegpu_graph::{Reason, Result, refuse};
use telegpu_runtime::settings::Limits;
use telegpu_runtime::users::{MemoryBook, Profile, User};

use crate::Reload;
pub use claim::Claim;
use file::{Digest, digest_of};
use user_table::{Lookup, UserTable};

/// How often a call that waits for the users file to settle looks at it again.
const UNSETTLED_PAUSE: Duration = Duration::from_millis(10);

pub struct Users {
    /// The account for the server's own work, such as self-checks and served models' weights.
    pub server: User,
    accounts: Accounts,
}

enum Accounts {
    /// Without a users file, all callers share one account.
    Anyone {
        owner: User,
        /// Tells the owner from guests. If it is `None`, every caller acts as the owner.
        guard: Option<OwnerGuard>,
    },
    File(Box<Mutex<UserTable>>),
}

struct OwnerGuard {
    token_sha256: Digest,
    /// The identity of any caller who does not show the owner's token.
    guest: User,
}

impl Users {
    pub fn from_file(path: PathBuf, limits: Limits) -> anyhow::Result<Arc<Self>> {
        let book = MemoryBook::new()?;
        let server = User::new("server", &book)?;
        let table = UserTable::load(path, book, limits)?;
        Ok(Arc::new(Self { server, accounts: Accounts::File(Box::new(Mutex::new(table))) }))
    }

    /// Makes the users of a server with no users file. Anyone may compute, but if the owner has a token,
    /// acting as an admin and running kernels need it.
    ///
    /// `token` is that token's digest, with what a caller who lacks it is told.
    pub fn anyone(token: Option<(Digest, String)>, limits: Limits) -> anyhow::Result<Arc<Self>> {
        let book = MemoryBook::new()?;
        let server = User::new("server", &book)?;
        let owner = User::new("anonymous", &book)?;
        owner.apply(Profile { admin: true, own_kernels: true, ..Profile::default() }, &limits);
        let guard =
            token.map(|(token_sha256, remedy)| OwnerGuard { token_sha256, guest: owner.as_guest(remedy) });
        Ok(Arc::new(Self { server, accounts: Accounts::Anyone { owner, guard } }))
    }

    pub fn has_file(&self) -> bool {
        matches!(self.accounts, Accounts::File(_))
    }

    /// Finds the user for a call's `authorization` header. It waits while the caller's entry in the users
    /// file may be changing.
    pub async fn authenticate(&self, header: Option<&[u8]>) -> Result<User> {
        let digest = header.and_then(bearer_token).map(digest_of);
        let table = match &self.accounts {
            Accounts::File(table) => table,
            Accounts::Anyone { owner, guard: None } => return Ok(owner.clone()),
            Accounts::Anyone { owner, guard: Some(guard) } => {
                let is_owner = digest.is_some_and(|digest| digest.ct_eq(&guard.token_sha256).into());
                return Ok(if is_owner { owner.clone() } else { guard.guest.clone() });
            }
        };
        let Some(digest) = digest else {
            refuse!(
                Unauthenticated,
                "this server wants a token, as the header `authorization: Bearer TOKEN`. Give it to an SDK as its API key. For telegpu's own clients, run the `telegpu login` line from its admin, or set TELEGPU_SERVER and TELEGPU_TOKEN"
            );
        };
        loop {
            let lookup = table.lock().look_up(&digest);
            match lookup {
                Lookup::Found(user) => return Ok(user),
                Lookup::Unsettled => tokio::time::sleep(UNSETTLED_PAUSE).await,
                Lookup::Unknown => refuse!(
                    Unauthenticated,
                    "this server does not know that token: it is mistyped, or was revoked. Ask its admin for a new one"
                ),
            }
        }
    }

    pub fn all(&self) -> Vec<User> {
        match &self.accounts {
            Accounts::Anyone { owner, .. } => vec![owner.clone()],
            Accounts::File(table) => table.lock().users(),
        }
    }

    /// Reloads the users file, and ends the calls and leases of any user who was removed.
    pub fn reload(&self, when: Reload) {
        if let Accounts::File(table) = &self.accounts {
            table.lock().reload(when);
        }
    }

    pub(crate) fn settles_at(&self) -> Option<std::time::Instant> {
        match &self.accounts {
            Accounts::Anyone { .. } => None,
            Accounts::File(table) => table.lock().settles_at(),
        }
    }

    /// Returns why the latest users file failed to load, if it did.
    pub fn problem(&self) -> Option<String> {
        match &self.accounts {
            Accounts::Anyone { .. } => None,
            Accounts::File(table) => table.lock().problem(),
        }
    }
}

fn bearer_token(header: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = header.split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

/// Returns the user whom the middleware has found for this call.
pub fn user_of<T>(request: &tonic::Request<T>) -> Result<User> {
    request.extensions().get().cloned().ok_or_else(|| Reason::Internal.error("the request has no user"))
}
