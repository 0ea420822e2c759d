//! Which nodes of an f32 model may work in 16 bits.
//!
//! Narrowness starts at the products of the caller's data, and at the tables that its tokens look up. It spreads
//! to the nodes whose other operands may be rounded. Three kinds of value may not be, and stay in f32:
//!
//! - What is made from positions, which [`Origin`] follows forwards from integers and shapes.
//! - Masks, scores and angles, which [`Demand`] follows backwards from their readers.
//! - What is too large or too small for 16 bits, which [`Magnitude`] follows forwards from the constants.

use telegpu_graph::ops::{Elementwise, Generator, Movement, Op, ReductionKind, Role};
use telegpu_graph::{DType, Graph, InputDef, InputKind, Node, ValueId};

use super::demand::{Demand, Digits, demands, is_product, sums};
use super::magnitude::{Magnitude, Subnormals, has_subnormal_line};
use crate::model::{Constants, MASK_POSITION};

/// How an f32 value is stored. Where two meet, the later one wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    /// The value is in f32, and is rounded for a node whose other operands are narrow.
    Roundable,
    Narrow,
    /// The value is in f32, and so is what is computed from it, up to the next product or normalisation.
    Wide,
}

/// What a value of any type is computed from. Where two meet, the later one wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Constants,
    /// Shapes and ranges, such as the positions of a text.
    Shapes,
    /// The caller's integers and booleans, which may be positions, tokens or masks.
    Integers,
    /// The caller's floats and pixels, or the rows that its integers pick from a table.
    Data,
}

pub(super) struct Placement<'a> {
    graph: &'a Graph,
    pub constants: Constants<'a>,
    demands: Vec<Demand>,
    origins: Vec<Origin>,
    magnitudes: Vec<Magnitude>,
    pub dtypes: Vec<DType>,
    /// For a node whose result is no f32, this is the width of its operands.
    pub widths: Vec<Width>,
    /// The caller's input that a value is tiny with, and the most by which the steps between them scale it.
    pub scaled_inputs: Vec<Option<(ValueId, f64)>>,
}

impl<'a> Placement<'a> {
    pub fn of(graph: &'a Graph, constants: Constants<'a>) -> Self {
        let mut placement = Self {
            graph,
            constants,
            demands: demands(constants),
            origins: Vec::new(),
            magnitudes: Vec::new(),
            dtypes: Vec::new(),
            widths: Vec::new(),
            scaled_inputs: Vec::new(),
        };
        for (value, input) in graph.inputs().iter().enumerate() {
            placement.add_input(value, input);
        }
        for (value, node) in graph.results() {
            let inputs = Vec::from_iter(node.inputs.iter().flatten().map(|&input| placement.dtypes[input]));
            placement.dtypes.push(node.op.dtype(&inputs, node.part.index.into()));
            placement.origins.push(placement.origin(node));
            placement.magnitudes.push(Magnitude::of_result(
                node,
                &placement.magnitudes,
                constants.exponent(node),
            ));
            placement.widths.push(placement.width(value, node));
            placement.scaled_inputs.push(placement.scaled_input(node));
        }
        placement.narrow_moved_constants();
        placement
    }

    /// Whether the node that makes `value` reads its f32 input at `position` in 16 bits.
    pub fn reads_narrow(&self, value: ValueId, position: usize, input: ValueId) -> bool {
        let Some(Node { op, .. }) = self.graph.node(value) else { return false };
        let is_narrow = |value: ValueId| self.widths[value] == Width::Narrow;
        match op.role(position) {
            Role::Data if has_own_type(op, position) => is_narrow(value) && is_narrow(input),
            Role::Data => is_narrow(value),
            Role::Shape => is_narrow(input),
            Role::Value => false,
        }
    }

    fn add_input(&mut self, value: ValueId, input: &InputDef) {
        let dtype = input.dtype;
        let weight = self.constants.get(value);
        self.dtypes.push(dtype);
        self.scaled_inputs.push(weight.is_none().then_some((value, 1.0)));
        self.origins.push(match weight {
            Some(_) => Origin::Constants,
            None if dtype.is_float() || InputKind::of(input) == InputKind::Pixels => Origin::Data,
            None => Origin::Integers,
        });
        self.magnitudes.push(weight.map_or(Magnitude::ORDINARY, Magnitude::of_constant));
        // Nothing is known of the caller's other floats, which may be masks, positions or tiny divisors.
        let is_roundable = weight.is_some() || self.demands[value].is_activation;
        self.widths.push(if is_roundable { Width::Roundable } else { Width::Wide });
    }

