//! Combines the environment's variables with the saved logins.

use std::path::Path;

use telegpu_graph::Result;

use super::saved::{Login, SavedLogins};
use crate::address::{names_server, parse_address};
use crate::credentials::Credentials;

/// Returns `TELEGPU_SERVER`, else the server of the latest login, else this machine's default port.
pub fn default_server() -> Result<String> {
    if let Some(server) = variable("TELEGPU_SERVER") {
        return Ok(server);
    }
    Ok(SavedLogins::load()?.latest().map_or("127.0.0.1:7171".to_owned(), |login| login.server.clone()))
}

/// Returns the address in full, with its credentials. Those of the environment take precedence over the saved
/// ones. A bare address takes the scheme that it was saved with, or that it has in `TELEGPU_SERVER`.
///
/// If `TELEGPU_SERVER` names another server, `TELEGPU_TOKEN` is left out, and saved certificates go first.
pub fn find(address: &str) -> Result<Login> {
    parse_address(address)?;
    let saved = SavedLogins::load()?;
    let named = variable("TELEGPU_SERVER");
    let in_full = |address: &str| {
        let named = named.as_deref().filter(|named| names_server(address, named));
        saved.get(address).map(|login| login.server.as_str()).or(named).unwrap_or(address).to_owned()
    };
    let server = in_full(address);
    let is_another = |named: &str| parse_address(&in_full(named)).ok() != parse_address(&server).ok();
    let stored = saved.get(&server).map(|login| login.credentials.clone()).unwrap_or_default();
    let environment = environment_credentials()?;
    let credentials = if named.as_deref().is_some_and(is_another) {
        stored.or(environment.token(None))
    } else {
        environment.or(stored)
    };
    Ok(Login { server, credentials: credentials.finding_owner_token() })
}

fn environment_credentials() -> Result<Credentials> {
    let paths = ["TELEGPU_CA", "TELEGPU_CERT", "TELEGPU_KEY"].map(variable);
    let certificates = Credentials::of_files(paths.each_ref().map(|path| path.as_deref().map(Path::new)))?;
    Ok(certificates.token(variable("TELEGPU_TOKEN")))
}

/// Reads an environment variable. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !value.trim().is_empty())
}
