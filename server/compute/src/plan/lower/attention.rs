//! Attention as one step, or else as two batched GEMMs around a softmax, whose scores take scratch memory.

use telegpu_graph::ops::{AttentionShape, Elementwise, Gemm, LineKind, Lines};
use telegpu_graph::{DType, Result, Scalar, dense_strides};

use super::{Lowering, Tensor};
use crate::plan::Instruction::{Constant, Load};
use crate::plan::{AttentionStep, Step};

/// Between batch × heads × positions × width and batch × positions × heads × width, either way.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        shape: &AttentionShape,
        operands: &[Tensor],
        output: &Tensor,
    ) -> Result<()> {
        if self.draft.graph.no_fuse || !(self.has_attention)(shape, output.dtype()) {
            return self.attention_in_steps(shape, operands, output);
        }
        let by_head = |tensor: &Tensor, extents: [u64; 4]| {
            let order = if shape.has_merged_heads { SWAP_HEADS } else { [0, 1, 2, 3] };
            let strides = dense_strides(&order.map(|axis| extents[axis]));
            tensor.strided(0, order.map(|axis| strides[axis]).to_vec())
        };
        let views = operands
            .iter()
            .zip([shape.q, shape.k, shape.v])
            .map(|(operand, extents)| by_head(operand, extents));
        self.push(Step::Attention(AttentionStep {
            shape: Box::new(shape.clone()),
            operands: views.chain(operands.get(3).map(|mask| mask.view(4))).collect(),
            output: by_head(output, [shape.q[0], shape.q[1], shape.q[2], shape.v[3]]),
        }));
        Ok(())
    }

    fn attention_in_steps(
        &mut self,
        shape: &AttentionShape,
        operands: &[Tensor],
        output: &Tensor,
    ) -> Result<()> {
        let mut by_head = |operand: &Tensor, extents: [u64; 4]| match shape.has_merged_heads {
            true => self.permuted(&operand.reshaped(SWAP_HEADS.map(|axis| extents[axis]))?, &SWAP_HEADS),
            false => Ok(operand.clone()),
        };
        let (q, k, v) = (
            by_head(&operands[0], shape.q)?,
            by_head(&operands[1], shape.k)?,
            by_head(&operands[2], shape.v)?,
        );
        let ([batch, heads, queries, width], [_, key_heads, keys, value_width]) = (shape.q, shape.v);
        // The query heads that share a key head are neighbours, so they are just more rows.
        let grouped = |tensor: &Tensor, columns| {
            tensor.reshaped([batch, key_heads, heads / key_heads * queries, columns])
        };

        let mut scaled = Gemm::default();
        (scaled.alpha, scaled.trans_b) = (shape.scale, true);
        let mut scores = self.scratch(&q.spec.reshaped([batch, heads, queries, keys])?);
        self.gemm(&scaled, &[grouped(&q, width)?, k], Default::default(), &grouped(&scores, keys)?)?;
        if let Some(mask) = operands.get(3) {
            scores = self.masked(&scores, mask);
        }
        let weights = self.scratch(&scores.spec);
        if keys > 0 {
            let kind = LineKind::AttentionWeights { queries: if shape.is_causal { queries } else { 0 } };
            self.lines(
                &Lines { kind, outer: batch * heads * queries, length: keys, inner: 1, order: None },
                &[scores],
                &weights,
            )?;
        }

        let mixed = output.reshaped([batch, heads, queries, value_width])?;
        let mixed = if shape.has_merged_heads { self.scratch(&mixed.spec) } else { mixed };
        self.gemm(
            &Gemm::default(),
            &[grouped(&weights, keys)?, v],
            Default::default(),
            &grouped(&mixed, value_width)?,
        )?;
        if shape.has_merged_heads {
            self.permute(&mixed, &SWAP_HEADS, &output.reshaped([batch, queries, heads, value_width])?);
        }
        Ok(())
    }

    fn masked(&mut self, scores: &Tensor, mask: &Tensor) -> Tensor {
        let program = match mask.dtype() {
            DType::Bool => {
                vec![Load(1), Load(0), Constant(Scalar::Float(f64::NEG_INFINITY)), Elementwise::Where.into()]
            }
            _ => vec![Load(0), Load(1), Elementwise::Add.into()],
        };
        let masked = self.scratch(&scores.spec);
        self.map(scores.dtype().domain(), program, &[scores, mask], &masked);
        masked
    }
}
