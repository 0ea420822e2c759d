//! A launch of a cached graph.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clap::Args;
use telegpu_client::{DType, GraphBuilder, HostTensor, Model, Operand, TensorSpec};
use telegpu_files::{Hints, UsageError, misnamed_input, named_extent, named_file, read_input, unique};
use telegpu_graph::ops::Primitive;
use telegpu_graph::{Concrete, Graph, Quoted};

use super::case::{Answer, Case, Route, Sender};
use super::session::Session;
use super::workload::{Workload, file_in, replace};
use crate::check::{Oracle, ResultPlace};
use crate::graph_file::{Preparation, precision, read_graph};
use crate::input_cache::InputCache;
use crate::values;

const BUILT_IN_SIDE: u64 = 512;

#[derive(Args, Clone)]
pub struct Launch {
    /// A graph file or an .onnx file [default: the f32 product of a, which is m×k, and b, which is k×n]
    graph: Option<PathBuf>,
    /// An input, in place of a generated one: a tensor file, or FILE:TENSOR
    #[arg(long = "in", value_name = "NAME=FILE", value_parser = named_file)]
    inputs: Vec<(String, String)>,
    /// A symbolic dimension. One that is not given is 1, or 512 in the built-in graph
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_extent)]
    dims: Vec<(String, u64)>,
    /// Send the inputs with each request, and get the outputs back [default: all stay on the device]
    #[arg(long)]
    inline: bool,
    #[command(flatten)]
    preparation: Preparation,
    #[command(flatten)]
    hints: Hints,
}

impl Workload for Launch {
    const NAME: &str = "launch";
    const SETTINGS: &[&str] =
        &["graph", "in.NAME", "dim.NAME", "inline", "precision", "pooling", "normalize"];

