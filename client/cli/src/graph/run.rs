//! `telegpu graph run`.

use std::num::NonZeroU32;

use anyhow::Result;
use clap::Args;
use telegpu_files::Output;

use super::arguments::GraphArguments;
use crate::remote::{self, Remote};

#[derive(Args)]
pub struct Arguments {
    /// Run the graph this many times, and report the time of one run. State carries over
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU32,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    graph: GraphArguments,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let (model, graph) = arguments.graph.read_graph()?;
    // State comes out too, as the last run left it.
    let states = graph.states().iter().filter(|state| !graph.outputs().contains(state));
    let results = Vec::from_iter(graph.outputs().iter().chain(states).copied());
    let destination = arguments.output.prepare()?;
    let GraphArguments { graph: path, inputs, .. } = &arguments.graph;
    let model_files = model.data_files.iter().chain([path]).filter_map(|file| file.to_str());
    destination.refuse_overwriting(inputs.iter().map(|(_, source)| source.as_str()).chain(model_files))?;
    let inputs = arguments.graph.inputs(&model, &graph, true)?;
    let all = inputs
        .iter()
        .enumerate()
        .filter_map(|(input, given)| Some((input, given.as_ref().or(model.weights.get(graph.name(input)))?)));
    let known = all.map(|(input, values)| graph.known_input(input, values.spec(), Some(values)));
    let known = known.collect::<Result<Vec<_>, _>>()?;
    let concrete = graph.concretize(&known).map_err(|error| graph.explain_length(&known, error))?;
    destination.check_fit(&Vec::from_iter(results.iter().map(|&value| concrete.spec(value).clone())))?;

    let outputs = remote
        .with_lease(model.definition.has_own_kernels(), async |gpu| {
            let created = gpu.load_model(&model)?;
            let mut launch = created.launch().repeat(arguments.repeat.get());
            let mut states = Vec::new();
            for (input, values) in
                inputs.into_iter().enumerate().filter_map(|(input, given)| Some((input, given?)))
            {
                let state = graph.is_state(input).then(|| gpu.upload(&values)).transpose()?;
                launch = match &state {
                    Some(state) => launch.input(graph.name(input), state),
                    None => launch.input(graph.name(input), values),
                };
                states.extend(state.map(|state| (graph.name(input), state)));
            }
            let launch = launch.submit()?;
            created.ready().await?;
            let mut outputs = launch.await.map_err(|error| graph.explain_length(&known, error))?;
            for (name, state) in states {
                outputs.tensors.insert(name.to_owned(), state.download().await?);
            }
            Ok(outputs)
        })
        .await?;
    remote::report(&outputs.run, arguments.repeat.get());
    destination.write(
        &results
            .into_iter()
            .map(|value| graph.name(value))
            .map(|name| Ok((name, outputs.get(name)?)))
            .collect::<Result<Vec<_>>>()?,
    )
}
