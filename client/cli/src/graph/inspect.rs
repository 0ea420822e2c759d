//! `telegpu graph inspect`.

use std::io::Write;

use anyhow::Result;
use clap::{Args, ValueEnum};
use telegpu_files::{UsageError, misnamed_input, named_extent, unique};
use telegpu_reports::inspection::{dot, json, sources, svg, table};

use super::arguments::GraphArguments;
use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    graph: GraphArguments,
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
    /// The CUDA C++ of the generated kernels
    Source,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let (model, graph) = arguments.graph.read_graph()?;
    let inputs = arguments.graph.inputs(&model, &graph, false)?;
    let dims = unique(&arguments.dims, "--dim")?;
    let specs = Vec::from_iter(inputs.iter().map(|values| values.as_ref().map(|values| values.spec())));
    let specs = graph.complete_specs(&specs, &dims).map_err(|error| UsageError(error.to_string()))?;
    for (input, spec) in specs.iter().enumerate() {
        graph.known_input(input, spec, inputs[input].as_ref()).map_err(misnamed_input)?;
    }

    let inspection = remote
        .with_lease(model.definition.has_own_kernels(), async |gpu| {
            let created = gpu.load_model(&model)?;
            created.ready().await?;
            let mut inspector = created.inspect().profile(arguments.profile);
            for (name, extent) in dims {
                inspector = inspector.dim(name, extent);
            }
            for (input, values) in graph.inputs().iter().zip(inputs) {
                if let Some(values) = values {
                    inspector = inspector.input(&input.name, values);
                }
            }
            Ok(inspector.await?)
        })
        .await?;
    let text = match arguments.format {
        Format::Table => table(&inspection),
        Format::Json => serde_json::to_string_pretty(&json(&inspection))?,
        Format::Dot => dot(&inspection),
        Format::Svg => svg(&inspection)?,
        Format::Source => sources(&inspection),
    };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
