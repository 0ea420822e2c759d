//! `telegpu graph run`.

use std::collections::HashMap;
use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use telegpu_graph::{Graph, GraphDef, HostTensor, InputDef, Quoted, Size};

use crate::files::{self, Destination};
use crate::remote::{self, Remote};
use crate::{WrongCall, convert, note};

/// Far more than the largest graph that a server takes.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Args)]
pub struct Arguments {
    /// The graph file, in JSON
    graph: PathBuf,
    /// An input of the graph: a .npy or .safetensors file, or FILE:TENSOR for one of several
    #[arg(long = "in", value_name = "NAME=FILE", value_parser = named_file)]
    inputs: Vec<(String, String)>,
    /// Run the graph this many times, and report the time of one run
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU32,
    /// A .npz or .safetensors file, or .npy for a single output [default: text on stdout]
    #[arg(short, value_name = "OUT")]
    output: Option<String>,
}

fn named_file(text: &str) -> Result<(String, String), &'static str> {
    let (name, file) =
        text.split_once('=').ok_or("write the input's name and its file, such as x=batch.npy")?;
    Ok((name.to_owned(), file.to_owned()))
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let (definition, graph) =
        read_graph(&arguments.graph).with_context(|| arguments.graph.display().to_string())?;
    let destination = Destination::prepare(arguments.output.as_deref(), graph.outputs().len())?;
    let sources = graph.inputs().iter().zip(arrange(&graph, arguments.inputs)?);
    let inputs: Vec<_> = sources.map(|(input, source)| read_input(input, &source)).collect::<Result<_>>()?;
    graph.value_specs(&inputs.iter().map(|input| input.spec().clone()).collect::<Vec<_>>())?;

    let outputs = remote
        .with_lease(async |gpu| {
            let launch = gpu.create_graph(&definition)?.launch().repeat(arguments.repeat.get());
            let named = graph.inputs().iter().zip(inputs);
            Ok(named.fold(launch, |launch, (input, values)| launch.input(&input.name, values)).await?)
        })
        .await?;
    remote::report(&outputs.run, arguments.repeat.get());
    destination
        .write(&graph.output_names().map(|name| Ok((name, outputs.get(name)?))).collect::<Result<Vec<_>>>()?)
}

fn read_graph(path: &Path) -> Result<(GraphDef, Graph)> {
    ensure!(
        path.extension().is_none_or(|extension| extension != "onnx"),
        "this version cannot read ONNX; write the graph as JSON"
    );
    let mut text = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "a graph file may have {} at most; tensors go in with --in",
        Size(MAX_FILE_BYTES)
    );
    let definition = GraphDef::from_json(text)?;
    let graph = Graph::check(&definition)?;
    Ok((definition, graph))
}

fn arrange(graph: &Graph, given: Vec<(String, String)>) -> Result<Vec<String>, WrongCall> {
    let mut sources = HashMap::new();
    for (name, source) in given {
        if sources.insert(name.clone(), source).is_some() {
            return Err(WrongCall(format!("the input {} is given twice; keep one --in", Quoted(&name))));
        }
    }
    graph.arrange_inputs(sources).map_err(|error| WrongCall(format!("{error}. Give each as --in NAME=FILE")))
}

fn read_input(input: &InputDef, source: &str) -> Result<HostTensor> {
    let (name, values) = (format!("input {}", Quoted(&input.name)), files::read(source, Some(input.dtype))?);
    if values.dtype() != input.dtype {
        note(format_args!(
            "{name} is {}; converting it to {}, as the graph declares",
            values.dtype(),
            input.dtype
        ));
    }
    convert::cast(&name, &values, input.dtype)
}
