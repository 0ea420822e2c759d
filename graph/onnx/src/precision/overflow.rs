//! Makes a launch fail if a value overflows f16, with as few checks as will see every overflow.
//!
//! Most operations turn an infinity or NaN into another, so one check at the end serves a whole transformer.
//! A value is checked by itself only where its readers could hide one, as `Tanh` and `ArgMax` do. Only values in
//! f16 are checked, so what is rightly infinite, such as a masked logit or the logarithm of 0, passes in f32.

use std::collections::{HashMap, HashSet};
use std::ops::Add;

use telegpu_graph::ops::{
    Activation, Elementwise, Movement, Normalization, Op, PoolKind, ReductionKind, Role,
};
use telegpu_graph::{DType, Graph, GraphBuilder, InputDef, Node, NodeDef, Result, Value, ValueId};

use super::convolutions::Filters;
use crate::model::{Constants, Model, Names, names_of};

/// Below this, f16 has fewer than six bits, so rounding alone changes a value by a percent.
const LEAST_INPUT: f64 = 4e-6;

/// What becomes of an infinity or NaN in a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// The infinity may turn into a wrong, finite number.
    Hidden,
    /// A `Relu` turns minus infinity into 0, which is right if the value itself has only just overflowed.
    Rectified,
    /// The same holds, and whatever the `Relu` lets through reaches a check.
    RectifiedThenCaught,
    /// The infinity reaches a check, unless it is dropped on the way and changes no result.
    CaughtIfUsed,
    Caught,
}

/// What an operation does with an infinity or NaN in one of its operands.
enum Effect {
    /// The infinity reaches the result, and every element that depends on it is infinite or NaN.
    Spreads,
    /// The infinity spreads, unless the operation leaves that element out.
    Selects,
    /// The infinity reaches the result, but also makes other elements finite and wrong.
    Distorts,
    Rectifies,
    Hides,
}

impl Model {
    /// `narrowed` names the values that are in f16 in place of f32. The nodes must be sorted.
    ///
    /// The `factors` are inputs that are scaled by that number, rounded and then multiplied. They are checked for underflow too.
    pub(super) fn check_for_overflow(
        &mut self,
        narrowed: &HashSet<&str>,
        factors: &[(&InputDef, f64)],
    ) -> Result<()> {
        let graph = Graph::check(&self.definition)?;
        let constants = Constants { graph: &graph, weights: &self.weights };
        let Coverage { checked, caught_inputs } = Coverage::of(constants, narrowed);
        if checked.is_empty() {
            return Ok(());
        }

        let mut names = Names::of(&self.definition);
        let own_nodes = self.definition.nodes.len();
        let builder = GraphBuilder::extending(std::mem::take(&mut self.definition), "inputs.");
        // Only a check that something reads is run, so the checks for underflow add their zeros to the exemptions.
        let zeros = factors.iter().map(|&(input, scale)| underflow_check(&builder, input, scale, &mut names));
        let exemptions =
            exempt_rows(&builder, &caught_inputs).into_iter().chain(zeros).reduce(Add::add).map(Value::name);
        self.definition = builder.definition();

        let mut nodes = self.definition.nodes.split_off(own_nodes);
        let mut checks: HashMap<&str, String> = HashMap::new();
        for mut node in std::mem::take(&mut self.definition.nodes) {
            // A check runs only if something reads it.
            for input in &mut node.inputs {
                if let Some(check) = checks.get(input.as_str()) {
                    input.clone_from(check);
                }
            }
            let results =
                Vec::from_iter(names_of(&node).filter_map(|name| checked.get(name.as_str()).copied()));
            nodes.push(node);
            for result in results {
                let name = names.fresh(&format!("{result}.checked"));
                nodes.push(NodeDef::new(
                    &name,
                    "CheckOverflow",
                    [result].into_iter().chain(exemptions.as_deref()),
                ));
                checks.insert(result, name);
            }
        }
        self.definition.nodes = nodes;
        Ok(())
    }
}

/// Adds a vector that is NaN for each row of the batch in which the caller sent an infinity or NaN. Those rows may
/// hold NaN in f32 too, so f16 is not to blame for it.
fn exempt_rows<'a>(builder: &'a GraphBuilder, inputs: &[&InputDef]) -> Option<Value<'a>> {
    let batch = inputs.iter().find_map(|input| input.shape.first())?;
    let rows_of = |input: &&InputDef| {
        let values = builder.existing(&input.name);
        let zeros_or_nans = builder.op("Sub", [values, values]);
        match &inner_axes(input)[..] {
            [] => zeros_or_nans,
            axes => zeros_or_nans.reduce_sum(axes).with("keepdims", false),
        }
    };
    inputs.iter().filter(|input| input.shape.first() == Some(batch)).map(rows_of).reduce(Add::add)
}

