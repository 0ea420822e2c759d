//! Parses the users file, and makes and hashes tokens.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;
use std::path::Path;

use anyhow::{Result, bail};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use telegpu_runtime::settings::{TextFile, values};
use telegpu_runtime::users::Profile;
use toml::Spanned;

pub const VERSION: i64 = 1;

pub type Digest = [u8; 32];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    /// The version is required, so that a file which an editor has just emptied is an error and removes nobody.
    version: Spanned<i64>,
    #[serde(default)]
    users: BTreeMap<Spanned<String>, Entry>,
}

/// One user's entry in the users file. A quota that is absent is the server's default.
#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    #[serde(deserialize_with = "digest")]
    pub token_sha256: Digest,
    /// The id is written when the token is rotated, so that a running server knows that this is the same user.
    pub id: Option<String>,
    #[serde(default)]
    pub admin: bool,
    #[serde(default)]
    pub own_kernels: bool,
    #[serde(default, deserialize_with = "weight")]
    pub weight: Option<f64>,
    #[serde(default, deserialize_with = "size")]
    pub memory: Option<u64>,
    #[serde(default, deserialize_with = "size")]
    pub disk: Option<u64>,
    pub leases: Option<u64>,
    pub private_workers: Option<u64>,
    pub objects: Option<u64>,
    pub queued_commands: Option<NonZeroU64>,
    #[serde(default, deserialize_with = "size")]
    pub queued_bytes: Option<u64>,
}

impl Entry {
    pub(super) fn profile(&self) -> Profile {
        Profile {
            id: self.id(),
            admin: self.admin,
            own_kernels: self.own_kernels,
            weight: self.weight,
            memory: self.memory,
            disk: self.disk,
            leases: self.leases,
            private_workers: self.private_workers,
            objects: self.objects,
            queued_commands: self.queued_commands,
            queued_bytes: self.queued_bytes,
        }
    }

    /// Returns the id that tells this user from a later one of the same name. If the file has none, it is
    /// derived from the token's digest.
    pub fn id(&self) -> String {
        self.id.clone().unwrap_or_else(|| hex::encode(&self.token_sha256[..8]))
    }
}

pub fn new_token() -> String {
    format!("tgpu_{}", hex::encode(rand::random::<[u8; 32]>()))
}

/// Hashes a token. A token is 256 random bits, so a plain hash is as hard to undo as the token is to guess.
pub fn digest_of(token: &[u8]) -> Digest {
    std::array::from_fn({
        let digest = ring::digest::digest(&ring::digest::SHA256, token);
        move |at| digest.as_ref()[at]
    })
}

pub fn read(path: &Path) -> Result<BTreeMap<String, Entry>> {
    parse(&TextFile::read(path)?)
}

pub fn parse(file: &TextFile) -> Result<BTreeMap<String, Entry>> {
    if file.text.trim().is_empty() {
        bail!(
            "{} is empty, as after a write that was cut short. Restore it from a copy, or stop the server and delete it to start again with no users",
            file.path.display()
        );
    }
    let document: Document = file.parse()?;
    if *document.version.get_ref() != VERSION {
        bail!(file.blame(
            document.version.span(),
            format!("this release reads version {VERSION}; upgrade telegpud")
        ));
    }
    let mut owners = HashMap::new();
    for (name, entry) in &document.users {
        if let Err(problem) = values::user_name(name.get_ref()) {
            bail!(file.blame(name.span(), problem));
        }
        if let Some(other) = owners.insert(entry.token_sha256, name.get_ref()) {
            bail!(file.blame(
                name.span(),
                format!("{} has the same token as {other}; remove one, and add them again", name.get_ref())
            ));
        }
    }
    Ok(document.users.into_iter().map(|(name, entry)| (name.into_inner(), entry)).collect())
}

fn digest<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Digest, D::Error> {
    let mut digest = Digest::default();
    // The error never quotes the text, as it may be a token that was pasted in by mistake.
    let wrong = |_| D::Error::custom("token_sha256 must be 64 hex digits; `telegpud user add` writes it");
    hex::decode_to_slice(String::deserialize(deserializer)?, &mut digest).map_err(wrong).map(|()| digest)
}

/// Parses a value with the parser of the matching flag, whether the file has it as text or as a number.
fn like_a_flag<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    parse(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        .map(Some)
        .map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    like_a_flag(deserializer, values::size)
}

fn weight<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    like_a_flag(deserializer, values::weight)
}
