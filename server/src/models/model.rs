//! One version of a model in host memory. It stays there, so that a new worker gets what the old one had.

use std::sync::Arc;

use telegpu_graph::{
    DType, Error, Graph, HostTensor, Known, PoolingMethod, Quoted, Reason, Result, Scalar, quoted_list,
    refuse,
};
use telegpu_proto::v1::{DataType, ModelInfo};

use super::config::ModelConfig;
use super::folder::Source;
use super::layout::{Layout, Port};
use crate::config::Limits;

pub struct Model {
    pub name: String,
    pub version: u64,
    pub config: ModelConfig,
    pub graph: Arc<Graph>,
    /// The graph's last inputs.
    pub weights: Vec<HostTensor>,
    pub layout: Layout,
}

impl Model {
    /// It blocks for as long as the files take.
    pub fn read(Source { name, version, model, config }: Source, limits: &Limits) -> Result<Self> {
        let config = config.map_or_else(|| Ok(ModelConfig::default()), |path| ModelConfig::read(&path))?;
        let mut model = telegpu_graph::Model::from_onnx(model, true)?;
        if let Some(pooling) = config.pooling() {
            let has_one_input = model.definition.inputs.len() == model.weights.len() + 1;
            if pooling.method == PoolingMethod::Mean && has_one_input && config.padding.is_some() {
                refuse!(
                    InvalidRequest,
                    "the model has no mask beside its input, so a mean would count the padding; remove [padding]"
                );
            }
            model = model.with_pooling(&pooling)?;
        }
        if let Some(precision) = config.precision {
            model = model.with_precision(precision)?;
        }
        let (nodes, limit) = (model.definition.node_count(), limits.max_nodes.get());
        if nodes > limit {
            refuse!(
                LimitExceeded,
                "the model has {nodes} nodes, and the limit is {limit}; raise --max-nodes"
            );
        }
        let graph = Arc::new(Graph::check(&model.definition)?);
        let weights =
            Vec::from_iter(graph.inputs().iter().filter_map(|input| model.weights.remove(&input.name)));
        let layout = Layout::new(&graph, &known(&weights), &config)?;
        for (port, filler) in layout.inputs.iter().filter_map(|port| Some((port, port.filler.as_ref()?))) {
            check_indices(port, filler).map_err(|error| error.within("[padding]"))?;
        }
        Ok(Self { name, version, config, graph, weights, layout })
    }

    /// Puts a request's inputs into the model's order.
    pub fn check_inputs(&self, named: Vec<(String, HostTensor)>) -> Result<Vec<HostTensor>> {
        let ports = &self.layout.inputs;
        let mut arranged = vec![None; ports.len()];
        for (name, values) in named {
            if arranged[position("input", ports, &name)?].replace(values).is_some() {
                refuse!(InvalidRequest, "input {} is given twice; remove one", Quoted(&name));
            }
        }
        if arranged.iter().any(Option::is_none) {
            let missing = ports.iter().zip(&arranged).filter(|(_, values)| values.is_none());
            let missing = quoted_list(missing.map(|(port, _)| port.name.as_str()));
            refuse!(InvalidRequest, "the model needs a tensor for each input; missing: {missing}");
        }
        let inputs = Vec::from_iter(arranged.into_iter().flatten());
        self.graph.check_fit(inputs.iter().map(HostTensor::spec).enumerate())?;
        ports.iter().zip(&inputs).try_for_each(|(port, values)| check_indices(port, values)).map(|()| inputs)
    }

    /// No names mean all of them.
    pub fn find_outputs(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut found = Vec::new();
        for name in names {
            match position("output", &self.layout.outputs, name)? {
                output if found.contains(&output) => {
                    refuse!(InvalidRequest, "output {} is asked for twice; remove one", Quoted(name))
                }
                output => found.push(output),
            }
        }
        Ok(if found.is_empty() { (0..self.layout.outputs.len()).collect() } else { found })
    }

    /// What is known of all of the graph's inputs, given that of a request's.
    pub fn with_weights(&self, inputs: &[Known]) -> Vec<Known> {
        [inputs, &known(&self.weights)].concat()
    }

    pub fn describe(&self) -> ModelInfo {
        ModelInfo {
            version: Some(self.version),
            weight_bytes: self.weights.iter().map(|weight| weight.spec().bytes()).sum(),
            precision: self.config.precision.map_or(DataType::Unspecified, DataType::from).into(),
            max_batch_size: self.layout.max_batch_size().unwrap_or(0),
            padded_lengths: self.layout.lengths.clone(),
            inputs: self.layout.inputs.iter().map(Port::describe).collect(),
            outputs: self.layout.outputs.iter().map(Port::describe).collect(),
            ..ModelInfo::default()
        }
    }
}

fn position(kind: &str, ports: &[Port], name: &str) -> Result<usize> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let known = quoted_list(ports.iter().map(|port| port.name.as_str()));
        Reason::InvalidRequest.error(format!("the model has no {kind} {}; it has {known}", Quoted(name)))
    })
}

/// The device checks too, but there a bad token would make its whole batch run again.
fn check_indices(port: &Port, values: &HostTensor) -> Result<()> {
    let Some(limit) = port.index_limit else { return Ok(()) };
    let is_outside = |index: &i64| !(-(limit as i64)..limit as i64).contains(index);
    let outside = match values.dtype() {
        DType::I64 => values.bytes().as_chunks().0.iter().copied().map(i64::from_le_bytes).find(is_outside),
        _ => values.scalars().map(Scalar::to).find(is_outside),
    };
    let place = || format!("input {}", Quoted(&port.name));
    outside.map_or(Ok(()), |index| Err(Error::index_out_of_range(index, limit).within(place())))
}

fn known(weights: &[HostTensor]) -> Vec<Known> {
    weights.iter().map(|weight| weight.spec().clone().into()).collect()
}
