//! Walks a graph's live nodes, and hands each to the decomposition of its family.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use telegpu_graph::ops::Primitive as Resolved;
use telegpu_graph::{Concrete, Graph, Part, Result, ValueId, refuse};

use super::attention::{self, AttentionOptions, HasAttention, SpelledOut};
use super::builder::Builder;
use super::convolution::{self, HasConvolution};
use super::{
    activation, arrangement, einsum, elementwise, gemm, interpolation, movement, normalization, pooling,
    quantization, random, recurrent, reduction, rotary, rounding, scatter, selection, sorting, state,
    strided,
};
use crate::ir::Affine;
use crate::ir::dataflow::{Dataflow, Primitive, Tensor};

/// A dataflow may have this many nodes for each of the graph's, and this many more. That keeps a plan's size a multiple
/// of its graph's, although one sort can take thousands.
const NODES_FOR_EACH: usize = 64;
const SPARE_NODES: usize = 1 << 18;

/// Says which of the steps that a plan can do without a back end has.
#[derive(Clone, Copy)]
pub struct Library<'a> {
    pub has_attention: HasAttention<'a>,
    pub has_convolution: HasConvolution<'a>,
}

impl Library<'_> {
    pub const EMPTY: Self = Self { has_attention: &|_, _| false, has_convolution: &|_| false };
    pub const COMPLETE: Self = Self { has_attention: &|_, _| true, has_convolution: &|_| true };
}

struct Decomposer<'a> {
    builder: Builder,
    graph: &'a Graph,
    concrete: &'a Concrete,
    /// The tensor of each value that has been decomposed.
    tensors: Vec<Option<Tensor>>,
    results: Results,
    must_round: Vec<bool>,
    has_failed: Option<Tensor>,
    attention: AttentionOptions<'a>,
    has_convolution: HasConvolution<'a>,
    /// The attention that ends at each of these values, and that is decomposed as a whole.
    spelled_out: HashMap<ValueId, SpelledOut>,
}

/// The results of each operation that computes several together, by its group.
#[derive(Default)]
struct Results(HashMap<u32, Vec<Tensor>>);

impl Results {
    /// Returns one result of such an operation. It is decomposed once, for the first of them that lives.
    fn one_of(
        &mut self,
        graph: &Graph,
        value: ValueId,
        decompose: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Tensor> {
        let part = graph.node(value).map_or(Part::ONLY, |node| node.part);
        let results = match self.0.entry(part.group) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(decompose()?),
        };
        Ok(results[usize::from(part.index)])
    }
}

/// `aliased` marks the outputs that share their buffer with an input, and `is_ordered` the nodes that must stay
/// steps of their own, because ordering edges hold them.
pub fn decompose(
    graph: &Graph,
    concrete: &Concrete,
    aliased: &[bool],
    is_ordered: &[bool],
    Library { has_attention, has_convolution }: Library,
) -> Result<Dataflow> {
    let attention = AttentionOptions::new(has_attention, graph.no_fuse);
    let mut decomposer = Decomposer {
        builder: Builder { flow: Dataflow::default(), origin: 0, finds_constants: false },
        graph,
        concrete,
        tensors: vec![None; concrete.values.len()],
        results: Results::default(),
        has_failed: None,
        must_round: rounding::compared_values(graph, concrete),
        spelled_out: SpelledOut::find_all(graph, concrete, is_ordered, &attention),
        attention,
        has_convolution,
    };
    for input in 0..graph.inputs().len() {
        decomposer.builder.origin = input;
        decomposer.tensors[input] =
            Some(decomposer.builder.add(Primitive::Input, &[], concrete.spec(input).clone()));
    }
    let mut is_live = live_values(graph, concrete);
    decomposer
        .spelled_out
        .values()
        .flat_map(|found| &found.absorbed)
        .for_each(|&value| is_live[value] = false);
    for (value, _) in graph.results().filter(|&(value, _)| is_live[value] && !is_folded(concrete, value)) {
        decomposer.node(value, is_ordered[value])?;
        if decomposer.builder.flow.nodes.len() > NODES_FOR_EACH * concrete.values.len() + SPARE_NODES {
            refuse!(
                LimitExceeded,
                "the graph's operations take too many steps at these shapes; split it into several"
            );
        }
    }
    decomposer.outputs(aliased);
    Ok(decomposer.builder.flow)
}

