//! `telegpu graph`.

mod arguments;
mod inspect;
mod run;

use anyhow::Result;
use clap::Subcommand;

use crate::remote::Remote;

#[derive(Subcommand)]
pub enum Command {
    /// Run a graph file or an ONNX model
    Run(run::Arguments),
    /// Show a graph as written, and the CUDA graph that really runs
    Inspect(inspect::Arguments),
}

pub async fn run(remote: &Remote, command: Command) -> Result<()> {
    match command {
        Command::Run(arguments) => run::run(remote, arguments).await,
        Command::Inspect(arguments) => inspect::run(remote, arguments).await,
    }
}
