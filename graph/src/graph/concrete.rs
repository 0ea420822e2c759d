//! A graph's values and forms, for one set of inputs.

use serde::{Deserialize, Serialize};

use super::{Graph, ValueId, fold};
use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::ops::{Form, Inputs};
use crate::{HostTensor, Quoted, Reason, Result, TensorSpec, refuse};

/// Constants this small are computed on the host even where no shape needs them.
const ALWAYS_FOLDED_ELEMENTS: u64 = 8;

/// In the name of a node that stands for several of a model's, which would broadcast in more ways.
pub(crate) const FUSED_MARK: &str = " (fused)";

/// What is known of a value before a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Known {
    pub spec: TensorSpec,
    pub value: Option<HostTensor>,
}

impl From<TensorSpec> for Known {
    fn from(spec: TensorSpec) -> Self {
        Self { spec, value: None }
    }
}

pub struct Concrete {
    pub values: Vec<Known>,
    /// For each value. A folded node's is a literal, and an input's an alias.
    pub forms: Vec<Form>,
}

impl Graph {
    /// What a plan may depend on of an input: its spec and, only if they decide a shape, its elements.
    pub fn known_input(
        &self,
        input: ValueId,
        spec: &TensorSpec,
        inline: Option<&HostTensor>,
    ) -> Result<Known> {
        if !self.decides_shape(input) {
            return Ok(spec.clone().into());
        }
        match inline.filter(|_| spec.elements() <= MAX_FOLDED_ELEMENTS) {
            Some(value) => Ok(Known { spec: spec.clone(), value: Some(value.clone()) }),
            None => refuse!(
                InvalidRequest,
                "input {} decides a shape, so send its values with the request; it may have {MAX_FOLDED_ELEMENTS} elements at most",
                Quoted(self.name(input))
            ),
        }
    }

    pub fn concretize(&self, inputs: &[Known]) -> Result<Concrete> {
        if inputs.len() != self.inputs.len() {
            refuse!(InvalidRequest, "the graph takes {} inputs, not {}", self.inputs.len(), inputs.len());
        }
        self.check_fit(inputs.iter().map(|input| &input.spec).enumerate())?;
        self.resolve_all(inputs.to_vec())
    }

    pub(super) fn resolve_all(&self, inputs: Vec<Known>) -> Result<Concrete> {
        let mut concrete = Concrete { forms: vec![Form::Alias; inputs.len()], values: inputs };
        concrete.values.reserve_exact(self.nodes.len());
        concrete.forms.reserve_exact(self.nodes.len());
        for (value, node) in self.results() {
            let resolve = || {
                let (spec, form) =
                    node.op.resolve(&Inputs { values: &concrete.values, ids: &node.inputs })?;
                let limit =
                    if self.decides_shape(value) { MAX_FOLDED_ELEMENTS } else { ALWAYS_FOLDED_ELEMENTS };
                let operands = node.operands().map(|operand| concrete.values[operand].value.as_ref());
                let folded = match operands.collect::<Option<Vec<_>>>().filter(|_| spec.elements() <= limit) {
                    Some(operands) => fold::evaluate(&form, &operands, &spec)?,
                    None => None,
                };
                Ok((spec, folded.map_or(form, Form::Literal)))
            };
            let (spec, form) = resolve().map_err(|error| within_node(error, &node.name))?;
            concrete.values.push(Known {
                spec,
                value: if let Form::Literal(value) = &form { Some(value.clone()) } else { None },
            });
            concrete.forms.push(form);
        }
        Ok(concrete)
    }
}

fn within_node(error: crate::Error, name: &str) -> crate::Error {
    let error = error.within(format_args!("node {}", Quoted(name)));
    if error.reason() != Reason::ShapeMismatch || !name.contains(FUSED_MARK) {
        return error;
    }
    error.reason().error(format!(
        "{}. If the inputs are right, load the model with --no-fuse, which runs these steps as written",
        error.message()
    ))
}

impl Concrete {
    pub fn spec(&self, value: ValueId) -> &TensorSpec {
        &self.values[value].spec
    }

    pub fn output_specs(&self, graph: &Graph) -> Vec<TensorSpec> {
        graph.outputs().iter().map(|&output| self.spec(output).clone()).collect()
    }
}
