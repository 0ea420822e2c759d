//! One version of a model, as it was read. It is kept, so that a new worker gets what the old one had.

use std::sync::Arc;

use foldhash::HashMap;
use telegpu_graph::{
    Concrete, DType, Error, Graph, HostTensor, Known, Quoted, Reason, Result, printable, quoted_list, refuse,
};
use telegpu_hub::Vocabulary;
use telegpu_proto::v1::{DataType, ModelInfo, ModelTrial, TrialKind, TrialVerdict};

use super::config::ModelConfig;
use super::layout::{Axis, Extent, Layout, Port};
use super::sequence::Sequence;
use super::signature::Signature;
use super::text_model::{IDS, MASK, TYPES, TextModel};
use super::weight::Weight;

#[derive(Clone)]
pub struct Model {
    pub name: String,
    pub version: u64,
    pub config: ModelConfig,
    pub graph: Arc<Graph>,
    /// The weights are the graph's last inputs.
    pub weights: Vec<Weight>,
    pub layout: Layout,
    pub signature: Signature,
    pub sequence: Sequence,
    /// This is set if the graph takes packed texts.
    pub vocabulary: Option<Vocabulary>,
    /// How the model takes text, or why it takes none.
    pub text: Result<Arc<TextModel>>,
    /// The inputs that a request has. They are those of the layout, unless the server packs them first.
    ports: Vec<Port>,
    trials: Vec<ModelTrial>,
    input_positions: HashMap<String, usize>,
    output_positions: HashMap<String, usize>,
}

/// What a model is made of.
#[derive(Clone)]
pub struct Parts {
    pub name: String,
    pub version: u64,
    pub config: ModelConfig,
    pub graph: Arc<Graph>,
    pub weights: Vec<Weight>,
}

impl Model {
    pub fn new(parts: Parts) -> Result<Self> {
        let Parts { graph, config, .. } = &parts;
        if graph.has_stages() && (config.batching.is_some() || config.padding.is_some()) {
            refuse!(
                InvalidRequest,
                "some of the model's shapes depend on data, so one request's results cannot be told from another's; remove [batching] and [padding]"
            );
        }
        let known_weights = known(&parts.weights);
        let mut layout = Layout::of_inputs(graph, &known_weights, config)?;
        let sequence = Sequence::of(graph, &known_weights, &layout);
        layout
            .probe(graph, &known_weights, &sequence)
            .map_err(|error| explain_padding(&sequence, &layout, error))?;
        for (port, filler) in layout.inputs.iter().filter_map(|port| Some((port, port.filler.as_ref()?))) {
            check_indices(port, filler).map_err(|error| error.within("[padding]"))?;
        }
        let ports = layout.inputs.clone();
        Ok(Self::assemble(parts, layout, sequence, ports))
    }

    /// Makes a model whose graph takes packed texts, in batches of up to this extent.
    pub fn packed(parts: Parts, vocabulary: Vocabulary, largest: Extent) -> Result<Self> {
        let sequence = Sequence::packed(vocabulary.longest);
        let concrete = sequence.concretize(&parts.graph, &known(&parts.weights), 1)?;
        let outputs =
            parts.graph.output_names().zip(concrete.output_specs(&parts.graph)).map(|(name, spec)| {
                Port::new(name, Some(spec.dtype()), vec![Axis::Rows, Axis::Fixed(spec.shape()[1])])
            });
        let layout = Layout::packed(outputs.collect(), largest);
        let limits = [(IDS, Some(vocabulary.ids)), (MASK, None), (TYPES, vocabulary.types)];
        let ports = limits.map(|(name, index_limit)| Port {
            index_limit,
            ..Port::new(name, Some(DType::I64), vec![Axis::Rows, Axis::Length])
        });
        Ok(Self { vocabulary: Some(vocabulary), ..Self::assemble(parts, layout, sequence, ports.into()) })
    }

    fn assemble(parts: Parts, layout: Layout, sequence: Sequence, ports: Vec<Port>) -> Self {
        let Parts { name, version, mut config, graph, weights } = parts;
        if layout.is_packed {
            config.batching = None;
        }
        Self {
            signature: Signature::new(&ports, &layout, &config),
            input_positions: positions(&ports),
            output_positions: positions(&layout.outputs),
            trials: Vec::new(),
            vocabulary: None,
            text: Err(Reason::Unsupported.error("it has no tokenizer.json; put one beside the model")),
            name,
            version,
            config,
            graph,
            weights,
            layout,
            sequence,
            ports,
        }
    }

