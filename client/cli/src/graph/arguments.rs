//! The arguments that name a graph and its inputs, which `graph run` and `graph inspect` share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use telegpu_bench::graph_file::{Preparation, read_graph};
use telegpu_client::Model;
use telegpu_files::{Hints, misnamed_input, named_file, read_input, unique};
use telegpu_graph::{Graph, HostTensor, InputDef};

#[derive(Args)]
pub struct GraphArguments {
    /// A graph file in JSON, or an .onnx file
    pub graph: PathBuf,
    /// An input of the graph: a tensor file, - for stdin, or FILE:TENSOR for one of several
    #[arg(long = "in", value_name = "NAME=FILE", value_parser = named_file)]
    pub inputs: Vec<(String, String)>,
    /// Run every operation as a step of its own
    #[arg(long)]
    no_fuse: bool,
    #[command(flatten)]
    preparation: Preparation,
    #[command(flatten)]
    hints: Hints,
}

impl GraphArguments {
    pub fn read_graph(&self) -> Result<(Model, Graph)> {
        read_graph(&self.graph, self.no_fuse, &self.preparation)
    }

    /// Gives an entry for each of the graph's inputs, with the values of its file if one is named.
    pub fn inputs(&self, model: &Model, graph: &Graph, needs_all: bool) -> Result<Vec<Option<HostTensor>>> {
        let weights = model.weights.keys().map(|name| (name.clone(), None));
        let named =
            weights.chain(unique(&self.inputs, "--in")?.into_iter().map(|(name, file)| (name, Some(file))));
        let files: Vec<_> = if needs_all {
            graph.arrange_inputs(named).map_err(misnamed_input)?
        } else {
            graph
                .arrange_some_inputs(named)
                .map_err(misnamed_input)?
                .into_iter()
                .map(Option::flatten)
                .collect()
        };
        let read = |(input, file): (&InputDef, Option<String>)| {
            file.map(|file| read_input(input, &file, &self.hints)).transpose()
        };
        graph.inputs().iter().zip(files).map(read).collect()
    }
}
