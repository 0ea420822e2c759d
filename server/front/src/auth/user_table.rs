//! The users of a users file, kept in step with it.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use subtle::ConstantTimeEq;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::users::{MemoryBook, User};

use super::claim::Claim;
use super::file;
use super::file::{Digest, Entry};
use crate::{Reload, Watched};

pub struct UserTable {
    watched: Watched,
    listed: Listed,
    /// The file as it stood when a change was last noticed. It may be half written, so it admits nobody.
    draft: BTreeMap<String, Entry>,
    _claim: Option<Claim>,
}

struct Listed {
    users: Vec<(Entry, User)>,
    book: Arc<MemoryBook>,
    limits: Limits,
}

pub enum Lookup {
    Found(User),
    Unknown,
    /// The file is changing in a way that may concern this token.
    Unsettled,
}

impl UserTable {
    pub fn load(path: PathBuf, book: Arc<MemoryBook>, limits: Limits) -> Result<Self> {
        let watched = Watched::new("users", vec![path.clone()]);
        let mut listed = Listed { users: Vec::new(), book, limits };
        listed.adopt(file::read(&path)?)?;
        Ok(Self { watched, listed, draft: BTreeMap::new(), _claim: Claim::of(&path) })
    }

    pub fn users(&self) -> Vec<User> {
        self.listed.users.iter().map(|(_, user)| user.clone()).collect()
    }

    pub fn settles_at(&self) -> Option<std::time::Instant> {
        self.watched.settles_at()
    }

    pub fn problem(&self) -> Option<String> {
        self.watched.problem().cloned()
    }

    pub fn look_up(&mut self, digest: &Digest) -> Lookup {
        self.reload(Reload::WhenDue);
        // Every user's digest is compared in full, so that the time taken reveals nothing about a token.
        let matches = self.listed.users.iter().filter(|(entry, _)| entry.token_sha256.ct_eq(digest).into());
        let found = matches.fold(None, |_, listed| Some(listed));
        let is_settled = self.watched.settles_at().is_none();
        let is_untouched = |entry, user: &User| {
            self.watched.problem().is_none() && self.draft.get(&user.name) == Some(entry)
        };
        match found {
            Some((entry, user)) if is_settled || is_untouched(entry, user) => Lookup::Found(user.clone()),
            None if is_settled => Lookup::Unknown,
            _ => Lookup::Unsettled,
        }
    }

    pub fn reload(&mut self, when: Reload) {
        if self.watched.notice_change() {
            self.draft = file::read(&self.watched.paths()[0]).unwrap_or_default();
        }
        if self.watched.is_due(when) {
            self.draft.clear();
            self.watched.reload(|paths| file::read(&paths[0]), |entries| self.listed.adopt(entries));
        }
    }
}

impl Listed {
    /// Replaces the users with those of a reloaded file. If it fails, nothing changes.
    fn adopt(&mut self, entries: BTreeMap<String, Entry>) -> Result<()> {
        let mut former: HashMap<_, _> =
            self.users.iter().map(|(entry, user)| ((user.name.clone(), entry.id()), (entry, user))).collect();
        let mut adopted = Vec::new();
        let mut rotated = Vec::new();
        for (name, entry) in entries {
            let user = match former.remove(&(name.clone(), entry.id())) {
                None => User::new(&name, &self.book)?,
                Some((old, user)) if old.token_sha256 == entry.token_sha256 => user.clone(),
                Some((_, user)) => {
                    rotated.push(user);
                    user.with_new_token()
                }
            };
            adopted.push((entry, user));
        }
        for (entry, user) in &adopted {
            user.apply(entry.profile(), &self.limits);
        }
        for user in rotated {
            tracing::info!(user = user.name, "a user's token was replaced");
            user.revoked.cancel();
        }
        for (_, user) in former.into_values() {
            tracing::info!(user = user.name, "a user was removed");
            user.removed.cancel();
        }
        self.users = adopted;
        Ok(())
    }
}
