//! `telegpud serve` runs the server, and handles its signals.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use telegpu_front::auth::Users;
use telegpu_front::{Monitor, Watched, tls::Tls};
use telegpu_graph::{printable, say};
use telegpu_runtime::settings::{PARKING, values};
use telegpu_runtime::state::StateFolder;
use telegpu_serving::{Checked, check_folder};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use crate::config::{Access, Config, layers};
use crate::logging::write_briefly;
use crate::server::Server;
use crate::service_manager;

#[derive(Args)]
pub struct Serve {
    /// A TOML file whose keys are these flags' names. Variables such as TELEGPU_LISTEN go over it, and flags over both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to serve gRPC, and the models over HTTP. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7171", value_parser = values::socket_address)]
    listen: SocketAddr,
    /// Where to serve /metrics, /healthz and /readyz, to anyone who can connect. Off unless given
    #[arg(long, value_name = "ADDR", value_parser = values::socket_address)]
    http: Option<SocketAddr>,
    /// On a server with users, show their names and usage in /metrics, which needs no token
    #[arg(long)]
    user_metrics: bool,
    /// How long work may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = values::time)]
    drain_time: Duration,
    /// How long a stop may take after that, to finish the leases' queues and write the leases to the state folder
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = values::time, help_heading = PARKING)]
    save_time: Duration,
    #[command(flatten)]
    pub settings: Config,
    #[command(flatten)]
    access: Access,
}

impl Serve {
    /// Returns the values in a config file, by their flags' ids.
    pub fn defaults_in(path: &Path) -> Result<Vec<(String, String)>> {
        layers::read_defaults(path, &Self::augment_args(clap::Command::new("serve")))
    }

    /// Returns what is wrong with the combination of settings, if anything is.
    pub fn conflict(&self) -> Option<String> {
        let access = &self.access;
        if access.tls_cert.is_some() != access.tls_key.is_some()
            || (access.tls_client_ca.is_some() && access.tls_cert.is_none())
        {
            return Some("TLS needs both --tls-cert and --tls-key; `telegpud cert` makes them".to_owned());
        }
        if self.settings.proxy.drain_notice > self.drain_time {
            return Some("--drain-notice is longer than --drain-time, which includes it".to_owned());
        }
        if let Some(folder) = self.required_models()
            && let Err(problem) = values::model_folder(folder)
        {
            return Some(format!("--models {}: {problem}", folder.display()));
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

    /// Gives the folder of models, unless failures are allowed. Reloading the users must not depend on that folder.
    fn required_models(&self) -> Option<&Path> {
        self.settings.models.as_deref().filter(|_| !self.settings.allow_failed_models)
    }

    /// Loads the files as a start would, and touches no port and no device.
    pub fn check(self) -> Result<()> {
        self.access.users.clone().map(|path| Users::from_file(path, self.settings.limits)).transpose()?;
        self.access.tls_files().map(Tls::load).transpose()?;
        self.settings.state.as_deref().map(StateFolder::check_version).transpose()?;
        writeln!(std::io::stdout(), "the settings, the users and the certificates load")?;
        let Some(folder) = self.required_models() else { return Ok(()) };
        let Checked { problems, notes } =
            check_folder(folder.to_owned(), &self.settings.limits, self.settings.devices.as_ref())?;
        notes.into_iter().for_each(say);
        let lines = Vec::from_iter(
            problems.iter().map(|problem| format!("cannot load {}", printable(problem.message()))),
        );
        ensure!(
            problems.is_empty(),
            "{}\nmend or remove each, or pass --allow-failed-models",
            lines.join("\n")
        );
        Ok(writeln!(std::io::stdout(), "the models can be read")?)
    }

    pub async fn run(self) -> Result<()> {
        // The handlers come first. Without them SIGHUP would end a start, and process 1 would never hear SIGTERM.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        let mut config_file = Watched::new("settings", Vec::from_iter(self.config));
        let start_monitor = |address| Monitor::start(address, &self.settings.limits, self.user_metrics);
        let monitor = self.http.map(start_monitor).transpose()?;
        let started = tokio::select! {
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
            server = Server::start(self.listen, self.access, self.settings) => Some(server?),
        };
        let Some(server) = started else {
            tracing::info!("stopping before the start was over");
            return Ok(());
        };
        let mut ready = format!("listening on {}\n", server.address);
        if let Some(monitor) = monitor {
            monitor.watch(&server.front);
            ready += &format!("monitoring on {}\n", monitor.address);
        }
        // A failed write is ignored, since a server whose output nobody reads should still serve.
        write_briefly(move || drop(std::io::stdout().write_all(ready.as_bytes())));
        service_manager::ready(&server);

        let is_patient = loop {
            tokio::select! {
                _ = interrupt.recv() => break false,
                _ = terminate.recv() => break true,
                _ = hang_up.recv() => reload(&server, &mut config_file).await,
            }
        };
        let mut next_signal = async || {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        wind_down(&server, is_patient, self.drain_time, self.save_time, &mut next_signal).await;
        tracing::info!("stopping");
        service_manager::stopping("ending the leases");
        let leases = server.front.leases.clone();
        server.stop().await;
        let lost = leases.lost_at_stop();
        ensure!(lost == 0, "{lost} of the leases could not be saved; the log says why");
        Ok(())
    }
}

/// Lets the work end if the stop `is_patient`, and saves the leases in any case. A further signal ends only the patience,
/// since whoever sends it cannot know whether the saving has begun.
async fn wind_down(
    server: &Server,
    mut is_patient: bool,
    drain_time: Duration,
    save_time: Duration,
    next_signal: &mut impl AsyncFnMut(),
) {
    let work_ends = Instant::now() + drain_time;
    if is_patient {
        service_manager::stopping("draining");
        tracing::info!("draining for up to {drain_time:?}");
        is_patient = tokio::select! {
            () = next_signal() => false,
            () = server.let_leases_finish(drain_time) => true,
        };
    }
    if server.keeps_leases {
        service_manager::stopping("saving the leases");
        tracing::info!("saving the leases");
        let keep_saving = async {
            loop {
                next_signal().await;
                is_patient = false;
                tracing::warn!(
                    "still saving the leases; SIGKILL would stop at once, and lose those that are not saved yet"
                );
            }
        };
        tokio::select! {
            () = keep_saving => {}
            () = server.save_leases(work_ends, save_time) => {}
        }
    }
    if is_patient {
        tokio::select! {
            () = next_signal() => {}
            () = server.let_calls_finish(work_ends, drain_time) => {}
        }
    }
}

/// Handles SIGHUP. The users and the certificates are also reloaded unasked, but this does it now, and tells
/// the service manager.
async fn reload(server: &Server, config_file: &mut Watched) {
    service_manager::reloading();
    server.front.reload_now().await;
    if config_file.notice_change() {
        let path = printable(&config_file.paths()[0].to_string_lossy());
        tracing::error!(
            "keeping the old settings: {path} has changed, but is read only at the start; restart the server"
        );
    }
    service_manager::ready(server);
}
