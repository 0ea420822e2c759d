//! The `telegpu` command. Results go to stdout or a file, and everything else to stderr.

mod doctor;

mod gemm;
mod graph;
mod help;
mod login;
mod model;
mod progress;
mod remote;
mod signals;
mod text;
mod top;
mod usage;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use telegpu_bench::Ending;
use telegpu_files::UsageError;
use telegpu_graph::{printable, say};

pub use help::EXAMPLES;
use remote::Remote;

/// Runs work on the GPUs of a telegpu server.
#[derive(Parser)]
#[command(name = "telegpu", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Command {
    /// Compute alpha·A·B + beta·C
    Gemm(gemm::Arguments),
    /// Work with graph files
    #[command(subcommand)]
    Graph(graph::Command),
    /// List, load and unload the models that the server serves
    #[command(subcommand)]
    Model(model::Command),
    /// Get a vector for each text from a served model
    Embed(text::Embed),
    /// Order texts by how well they answer a query, and print the index, score and text of each
    Rerank(text::Rerank),
    /// Check the server's machine and devices, and the link to it
    Doctor(doctor::Arguments),
    /// Put the server under load, and report latency and throughput
    #[command(subcommand, subcommand_value_name = "WORKLOAD", subcommand_help_heading = "Workloads")]
    Bench(Box<telegpu_bench::Command>),
    /// Save a server's address, certificate and token, so that later commands and programs need no flags
    Login(login::Arguments),
    /// Forget a server's saved login
    Logout(login::Logout),
    /// Show devices, users and leases: live on a terminal, else once
    Top(top::Arguments),
    /// Show what each user has used of the devices
    Usage(usage::Arguments),
    /// Act on a lease that `top` shows
    #[command(subcommand)]
    Lease(top::LeaseCommand),
    /// Print the script that makes a shell complete this command
    Completions(help::Completions),
}

pub fn main() -> ExitCode {
    let matches = help::with_examples(Cli::command(), "").get_matches();
    let Err(error) = run(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())) else {
        return ExitCode::SUCCESS;
    };
    // A closed pipe is no failure: the reader has seen enough, as `head` does.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    say(format_args!("error: {}", printable(&format!("{error:#}"))));
    ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
}

fn run(Cli { command, remote }: Cli) -> Result<()> {
    // The client's own provider needs a processor of the last ten years or so, and ring runs on any.
    #[allow(deprecated, reason = "the other provider, aws-lc, needs more than a C compiler to build")]
    drop(tokio_rustls::rustls::crypto::ring::default_provider().install_default());
    signals::survive_file_size_limit();
    tokio::runtime::Runtime::new()?.block_on(async {
        match command {
            Command::Gemm(arguments) => gemm::run(&remote, arguments).await,
            Command::Graph(command) => graph::run(&remote, command).await,
            Command::Model(command) => model::run(&remote, command).await,
            Command::Embed(arguments) => text::embed(&remote, arguments).await,
            Command::Rerank(arguments) => text::rerank(&remote, arguments).await,
            Command::Doctor(arguments) => doctor::run(&remote, arguments).await,
            Command::Bench(command) => bench(&remote, *command).await,
            Command::Login(arguments) => login::login(&remote, arguments).await,
            Command::Logout(arguments) => login::logout(&remote, arguments),
            Command::Completions(completions) => Ok(completions.print(Cli::command())?),
            Command::Top(arguments) => top::run(&remote, arguments).await,
            Command::Usage(arguments) => usage::run(&remote, arguments).await,
            Command::Lease(command) => top::lease(&remote, command).await,
        }
    })
}

async fn bench(remote: &Remote, command: telegpu_bench::Command) -> Result<()> {
    let login = remote.login()?;
    let server = telegpu_bench::Server {
        address: login.server,
        credentials: login.credentials,
        options: remote.options(),
    };
    // The first signal ends the load with a report, and the second ends the program.
    let interrupt = async {
        signals::stop_signal().await;
        signals::exit_on_next_signal();
    };
    match telegpu_bench::run(server, command, interrupt).await? {
        Ending::Finished => Ok(()),
        Ending::Interrupted => signals::exit_interrupted(),
    }
}
