//! Who may use the server, and how much of it.

mod account;
mod allowance;
pub mod command;
mod file;
mod memory;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use subtle::ConstantTimeEq;
use telegpu_graph::{Result, refuse};

pub use account::User;
pub use allowance::{Allowance, Share};
pub use memory::{MemoryBook, Row};

use crate::config::{Limits, Watched};
use file::{Digest, Entry, digest_of};

pub struct Users {
    /// For the server's own work.
    pub server: User,
    limits: Limits,
    source: Source,
}

enum Source {
    /// Without a users file, every caller is this one.
    Anyone(User),
    File(Mutex<Watched>, RwLock<Roster>),
}

#[derive(Default)]
struct Roster {
    present: Vec<(Digest, User)>,
    /// Gone from the file, and whether that was so at the last look already. A file that is being
    /// rewritten in place must cost nobody their leases.
    leaving: HashMap<(Digest, String), (User, bool)>,
}

impl Users {
    pub fn load(path: Option<PathBuf>, limits: Limits) -> anyhow::Result<Arc<Self>> {
        let book = MemoryBook::new()?;
        let server = User::new("server", &book)?;
        let source = match &path {
            Some(path) => Source::File(Mutex::new(Watched::new([path.clone()])), RwLock::default()),
            None => {
                let anyone = User::new("anonymous", &book)?;
                anyone.apply(Entry { admin: true, own_kernels: true, ..Entry::default() }, &limits);
                Source::Anyone(anyone)
            }
        };
        let users = Self { server, limits, source };
        if let (Source::File(_, roster), Some(path)) = (&users.source, path) {
            users.adopt(&mut roster.write(), &path)?;
        }
        Ok(Arc::new(users))
    }

    /// `header` is the call's `authorization`.
    pub fn authenticate(&self, header: Option<&[u8]>) -> Result<User> {
        let roster = match &self.source {
            Source::Anyone(user) => return Ok(user.clone()),
            Source::File(_, roster) => roster,
        };
        let bearer = header.and_then(|header| header.split_at_checked("Bearer ".len()));
        let Some((_, token)) = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")) else {
            refuse!(
                Unauthenticated,
                "this server wants a token, as the header `authorization: Bearer TOKEN`. Run the `telegpu login` line from its admin, or set TELEGPU_TOKEN"
            );
        };
        self.reload_if_changed();
        let (digest, roster) = (digest_of(token.trim_ascii()), roster.read());
        // Every user is compared, in full, whichever one matches.
        let matches = roster.present.iter().filter(|(known, _)| known.ct_eq(&digest).into());
        match matches.fold(None, |_, (_, user)| Some(user)) {
            Some(user) => Ok(user.clone()),
            None => refuse!(
                Unauthenticated,
                "this server does not know that token: it is mistyped, or was revoked. Ask its admin for a new one"
            ),
        }
    }

    pub fn all(&self) -> Vec<User> {
        match &self.source {
            Source::Anyone(user) => vec![user.clone()],
            Source::File(_, roster) => roster.read().present.iter().map(|(_, user)| user.clone()).collect(),
        }
    }

    /// Call it at a steady pace. It ends all that a removed user has open.
    pub fn refresh(&self) {
        self.reload_if_changed();
        let Source::File(_, roster) = &self.source else { return };
        let is_gone = |_: &_, (_, was_gone): &mut (User, bool)| std::mem::replace(was_gone, true);
        for (_, (user, _)) in Vec::from_iter(roster.write().leaving.extract_if(is_gone)) {
            tracing::info!(user = user.name, "a user was removed");
            user.removed.cancel();
        }
    }

    /// Why the file as it is now was not taken.
    pub fn problem(&self) -> Option<String> {
        if let Source::File(watched, _) = &self.source { watched.lock().problem.clone() } else { None }
    }

    fn reload_if_changed(&self) {
        if let Source::File(watched, roster) = &self.source {
            watched.lock().reload_if_changed("users", |paths| self.adopt(&mut roster.write(), &paths[0]));
        }
    }

    fn adopt(&self, roster: &mut Roster, path: &std::path::Path) -> anyhow::Result<()> {
        let present =
            roster.present.iter().map(|(digest, user)| ((*digest, user.name.clone()), (user.clone(), false)));
        let mut known: HashMap<_, _> = present.chain(roster.leaving.clone()).collect();
        let mut adopted = Vec::new();
        for (name, entry) in file::read(path)? {
            let old = known.remove(&(entry.token_sha256, name.clone()));
            adopted.push((
                old.map_or_else(|| User::new(&name, &self.server.book), |(user, _)| Ok(user))?,
                entry,
            ));
        }
        adopted.iter().for_each(|(user, entry)| user.apply(entry.clone(), &self.limits));
        *roster = Roster {
            present: adopted.into_iter().map(|(user, entry)| (entry.token_sha256, user)).collect(),
            leaving: known,
        };
        Ok(())
    }
}
