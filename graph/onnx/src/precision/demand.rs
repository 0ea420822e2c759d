//! What the readers of each value ask of it. This is worked out from the outputs backwards.

use telegpu_graph::ops::{Elementwise, Movement, Op, ReductionKind, Role};
use telegpu_graph::{Graph, HostTensor, Node, ValueId};

use crate::model::{Constants, MASK_POSITION};

#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub digits: Digits,
    /// The value reaches an output, a divisor, a root or a logarithm with no product or normalisation in between.
    /// There a small element counts for itself, and does not vanish beside its neighbours.
    pub is_exposed: bool,
    /// The value reaches a product or a normalisation through nothing but moves and additions, so it is not a mask.
    pub is_activation: bool,
    /// A sum or a mean reads the value.
    pub is_summed: bool,
}

/// How far back the steps that make a value must keep f32's digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Digits {
    #[default]
    Nowhere,
    /// This is for scores, masks and the operands of logarithms, whose absolute error counts however large they are.
    SinceTheLastProduct,
    /// This is for the cross term of a squared distance, which cancels against the squared lengths, and for a grid of
    /// positions, whose error is multiplied by an image's size.
    InTheLastProduct,
    /// This is for angles, which may be the product of positions and frequencies.
    ThroughProducts,
}

/// Returns the demand on each of the graph's values.
pub fn demands(constants: Constants) -> Vec<Demand> {
    let graph = constants.graph;
    let mut demands = vec![Demand::default(); graph.inputs().len() + graph.nodes().len()];
    for &output in graph.outputs() {
        demands[output].is_exposed = true;
    }
    let squares = squares(constants);
    let follows_a_product = follows_a_product(graph);
    for (value, node) in graph.results().rev() {
        let is_addition = matches!(node.op, Op::Elementwise(Elementwise::Add | Elementwise::Sub));
        let is_summed = |operand: ValueId| squares[operand] == Squares::Summed;
        let is_cross_term = |operand: ValueId| !is_summed(operand) && follows_a_product[operand];
        // A GEMM may take the squared lengths as its addend, or as further columns of its operands, as `torch.cdist` does.
        let is_gemm = matches!(node.op, Op::Gemm(_));
        let has_both_terms = (is_gemm || (is_addition && node.operands().any(is_cross_term)))
            && node.operands().any(is_summed);
        if has_both_terms || (is_gemm && is_summed(value)) {
            demands[value].digits = demands[value].digits.max(Digits::InTheLastProduct);
        }
        for (position, input) in node.inputs.iter().enumerate() {
            if let Some(input) = input.filter(|_| node.op.role(position) == Role::Data) {
                let asked = of_operand(node, position, demands[value]);
                let demand = &mut demands[input];
                demand.digits = demand.digits.max(asked.digits);
                demand.is_exposed |= asked.is_exposed;
                demand.is_activation |= asked.is_activation;
                demand.is_summed |= asked.is_summed;
            }
        }
    }
    demands
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Squares {
    None,
    Each,
    Summed,
}

/// For each of the graph's values, whether it holds squares or their sums.
fn squares(constants: Constants) -> Vec<Squares> {
    use Elementwise::{Add, Div, Mul, Neg, Pow, Sqrt, Sub};
    let graph = constants.graph;
    let mut squares = vec![Squares::None; graph.inputs().len()];
    for (_, node) in graph.results() {
        let inherited = node.operands().map(|operand| squares[operand]).max().unwrap_or(Squares::None);
        let constant = |position: usize| node.inputs[position].and_then(|input| constants.get(input));
        let is_one_column =
            |weight: &HostTensor| weight.shape().len() == 1 || weight.shape().last() == Some(&1);
        squares.push(match &node.op {
            Op::Elementwise(Pow) if constants.exponent(node) == Some(2.0) => inherited.max(Squares::Each),
            Op::Elementwise(Pow) => Squares::Each,
            Op::Elementwise(Mul) if node.inputs[0] == node.inputs[1] => inherited.max(Squares::Each),
            Op::Elementwise(Mul) if constant(0).is_some() => inherited,
            Op::Elementwise(Mul | Div) if constant(1).is_some() => inherited,
            op if sums(op) && inherited == Squares::Each => Squares::Summed,
            Op::Gemm(_) if inherited == Squares::Each && constant(1).is_some_and(is_one_column) => {
                Squares::Summed
            }
            Op::Gemm(_) if is_row_times_itself(graph, node) => Squares::Summed,
            // A length is often computed by itself, and then squared again.
            Op::Movement(_) | Op::Cast(_) | Op::Elementwise(Add | Sub | Neg | Sqrt) => inherited,
            _ => Squares::None,
        });
    }
    squares
}

/// Whether both operands are one value with an axis put in, once as rows and once as columns.
fn is_row_times_itself(graph: &Graph, product: &Node) -> bool {
    let [left, right] = [0, 1].map(|position| {
        let reshaping = graph.node(product.inputs[position]?)?;
        let keeps_order =
            matches!(reshaping.op, Op::Movement(Movement::Unsqueeze { .. } | Movement::Reshape { .. }));
        reshaping.operands().next().filter(|_| keeps_order)
    });
    left.is_some() && left == right
}

/// For each of the graph's values, whether a product went into it. That tells a cross term from the constant that a
/// normalisation adds to its mean square.
fn follows_a_product(graph: &Graph) -> Vec<bool> {
    let mut follows = vec![false; graph.inputs().len()];
    for (_, node) in graph.results() {
        follows.push(
            matches!(node.op, Op::Gemm(_) | Op::Einsum(_)) || node.operands().any(|operand| follows[operand]),
        );
    }
    follows
}

/// What a node asks of one operand, given what is asked of its result.
fn of_operand(node: &Node, position: usize, result: Demand) -> Demand {
    use Elementwise::*;
    let nothing = Demand::default();
    let activation = Demand { is_activation: true, ..nothing };
    let score = Demand { digits: Digits::SinceTheLastProduct, ..nothing };
    let passed = Demand { digits: result.digits, is_exposed: result.is_exposed, ..nothing };
    let as_score = Demand { digits: result.digits.max(score.digits), ..passed };
    match &node.op {
        Op::Gemm(_) | Op::Convolution(_) if position == 2 => passed,
        Op::Gemm(_) | Op::Einsum(_) if result.digits == Digits::ThroughProducts => {
            Demand { digits: result.digits, ..nothing }
        }
        Op::Attention(_) if position == MASK_POSITION => score,
        op if is_product(op) => activation,
        Op::Normalization(_) => activation,
        Op::GridSample(_) if position == 1 => Demand { digits: Digits::InTheLastProduct, ..nothing },
        Op::Quantization(_) | Op::Selection(_) => as_score,
        Op::Reduction(op) => match op.kind() {
            ReductionKind::Normalize { .. } => activation,
            ReductionKind::Softmax => score,
            kind if kind.gives_a_position() => nothing,
            _ => Demand { is_summed: sums(&node.op), ..passed },
        },
        Op::Cast(cast) if cast.to.is_integer() => as_score,
        Op::Elementwise(Exp | Expm1 | Sinh | Cosh | Floor | Ceil | Round) => as_score,
        Op::Elementwise(Sin | Cos | Tan) => Demand { digits: Digits::ThroughProducts, ..passed },
        Op::Elementwise(Div) if position == 1 => Demand { is_exposed: true, ..passed },
        // What is left of a value near 1, as in log(1 - p), is lost in 16 bits.
        Op::Elementwise(Log | Log1p | Asin | Acos | Acosh | Atanh) => Demand { is_exposed: true, ..as_score },
        Op::Elementwise(Sqrt | Reciprocal | Pow) => Demand { is_exposed: true, ..passed },
        Op::Elementwise(function) if function.compares() => Demand { is_exposed: true, ..nothing },
        Op::Movement(_) | Op::Arrangement(_) | Op::Pool(_) | Op::Resize(_) | Op::Elementwise(Add | Sub) => {
            Demand { is_activation: result.is_activation, ..passed }
        }
        _ => passed,
    }
}

pub fn is_product(op: &Op) -> bool {
    matches!(op, Op::Gemm(_) | Op::Attention(_) | Op::Convolution(_) | Op::Einsum(_) | Op::Recurrent(_))
}

pub fn sums(op: &Op) -> bool {
    matches!(op, Op::Reduction(op) if matches!(op.kind(), ReductionKind::Sum | ReductionKind::Mean | ReductionKind::CumSum { .. }))
}
