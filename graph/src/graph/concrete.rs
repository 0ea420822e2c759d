//! Resolves a graph's shapes and primitives for one set of inputs.

use std::collections::HashMap;

use super::{Graph, Node, fold};
use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::ops::{Inputs, Op, Primitive};
use crate::{Error, HostTensor, Known, Quoted, Reason, Result, Scalar, TensorSpec, ValueId, refuse};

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

    /// Where a shape [depends on data](Self::is_shaped_by_data), the result is only an example, in which every value that
    /// is read back is 1.
    pub fn concretize(&self, inputs: &[Known]) -> Result<Concrete> {
        if inputs.len() != self.inputs.len() {
            refuse!(InvalidRequest, "the graph takes {} inputs, not {}", self.inputs.len(), inputs.len());
        }
        if !self.takes_any_shapes {
            self.check_fit(inputs.iter().map(|input| &input.spec).enumerate())?;
        }
        self.resolve_all(inputs.to_vec())
    }

    pub(super) fn resolve_all(&self, inputs: Vec<Known>) -> Result<Concrete> {
        let mut concrete = Concrete { primitives: vec![Primitive::Alias; inputs.len()], values: inputs };
        concrete.values.reserve_exact(self.nodes.len());
        concrete.primitives.reserve_exact(self.nodes.len());
        // A failure counts only if its value is needed, which an `If` or the data may yet decide.
        let may_defer = self.has_stages() || self.nodes.iter().any(|node| matches!(node.op, Op::Choice(_)));
        let mut failures = HashMap::new();
        for (value, node) in self.results() {
            let outcome = match inherited_failure(node, &concrete, &failures) {
                Some(failure) => Err(failure),
                None => self.resolve(value, node, &concrete).map_err(|error| within_node(error, &node.name)),
            };
            let (spec, primitive) = match outcome {
                Err(error)
                    if may_defer
                        && !matches!(error.reason(), Reason::TypeMismatch | Reason::InvalidKernel) =>
                {
                    failures.insert(value, error);
                    placeholder(node, &concrete)?
                }
                outcome => outcome?,
            };
            let known = match &primitive {
                Primitive::Literal(known) => Some(known.clone()),
                _ if self.is_read_back(value) && spec.elements() <= MAX_FOLDED_ELEMENTS => {
                    Some(HostTensor::from_scalars(&spec, (0..spec.elements()).map(|_| Scalar::Int(1)))?)
                }
                _ => None,
            };
            concrete.values.push(Known { spec, value: known });
            concrete.primitives.push(primitive);
        }
        let writers =
            self.results().filter(|(_, node)| !node.op.written_inputs().is_empty()).map(|(value, _)| value);
        let needed = self.outputs.iter().chain(&self.read_back).copied().chain(writers);
        let failure =
            needed.filter(|&value| !self.is_shaped_by_data(value)).find_map(|value| failures.remove(&value));
        failure.map_or(Ok(concrete), Err)
    }

    fn resolve(&self, value: ValueId, node: &Node, concrete: &Concrete) -> Result<(TensorSpec, Primitive)> {
        let inputs = Inputs { values: &concrete.values, ids: &node.inputs, part: node.part };
        let (spec, primitive) = node.op.resolve(&inputs)?;
        let limit = if self.decides_shape(value) { MAX_FOLDED_ELEMENTS } else { ALWAYS_FOLDED_ELEMENTS };
        let operands = operands_of(node, &primitive)
            .map(|operand| concrete.values[operand].value.as_ref().filter(|_| !self.is_read_back(operand)));
        let folded = match operands.collect::<Option<Vec<_>>>().filter(|_| spec.elements() <= limit) {
            Some(operands) => fold::evaluate(&primitive, &operands, &spec)?,
            None => None,
        };
        Ok((spec, folded.map_or(primitive, Primitive::Literal)))
    }
}

/// Leaves out the operand that an `If` has not chosen.
fn operands_of<'a>(node: &'a Node, primitive: &Primitive) -> impl Iterator<Item = ValueId> + use<'a> {
    let chosen =
        if let Primitive::Choice(position) = *primitive { position..position + 1 } else { 0..usize::MAX };
    node.operands().take(chosen.end).skip(chosen.start)
}

/// Returns the failure of a value that the node needs.
fn inherited_failure(node: &Node, concrete: &Concrete, failures: &HashMap<ValueId, Error>) -> Option<Error> {
    if failures.is_empty() {
        return None;
    }
    let inputs = Inputs { values: &concrete.values, ids: &node.inputs, part: node.part };
    let choice = matches!(node.op, Op::Choice(_)).then(|| node.op.resolve(&inputs).ok()).flatten();
    let needed: Vec<_> = match choice {
        Some((_, primitive)) => operands_of(node, &primitive).collect(),
        None => node.predecessors().collect(),
    };
    needed.iter().find_map(|value| failures.get(value)).cloned()
}

/// Stands for a value that has failed, as an empty tensor.
fn placeholder(node: &Node, concrete: &Concrete) -> Result<(TensorSpec, Primitive)> {
    let dtypes = Vec::from_iter(node.inputs.iter().flatten().map(|&input| concrete.spec(input).dtype()));
    let spec = TensorSpec::new(node.op.dtype(&dtypes, node.part.index.into()), [0])?;
    Ok((spec.clone(), Primitive::Literal(HostTensor::from_scalars(&spec, [])?)))
}

fn within_node(error: Error, name: &str) -> Error {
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

    /// Returns the values whose elements a launch reads to compute this one.
    pub fn operands(&self, graph: &Graph, value: ValueId) -> Vec<ValueId> {
        graph.node(value).into_iter().flat_map(|node| operands_of(node, &self.primitives[value])).collect()
    }

    pub fn output_specs(&self, graph: &Graph) -> Vec<TensorSpec> {
        graph.outputs().iter().map(|&output| self.spec(output).clone()).collect()
    }
}