    /// Attaches the trials' reports to the model, and turns off any padding or batching that they found to
    /// change its results.
    pub fn after(self, trials: Vec<ModelTrial>) -> Result<Self> {
        let differs = |kind| {
            trials.iter().any(|trial| trial.kind() == kind && trial.verdict() == TrialVerdict::Differs)
        };
        if !differs(TrialKind::Padding) && !differs(TrialKind::Batching) {
            return Ok(Self { trials, ..self });
        }
        let mut config = self.config.clone();
        if differs(TrialKind::Padding) {
            config.padding = None;
        }
        if differs(TrialKind::Batching) {
            config.batching = None;
        }
        let Self { name, version, graph, weights, text, .. } = self;
        Ok(Self { trials, text, ..Self::new(Parts { name, version, config, graph, weights })? })
    }

    /// Rewords a bucket's error, if its cause is a padded length beyond the longest that the model takes.
    pub fn explain_padding(&self, error: Error) -> Error {
        if self.layout.is_packed { error } else { explain_padding(&self.sequence, &self.layout, error) }
    }

    pub fn not_finite(&self) -> Error {
        let remedy = match self.config.precision {
            Some(DType::F16) => r#"it overflows f16, so set precision = "bf16" or "f32" in model.toml"#,
            _ => "check the model's weights",
        };
        Reason::Overflow.error(format!("the model gave a result that is not finite; {remedy}"))
    }

    /// Puts a request's inputs into the model's order.
    pub fn arrange(&self, mut named: Vec<(String, HostTensor)>) -> Result<Vec<Option<HostTensor>>> {
        self.signature.reshape_inputs(&mut named)?;
        let mut arranged = vec![None; self.ports.len()];
        for (name, values) in named {
            let input = position("input", &self.ports, &self.input_positions, &name)?;
            let earlier = arranged[input].replace(values);
            if earlier.is_some() {
                refuse!(InvalidRequest, "input {} is given twice; remove one", Quoted(&name));
            }
        }
        Ok(arranged)
    }

    /// Checks a request's inputs, and puts them into the model's order.
    pub fn check_inputs(&self, named: Vec<(String, HostTensor)>) -> Result<Vec<HostTensor>> {
        let ports = &self.ports;
        let arranged = self.arrange(named)?;
        if arranged.iter().any(Option::is_none) {
            let missing = ports.iter().zip(&arranged).filter(|(_, values)| values.is_none());
            let missing = quoted_list(missing.map(|(port, _)| port.name.as_str()));
            refuse!(InvalidRequest, "the model needs a tensor for each input; missing: {missing}");
        }
        let inputs = Vec::from_iter(arranged.into_iter().flatten());
        self.graph.check_fit(inputs.iter().map(HostTensor::spec).enumerate())?;
        for (port, values) in ports.iter().zip(&inputs) {
            check_indices(port, values).map_err(|error| self.explain(error, &inputs))?;
        }
        Ok(inputs)
    }

    /// Adds the model's maximum length to an error, if a request with these inputs failed for exceeding it.
    pub fn explain(&self, error: Error, inputs: &[HostTensor]) -> Error {
        self.sequence.explain(error, self.sequence.length_of(inputs))
    }

    /// Returns the positions of the named outputs, or of the usual ones if no name is given.
    pub fn find_outputs(&self, names: &[String]) -> Result<Vec<usize>> {
        let ports = &self.layout.outputs;
        if names.is_empty() {
            return Ok(self.signature.usual_outputs.clone());
        }
        let mut is_found = vec![false; ports.len()];
        let find = |name: &String| {
            let output = position("output", ports, &self.output_positions, name)?;
            if std::mem::replace(&mut is_found[output], true) {
                refuse!(InvalidRequest, "output {} is asked for twice; remove one", Quoted(name));
            }
            Ok(output)
        };
        names.iter().map(find).collect()
    }

    /// Returns the shapes and shape-deciding values of a request's inputs, once they are packed into a batch
    /// of this extent. They select the plan.
    pub fn known_inputs(&self, inputs: &[HostTensor], extent: Extent) -> Result<Vec<Known>> {
        let known = |(input, (port, values)): (usize, (&Port, &HostTensor))| {
            self.graph.known_input(input, &port.resized(values.spec(), extent)?, Some(values))
        };
        self.layout.inputs.iter().zip(inputs).enumerate().map(known).collect()
    }