    fn scaled_input(&self, node: &Node) -> Option<(ValueId, f64)> {
        use Elementwise::*;
        let sizes = |operand| self.constants.get(operand).map(|values| values.iter_f64().map(f64::abs));
        let scaled = |operand: ValueId, factor: f64| {
            self.scaled_inputs[operand].map(|(input, scale)| (input, scale * factor))
        };
        let times = |operand, factors| scaled(operand, sizes(factors)?.fold(0.0, f64::max));
        match (&node.op, &Vec::from_iter(node.operands())[..]) {
            (Op::Movement(_) | Op::Elementwise(Abs | Neg | Relu | Gelu | GeluTanh | Tanh), &[first, ..]) => {
                scaled(first, 1.0)
            }
            (Op::Elementwise(Mul), &[left, right]) => times(left, right).or_else(|| times(right, left)),
            (Op::Elementwise(Div), &[dividend, divisors]) => {
                scaled(dividend, 1.0 / sizes(divisors)?.fold(f64::INFINITY, f64::min))
            }
            _ => None,
        }
    }

    fn origin(&self, node: &Node) -> Origin {
        let latest = node.operands().map(|operand| self.origins[operand]).max().unwrap_or(Origin::Constants);
        match &node.op {
            Op::Generator(Generator::Shape { .. } | Generator::Range) => Origin::Shapes,
            _ if self.table(node).is_none() => latest,
            _ if latest >= Origin::Integers => Origin::Data,
            _ => Origin::Constants,
        }
    }

    /// The constant floats that a `Gather` picks from.
    fn table(&self, node: &Node) -> Option<ValueId> {
        let table =
            node.operands().next().filter(|_| matches!(node.op, Op::Movement(Movement::Gather { .. })))?;
        (self.origins[table] == Origin::Constants && self.dtypes[table].is_float()).then_some(table)
    }

    /// The f32 operands, with their positions. Those that may have any width are left out.
    fn floats<'n>(&'n self, node: &'n Node) -> impl Iterator<Item = (usize, ValueId)> + 'n {
        node.inputs.iter().enumerate().filter_map(move |(position, input)| {
            let is_operand = node.op.role(position) == Role::Data && !has_own_type(&node.op, position);
            input
                .filter(|&input| is_operand && self.dtypes[input] == DType::F32)
                .map(|input| (position, input))
        })
    }

    fn width(&self, value: ValueId, node: &Node) -> Width {
        use Elementwise::*;
        let widths = || self.floats(node).map(|(_, operand)| self.widths[operand]);
        let Some(widest) = widths().max() else {
            let is_stored =
                matches!(node.op, Op::Generator(Generator::Constant(_) | Generator::ConstantOfShape { .. }));
            return if is_stored { Width::Roundable } else { Width::Wide };
        };
        let demand = self.demands[value];
        let narrow_if = |is_allowed: bool| {
            if is_allowed && self.fits_16_bits(value, node) { Width::Narrow } else { Width::Wide }
        };
        match &node.op {
            Op::Gemm(gemm) if gemm.output_dtype.is_some() => Width::Wide,
            Op::Quantization(_) | Op::Selection(_) => Width::Wide,
            op if is_product(op) => narrow_if(self.is_product_of_data(value, node)),
            Op::Reduction(op) if matches!(op.kind(), ReductionKind::Normalize { .. }) => {
                // A wide operand may be too large for f16 until it has been normalised.
                let is_narrow = widest == Width::Narrow && widths().next() == Some(Width::Narrow);
                if narrow_if(is_narrow) == Width::Narrow { Width::Narrow } else { Width::Roundable }
            }
            Op::Reduction(op)
                if matches!(op.kind(), ReductionKind::Product | ReductionKind::CumProd { .. }) =>
            {
                Width::Wide
            }
            Op::Movement(_) if widths().all(|width| width == Width::Narrow) => Width::Narrow,
            _ if demand.digits > Digits::Nowhere || sums(&node.op) => Width::Wide,
            // A model that casts an f32 to f32 asks for that type, whatever the rest of it is in.
            Op::Cast(cast) if cast.to == DType::F32 => Width::Wide,
            Op::Elementwise(Pow | Sqrt | Exp | Log | Reciprocal | Sin | Cos | Tan | Sinh | Cosh | Expm1) => {
                Width::Wide
            }
            Op::Elementwise(Mul) if demand.is_summed || node.inputs[0] == node.inputs[1] => Width::Wide,
            Op::Elementwise(Div)
                if node.inputs[1].is_some_and(|divisor| self.constants.get(divisor).is_none()) =>
            {
                Width::Wide
            }
            _ if widest == Width::Narrow => narrow_if(true),
            _ if widest == Width::Roundable && self.looks_up_tokens(value, node) => narrow_if(true),
            Op::Movement(_) => widest,
            _ if self.origins[value] == Origin::Data => widest,
            _ => Width::Wide,
        }
    }