fn is_folded(concrete: &Concrete, value: ValueId) -> bool {
    concrete.values[value].value.is_some()
}

/// A node lives if an output depends on it, or if it writes state.
fn live_values(graph: &Graph, concrete: &Concrete) -> Vec<bool> {
    let mut is_live = vec![false; concrete.values.len()];
    graph.outputs().iter().for_each(|&output| is_live[output] = true);
    for (value, node) in graph.results().rev() {
        is_live[value] |= !node.op.written_inputs().is_empty();
        if is_live[value] {
            let operands =
                concrete.operands(graph, value).into_iter().filter(|_| !is_folded(concrete, value));
            operands.chain(node.after.iter().copied()).for_each(|earlier| is_live[earlier] = true);
        }
    }
    is_live
}

impl Decomposer<'_> {
    fn node(&mut self, value: ValueId, is_ordered: bool) -> Result<()> {
        let spelled_out = self.spelled_out.remove(&value);
        let operands = match &spelled_out {
            Some(attention) => attention.operands.clone(),
            None => self.concrete.operands(self.graph, value),
        };
        let operands = Vec::from_iter(operands.into_iter().map(|operand| self.tensor(operand)));
        self.builder.origin = value;
        self.builder.finds_constants = !self.graph.no_fuse && !is_ordered;
        let first_new = self.builder.flow.nodes.len();
        let mut result = match spelled_out {
            Some(attention) => attention.decompose(
                &mut self.builder,
                self.graph.name(value),
                &operands,
                &mut self.attention,
            )?,
            None => self.operation(value, &operands)?,
        };
        if self.must_round[value] {
            result = self.builder.rounded(result);
        }

        let spec = self.concrete.spec(value);
        // An input may be overwritten later, so even a result that equals its operand needs a node of its own.
        if result < first_new || self.builder.spec(result) != spec {
            result = self.builder.add(Primitive::Reshape, &[result], spec.clone());
        }
        if is_ordered {
            operands.iter().for_each(|&operand| self.mark_boundary(operand));
        }
        // An assignment's own step is its write.
        if !matches!(self.concrete.primitives[value], Resolved::State(_)) {
            if is_ordered && self.base_of(result) < first_new {
                result = self.copy(result);
            }
            if is_ordered || self.graph.no_fuse {
                self.mark_boundary(result);
            }
        }
        self.tensors[value] = Some(result);
        Ok(())
    }

    fn operation(&mut self, value: ValueId, operands: &[Tensor]) -> Result<Tensor> {
        let builder = &mut self.builder;
        let spec = self.concrete.spec(value);
        let name = self.graph.name(value);
        match &self.concrete.primitives[value] {
            Resolved::Kernel(launch) => {
                Ok(builder.add(Primitive::Kernel(launch.clone()), operands, spec.clone()))
            }
            // A GEMM has its scalars even if it is empty, because a caller may bind others.
            Resolved::Gemm(attributes) => gemm::decompose(builder, attributes, operands, !self.graph.no_fuse),
            _ if spec.elements() == 0 => Ok(builder.add(Primitive::Reshape, &[], spec.clone())),
            Resolved::Literal(literal) => Ok(builder.literal(literal)),
            Resolved::Fill(number) => builder.fill(*number, spec),
            Resolved::Sequence(sequence) => elementwise::sequence(builder, *sequence, spec),
            Resolved::Map(function) => elementwise::apply(builder, *function, operands, spec.dtype()),
            Resolved::CheckOverflow { rows } => elementwise::check_overflow(builder, name, *rows, operands),
            Resolved::CheckMask => elementwise::check_mask(builder, name, operands[0]),
            Resolved::Alias | Resolved::Choice(_) => Ok(operands[0]),
            Resolved::Move(movement) => movement::decompose(builder, name, movement, operands, spec),
            Resolved::Strided(view) => strided::decompose(builder, view, operands),
            Resolved::State(change) => {
                state::decompose(builder, name, change, operands, &mut self.has_failed)
            }
            Resolved::Reduction(reduction) => reduction::decompose(builder, reduction, operands),
            Resolved::Sorting(sort) => {
                self.results.one_of(self.graph, value, || sorting::decompose(builder, sort, operands[0]))
            }
            Resolved::Activation(activation) => activation::decompose(builder, *activation, operands),
            Resolved::Convolution(shape) => {
                convolution::decompose(builder, shape, operands, self.has_convolution)
            }
            Resolved::Pool(pool) => pooling::decompose(builder, pool, operands[0], spec),
            Resolved::Normalization(kind) => normalization::decompose(builder, *kind, operands),
            Resolved::Resize(resize) => interpolation::resize(builder, resize, operands[0]),
            Resolved::GridSample(sample) => interpolation::grid_sample(builder, *sample, operands, spec),
            Resolved::Arrangement(kind) => arrangement::decompose(builder, kind, operands, spec),
            Resolved::Scatter(kind) => scatter::decompose(builder, name, *kind, operands),
            Resolved::Contraction(contraction) => einsum::decompose(builder, contraction, operands),
            Resolved::Quantization(kind) => quantization::decompose(builder, *kind, operands, spec.dtype()),
            Resolved::Random(random) => random::decompose(builder, *random, operands.first().copied(), spec),
            Resolved::Rotary(rotary) => rotary::decompose(builder, *rotary, operands),
            Resolved::Recurrent(layer) => self
                .results
                .one_of(self.graph, value, || recurrent::decompose(builder, name, layer, operands)),
            Resolved::Selection(kind) => {
                self.results.one_of(self.graph, value, || selection::decompose(builder, *kind, operands))
            }
            Resolved::Attention(shape) if shape.is_gradient => {
                let options = &mut self.attention;
                let decompose = || attention::gradient::decompose(builder, shape, operands, options);
                self.results.one_of(self.graph, value, decompose)
            }
            Resolved::Attention(shape) => {
                attention::decompose(builder, name, shape, operands, None, &mut self.attention)
            }
        }
    }

    /// A folded value gets its tensor only once something reads it.
    fn tensor(&mut self, value: ValueId) -> Tensor {
        *self.tensors[value].get_or_insert_with(|| {
            let Some(literal) = &self.concrete.values[value].value else {
                unreachable!("a node stands after the nodes that it reads")
            };
            self.builder.origin = value;
            self.builder.finds_constants = true;
            self.builder.literal(literal)
        })
    }

    /// Looks past the reshapes, which never need memory of their own. It gives up on a long chain of them.
    fn base_of(&self, mut tensor: Tensor) -> Tensor {
        const LONGEST_CHAIN: usize = 8;
        for _ in 0..LONGEST_CHAIN {
            let node = &self.builder.flow.nodes[tensor];
            if !matches!(node.op, Primitive::Reshape) {
                break;
            }
            tensor = node.operands[0];
        }
        tensor
    }

    fn mark_boundary(&mut self, tensor: Tensor) {
        let base = self.base_of(tensor);
        let node = &mut self.builder.flow.nodes[base];
        node.is_boundary |= !is_folded(self.concrete, node.origin);
    }

    fn copy(&mut self, tensor: Tensor) -> Tensor {
        let spec = self.builder.spec(tensor).clone();
        let copy = self.builder.add(Primitive::View(Affine::dense(spec.shape())), &[tensor], spec);
        self.builder.flow.nodes[copy].is_boundary = true;
        copy
    }

    fn outputs(&mut self, aliased: &[bool]) {
        let overwrites_inputs = aliased.contains(&true);
        let mut sources = Vec::new();
        for &value in self.graph.outputs() {
            let source = self.tensor(value);
            self.builder.origin = value;
            // An input that is passed through is saved before any output can overwrite it.
            let base = &self.builder.flow.nodes[self.base_of(source)];
            let may_be_input = matches!(base.op, Primitive::Input | Primitive::Reshape);
            sources.push(if overwrites_inputs && may_be_input { self.copy(source) } else { source });
        }
        // The aliased outputs come last, since their buffers may be read until then.
        for is_aliased in [false, true] {
            for index in (0..sources.len()).filter(|&index| aliased[index] == is_aliased) {
                self.builder.origin = self.graph.outputs()[index];
                let spec = self.builder.spec(sources[index]).clone();
                self.builder.add(Primitive::Output { index, is_aliased }, &[sources[index]], spec);
            }
        }
    }
}