    /// Infers the shape of every value of the graph, for a request of one row and this length.
    pub fn concretize(&self, length: u64) -> Result<Concrete> {
        self.sequence.concretize(&self.graph, &known(&self.weights), length)
    }

    /// Appends the weights to a request's inputs, which makes the graph's full list of inputs.
    pub fn with_weights(&self, inputs: &[Known]) -> Vec<Known> {
        [inputs, &known(&self.weights)].concat()
    }

    /// Gives each input with the shape that callers see.
    pub fn public_inputs(&self) -> impl Iterator<Item = (&Port, Vec<i64>)> {
        self.ports.iter().map(|port| (port, self.signature.inputs.shape_of(port)))
    }

    /// Gives each of the usual outputs in the same way.
    pub fn public_outputs(&self) -> impl Iterator<Item = (&Port, Vec<i64>)> {
        let ports = self.signature.usual_outputs.iter().map(|&output| &self.layout.outputs[output]);
        ports.map(|port| (port, self.signature.outputs.shape_of(port)))
    }

    fn ignored_settings(&self) -> Vec<String> {
        [&self.config.ignored[..], &self.signature.conflicts].concat()
    }

    pub fn note_on_ignored(&self, title: &str) -> Option<String> {
        let ignored = Some(self.ignored_settings()).filter(|ignored| !ignored.is_empty())?;
        Some(printable(&format!("{title}: of config.pbtxt, these are ignored: {}", ignored.join(", "))))
    }

    pub fn describe(&self) -> ModelInfo {
        let Layout { is_packed, lengths, .. } = &self.layout;
        let text = self.text.as_deref().ok();
        ModelInfo {
            version: Some(self.version),
            weight_bytes: self.weights.iter().map(|weight| weight.spec().bytes()).sum(),
            precision: self.config.precision.map_or(DataType::Unspecified, DataType::from).into(),
            max_batch_size: self.layout.max_batch_size().unwrap_or(0),
            padded_lengths: if *is_packed { Vec::new() } else { lengths.clone() },
            max_batch_tokens: lengths.last().copied().filter(|_| *is_packed),
            text_task: text.map(TextModel::task_name).unwrap_or_default().to_owned(),
            max_text_length: text.map(|text| text.tokenizer.max_length),
            inputs: self.ports.iter().map(Port::describe).collect(),
            outputs: self.layout.outputs.iter().map(Port::describe).collect(),
            max_length: self.sequence.longest,
            sample_length: self.sequence.sample,
            trials: self.trials.clone(),
            ignored_settings: self.ignored_settings(),
            ..ModelInfo::default()
        }
    }
}

fn explain_padding(sequence: &Sequence, layout: &Layout, error: Error) -> Error {
    match (layout.lengths.last(), sequence.longest) {
        (Some(&length), Some(longest)) if length > longest && error.can_mean_too_long() => {
            error.reason().error(format!(
                "[padding] has a length of {length}, and the longest that the model takes is {longest}; remove the longer ones"
            ))
        }
        _ => error,
    }
}

fn positions(ports: &[Port]) -> HashMap<String, usize> {
    ports.iter().map(|port| port.name.clone()).zip(0..).collect()
}

fn position(kind: &str, ports: &[Port], positions: &HashMap<String, usize>, name: &str) -> Result<usize> {
    positions.get(name).copied().ok_or_else(|| {
        let known = quoted_list(ports.iter().map(|port| port.name.as_str()));
        Reason::InvalidRequest.error(format!("the model has no {kind} {}; it has {known}", Quoted(name)))
    })
}

/// Checks that an input's indices lie within their table. The device checks too, but there one bad token
/// would make its whole batch run again.
fn check_indices(port: &Port, values: &HostTensor) -> Result<()> {
    let Some(limit) = port.index_limit else { return Ok(()) };
    let is_outside = |index: &i64| !(-(limit as i64)..limit as i64).contains(index);
    let outside = match values.dtype() {
        DType::I64 => values.bytes().as_chunks().0.iter().copied().map(i64::from_le_bytes).find(is_outside),
        _ => values.iter_f64().map(|index| index as i64).find(is_outside),
    };
    let place = || format!("input {}", Quoted(&port.name));
    outside.map_or(Ok(()), |index| Err(Error::index_out_of_range(index, limit).within(place())))
}

fn known(weights: &[Weight]) -> Vec<Known> {
    weights.iter().map(|weight| weight.spec().clone().into()).collect()
}