    fn looks_up_tokens(&self, value: ValueId, node: &Node) -> bool {
        let is_vector = |table| self.constants.get(table).is_some_and(|table| table.shape().len() == 1);
        self.origins[value] == Origin::Data && self.table(node).is_some_and(|table| !is_vector(table))
    }

    /// Whether a product is of the caller's data, and involves no position, angle or mask.
    fn is_product_of_data(&self, value: ValueId, node: &Node) -> bool {
        let digits = self.demands[value].digits;
        let is_exact = |(position, operand): (usize, ValueId)| {
            let is_added_mask = is_addend(&node.op, position)
                && digits > Digits::Nowhere
                && self.constants.get(operand).is_none_or(|addend| addend.shape().len() > 1);
            is_added_mask || matches!(self.origins[operand], Origin::Shapes | Origin::Integers)
        };
        self.origins[value] == Origin::Data
            && digits < Digits::InTheLastProduct
            && !self.floats(node).any(is_exact)
    }

    /// Whether 16 bits hold a node's operands and its result.
    fn fits_16_bits(&self, value: ValueId, node: &Node) -> bool {
        let result = self.magnitudes[value];
        !result.is_too_large()
            && !result.is_too_small()
            && self.floats(node).all(|(position, operand)| {
                !self.magnitudes[operand].is_too_large() && !self.underflows(value, node, position, operand)
            })
    }

    /// Whether the small elements of an operand matter to a node's result.
    fn underflows(&self, value: ValueId, node: &Node, position: usize, operand: ValueId) -> bool {
        let magnitude = self.magnitudes[operand];
        let is_lost = magnitude.is_too_small() || magnitude.subnormals == Subnormals::Many;
        let is_exposed = self.demands[value].is_exposed;
        let may_show = is_exposed && magnitude.subnormals == Subnormals::Few;
        match &node.op {
            // Trained models have biases of next to nothing, which is what they then add.
            op if is_addend(op, position) => is_lost && is_exposed,
            // Training leaves whole filters of next to nothing, which the others outweigh.
            Op::Convolution(_) if position == 1 && !is_exposed => magnitude.is_too_small(),
            _ if is_lost => true,
            Op::Gemm(gemm) if may_show => {
                let are_rows = if position == 0 { !gemm.trans_a } else { gemm.trans_b };
                self.constants.get(operand).is_some_and(|matrices| has_subnormal_line(matrices, are_rows))
            }
            Op::Elementwise(_) => may_show,
            _ => false,
        }
    }

    /// A weight that is sliced or transposed only for narrow readers is converted once, and not at each launch.
    fn narrow_moved_constants(&mut self) {
        let graph = self.graph;
        let mut moves_a_constant = vec![false; self.widths.len()];
        let mut is_read_wide = vec![false; self.widths.len()];
        for &output in graph.outputs() {
            is_read_wide[output] = true;
        }
        for (value, node) in graph.results().rev() {
            moves_a_constant[value] = matches!(node.op, Op::Movement(_))
                && self.widths[value] == Width::Roundable
                && self.origins[value] == Origin::Constants;
            for (position, input) in node.inputs.iter().enumerate() {
                let Some(input) = input.filter(|_| node.op.role(position) != Role::Shape) else { continue };
                is_read_wide[input] |= match moves_a_constant[value] {
                    true => is_read_wide[value],
                    false => !self.reads_narrow(value, position, input),
                };
            }
        }
        // The operand decides, so that all parts of a `Split` get one width.
        for (value, node) in graph.results().filter(|&(value, _)| moves_a_constant[value]) {
            if self.floats(node).all(|(_, operand)| !is_read_wide[operand]) {
                self.widths[value] = Width::Narrow;
            }
        }
    }
}

/// A mask, a grid and the parameters of a normalisation may be in another type than the other operands.
fn has_own_type(op: &Op, position: usize) -> bool {
    match op {
        Op::Attention(_) => position == MASK_POSITION,
        Op::Normalization(_) | Op::GridSample(_) => position > 0,
        _ => false,
    }
}

fn is_addend(op: &Op, position: usize) -> bool {
    match op {
        Op::Elementwise(Elementwise::Add | Elementwise::Sub) => true,
        Op::Gemm(_) | Op::Convolution(_) | Op::Reduction(_) => position == 2,
        _ => false,
    }
}
