//! The `telegpud` command line.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use telegpu_graph::printable;

use crate::config::{Config, layers};
use crate::serve::Serve;
use crate::{demo, doctor, monitoring, tls, users};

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
    Serve(Box<Serve>),
    /// Start a server, run a GEMM graph through the client, and check the result
    Demo(Box<Config>),
    /// Check this machine by running real work, and say what to do about what fails
    Doctor(doctor::command::Arguments),
    /// Check the settings of `serve`, its users file and its certificates, without serving
    Check(Box<Serve>),
    /// Ask a running server whether it is ready, and exit 1 if it is not
    Health(monitoring::command::Arguments),
    /// Make a certificate for a small lab
    Cert(tls::command::Arguments),
    /// Add, remove and list users
    #[command(subcommand)]
    User(users::command::Command),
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

pub fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    format!("error: {error:#}").lines().for_each(|line| eprintln!("{}", printable(line)));
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    match parse(&[]) {
        Command::Serve(serve) => {
            let serve = with_config_file(serve);
            let _log = serve.settings.logging.start();
            block_on(serve.run())
        }
        Command::Demo(config) => {
            let _log = config.logging.start();
            block_on(demo::run(*config))
        }
        Command::Doctor(arguments) => block_on(doctor::command::run(arguments)),
        Command::Check(serve) => with_config_file(serve).check(),
        Command::Health(arguments) => block_on(monitoring::command::run(arguments)),
        Command::Cert(arguments) => tls::command::run(arguments),
        Command::User(command) => users::command::run(command),
        Command::Probe => telegpu_worker::probe::probe_main().context("the probe failed"),
        Command::Compile => telegpu_worker::compile_main().context("the compiler failed"),
        Command::Worker => telegpu_worker::main().context("the worker failed"),
    }
}

/// `defaults` are values for the flags of `serve`, by their ids.
fn parse(defaults: &[(String, String)]) -> Command {
    let layered = |command: clap::Command| {
        command.mut_args(|flag| {
            let default = defaults.iter().find(|(id, _)| flag.get_id() == id);
            layers::with_variable(
                default.into_iter().fold(flag, |flag, (_, value)| flag.default_value(value)),
            )
        })
    };
    let matches = layered(Cli::command())
        .mut_subcommand("serve", layered)
        .mut_subcommand("check", layered)
        .get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.command.unwrap_or(Command::Serve(cli.serve.into()))
}

fn with_config_file(mut serve: Box<Serve>) -> Serve {
    let wrong_call = |problem: String| -> ! {
        clap::Error::raw(ErrorKind::ValueValidation, printable(&problem) + "\n").exit()
    };
    if let Some(path) = &serve.config {
        let defaults = Serve::defaults_in(path);
        if let Command::Serve(layered) | Command::Check(layered) =
            parse(&defaults.unwrap_or_else(|error| wrong_call(format!("{error:#}"))))
        {
            serve = layered;
        }
    }
    serve.conflict().map_or(*serve, |problem| wrong_call(problem))
}

fn block_on(task: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(task)
}
