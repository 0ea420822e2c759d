//! The server under test, and who the tester is to it.

use std::sync::Arc;

use anyhow::{Context, Result};
use telegpu_client::{Client, Connection, Login, Options};

use crate::bench::flags::LoadFlags;
use crate::bench::lines;
use crate::remote::Remote;

#[derive(Clone)]
pub struct Target {
    address: String,
    login: Login,
    options: Options,
    /// Each with the number of its line, by which messages know it.
    tokens: Arc<[(usize, String)]>,
}

impl Target {
    pub fn new(remote: &Remote, flags: &LoadFlags) -> Result<Self> {
        let mut tokens = Vec::new();
        if let Some(path) = &flags.tokens {
            lines::read(path, "token", |number, line| {
                tokens.push((number, line.to_owned()));
                let is_token = line.bytes().all(|byte| byte.is_ascii_graphic());
                is_token
                    .then_some(())
                    .ok_or_else(|| "it is not a token; write one alone on each line".to_owned())
            })?;
        }
        let options = flags.spin.into_iter().fold(remote.options(), Options::spin);
        let address = remote.connection()?.address().to_owned();
        Ok(Self { address, login: remote.login()?, options, tokens: tokens.into() })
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

    /// As the first connection's user, without a lease.
    pub fn connection(&self) -> Result<Connection> {
        let tokens = self.token(0).into_iter();
        let credentials =
            tokens.fold(self.login.credentials.clone(), |own, (_, token)| own.token(token.clone()));
        Ok(Connection::with(&self.login.server, &credentials)?)
    }

    pub async fn connect(&self, connection: usize, own_kernels: bool) -> Result<Client> {
        let (options, credentials) =
            (self.options.clone().own_kernels(own_kernels), self.login.credentials.clone());
        match self.token(connection) {
            None => Ok(options.credentials(credentials).connect(&self.login.server).await?),
            Some((line, token)) => {
                let connected =
                    options.credentials(credentials.token(token.clone())).connect(&self.login.server);
                connected.await.with_context(|| format!("with the token on line {line}"))
            }
        }
    }
}
