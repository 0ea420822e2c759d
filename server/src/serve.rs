//! `telegpud serve`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{Access, Config, values};
use crate::monitoring::Monitor;
use crate::server::Server;

#[derive(Args)]
pub struct Serve {
    /// A TOML file whose keys are these flags' names. Variables such as TELEGPU_LISTEN go over it, and flags over both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to serve gRPC. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7171", value_parser = values::socket_address)]
    listen: SocketAddr,
    /// Where to serve /metrics, /healthz and /readyz, to anyone who can connect. Off unless given
    #[arg(long, value_name = "ADDR", value_parser = values::socket_address)]
    http: Option<SocketAddr>,
    /// How long work may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = values::time)]
    drain_time: Duration,
    #[command(flatten)]
    pub settings: Config,
    #[command(flatten)]
    access: Access,
}

impl Serve {
    /// What is wrong with the settings taken together.
    pub fn conflict(&self) -> Option<String> {
        let access = &self.access;
        if access.tls_cert.is_some() != access.tls_key.is_some()
            || (access.tls_client_ca.is_some() && access.tls_cert.is_none())
        {
            return Some("TLS needs both --tls-cert and --tls-key; `telegpud cert` makes them".to_owned());
        }
        let exposed = [self.listen]
            .into_iter()
            .chain(self.http)
            .find(|address| !address.ip().to_canonical().is_loopback())?;
        let lacks = match (&access.tls_cert, &access.users) {
            _ if access.insecure => return None,
            (Some(_), Some(_)) => return None,
            (Some(_), None) => "no users (--users; see `telegpud user add`)",
            (None, Some(_)) => "no TLS (--tls-cert and --tls-key; see `telegpud cert`)",
            (None, None) => "neither users (--users) nor TLS (--tls-cert and --tls-key)",
        };
        Some(format!(
            "{exposed} is beyond loopback, and this server has {lacks}. Add what is missing, or pass --insecure on a network that you trust"
        ))
    }

    pub async fn run(self) -> Result<()> {
        let monitor = self.http.map(Monitor::bind).transpose()?;
        let server = Server::start(self.listen, self.access, self.settings).await?;
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // Files are reloaded unasked, but a reload by habit must not end the server.
        let _hang_up = signal(SignalKind::hangup())?;
        let mut ready = format!("listening on {}\n", server.address);
        if let Some(monitor) = monitor {
            ready += &format!("monitoring on {}\n", monitor.serve(server.front.clone())?);
        }
        // A server whose output nobody reads still serves.
        let _ = std::io::stdout().write_all(ready.as_bytes());

        let drain = async {
            terminate.recv().await;
            tracing::info!("draining for up to {:?}", self.drain_time);
            tokio::select! {
                _ = terminate.recv() => {}
                _ = tokio::time::timeout(self.drain_time, server.drain()) => {}
            }
        };
        tokio::select! {
            _ = interrupt.recv() => {}
            () = drain => {}
        }
        tracing::info!("stopping");
        server.stop().await;
        Ok(())
    }
}
