//! The `telegpud` command line.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use telegpu_cpu::Cpu;
use telegpu_graph::{printable, say};

use crate::config::{Config, layers};
use crate::logging::write_briefly;
use crate::serve::Serve;
use crate::{cert, compile, demo, doctor, health, user};

const SERVE_EXAMPLES: &str = "Examples:
  telegpud serve --models ./models
  telegpud serve --listen 0.0.0.0:7171 --users users.toml --tls-cert server.pem --tls-key server-key.pem";

/// Lends this machine's GPUs over the network.
#[derive(Parser)]
#[command(name = "telegpud", version, args_conflicts_with_subcommands = true, after_help = SERVE_EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: Serve,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the devices. This is the default
    #[command(after_help = SERVE_EXAMPLES)]
    Serve(Box<Serve>),
    /// Start a server, run a GEMM graph through the client, and check the result
    #[command(after_help = "Examples:\n  telegpud demo --backend cpu")]
    Demo(Box<Config>),
    /// Check this machine by running real work, and say what to do about what fails
    #[command(after_help = "Examples:\n  telegpud doctor --full")]
    Doctor(doctor::command::Arguments),
    /// Check the settings of `serve`, its users file, its certificates and its models, without serving
    #[command(after_help = "Examples:\n  telegpud check --config /etc/telegpu/telegpud.toml")]
    Check(Box<Serve>),
    /// Ask a running server whether it is ready, and exit 1 if it is not
    #[command(after_help = "Examples:\n  telegpud health --http 127.0.0.1:9171")]
    Health(health::Arguments),
    /// Make a certificate for a small lab
    #[command(after_help = "Examples:\n  telegpud cert gpu-box 192.168.1.20")]
    Cert(cert::Arguments),
    /// Add, change, remove and list users
    #[command(subcommand, after_help = "Examples:\n  telegpud user list --users users.toml")]
    User(user::Command),
    /// Print the script that makes a shell complete this command
    #[command(
        after_help = "Examples:\n  telegpud completions fish > ~/.config/fish/completions/telegpud.fish"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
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
    write_briefly(move || format!("error: {error:#}").lines().map(printable).for_each(say));
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    telegpu_worker::disable_core_dumps().context("cannot turn off core dumps, which would hold tensors")?;
    // A write past `ulimit -f` then fails with an error, and does not end the process.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;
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
        Command::Health(arguments) => block_on(health::run(arguments)),
        Command::Cert(arguments) => cert::run(arguments),
        Command::User(command) => user::run(command),
        Command::Completions { shell } => {
            // The script is buffered, since the generator would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "telegpud", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
        Command::Probe => telegpu_doctor::probe::main(|| Cpu::new(1)).context("the probe failed"),
        Command::Compile => compile::main().context("the compiler failed"),
        Command::Worker => telegpu_worker::main().context("the worker failed"),
    }
}

/// Parses the command line. `defaults` has values for the flags of `serve`, by their ids.
fn parse(defaults: &[(String, String)]) -> Command {
    let layered = |command: clap::Command| {
        command.mut_args(|flag| {
            let default = defaults.iter().find(|(id, _)| flag.get_id() == id);
            layers::with_variable(match default {
                Some((_, value)) => flag.default_value(value),
                None => flag,
            })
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
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(task);
    // Dropping the runtime would wait for a model that is still being read.
    runtime.shutdown_background();
    outcome
}