/// Adds a check that fails if a row of the input has values, but none that f16 holds once they are scaled. Its result is 0.
fn underflow_check<'a>(
    builder: &'a GraphBuilder,
    input: &InputDef,
    scale: f64,
    names: &mut Names,
) -> Value<'a> {
    // A vector has no inner axes, and is then reduced whole.
    let largest = builder.existing(&input.name).abs().reduce_max(&inner_axes(input));
    let largest = largest * builder.scalar(DType::F32, scale);
    let has_values = largest.greater(builder.scalar(DType::F32, 0.0));
    let is_small = largest.less(builder.scalar(DType::F32, LEAST_INPUT));
    let is_lost = builder.op("And", [has_values, is_small]);
    let verdicts = is_lost.select(builder.scalar(DType::F16, f64::INFINITY), builder.scalar(DType::F16, 0.0));
    let verdict = verdicts.reduce_sum(&[]).with("keepdims", false);
    let name = names.fresh(&format!("{}.underflow", input.name));
    builder.op("CheckOverflow", [verdict]).named(&name).cast(DType::F32)
}

/// All axes but the batch.
fn inner_axes(input: &InputDef) -> Vec<i64> {
    (1..input.shape.len() as i64).collect()
}

struct Coverage<'a> {
    /// The names of the values that need a check.
    checked: HashSet<&'a str>,
    /// The caller's f32 inputs in which an infinity or NaN would fail a check.
    caught_inputs: Vec<&'a InputDef>,
}

impl<'a> Coverage<'a> {
    /// Works from the outputs backwards, so that each check stands as late as it can and covers the most.
    fn of(constants: Constants<'a>, narrowed: &HashSet<&str>) -> Self {
        let graph = constants.graph;
        let may_overflow = may_overflow(graph, narrowed);
        // A value that nothing reads has no fate.
        let mut fates: Vec<Option<Fate>> = vec![None; may_overflow.len()];
        for &output in graph.outputs() {
            fates[output] = Some(Fate::Hidden);
        }
        let mut checked = HashSet::new();
        for (value, node) in graph.results().rev() {
            let Some(mut fate) = fates[value] else { continue };
            // A check here would keep the bias and the `Relu` out of their GEMM or convolution.
            let is_rectified = matches!(fate, Fate::Rectified | Fate::RectifiedThenCaught);
            let filters = Filters::of(constants, node);
            let passes_relu = is_rectified && filters.as_ref().is_some_and(Filters::have_both_signs);
            let passes_on = is_rectified && (adds_a_bias(constants, node) || adds_a_residual(graph, node));
            let is_epilogue =
                may_overflow[value] && (matches!(node.op, Op::Gemm(_)) || passes_relu || passes_on);
            if is_rectified && !is_epilogue {
                fate = Fate::Hidden;
            }
            if fate == Fate::Hidden && may_overflow[value] {
                checked.insert(node.name.as_str());
                fate = Fate::Caught;
            }
            for (position, input) in node.inputs.iter().enumerate() {
                if let Some(input) = input.filter(|_| node.op.role(position) == Role::Data) {
                    let through_node = match fate {
                        Fate::Rectified | Fate::RectifiedThenCaught if adds_a_bias(constants, node) => fate,
                        Fate::Rectified | Fate::RectifiedThenCaught
                            if passes_on && is_convolution(graph, input) =>
                        {
                            fate
                        }
                        Fate::RectifiedThenCaught if passes_relu && position == 0 => {
                            effect(constants, node, position, true).fate_of_operand(Fate::Caught)
                        }
                        _ => effect(constants, node, position, may_overflow[value]).fate_of_operand(fate),
                    };
                    fates[input] = Some(fates[input].map_or(through_node, |known| known.and(through_node)));
                }
            }
        }
        let is_caught = |&(value, input): &(ValueId, &InputDef)| {
            fates[value] == Some(Fate::Caught) && input.dtype == DType::F32 && constants.get(value).is_none()
        };
        let caught_inputs =
            graph.inputs().iter().enumerate().filter(is_caught).map(|(_, input)| input).collect();
        Self { checked, caught_inputs }
    }
}

impl Fate {
    /// The fate of a value with two readers. One that catches everything is enough, or else the worse decides.
    fn and(self, other: Self) -> Self {
        if self.max(other) == Fate::Caught { Fate::Caught } else { self.min(other) }
    }
}

impl Effect {
    fn fate_of_operand(self, of_result: Fate) -> Fate {
        match (self, of_result) {
            (Effect::Hides, _) | (_, Fate::Hidden | Fate::Rectified | Fate::RectifiedThenCaught) => {
                Fate::Hidden
            }
            (Effect::Spreads, _) | (Effect::Distorts, Fate::Caught) => of_result,
            (Effect::Distorts, _) => Fate::Hidden,
            (Effect::Selects, _) => Fate::CaughtIfUsed,
            (Effect::Rectifies, Fate::Caught) => Fate::RectifiedThenCaught,
            (Effect::Rectifies, _) => Fate::Rectified,
        }
    }
}

