//! Recognises attention that a graph spells out as two products around a softmax, so that its scores are never all stored.

use foldhash::HashMap;
use telegpu_graph::ops::{AttentionShape, Elementwise, Gemm, Primitive as Resolved, ReductionKind};
use telegpu_graph::{Concrete, DType, Graph, Result, ValueId};

use super::{AttentionOptions, decompose, with_four_axes};
use crate::ir::dataflow::{Primitive, Tensor};
use crate::ops::builder::Builder;

pub struct SpelledOut {
    /// Q, K, V, perhaps a mask, and perhaps the operand of `scaling`.
    pub operands: Vec<ValueId>,
    /// The nodes between the operands and the last product, which nothing else reads.
    pub absorbed: Vec<ValueId>,
    shape: AttentionShape,
    /// Whether K is given as width × positions.
    are_keys_columns: bool,
    /// Whether the mask is true where a key is hidden.
    is_mask_inverted: bool,
    /// The multiplication or division by a number that only the launch knows.
    scaling: Option<Elementwise>,
}

/// The way from Q and K to the scores.
struct Scores {
    q: ValueId,
    k: ValueId,
    product: Gemm,
    scale: f64,
    scaling: Option<(Elementwise, ValueId)>,
    mask: Option<ValueId>,
    is_mask_inverted: bool,
    nodes: Vec<ValueId>,
}

struct Search<'a> {
    graph: &'a Graph,
    concrete: &'a Concrete,
    is_ordered: &'a [bool],
    /// How often each value is an operand or an output.
    readers: Vec<usize>,
}

impl SpelledOut {
    /// Returns those that are worth fusing, by their last products.
    pub fn find_all(
        graph: &Graph,
        concrete: &Concrete,
        is_ordered: &[bool],
        options: &AttentionOptions,
    ) -> HashMap<ValueId, Self> {
        let mut all = HashMap::default();
        if graph.no_fuse {
            return all;
        }
        let mut readers = vec![0; concrete.values.len()];
        let reads = graph.nodes().iter().flat_map(|node| node.operands());
        reads.chain(graph.outputs().iter().copied()).for_each(|value| readers[value] += 1);
        let search = Search { graph, concrete, is_ordered, readers };
        // The fused step reads Q and K where the last product stands, which must not be past a write of either.
        let mut first_movable = 0;
        for (value, node) in graph.results() {
            if !node.op.written_inputs().is_empty() {
                first_movable = value + 1;
            }
            if let Some(found) = search.ending_at(value)
                && found.absorbed.iter().all(|node| *node >= first_movable && !all.contains_key(node))
                && options.gains_from_fusing(&found.shape, concrete.spec(value).dtype())
            {
                all.insert(value, found);
            }
        }
        all
    }

    pub fn decompose(
        self,
        builder: &mut Builder,
        name: &str,
        operands: &[Tensor],
        options: &mut AttentionOptions,
    ) -> Result<Tensor> {
        let by_head = operands.iter().map(|&operand| with_four_axes(builder, operand));
        let mut by_head = by_head.collect::<Result<Vec<_>>>()?;
        let mut factor = None;
        if let Some(function) = self.scaling {
            let number = by_head.remove(by_head.len() - 1);
            let wide = builder.dtype(number).accumulator();
            let one = builder.float(1.0, wide)?;
            factor = Some(builder.map(function, wide, &[one, number])?);
        }
        if self.are_keys_columns {
            by_head[1] = builder.permute(by_head[1], &[0, 1, 3, 2])?;
        }
        if self.is_mask_inverted {
            by_head[3] = builder.map(Elementwise::Not, DType::Bool, &[by_head[3]])?;
        }
        let result = decompose(builder, name, &self.shape, &by_head, factor, options)?;
        if let Primitive::Attention(attention) = &mut builder.flow.nodes[result].op {
            attention.absorbed = self.absorbed;
        }
        Ok(result)
    }
}

