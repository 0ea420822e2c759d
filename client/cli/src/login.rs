//! `telegpu login` and `telegpu logout`.

use anyhow::{Context, Result};
use clap::Args;
use telegpu_client::{Connection, Credentials, Login};
use telegpu_graph::printable;

use crate::WrongCall;
use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    /// HOST:PORT. `telegpud user add` prints the whole line
    #[arg(value_name = "SERVER")]
    address: Option<String>,
    /// Your token [default: TELEGPU_TOKEN, which keeps it out of the shell's history]
    #[arg(long)]
    token: Option<String>,
}

/// Nothing is saved unless the server accepts it.
pub async fn login(remote: &Remote, Arguments { address, token }: Arguments) -> Result<()> {
    let server = address.or(remote.server.clone()).ok_or_else(|| {
        WrongCall("name the server, as in `telegpu login HOST:7171 --token TOKEN`".to_owned())
    })?;
    let credentials = remote.credentials()?.token(token).or(Credentials::of_environment()?);
    let connection = Connection::with(&server, &credentials).map_err(|error| WrongCall(error.to_string()))?;
    connection.check().await.map_err(|finding| anyhow::anyhow!("{}. {}", finding.message, finding.remedy))?;
    let name = connection.usage().await?.caller;
    let path = Login::new(&server, credentials).save().context("cannot save the login")?;
    eprintln!("{}", printable(&format!("logged in to {server} as {name}; saved in {}", path.display())));
    Ok(())
}

pub fn logout() -> Result<()> {
    match Login::path().filter(|path| path.exists()) {
        Some(path) => {
            std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?
        }
        None => crate::note("there is no saved login"),
    }
    Ok(())
}