    fn set(&mut self, name: &str, value: &str, folder: &Path) -> Result<bool, String> {
        match (name, name.split_once('.')) {
            ("graph", _) => self.graph = Some(folder.join(value)),
            ("inline", _) => self.inline = values::switch(value)?,
            ("precision", _) => self.preparation.precision = Some(precision(value)?),
            ("pooling", _) => {
                self.preparation.pooling = Some(value.parse().map_err(|_| "write mean or first")?)
            }
            ("normalize", _) => self.preparation.normalize = values::switch(value)?,
            (_, Some(("in", input))) => replace(&mut self.inputs, input, file_in(folder, value)),
            (_, Some(("dim", dim))) => {
                replace(&mut self.dims, dim, value.parse().map_err(|_| "write a whole number")?)
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn sources(&self) -> Vec<String> {
        let graph = self.graph.iter().map(|path| path.display().to_string());
        graph.chain(self.inputs.iter().map(|(_, source)| source.clone())).collect()
    }

    fn case(&self, cache: &mut InputCache) -> Result<Case> {
        let Preparation { precision, pooling, normalize, .. } = self.preparation;
        ensure!(pooling.is_some() || !normalize, UsageError("normalize needs pooling; set that too".into()));
        let (model, graph) = match &self.graph {
            Some(path) => read_graph(path, false, &self.preparation)?,
            None if precision.is_none() && pooling.is_none() => built_in()?,
            None => bail!(UsageError("precision and pooling are for a model; name its file".into())),
        };
        let inputs = self.inputs(&model, &graph, cache)?;
        let known = inputs
            .iter()
            .enumerate()
            .map(|(input, values)| graph.known_input(input, values.spec(), Some(values)));
        let concrete = graph.concretize(&known.collect::<Result<Vec<_>, _>>()?)?;
        let outputs = concrete.output_specs(&graph);
        let (name, oracle) = match &self.graph {
            None => (
                format!("of {} by {}", inputs[0].spec(), inputs[1].spec()),
                Oracle::product(&inputs[0], &inputs[1], &outputs[0], false),
            ),
            Some(path) if graph.has_stages() => {
                ensure!(self.inline, UsageError("some of the graph's shapes depend on data, so its outputs cannot stay on the device; add --inline".into()));
                (path.display().to_string(), Oracle::None("the shapes of its results depend on data"))
            }
            Some(path) if graph.states().is_empty() => {
                (path.display().to_string(), Oracle::repeating(&outputs))
            }
            Some(path) => {
                (path.display().to_string(), Oracle::None("the graph has state, so its results vary"))
            }
        };
        let name = precision.map(|dtype| format!("{name} in {dtype}")).unwrap_or(name);
        if let Some(&input) = graph
            .donated()
            .iter()
            .find(|&&input| !self.inline || model.weights.contains_key(graph.name(input)))
        {
            let name = Quoted(graph.name(input));
            bail!(UsageError(format!(
                "each launch uses up the donated input {name}; send it each time, with --inline"
            )));
        }
        let flops = flops(&graph, &concrete);
        let prepared = Prepared { model, graph, inputs, outputs, is_inline: self.inline };
        Ok(Case {
            label: format!("launch {name}, {}", if self.inline { "inline" } else { "resident" }),
            flops,
            bytes: prepared.bytes(),
            tokens: 0,
            route: if prepared.model.definition.has_own_kernels() {
                Route::LeaseWithOwnKernels
            } else {
                Route::Lease
            },
            oracle,
            prepare: Box::new(move |session| prepared.sender(session)),
        })
    }
}

fn built_in() -> Result<(Model, Graph)> {
    let builder = GraphBuilder::default();
    let a = builder.input("a", DType::F32, ["m", "k"]);
    let b = builder.input("b", DType::F32, ["k", "n"]);
    builder.op("Gemm", [a, b]).output("product");
    let definition = builder.definition();
    Ok(Graph::check(&definition).map(|graph| (definition.into(), graph))?)
}

/// Counts only the operations of matrix products and convolutions, as is usual.
fn flops(graph: &Graph, concrete: &Concrete) -> f64 {
    let products = graph.results().filter(|&(value, _)| {
        matches!(
            concrete.primitives[value],
            Primitive::Gemm(_) | Primitive::Attention(_) | Primitive::Convolution(_)
        )
    });
    let costs = products.filter_map(|(value, node)| {
        let operands = Vec::from_iter(node.operands().map(|operand| concrete.spec(operand)));
        concrete.primitives[value].cost(&operands, concrete.spec(value))
    });
    costs.map(|cost| cost.flops).sum()
}

impl Launch {
    fn inputs(&self, model: &Model, graph: &Graph, cache: &mut InputCache) -> Result<Vec<HostTensor>> {
        let files = graph.arrange_some_inputs(unique(&self.inputs, "--in")?).map_err(misnamed_input)?;
        let given = graph.inputs().iter().zip(files).map(|(input, file)| {
            file.map(|file| cache.file(&file, Some(input.dtype), || read_input(input, &file, &self.hints)))
                .or_else(|| model.weights.get(&input.name).cloned().map(Ok))
                .transpose()
        });
        let given = given.collect::<Result<Vec<_>>>()?;
        let mut dims = unique(&self.dims, "--dim")?;
        if self.graph.is_none() {
            let [a, b] = [0, 1].map(|input| given[input].is_some());
            for (name, _) in [("m", a), ("n", b), ("k", a || b)].into_iter().filter(|(_, is_given)| !is_given)
            {
                dims.entry(name.to_owned()).or_insert(BUILT_IN_SIDE);
            }
        }
        let specs = Vec::from_iter(given.iter().map(|values| values.as_ref().map(HostTensor::spec)));
        let specs = graph.complete_specs(&specs, &dims).map_err(|error| UsageError(error.to_string()))?;
        let mut generate = |input, spec| {
            let name = graph.name(input);
            ensure!(
                !graph.decides_shape(input),
                UsageError(format!("input {} decides a shape; give its values with --in", Quoted(name)))
            );
            cache.generate(name, spec)
        };
        let inputs = given.into_iter().zip(&specs).enumerate();
        inputs.map(|(input, (values, spec))| values.map_or_else(|| generate(input, spec), Ok)).collect()
    }
}

struct Prepared {
    model: Model,
    graph: Graph,
    inputs: Vec<HostTensor>,
    outputs: Vec<TensorSpec>,
    is_inline: bool,
}

impl Prepared {
    fn bytes(&self) -> u64 {
        let sent = self
            .inputs
            .iter()
            .enumerate()
            .filter(|&(input, _)| !self.graph.is_state(input) && !self.is_weight(input));
        let moved = sent.map(|(_, values)| values.spec()).chain(&self.outputs).filter(|_| self.is_inline);
        moved.map(TensorSpec::bytes).fold(0, u64::saturating_add)
    }

    fn is_weight(&self, input: usize) -> bool {
        self.model.weights.contains_key(self.graph.name(input))
    }

    fn operand(&self, input: usize, session: &Session) -> telegpu_client::Result<Operand> {
        if self.graph.is_state(input) {
            return Ok(session.gpu()?.upload(&self.inputs[input])?.into());
        }
        session.operand(
            &self.inputs[input],
            (self.is_inline && !self.is_weight(input)) || self.graph.decides_shape(input),
        )
    }

    fn sender(&self, session: &Session) -> telegpu_client::Result<Sender> {
        let inputs = (0..self.inputs.len())
            .map(|input| Ok((self.graph.name(input).to_owned(), self.operand(input, session)?)));
        let inputs = inputs.collect::<telegpu_client::Result<Vec<_>>>()?;
        let names: Arc<[String]> = self.graph.output_names().map(str::to_owned).collect();
        let outputs = (!self.is_inline).then(|| session.sampler()?.outputs(&self.outputs)).transpose()?;
        let graph = session.gpu()?.build_graph(&self.model.definition)?;
        Ok(Arc::new(move || {
            let launch =
                inputs.iter().fold(graph.launch(), |launch, (name, input)| launch.input(name, input));
            let targets = names.iter().zip(outputs.iter().flat_map(|outputs| outputs.for_writing()));
            let pending =
                targets.fold(launch, |launch, (name, tensor)| launch.output(name, tensor)).submit()?;
            let outputs = outputs.clone();
            let names = names.clone();
            Ok(Box::pin(async move {
                let done = pending.await?;
                let results = match outputs {
                    Some(outputs) => ResultPlace::Overwritten(outputs),
                    None => ResultPlace::Host(
                        names.iter().map(|name| done.get(name).cloned()).collect::<Result<_, _>>()?,
                    ),
                };
                Ok(Answer { device_time: done.run.device_time, batch_size: None, results })
            }))
        }))
    }
}
