//! The `telegpud` command line.

use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{Config, socket_address};
use crate::server::Server;
use crate::{demo, doctor, monitoring};

/// Lends this machine's GPUs over the network.
#[derive(Parser)]
#[command(name = "telegpud", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: Serve,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the devices. This is the default
    Serve(Serve),
    /// Start a server, run a GEMM graph through the client, and check the result
    Demo(Config),
    /// Check this machine by running real work, and say what to do about what fails
    Doctor(doctor::command::Arguments),
    /// Examine one thing for the doctor that started this process
    #[command(hide = true)]
    Probe,
    /// Own one device for the server that started this process
    #[command(hide = true)]
    Worker,
    /// Compile one kernel for the server that started this process
    #[command(hide = true)]
    Compile,
}

#[derive(Args)]
struct Serve {
    /// Where to serve gRPC. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7171", value_parser = socket_address)]
    listen: SocketAddr,
    /// Where to serve /metrics, /healthz and /readyz. Off unless given
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    http: Option<SocketAddr>,
    /// Listen beyond loopback, although anyone who can connect may use the devices, unencrypted
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    config: Config,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Serve(arguments) => {
            arguments.refuse_exposure().unwrap_or_else(|error| error.exit());
            block_on(serve(arguments))
        }
        Command::Demo(config) => block_on(demo::run(config)),
        Command::Doctor(arguments) => block_on(doctor::command::run(arguments)),
        Command::Probe => telegpu_worker::probe::probe_main().context("the probe failed"),
        Command::Compile => telegpu_worker::compile_main().context("the compiler failed"),
        Command::Worker => telegpu_worker::main().context("the worker failed"),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            for line in format!("error: {error:#}").lines() {
                eprintln!("{}", telegpu_graph::printable(line));
            }
            ExitCode::FAILURE
        }
    }
}

impl Serve {
    fn refuse_exposure(&self) -> Result<(), clap::Error> {
        let mut addresses = [self.listen].into_iter().chain(self.http);
        match addresses.find(|address| !address.ip().to_canonical().is_loopback()) {
            Some(address) if !self.insecure => Err(Cli::command().error(
                ErrorKind::MissingRequiredArgument,
                format!(
                    "{address} is beyond loopback, and this server has neither users nor TLS. \
                     Listen on 127.0.0.1 and use an SSH tunnel, or pass --insecure on a network that you trust"
                ),
            )),
            _ => Ok(()),
        }
    }
}

fn block_on(task: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(task)
}

async fn serve(arguments: Serve) -> Result<()> {
    let monitor = match arguments.http {
        Some(address) => Some(monitoring::Monitor::bind(address).await?),
        None => None,
    };
    let server = Server::start(arguments.listen, arguments.config).await?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut ready = format!("listening on {}\n", server.address);
    if let Some(monitor) = monitor {
        ready += &format!("monitoring on {}\n", monitor.serve(server.front.clone())?);
    }
    // A server whose output nobody reads still serves.
    let _ = std::io::stdout().write_all(ready.as_bytes());

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    tracing::info!("stopping");
    server.stop().await;
    Ok(())
}
