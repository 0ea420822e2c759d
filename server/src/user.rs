//! `telegpud user` edits and lists the users file.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgGroup, Args, Subcommand};
use telegpu_front::auth::file::{Entry, digest_of, new_token};
use telegpu_front::auth::{Claim, file};
use telegpu_graph::{Size, say};
use telegpu_reports::login_line;
use telegpu_runtime::settings::{TextFile, values};
use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use crate::config::{Readers, lock_folder, write_whole};

/// The value of `--memory` or `--disk` that removes a user's own quota, so that the server's default applies.
const DEFAULT: &str = "default";

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, and print their new token on stdout. A running server takes it at once
    #[command(after_help = "Examples:\n  telegpud user add student --users users.toml --memory 8GiB")]
    Add(Add),
    /// Change only the settings that are given. The user keeps their token and leases
    #[command(after_help = "Examples:\n  telegpud user set student --users users.toml --memory 16GiB")]
    Set(Set),
    /// Replace a user's token, and print the new one on stdout. The user keeps their settings and leases
    #[command(after_help = "Examples:\n  telegpud user rotate student --users users.toml")]
    Rotate {
        name: String,
        #[command(flatten)]
        file: UsersFile,
    },
    /// Remove a user. A running server ends their leases and calls
    #[command(after_help = "Examples:\n  telegpud user remove student --users users.toml")]
    Remove {
        name: String,
        #[command(flatten)]
        file: UsersFile,
    },
    /// List the users, with their roles and quotas
    #[command(after_help = "Examples:\n  telegpud user list --users users.toml")]
    List(UsersFile),
}

#[derive(Args)]
pub struct UsersFile {
    /// The users file
    #[arg(long = "users", env = "TELEGPU_USERS", value_name = "FILE")]
    path: PathBuf,
}

#[derive(Args)]
struct Settings {
    /// Their device memory, over all devices, or `default` for the server's --max-user-memory
    #[arg(long, value_name = "SIZE", value_parser = quota)]
    memory: Option<String>,
    /// Their tensors in the state folder, or `default` for the server's --max-user-disk
    #[arg(long, value_name = "SIZE", value_parser = quota)]
    disk: Option<String>,
    /// Their share of a busy device's time, beside users of weight 1
    #[arg(long, value_name = "N", value_parser = values::weight)]
    weight: Option<f64>,
    /// They see every lease, may end any, and may load and unload models
    #[arg(long)]
    admin: bool,
    /// They may run their own kernels, whose time is not shared out fairly
    #[arg(long)]
    own_kernels: bool,
}

#[derive(Args)]
pub struct Add {
    #[arg(value_parser = values::user_name)]
    name: String,
    #[command(flatten)]
    file: UsersFile,
    #[command(flatten)]
    settings: Settings,
    /// The address by which they reach the server, for the line to hand them
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
    /// The certificate that they are to trust, for the same line [default: ca.pem beside the users file, if it exists]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("changes").required(true).multiple(true)
    .args(["memory", "disk", "weight", "admin", "own_kernels", "no_admin", "no_own_kernels"]))]
pub struct Set {
    name: String,
    #[command(flatten)]
    file: UsersFile,
    #[command(flatten)]
    settings: Settings,
    /// Take away what --admin gives
    #[arg(long, conflicts_with = "admin")]
    no_admin: bool,
    /// Take away what --own-kernels gives
    #[arg(long, conflicts_with = "own_kernels")]
    no_own_kernels: bool,
}

fn quota(text: &str) -> Result<String, String> {
    if text != DEFAULT {
        values::size(text)?;
    }
    Ok(text.to_owned())
}

impl Settings {
    fn write_to(&self, user: &mut dyn TableLike) {
        for (role, is_given) in [("admin", self.admin), ("own_kernels", self.own_kernels)] {
            if is_given {
                put(user, role, true);
            }
        }
        if let Some(weight) = self.weight {
            put(user, "weight", weight);
        }
        for (key, quota) in [("memory", &self.memory), ("disk", &self.disk)] {
            match quota.as_deref() {
                Some(DEFAULT) => drop(user.remove(key)),
                Some(size) => put(user, key, size),
                None => {}
            }
        }
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(arguments) => add(arguments),
        Command::Set(arguments) => set(arguments),
        Command::Rotate { name, file } => rotate(&name, &file.path),
        Command::Remove { name, file } => edit(&file.path, false, |users, _| {
            users.remove(&name).map(drop).ok_or_else(|| no_such_user(&name))
        }),
        Command::List(file) => list(&file.path),
    }
}

