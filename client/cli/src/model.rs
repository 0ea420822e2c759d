//! `telegpu model`.

use std::io::Write;

use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;
use telegpu_files::note;
use telegpu_graph::{Quoted, printable, say};
use telegpu_reports::{model_json, model_notes, models_table, versions_text};

use crate::remote::Remote;

#[derive(Subcommand)]
pub enum Command {
    /// Show the models that are served, and those that only lie in the server's folder
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Serve a model from the server's folder. If it does not load, what was served stays. For admins
    Load {
        name: String,
        /// [default: those that the model's settings name, or else the highest in the folder]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
    },
    /// Stop serving a model, and free its memory. For admins
    Unload { name: String },
}

pub async fn run(remote: &Remote, command: Command) -> Result<()> {
    let connection = remote.connection()?;
    match command {
        Command::List { json } => {
            let models = connection.models().await?;
            if models.is_empty() {
                note("the server has no models; it takes them from the folder of `telegpud --models DIR`");
            }
            let text = if json {
                format!("{:#}", Value::from_iter(models.iter().map(model_json)))
            } else {
                models_table(&models)
            };
            writeln!(std::io::stdout(), "{text}")?;
        }
        Command::Load { name, version } => {
            let model = connection.load_model(&name, version).await?;
            say(format_args!(
                "serving version {} of {} on {}",
                versions_text(&model),
                Quoted(&name),
                printable(&model.devices.join(", "))
            ));
            for line in model_notes(&model) {
                say(line);
            }
        }
        Command::Unload { name } => {
            connection.unload_model(&name).await?;
            say(format_args!("unloaded {}", Quoted(&name)));
        }
    }
    Ok(())
}