/// For each value, whether it is in f16 and may hold an overflow that no earlier check has seen.
fn may_overflow(graph: &Graph, narrowed: &HashSet<&str>) -> Vec<bool> {
    use Elementwise::{Erf, Sigmoid, Tanh};
    let mut may_overflow = vec![false; graph.inputs().len()];
    for (_, node) in graph.results() {
        let is_unbounded = match &node.op {
            Op::Generator(_) | Op::Elementwise(Erf | Sigmoid | Tanh) => false,
            Op::Reduction(op) => op.kind() != ReductionKind::Softmax,
            Op::Movement(_) | Op::Arrangement(_) | Op::Choice(_) => {
                node.operands().any(|operand| may_overflow[operand])
            }
            _ => true,
        };
        may_overflow.push(is_unbounded && narrowed.contains(node.name.as_str()));
    }
    may_overflow
}

fn adds_a_bias(constants: Constants, node: &Node) -> bool {
    node.op == Op::Elementwise(Elementwise::Add)
        && node.operands().any(|operand| constants.get(operand).is_some())
}

fn adds_a_residual(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Elementwise(Elementwise::Add)
        && node.operands().any(|operand| is_convolution(graph, operand))
}

fn is_convolution(graph: &Graph, value: ValueId) -> bool {
    graph.node(value).is_some_and(|node| matches!(node.op, Op::Convolution(_)))
}

fn effect(constants: Constants, node: &Node, position: usize, is_narrow: bool) -> Effect {
    use Elementwise::*;
    match &node.op {
        Op::Gemm(gemm) if gemm.factor() == 0.0 || (position == 2 && gemm.beta == 0.0) => Effect::Selects,
        Op::Gemm(_) | Op::CheckOverflow(_) => Effect::Spreads,
        // In 16 bits, `Attention` turns an infinity in Q or K into NaN. In f32, it may take one for a mask.
        Op::Attention(_) if position < 2 && is_narrow => Effect::Selects,
        Op::Attention(_) if position == 2 => Effect::Selects,
        Op::Convolution(_)
            if Filters::of(constants, node).is_some_and(|filters| filters.read_every_element()) =>
        {
            Effect::Spreads
        }
        Op::Convolution(_) | Op::Resize(_) | Op::Arrangement(_) | Op::Choice(_) | Op::Einsum(_) => {
            Effect::Selects
        }
        Op::Pool(pool) => {
            let follows_a_relu = node
                .operands()
                .filter_map(|operand| constants.graph.node(operand))
                .any(|earlier| earlier.op == Op::Elementwise(Relu));
            match pool.kind {
                PoolKind::PositionOfMax { .. } => Effect::Hides,
                PoolKind::Max if !follows_a_relu => Effect::Hides,
                _ if pool.reads_every_element() => Effect::Spreads,
                _ => Effect::Selects,
            }
        }
        Op::Normalization(Normalization::Batch { .. } | Normalization::Group { .. }) | Op::Rotary(_)
            if position == 0 =>
        {
            Effect::Spreads
        }
        Op::Activation(
            Activation::HardSwish
            | Activation::Swish { .. }
            | Activation::Mish
            | Activation::LeakyRelu { .. }
            | Activation::PRelu,
        ) if position == 0 => Effect::Spreads,
        Op::Cast(cast) if DType::FLOATS.contains(&cast.to) => Effect::Spreads,
        Op::Reduction(op) => match op.kind() {
            ReductionKind::Normalize { centers: false, .. } => Effect::Distorts,
            ReductionKind::Normalize { .. } | ReductionKind::Sum | ReductionKind::Mean => Effect::Spreads,
            ReductionKind::CumSum { .. } => Effect::Selects,
            _ => Effect::Hides,
        },
        Op::Movement(Movement::Gather { .. } | Movement::Slice(_) | Movement::Split { .. }) => {
            Effect::Selects
        }
        Op::Movement(_) => Effect::Spreads,
        Op::Elementwise(function) => match function {
            Add | Sub | Mul | Neg | Abs | Floor | Ceil | Sqrt | Log | Sin | Cos | Gelu | GeluTanh => {
                Effect::Spreads
            }
            Div if position == 0 => Effect::Spreads,
            Pow if constants.exponent(node).is_some_and(|exponent| exponent > 0.0) => Effect::Spreads,
            Where => Effect::Selects,
            Relu => Effect::Rectifies,
            _ => Effect::Hides,
        },
        _ => Effect::Hides,
    }
}
