//! `telegpud user`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use telegpu_client::Login;
use telegpu_graph::Size;
use toml_edit::{DocumentMut, Item, Table, value};

use super::file::{self, Entry, digest_of};
use crate::config::{TomlFile, values, write_whole};

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, and print their new token on stdout. A running server takes it at once
    #[command(after_help = "Examples:\n  telegpud user add student --users users.toml --memory 8GiB")]
    Add(Add),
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
pub struct Add {
    #[arg(value_parser = values::user_name)]
    name: String,
    #[command(flatten)]
    file: UsersFile,
    /// Their device memory, over all devices [default: the server's --max-user-memory]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| values::size(text).map(|_| text.to_owned()))]
    memory: Option<String>,
    /// Their share of a busy device's time, beside users of weight 1
    #[arg(long, value_name = "N", value_parser = values::weight)]
    weight: Option<f64>,
    /// They see every lease, may end any, and may load and unload models
    #[arg(long)]
    admin: bool,
    /// They may run their own kernels, whose time is not shared out fairly
    #[arg(long)]
    own_kernels: bool,
    /// The address by which they reach the server, for the line to hand them
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
    /// The certificate that they are to trust, for the same line [default: ca.pem beside the users file, if it exists]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(arguments) => add(arguments),
        Command::Remove { name, file } => edit(&file.path, false, |users| {
            ensure!(
                users.remove(&name).is_some(),
                "there is no user {name:?}; `telegpud user list` shows who there is"
            );
            Ok(())
        }),
        Command::List(file) => list(&file.path),
    }
}

fn add(arguments: Add) -> Result<()> {
    let Add { name, file, .. } = &arguments;
    let token = format!("tgpu_{}", hex::encode(rand::random::<[u8; 32]>()));
    let authority =
        arguments.ca.clone().or(Some(file.path.with_file_name("ca.pem")).filter(|path| path.exists()));
    let authority = authority.map(|path| telegpu_client::read_certificate(&path)).transpose()?;
    let line = Login::line(arguments.server.as_deref().unwrap_or("HOST:7171"), &token, authority.as_deref())?;

    let mut user = Table::new();
    user["token_sha256"] = value(hex::encode(digest_of(token.as_bytes())));
    let roles = [("admin", arguments.admin), ("own_kernels", arguments.own_kernels)];
    user.extend(roles.into_iter().filter(|&(_, is_given)| is_given));
    user.extend(arguments.weight.map(|weight| ("weight", weight)));
    user.extend(arguments.memory.as_deref().map(|memory| ("memory", memory)));
    edit(&file.path, true, |users| {
        ensure!(
            !users.contains_key(name),
            "there is a user {name} already. For a new token, remove them first"
        );
        users.insert(name, Item::Table(user));
        Ok(())
    })?;
    writeln!(std::io::stdout(), "{token}")
        .with_context(|| format!("the token could not be printed; remove {name}, and add them again"))?;
    let blank = if arguments.server.is_none() { ", with the server's name for HOST" } else { "" };
    eprintln!(
        "Added {name}. The token is not stored, and cannot be shown again. Hand them this line{blank}:\n\n{line}"
    );
    Ok(())
}

/// Keeps the admin's comments, and lets no other edit come between reading and writing.
fn edit(
    path: &Path,
    may_create: bool,
    change: impl FnOnce(&mut dyn toml_edit::TableLike) -> Result<()>,
) -> Result<()> {
    let real = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    // The folder is locked, since the file is replaced.
    let folder = File::open(real.with_file_name(""))
        .with_context(|| format!("cannot open the folder of {}", path.display()))?;
    folder.lock()?;
    let is_new = may_create && real.metadata().map_or(!real.exists(), |file| file.len() == 0);
    let text = if is_new {
        format!("version = {}\n", file::VERSION)
    } else {
        let old = TomlFile::read(path)?;
        file::parse(&old).map(|_| old.text)?
    };
    let mut document: DocumentMut = text.parse()?;
    let mut headless = Table::new();
    headless.set_implicit(true);
    let Some(users) = document.entry("users").or_insert(Item::Table(headless)).as_table_like_mut() else {
        bail!("`users` is not a table")
    };
    change(users)?;
    write_whole(&real, document.to_string().as_bytes(), true)?;
    if is_new {
        eprintln!(
            "Created {}. A server knows these users once it is started with that file in --users.",
            path.display()
        );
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
