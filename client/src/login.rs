//! A saved server, with what it takes to be let in.

use std::io::Write;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use telegpu_graph::{Quoted, Reason, Result, refuse};

use crate::Credentials;
use crate::connection::parse_address;

const VERSION: u32 = 1;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// What `telegpu login` saves. Its credentials are only ever shown to its own server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Login {
    version: u32,
    pub server: String,
    #[serde(flatten)]
    pub credentials: Credentials,
}

impl Login {
    pub fn new(server: impl Into<String>, credentials: Credentials) -> Self {
        Self { version: VERSION, server: server.into(), credentials }
    }

    /// `telegpu/login.json` in the user's folder for settings.
    pub fn path() -> Option<PathBuf> {
        let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let settings = folder("XDG_CONFIG_HOME")
            .or(folder("APPDATA"))
            .or_else(|| Some(std::env::home_dir()?.join(".config")));
        Some(settings?.join("telegpu").join("login.json"))
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(path) = Self::path().filter(|path| path.exists()) else { return Ok(None) };
        // The parser's own words could repeat the token.
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice::<Self>(&bytes)
                .map_err(|error| format!("it is damaged at line {}", error.line()))
        };
        match std::fs::read(&path).map_err(|error| error.to_string()).and_then(parse) {
            Ok(login) if login.version == VERSION => Ok(Some(login)),
            Ok(_) => refuse!(
                InvalidRequest,
                "{} is from a newer telegpu; upgrade, or log in again",
                path.display()
            ),
            Err(why) => refuse!(
                InvalidRequest,
                "cannot read the login {}: {why}. Log in again, or run `telegpu logout`",
                path.display()
            ),
        }
    }

    /// Only its owner can read the file, and it appears whole or not at all.
    pub fn save(&self) -> std::io::Result<PathBuf> {
        let path = Self::path()
            .ok_or_else(|| std::io::Error::other("there is no home folder; set XDG_CONFIG_HOME"))?;
        std::fs::create_dir_all(path.with_file_name(""))?;
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
        file.persist(&path)?;
        Ok(path)
    }

    /// `TELEGPU_SERVER`, else the saved server, else this machine's default port.
    pub fn default_server() -> Result<String> {
        match variable("TELEGPU_SERVER") {
            Some(server) => Ok(server),
            None => Ok(Self::load()?.map_or("127.0.0.1:7171".to_owned(), |login| login.server)),
        }
    }

    /// The address in full, with the credentials for it: those of the environment, over those that were saved for it.
    /// A bare address takes the scheme that it was saved with.
    pub fn find(address: &str) -> Result<Self> {
        let given = parse_address(address)?;
        let is_it = |login: &Self| {
            let saved = parse_address(&login.server).unwrap_or_default();
            saved.authority() == given.authority()
                && (saved.scheme() == given.scheme() || !address.contains("://"))
        };
        let login = Self::load()?.filter(is_it).unwrap_or_else(|| Self::new(address, Credentials::default()));
        Ok(Self { credentials: Credentials::of_environment()?.or(login.credentials), ..login })
    }

    /// The command to hand a user. It carries the authority's certificate, in PEM, as one word.
    pub fn line(server: &str, token: &str, authority: Option<&str>) -> Result<String> {
        if !server.chars().all(|letter| letter.is_ascii_alphanumeric() || "[]:/._-".contains(letter)) {
            refuse!(InvalidRequest, "{} is not a server's address; write HOST:PORT", Quoted(server));
        }
        parse_address(server)?;
        let scheme = if authority.is_some() && !server.contains("://") { "https://" } else { "" };
        let quote = if server.contains('[') { "'" } else { "" };
        let word = authority
            .and_then(|pem| pem.split_once(BEGIN)?.1.split_once(END))
            .map(|(body, _)| String::from_iter(body.split_whitespace()));
        Ok(format!(
            "telegpu login {quote}{scheme}{server}{quote} --token {token}{}",
            word.map_or(String::new(), |word| format!(" --ca {word}"))
        ))
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !value.trim().is_empty())
}

/// A certificate in PEM, from a file or from the word in a login line.
pub fn read_certificate(place: &Path) -> Result<String> {
    let word = place.to_str().filter(|word| word.starts_with("MI") && word.len() > 100);
    if let Some(word) = word.filter(|_| !place.exists()) {
        // DER begins with its own length, which shows a word that was cut short.
        let is_whole = |der: Vec<u8>| der.len() == 4 + usize::from(u16::from_be_bytes([der[2], der[3]]));
        if !BASE64_STANDARD.decode(word).is_ok_and(is_whole) {
            refuse!(
                InvalidRequest,
                "the certificate after --ca is cut short; copy the whole line, as one line"
            );
        }
        return Ok(format!("{BEGIN}\n{word}\n{END}\n"));
    }
    let text = std::fs::read(place).map_err(|error| {
        Reason::InvalidRequest.error(format!("cannot read the certificate {}: {error}", place.display()))
    })?;
    match telegpu_graph::decode_text(&text).filter(|text| text.contains(BEGIN)) {
        Some(pem) => Ok(pem),
        None => refuse!(
            InvalidRequest,
            "{} holds no certificate in PEM; ask the server's admin for it",
            place.display()
        ),
    }
}