fn add(arguments: Add) -> Result<()> {
    let Add { name, file, .. } = &arguments;
    let authority =
        arguments.ca.clone().or(Some(file.path.with_file_name("ca.pem")).filter(|path| path.exists()));
    let authority = authority.map(|path| telegpu_client::login::read_certificate(&path)).transpose()?;
    let line = login_line(arguments.server.as_deref().unwrap_or("HOST:7171"), authority.as_deref())?;

    let token = new_token();
    let mut user = Table::new();
    put_token(&mut user, &token);
    arguments.settings.write_to(&mut user);
    edit(&file.path, true, |users, _| {
        ensure!(
            !users.contains_key(name),
            "there is a user {name} already. `telegpud user rotate` gives them a new token, and `telegpud user set` changes their settings"
        );
        users.insert(name, Item::Table(user));
        Ok(())
    })?;
    print_token(name, &token)?;
    let blank = if arguments.server.is_none() { ", with the server's name for HOST" } else { "" };
    say(format_args!(
        "Added {name}. The token is not stored, and cannot be shown again. Hand it to them with this line, which asks for it{blank}:\n\n{line}"
    ));
    Ok(())
}

fn set(arguments: Set) -> Result<()> {
    edit(&arguments.file.path, false, |users, _| {
        let user = table_of(users, &arguments.name)?;
        arguments.settings.write_to(user);
        for (role, is_taken) in [("admin", arguments.no_admin), ("own_kernels", arguments.no_own_kernels)] {
            if is_taken {
                put(user, role, false);
            }
        }
        Ok(())
    })
}

fn rotate(name: &str, path: &Path) -> Result<()> {
    let token = new_token();
    edit(path, false, |users, entries| {
        let user = table_of(users, name)?;
        put(user, "id", entries[name].id());
        put_token(user, &token);
        Ok(())
    })?;
    print_token(name, &token)?;
    say(format_args!(
        "The old token of {name} is revoked. The new one cannot be shown again, and they save it with `telegpu login --ask-token`."
    ));
    Ok(())
}

fn print_token(name: &str, token: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{token}").with_context(|| {
        format!("the token could not be printed; `telegpud user rotate {name}` makes another")
    })
}

fn no_such_user(name: &str) -> anyhow::Error {
    anyhow!("there is no user {name:?}; `telegpud user list` shows who there is")
}

fn table_of<'a>(users: &'a mut dyn TableLike, name: &str) -> Result<&'a mut dyn TableLike> {
    users.get_mut(name).and_then(Item::as_table_like_mut).ok_or_else(|| no_such_user(name))
}

fn put_token(user: &mut dyn TableLike, token: &str) {
    put(user, "token_sha256", hex::encode(digest_of(token.as_bytes())));
}

/// Sets a key in a user's table, and keeps the comments around a value that it replaces.
fn put(user: &mut dyn TableLike, key: &str, value: impl Into<Value>) {
    let mut value = value.into();
    match user.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => drop(user.insert(key, Item::Value(value))),
    }
}

/// Edits the users file under a lock, and keeps the admin's comments. `change` gets the table of users, and
/// the entries that it holds.
fn edit(
    path: &Path,
    may_create: bool,
    change: impl FnOnce(&mut dyn TableLike, &BTreeMap<String, Entry>) -> Result<()>,
) -> Result<()> {
    let real = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let _lock = lock_folder(&real.with_file_name(""))?;
    // Only a missing file counts as new. An empty file or a dangling link may stand for users that a running
    // server still has.
    let is_new =
        may_create && real.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    ensure!(
        !(is_new && Claim::exists(path)?),
        "{} is missing, and a running server still has its users, whom a new file would remove. Put the file back, or stop the server to start again with no users",
        path.display()
    );
    let old = if is_new {
        TextFile { path: path.to_owned(), text: format!("version = {}\n", file::VERSION) }
    } else {
        TextFile::read(path)?
    };
    let entries = file::parse(&old)?;
    let mut document: DocumentMut = old.text.parse()?;
    let mut headless = Table::new();
    headless.set_implicit(true);
    let Some(users) = document.entry("users").or_insert(Item::Table(headless)).as_table_like_mut() else {
        bail!("`users` is not a table")
    };
    change(users, &entries)?;
    write_whole(&real, document.to_string().as_bytes(), Readers::AsBefore)?;
    if is_new {
        say(format_args!("Created {}.", path.display()));
    }
    Ok(())
}

fn list(path: &Path) -> Result<()> {
    let users = file::read(path)?;
    let width = users.keys().map(|name| name.chars().count()).fold(4, usize::max);
    let row = |(name, entry): (&String, &Entry)| {
        let roles = [(entry.admin, "admin"), (entry.own_kernels, "own kernels")]
            .into_iter()
            .filter_map(|(has, role)| has.then_some(role));
        let memory = entry.memory.map_or("default".to_owned(), |bytes| Size(bytes).to_string());
        let row = format!(
            "{name:width$}  {:<6}  {memory:10}  {}",
            entry.weight.unwrap_or(1.0),
            Vec::from_iter(roles).join(", ")
        );
        row.trim_end().to_owned() + "\n"
    };
    Ok(write!(
        std::io::stdout(),
        "{:width$}  WEIGHT  MEMORY      ROLES\n{}",
        "NAME",
        String::from_iter(users.iter().map(row))
    )?)
}
