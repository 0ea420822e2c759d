//! `telegpu login` and `telegpu logout`.

mod store;

use std::io::{BufRead, IsTerminal, Read};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use console::Term;
use telegpu_client::diagnostics::Finding;
use telegpu_client::login::{Login, SavedLogins, default_server};
use telegpu_client::{Connection, Credentials};
use telegpu_files::{UsageError, note};
use telegpu_graph::{printable, say};
use telegpu_reports::doctor::check_connection;

use crate::remote::Remote;

const MAX_TOKEN_BYTES: u64 = 4096;

#[derive(Args)]
pub struct Arguments {
    /// HOST:PORT. `telegpud user add` prints the whole line
    #[arg(value_name = "SERVER")]
    address: Option<String>,
    /// Ask for your token, or read it from stdin, even if one is saved or in TELEGPU_TOKEN
    #[arg(long, conflicts_with = "token")]
    ask_token: bool,
    /// Your token. Other accounts can see it in the list of processes, so prefer --ask-token
    #[arg(long)]
    token: Option<String>,
}

#[derive(Args)]
pub struct Logout {
    /// HOST:PORT [default: the server that commands use]
    #[arg(value_name = "SERVER")]
    address: Option<String>,
    /// Forget the logins of all servers
    #[arg(long, conflicts_with = "address")]
    all: bool,
}

/// Nothing is saved unless the server accepts it.
pub async fn login(remote: &Remote, arguments: Arguments) -> Result<()> {
    let address = match arguments.address.or_else(|| remote.named_server()) {
        Some(address) => address,
        None => SavedLogins::load()?
            .latest()
            .map(|login| login.server.clone())
            .ok_or_else(|| UsageError("name the server, as in `telegpu login HOST:7171`".to_owned()))?,
    };
    let Login { server, mut credentials } = remote.login_to(&address)?;
    if arguments.ask_token {
        let token = read_token(&server)?;
        let missing =
            || UsageError("no token was given; paste it when asked, or send it to stdin".to_owned());
        credentials = credentials.token(token.ok_or_else(missing)?);
    } else if let Some(token) = arguments.token {
        credentials = credentials.token(token);
    }

    let mut checked = check_connection(&connect(&server, &credentials)?, &credentials).await;
    let is_token_wanted = checked.as_ref().is_err_and(|finding| finding.code == "TOKEN_REFUSED");
    if is_token_wanted
        && !credentials.has_token()
        && let Some(token) = read_token(&server)?
    {
        credentials = credentials.token(token);
        checked = check_connection(&connect(&server, &credentials)?, &credentials).await;
    }
    checked.map_err(|Finding { message, remedy, .. }| anyhow!("{message}. {remedy}"))?;

    let name = connect(&server, &credentials)?.usage().await?.caller;
    store::edit(|saved| saved.insert(Login { server: server.clone(), credentials }))?;
    let path = SavedLogins::path().unwrap_or_default();
    say(printable(&format!("logged in to {server} as {name}; saved in {}", path.display())));
    Ok(())
}

fn connect(server: &str, credentials: &Credentials) -> Result<Connection, UsageError> {
    Connection::with(server, credentials).map_err(|error| UsageError(error.to_string()))
}

/// Asks for the token on a terminal without showing it, or else reads a line of stdin.
fn read_token(server: &str) -> Result<Option<String>> {
    let terminal = Term::stderr();
    let line = if std::io::stdin().is_terminal() && terminal.is_term() {
        terminal.write_str(&format!("Token for {}: ", printable(server)))?;
        terminal.read_secure_line()?
    } else {
        let mut bytes = Vec::new();
        std::io::stdin().lock().take(MAX_TOKEN_BYTES).read_until(b'\n', &mut bytes)?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        anyhow::ensure!(!is_malformed, "what came on stdin is not text; send the token alone");
        text.into_owned()
    };
    Ok(Some(line.trim().to_owned()).filter(|token| !token.is_empty()))
}

pub fn logout(remote: &Remote, Logout { address, all }: Logout) -> Result<()> {
    let Some(path) = SavedLogins::path().filter(|path| path.exists()) else {
        note("there is no saved login");
        return Ok(());
    };
    if all {
        return std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()));
    }
    let address = address.or_else(|| remote.named_server()).map_or_else(default_server, Ok)?;
    let (was_saved, latest) = store::edit(|saved| {
        let was_saved = saved.remove(&address);
        (was_saved, saved.latest().map(|login| login.server.clone()))
    })?;
    if !was_saved {
        note(format_args!("there is no saved login for {address}"));
    }
    if let Some(latest) = latest {
        note(format_args!("you are still logged in to {latest}; `telegpu logout --all` forgets every login"));
    }
    Ok(())
}
