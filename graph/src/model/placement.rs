//! Which nodes of an f32 model may work in 16 bits.
//!
//! Narrowness spreads from the products and the tables. Masks, sums and powers stay in f32, and so does
//! what is computed from them, up to the next product or normalisation.

use std::collections::BTreeMap;

use crate::ops::{Elementwise, LineKind, Movement, Op, Source};
use crate::{DType, Graph, HostTensor, Node, ValueId, f16};

/// The gentlest mask in common use.
const LEAST_MASK: f64 = 1e4;

/// Of an f32 value. Where two meet, the later one wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    /// In f32, as nothing has narrowed it yet.
    Untouched,
    Narrow,
    /// In f32, for its digits or its range.
    Wide,
    /// A mask that hides with infinities.
    Infinite,
    /// A mask that hides with numbers which 16 bits may not hold.
    Huge,
}

pub struct Placement<'a> {
    graph: &'a Graph,
    weights: &'a BTreeMap<String, HostTensor>,
    is_summed: Vec<bool>,
    pub dtypes: Vec<DType>,
    /// For a node whose result is no f32, that of its operands.
    pub widths: Vec<Width>,
}

impl<'a> Placement<'a> {
    pub fn of(graph: &'a Graph, weights: &'a BTreeMap<String, HostTensor>) -> Self {
        let mut is_summed = vec![false; graph.inputs().len() + graph.nodes().len()];
        for summed in graph.nodes().iter().filter(|node| sums(&node.op)).flat_map(Node::operands) {
            is_summed[summed] = true;
        }
        let dtypes = graph.inputs().iter().map(|input| input.dtype).collect();
        let mut placement = Self { graph, weights, is_summed, dtypes, widths: Vec::new() };
        for input in 0..graph.inputs().len() {
            placement.widths.push(placement.constant(input).map_or(Width::Untouched, width_of_constant));
        }
        for (value, node) in graph.results() {
            placement.dtypes.push(dtype_of(node, &placement.dtypes));
            placement.widths.push(placement.width(value, node));
        }
        placement
    }

    /// Of a weight or a `Constant`.
    pub fn constant(&self, value: ValueId) -> Option<&'a HostTensor> {
        match self.graph.node(value).map(|node| &node.op) {
            None => self.weights.get(self.graph.name(value)),
            Some(Op::Source(Source::Constant(values))) => Some(values),
            Some(_) => None,
        }
    }

    fn width(&self, value: ValueId, node: &Node) -> Width {
        use Elementwise::{Clip, Exp, Log, Mul, Pow, Reciprocal, Sigmoid, Tanh};
        let floats = || node.operands().filter(|&operand| self.dtypes[operand] == DType::F32);
        let widest = floats().map(|operand| self.widths[operand]).max().unwrap_or(Width::Untouched);
        let first = floats().next().map_or(Width::Untouched, |operand| self.widths[operand]);
        let narrow_unless_masked = || {
            let mut computed = floats().filter(|&operand| self.constant(operand).is_none());
            let is_masked = computed.any(|operand| self.widths[operand] > Width::Wide);
            if is_masked { Width::Wide } else { Width::Narrow }
        };
        match &node.op {
            Op::Source(Source::Constant(value) | Source::ConstantOfShape { value, .. }) => {
                width_of_constant(value)
            }
            _ if floats().next().is_none() => Width::Untouched,
            Op::Gemm(gemm) if gemm.output_dtype.is_some() => Width::Wide,
            Op::Gemm(_) => narrow_unless_masked(),
            Op::Attention(_) => Width::Narrow,
            Op::Lines(op) => match op.kind() {
                LineKind::Normalize { .. }
                    if first == Width::Wide && self.graph.outputs().contains(&value) =>
                {
                    Width::Wide
                }
                LineKind::Normalize { .. } => narrow_unless_masked(),
                LineKind::Softmax => widest.min(Width::Wide),
                _ if sums(&node.op) => widest.max(Width::Wide),
                _ => widest,
            },
            // Who casts an f32 to f32 asks for that type, whatever the rest of the model is in.
            Op::Cast(DType::F32) | Op::Elementwise(Pow | Log | Reciprocal) => widest.max(Width::Wide),
            Op::Elementwise(Exp) => Width::Wide,
            Op::Elementwise(Mul) if self.is_summed[value] || node.inputs[0] == node.inputs[1] => {
                widest.max(Width::Wide)
            }
            Op::Elementwise(Sigmoid | Tanh) => widest.min(Width::Wide),
            Op::Elementwise(Clip) => widest.min(Width::Wide).max(first),
            Op::Movement(movement) if widest == Width::Untouched && self.moves_a_table(movement, node) => {
                Width::Narrow
            }
            _ => widest,
        }
    }

    fn moves_a_table(&self, movement: &Movement, node: &Node) -> bool {
        let table = node.inputs[0].and_then(|table| self.weights.get(self.graph.name(table)));
        !matches!(movement, Movement::Concat { .. }) && table.is_some_and(|table| table.shape().len() > 1)
    }
}

fn sums(op: &Op) -> bool {
    matches!(op, Op::Lines(op) if matches!(op.kind(), LineKind::Sum | LineKind::Mean | LineKind::CumSum { .. }))
}

fn width_of_constant(values: &HostTensor) -> Width {
    if values.dtype() != DType::F32 {
        return Width::Untouched;
    }
    let is_single = values.spec().elements() == 1;
    let width = |value: f64| match value.abs() {
        f64::INFINITY => Width::Infinite,
        LEAST_MASK.. if is_single || value < 0.0 => Width::Huge,
        // Such as an epsilon, which f16 would lose.
        size if is_single && size > 0.0 && size < f16::MIN_POSITIVE.to_f64() => Width::Wide,
        _ => Width::Untouched,
    };
    values.iter_f64().map(width).max().unwrap_or(Width::Untouched)
}

/// The graph's check has the last word on operands that do not fit.
fn dtype_of(node: &Node, dtypes: &[DType]) -> DType {
    let input =
        |position: usize| node.inputs.get(position).copied().flatten().map_or(DType::F32, |x| dtypes[x]);
    match &node.op {
        Op::Cast(dtype) => *dtype,
        Op::Gemm(_) if input(0) == DType::I8 => DType::I32,
        Op::Gemm(gemm) if input(0).is_fp8() => gemm.output_dtype.unwrap_or(DType::F32),
        Op::Elementwise(function) if function.compares() => DType::Bool,
        Op::Elementwise(Elementwise::Where) => input(1),
        Op::Lines(op) if matches!(op.kind(), LineKind::ArgMax { .. }) => DType::I64,
        Op::Source(Source::Shape { .. }) => DType::I64,
        Op::Source(Source::Constant(value) | Source::ConstantOfShape { value, .. }) => value.dtype(),
        _ => input(0),
    }
}
