//! Which server to use, and holding a lease on it for the length of a command.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use telegpu_client::login::{self, Login};
use telegpu_client::{Client, Connection, Credentials, Options, RunReport};
use telegpu_files::UsageError;
use telegpu_graph::{printable, say};

use crate::progress;
use crate::signals::{exit_interrupted, exit_on_next_signal, stop_signal};

/// How long a command that is interrupted while it connects waits for the chance to close its lease.
const TIME_TO_CLOSE: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    /// HOST:PORT, in plain text on loopback and TLS elsewhere; http:// or https:// says it outright
    /// [default: the latest login's, else 127.0.0.1:7171]
    #[arg(long, global = true, env = "TELEGPU_SERVER", value_name = "ADDR")]
    server: Option<String>,
    /// The certificate to trust, in PEM [default: TELEGPU_CA, else the saved login's, else the system's]
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Your certificate, for mutual TLS [default: TELEGPU_CERT]
    #[arg(long, global = true, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its private key [default: TELEGPU_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The device to use [default: the one with the most room for each lease]
    #[arg(long, global = true, value_name = "N")]
    pub device: Option<u32>,
    /// Go over the network, even to a server on this machine
    #[arg(long, global = true)]
    no_same_host: bool,
}

impl Remote {
    pub fn options(&self) -> Options {
        let options = Options::default().device(self.device);
        if self.no_same_host { options.same_host(false) } else { options }
    }

    pub fn connection(&self) -> Result<Connection> {
        let login = self.login()?;
        Ok(Connection::with(&login.server, &login.credentials)
            .map_err(|error| UsageError(error.to_string()))?)
    }

    /// Gives the server of `--server` or `TELEGPU_SERVER`.
    pub fn named_server(&self) -> Option<String> {
        self.server.clone().filter(|server| !server.is_empty())
    }

    pub fn login(&self) -> Result<Login> {
        self.login_to(&self.named_server().map_or_else(login::default_server, Ok)?)
    }

    /// The flags' certificates go over those of the environment and the saved login.
    pub fn login_to(&self, server: &str) -> Result<Login> {
        let usage_error = |error: telegpu_client::Error| UsageError(error.to_string());
        let found = login::find(server).map_err(usage_error)?;
        let given = Credentials::of_files([&self.ca, &self.cert, &self.key].map(Option::as_deref));
        Ok(Login { server: found.server, credentials: given.map_err(usage_error)?.or(found.credentials) })
    }

    /// Closes the lease however the work ends, so that the device's memory is not held until it expires.
    pub async fn with_lease<T>(
        &self,
        own_kernels: bool,
        work: impl AsyncFnOnce(&Client) -> Result<T>,
    ) -> Result<T> {
        // This reports a bad address or certificate as a usage error, which connecting would not.
        self.connection()?;
        let login = self.login()?;
        let options = self.options().own_kernels(own_kernels).credentials(login.credentials);
        let mut connecting = pin!(options.connect(login.server));
        let mut stop = pin!(stop_signal());
        // The signals are watched first, since the server may have opened the lease before its answer arrives.
        let gpu = tokio::select! {
            biased;
            () = &mut stop => {
                drop(tokio::time::timeout(TIME_TO_CLOSE, async { connecting.await?.close().await }).await);
                exit_interrupted()
            }
            gpu = &mut connecting => gpu?,
        };
        let outcome = tokio::select! {
            outcome = progress::show(&gpu, work(&gpu)) => Some(outcome),
            () = stop => None,
        };
        exit_on_next_signal();
        drop(gpu.close().await);
        outcome.unwrap_or_else(|| exit_interrupted())
    }
}

/// Says where work ran, so that a CPU is never taken for a GPU.
pub fn report(run: &RunReport, times: u32) {
    let each = if times > 1 { format!(" for each of {times} runs") } else { String::new() };
    say(format_args!("ran on {} in {:.1?}{each}", printable(&run.device), run.device_time / times));
}
