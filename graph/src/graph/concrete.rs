//! Resolves a graph's shapes and primitives for one set of inputs.

use super::{Graph, fold};
use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::ops::{Inputs, Primitive};
use crate::{HostTensor, Known, Quoted, Reason, Result, TensorSpec, ValueId, refuse};

/// Constants this small are computed on the host even where no shape needs them.
const ALWAYS_FOLDED_ELEMENTS: u64 = 8;

/// The importer adds this to the name of a node that replaces several of a model's, and that broadcasts in fewer
/// ways than they do.
pub const FUSED_MARK: &str = " (fused)";

pub struct Concrete {
    pub values: Vec<Known>,
    /// There is one primitive for each value. A folded node's is a literal, and an input's is an alias.
    pub primitives: Vec<Primitive>,
}

impl Graph {
    /// Returns what a plan may depend on in an input: its spec and, only if they decide a shape, its elements.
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
                "input {} decides a shape, so send its values with the request, and not as a tensor on the device; it may have {MAX_FOLDED_ELEMENTS} elements at most",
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
        let mut concrete = Concrete { primitives: vec![Primitive::Alias; inputs.len()], values: inputs };
        concrete.values.reserve_exact(self.nodes.len());
        concrete.primitives.reserve_exact(self.nodes.len());
        for (value, node) in self.results() {
            let resolve = || {
                let (spec, primitive) = node.op.resolve(&Inputs {
                    values: &concrete.values,
                    ids: &node.inputs,
                    part: node.part,
                })?;
                let limit =
                    if self.decides_shape(value) { MAX_FOLDED_ELEMENTS } else { ALWAYS_FOLDED_ELEMENTS };
                let operands = node.operands().map(|operand| concrete.values[operand].value.as_ref());
                let folded = match operands.collect::<Option<Vec<_>>>().filter(|_| spec.elements() <= limit) {
                    Some(operands) => fold::evaluate(&primitive, &operands, &spec)?,
                    None => None,
                };
                Ok((spec, folded.map_or(primitive, Primitive::Literal)))
            };
            let (spec, primitive) = resolve().map_err(|error| within_node(error, &node.name))?;
            concrete.values.push(Known {
                spec,
                value: if let Primitive::Literal(value) = &primitive { Some(value.clone()) } else { None },
            });
            concrete.primitives.push(primitive);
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
