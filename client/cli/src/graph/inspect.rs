//! `telegpu graph inspect`.

use std::io::Write;

use anyhow::Result;
use clap::{Args, ValueEnum};
use telegpu_client::views;

use super::{Source, misnamed_input, named_extent, unique};
use crate::WrongCall;
use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// A symbolic dimension. One that is not given is 1
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_extent)]
    dims: Vec<(String, u64)>,
    /// Also run and time each node, with zeros for inputs that are not given
    #[arg(long)]
    profile: bool,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(ValueEnum, Clone, Copy)]
enum Format {
    Table,
    Json,
    Dot,
    Svg,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let (model, graph) = arguments.source.read_graph()?;
    let (inputs, dims) = (arguments.source.inputs(&model, &graph, false)?, unique(&arguments.dims, "--dim")?);
    let specs = Vec::from_iter(inputs.iter().map(|values| values.as_ref().map(|values| values.spec())));
    for (input, spec) in
        graph.complete_specs(&specs, &dims).map_err(|error| WrongCall(error.to_string()))?.iter().enumerate()
    {
        graph.known_input(input, spec, inputs[input].as_ref()).map_err(misnamed_input)?;
    }

    let inspection = remote
        .with_lease(model.definition.has_own_kernels(), async |gpu| {
            let created = gpu.load_model(&model)?;
            created.ready().await?;
            let inspector = dims
                .into_iter()
                .fold(created.inspect(), |inspector, (name, extent)| inspector.dim(name, extent));
            let given =
                graph.inputs().iter().zip(inputs).filter_map(|(input, values)| Some((&input.name, values?)));
            Ok(given
                .fold(inspector, |inspector, (name, values)| inspector.input(name, values))
                .profile(arguments.profile)
                .await?)
        })
        .await?;
    let text = match arguments.format {
        Format::Table => views::table(&inspection),
        Format::Json => serde_json::to_string_pretty(&views::json(&inspection))?,
        Format::Dot => views::dot(&inspection),
        Format::Svg => views::svg(&inspection)?,
    };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