impl Search<'_> {
    fn ending_at(&self, result: ValueId) -> Option<SpelledOut> {
        let (last, [weights, v]) = self.product(result)?;
        let (scores, mut absorbed) = self.softmax(weights)?;
        let found = self.masked(scores).or_else(|| self.scaled(scores))?;
        absorbed.extend(&found.nodes);
        let (scaling, number) = found.scaling.unzip();
        let operands = Vec::from_iter([found.q, found.k, v].into_iter().chain(found.mask).chain(number));

        let [batch, heads, queries, keys] = self.extents(scores)?;
        let [.., width] = self.extents(found.q)?;
        let [_, key_heads, ..] = self.extents(found.k)?;
        let [_, value_heads, _, value_width] = self.extents(v)?;
        let shared_heads = key_heads.max(value_heads);
        let is_plain = last.factor() == 1.0 && !last.trans_b && (found.scale as f32).is_normal();
        let fits =
            self.extents(result)?[..2] == [batch, heads] && self.is_private(&absorbed, &operands, result);
        (is_plain && fits).then_some(SpelledOut {
            operands,
            absorbed,
            shape: AttentionShape {
                dropout: 0.0,
                is_gradient: false,
                q: [batch, heads, queries, width],
                k: [batch, shared_heads, keys, width],
                v: [batch, shared_heads, keys, value_width],
                has_merged_heads: false,
                is_causal: false,
                scale: found.scale,
                packing: None,
                has_plain_softmax: true,
            },
            are_keys_columns: !found.product.trans_b,
            is_mask_inverted: found.is_mask_inverted,
            scaling,
        })
    }

    /// Whether the nodes can go, because only they and the last product read their results, and no edge holds them.
    fn is_private(&self, nodes: &[ValueId], operands: &[ValueId], result: ValueId) -> bool {
        let reads = nodes.iter().chain([&result]).flat_map(|&node| self.graph.node(node));
        let reads = Vec::from_iter(reads.flat_map(|node| node.operands()));
        let can_go = |node: &ValueId| {
            let own_reads = reads.iter().filter(|&read| read == node).count();
            own_reads == self.readers[*node] && !self.is_ordered[*node] && !operands.contains(node)
        };
        !self.is_ordered[result] && nodes.iter().all(can_go)
    }

    /// Returns the shape of a batch of matrices with four axes. An empty one is left to the plain operations.
    fn extents(&self, value: ValueId) -> Option<[u64; 4]> {
        let shape = self.concrete.spec(value).shape();
        let is_usable = (2..=4).contains(&shape.len()) && !shape.contains(&0);
        is_usable.then(|| {
            std::array::from_fn(|axis| (axis + shape.len()).checked_sub(4).map_or(1, |own| shape[own]))
        })
    }

    fn operands<const N: usize>(&self, value: ValueId) -> Option<[ValueId; N]> {
        Vec::from_iter(self.graph.node(value)?.operands()).try_into().ok()
    }

    fn product(&self, value: ValueId) -> Option<(Gemm, [ValueId; 2])> {
        let Resolved::Gemm(gemm) = self.concrete.primitives[value] else { return None };
        let operands = self.operands(value)?;
        let is_narrow = self.concrete.spec(operands[0]).dtype().size() == 1;
        (!gemm.trans_a && !gemm.tf32 && !is_narrow).then_some((gemm, operands))
    }

    fn applied<const N: usize>(&self, value: ValueId, function: Elementwise) -> Option<[ValueId; N]> {
        let Resolved::Map(own) = self.concrete.primitives[value] else { return None };
        if own == function { self.operands(value) } else { None }
    }

    /// Returns the operand of a reduction along the last axis, if that axis is kept.
    fn along_rows(&self, value: ValueId, kind: ReductionKind) -> Option<ValueId> {
        let Resolved::Reduction(reduction) = &self.concrete.primitives[value] else { return None };
        let operand = self.graph.node(value)?.operands().next()?;
        let rank = self.concrete.spec(operand).shape().len();
        let keeps_axis = self.concrete.spec(value).shape().len() == rank;
        (reduction.kind == kind && reduction.axes == [rank - 1] && keeps_axis).then_some(operand)
    }

    fn number(&self, value: ValueId) -> Option<f64> {
        let values = self.concrete.values[value].value.as_ref()?;
        (values.spec().elements() == 1).then(|| values.at(0).to())
    }

    /// Returns the operand of a softmax and its nodes, of which there are five if it is written as in NumPy.
    fn softmax(&self, weights: ValueId) -> Option<(ValueId, Vec<ValueId>)> {
        if let Some(scores) = self.along_rows(weights, ReductionKind::Softmax) {
            return Some((scores, vec![weights]));
        }
        let [powers, total] = self.applied(weights, Elementwise::Div)?;
        let [shifted] = self.applied(powers, Elementwise::Exp)?;
        let [scores, largest] = self.applied(shifted, Elementwise::Sub)?;
        let fits = self.along_rows(total, ReductionKind::Sum)? == powers
            && self.along_rows(largest, ReductionKind::Max)? == scores;
        fits.then(|| (scores, vec![weights, total, powers, shifted, largest]))
    }

    fn masked(&self, value: ValueId) -> Option<Scores> {
        let with_mask = |scores, mask, is_mask_inverted| {
            let scores = self.scaled(scores)?;
            Some(Scores { mask: Some(mask), is_mask_inverted, ..self.extended(scores, value)? })
        };
        if let Some([left, right]) = self.applied(value, Elementwise::Add) {
            return with_mask(left, right, false).or_else(|| with_mask(right, left, false));
        }
        let [condition, chosen, otherwise] = self.applied(value, Elementwise::Where)?;
        match [chosen, otherwise].map(|operand| self.number(operand) == Some(f64::NEG_INFINITY)) {
            [false, true] => with_mask(chosen, condition, false),
            [true, false] => with_mask(otherwise, condition, true),
            _ => None,
        }
    }

    fn scaled(&self, value: ValueId) -> Option<Scores> {
        let scaled_by = |function, product, operand| {
            let mut scores = self.extended(self.unscaled(product)?, value)?;
            match self.number(operand) {
                Some(number) if function == Elementwise::Div => scores.scale /= number,
                Some(number) => scores.scale *= number,
                None if self.concrete.spec(operand).elements() == 1 => {
                    scores.scaling = Some((function, operand))
                }
                None => return None,
            }
            Some(scores)
        };
        if let Some([product, divisor]) = self.applied(value, Elementwise::Div) {
            return scaled_by(Elementwise::Div, product, divisor);
        }
        let Some([left, right]) = self.applied(value, Elementwise::Mul) else { return self.unscaled(value) };
        scaled_by(Elementwise::Mul, left, right).or_else(|| scaled_by(Elementwise::Mul, right, left))
    }

    fn unscaled(&self, value: ValueId) -> Option<Scores> {
        let (product, [q, k]) = self.product(value)?;
        let scale = product.factor();
        Some(Scores {
            q,
            k,
            product,
            scale,
            scaling: None,
            mask: None,
            is_mask_inverted: false,
            nodes: vec![value],
        })
    }

    /// Adds a node that changes the scores, unless it also repeats them.
    fn extended(&self, mut scores: Scores, node: ValueId) -> Option<Scores> {
        let keeps_shape = self.extents(node)? == self.extents(scores.nodes[0])?;
        scores.nodes.push(node);
        keeps_shape.then_some(scores)
    }
}
