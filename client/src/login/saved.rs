//! Reads and writes `login.json`, which holds one login for each server.

use std::fs;
use std::path::PathBuf;

use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};
use telegpu_graph::{Reason, Result, refuse};

use crate::address::names_server;
use crate::credentials::Credentials;

const VERSION: u32 = 2;

/// A server with its credentials, which are never shown to any other server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Login {
    pub server: String,
    #[serde(flatten)]
    pub credentials: Credentials,
}

/// The logins that `telegpu login` has saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SavedLogins {
    /// The saved logins, with the latest first.
    logins: Vec<Login>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

/// Stands in for the file's contents and reads none of them, so that its version can be read alone.
#[derive(Deserialize)]
struct AnyContents {}

impl SavedLogins {
    /// Returns the place of the file in the user's folder for settings, or `None` if the user has no home folder.
    pub fn path() -> Option<PathBuf> {
        Some(etcetera::choose_base_strategy().ok()?.config_dir().join("telegpu").join("login.json"))
    }

    pub fn load() -> Result<Self> {
        let Some(path) = Self::path().filter(|path| path.exists()) else { return Ok(Self::default()) };
        let unreadable = |why: String| {
            Reason::InvalidRequest.error(format!(
                "cannot read the logins in {}: {why}. Repair the file, or forget them with `telegpu logout --all`",
                path.display()
            ))
        };
        // The parser's own message is left out, since it could repeat a token.
        let damaged =
            |error: serde_json::Error| unreadable(format!("it is damaged at line {}", error.line()));
        let bytes = fs::read(&path).map_err(|error| unreadable(error.to_string()))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(unreadable("it is not text".to_owned()));
        }
        match serde_json::from_str::<Versioned<AnyContents>>(&text).map_err(damaged)?.version {
            1 => Ok(Self { logins: vec![serde_json::from_str(&text).map_err(damaged)?] }),
            VERSION => serde_json::from_str(&text).map_err(damaged),
            _ => refuse!(InvalidRequest, "{} is from a newer telegpu; upgrade", path.display()),
        }
    }

    /// Returns the login that is used when no server is named.
    pub fn latest(&self) -> Option<&Login> {
        self.logins.first()
    }

    pub fn get(&self, address: &str) -> Option<&Login> {
        self.logins.iter().find(|login| names_server(address, &login.server))
    }

    /// Saves a login as the latest, in place of any other for the same server.
    pub fn insert(&mut self, login: Login) {
        self.remove(&login.server);
        self.logins.insert(0, login);
    }

    /// Forgets a server's login, and says whether there was one.
    pub fn remove(&mut self, address: &str) -> bool {
        self.logins.extract_if(.., |login| names_server(address, &login.server)).count() > 0
    }

    /// Returns the text that [`load`](Self::load) reads.
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&Versioned { version: VERSION, contents: self })
    }
}
