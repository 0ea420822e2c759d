//! A model's inputs and outputs as its callers see them, which `config.pbtxt` has a say in.

use foldhash::HashMap;
use telegpu_graph::{HostTensor, Quoted, Result};
use telegpu_proto::inference::datatype;

use crate::config::{Declared, ModelConfig};
use crate::layout::{Layout, Port};

#[derive(Clone)]
pub struct Signature {
    /// The positions of the outputs that a request gets if it names none.
    pub usual_outputs: Vec<usize>,
    /// It is 0 if the first axis is not one of rows. Requests may have rows even if they are never merged.
    pub max_batch_size: u64,
    /// The declarations that the model contradicts, and that are therefore ignored.
    pub conflicts: Vec<String>,
    pub inputs: Declarations,
    pub outputs: Declarations,
}

/// Those that agree with the model, by their tensors' names.
#[derive(Clone)]
pub struct Declarations(HashMap<String, Declared>);

impl Signature {
    pub fn new(ports: &[Port], layout: &Layout, config: &ModelConfig) -> Self {
        let mut conflicts = Vec::new();
        let inputs = Declarations::new("input", &config.declared_inputs, ports, &mut conflicts);
        let outputs = Declarations::new("output", &config.declared_outputs, &layout.outputs, &mut conflicts);
        let all = 0..layout.outputs.len();
        let is_listed = |output: &usize| {
            config.declared_outputs.iter().any(|declared| declared.name == layout.outputs[*output].name)
        };
        let listed = Vec::from_iter(all.clone().filter(is_listed));
        let mut usual_outputs =
            if listed.is_empty() || config.pooling.is_some() { all.collect() } else { listed };
        usual_outputs.retain(|&output| Some(&*layout.outputs[output].name) != config.hidden_output);
        let max_batch_size = layout.max_batch_size().unwrap_or(config.declared_batch_size);
        Self { usual_outputs, max_batch_size, conflicts, inputs, outputs }
    }

    pub fn reshape_inputs(&self, inputs: &mut [(String, HostTensor)]) -> Result<()> {
        self.inputs.reshape(inputs, Declared::for_model)
    }

    pub fn reshape_outputs(&self, outputs: &mut [(String, HostTensor)]) -> Result<()> {
        self.outputs.reshape(outputs, Declared::for_caller)
    }
}

impl Declarations {
    fn new(kind: &str, declarations: &[Declared], ports: &[Port], conflicts: &mut Vec<String>) -> Self {
        let ports = HashMap::from_iter(ports.iter().map(|port| (&port.name, port)));
        let mut agreeing = HashMap::default();
        for declared in declarations {
            let mut conflict =
                |what: String| conflicts.push(format!("{kind} {} ({what})", Quoted(&declared.name)));
            let Some(port) = ports.get(&declared.name) else {
                conflict(format!("the model has no such {kind}"));
                continue;
            };
            let own_type = datatype(port.dtype).1.as_str_name();
            if port.dtype.is_some() && declared.data_type.as_ref().is_some_and(|name| name != own_type) {
                conflict(format!("its type is {own_type}"));
            }
            if port.dtype.is_none() || declared.fits(&port.shape()) {
                agreeing.insert(declared.name.clone(), declared.clone());
            } else {
                conflict(format!("its shape is {:?}", port.shape()));
            }
        }
        Self(agreeing)
    }

    /// Returns the shape that callers see, with -1 for each axis that varies.
    pub fn shape_of(&self, port: &Port) -> Vec<i64> {
        self.0.get(&port.name).and_then(|declared| declared.outer.clone()).unwrap_or_else(|| port.shape())
    }

    fn reshape(
        &self,
        tensors: &mut [(String, HostTensor)],
        convert: fn(&Declared, &mut HostTensor) -> Result<()>,
    ) -> Result<()> {
        tensors.iter_mut().try_for_each(|(name, values)| {
            self.0.get(name).map_or(Ok(()), |declared| convert(declared, values))
        })
    }
}
