//! The server under test, and who the tester is to it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use telegpu_client::{Client, Connection, Credentials, Http1Dialer, Options};
use telegpu_files::UsageError;

use crate::http::HttpClient;
use crate::lines;

/// The server to test, as the command line and the saved login name it.
#[derive(Clone)]
pub struct Server {
    pub address: String,
    pub credentials: Credentials,
    pub options: Options,
}

#[derive(Clone)]
pub struct Target {
    server: Server,
    /// This is the server's `HOST:PORT`, without a scheme.
    address: String,
    pub spin: Option<Duration>,
    /// Each token comes with the number of its line, by which messages know it.
    tokens: Arc<[(usize, String)]>,
}

impl Target {
    pub fn new(server: Server, tokens_file: Option<&Path>, spin: Option<Duration>) -> Result<Self> {
        let mut tokens = Vec::new();
        if let Some(path) = tokens_file {
            lines::read(path, "token", |number, line| {
                if !line.bytes().all(|byte| byte.is_ascii_graphic()) {
                    return Err("it is not a token; write one alone on each line".to_owned());
                }
                tokens.push((number, line.to_owned()));
                Ok(())
            })?;
        }
        let connection = Connection::with(&server.address, &server.credentials)
            .map_err(|error| UsageError(error.to_string()))?;
        Ok(Self { server, address: connection.address().to_owned(), spin, tokens: tokens.into() })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    fn token(&self, connection: usize) -> Option<&(usize, String)> {
        self.tokens.get(connection.checked_rem(self.tokens.len())?)
    }

    pub fn token_line(&self, connection: usize) -> Option<usize> {
        self.token(connection).map(|&(line, _)| line)
    }

    fn credentials(&self, connection: usize) -> Credentials {
        let credentials = self.server.credentials.clone();
        match self.token(connection) {
            Some((_, token)) => credentials.token(token.clone()),
            None => credentials,
        }
    }

    /// Connects as the first connection's user, without a lease.
    pub fn connection(&self) -> Result<Connection> {
        Ok(Connection::with(&self.server.address, &self.credentials(0))?)
    }

    pub fn http(&self, connection: usize) -> Result<HttpClient> {
        Ok(HttpClient::new(Http1Dialer::new(&self.server.address, &self.credentials(connection))?))
    }

    pub async fn connect(&self, connection: usize, own_kernels: bool) -> Result<Client> {
        let mut options = self.server.options.clone().own_kernels(own_kernels);
        // The depth bounds what is in flight, and a refusal by the client would count against the server.
        options = options.max_queued_bytes(u64::MAX);
        if let Some(limit) = self.spin {
            options = options.spin(limit);
        }
        let connected = options.credentials(self.credentials(connection)).connect(&self.server.address).await;
        match self.token_line(connection) {
            Some(line) => connected.with_context(|| format!("with the token on line {line}")),
            None => Ok(connected?),
        }
    }
}
