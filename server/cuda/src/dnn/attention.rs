//! Decides which attention goes to cuDNN, and spells it out in the one form that cuDNN recognises.

use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::*;
use telegpu_compiler::Buffer;
use telegpu_compiler::ir::{Access, Affine, AttentionStep};
use telegpu_graph::ops::AttentionShape;
use telegpu_graph::{DType, Result, dense_strides};

use super::operations::{ALIGNMENT, Operations, Tensor, float_type};
use super::plan::ExecutionPlan;
use crate::kernels::LaunchContext;
use crate::target::Target;

/// With less work, what cuDNN saves in a launch is too little to be worth the wait while it compiles for each shape.
const LEAST_FLOPS: f64 = 3e10;
/// With fewer queries or keys, cuDNN's large tiles are mostly empty.
const FEWEST_POSITIONS: u64 = 256;
/// cuDNN puts the batch and the heads in grid dimensions that end here.
const MOST_HEADS: u64 = 65_535;
/// cuDNN runs in the worker that all users share, so it gets no tensor whose offsets might overflow 32 bits.
const LONGEST_SPAN: i128 = 1 << 30;

/// The ids by which a launch binds the tensors and the numbers.
const OUTPUT: i64 = 1;
const FIRST_OPERAND: i64 = 2;
const SCALE: i64 = 10;
const HIDDEN: i64 = 11;
const ZERO: i64 = 12;

/// All that cuDNN's plan for an attention depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    dtype: DType,
    is_causal: bool,
    /// Q, K, V and perhaps a mask.
    operands: Vec<Layout>,
    output: Layout,
}

pub struct Attention {
    pub problem: Problem,
    pub plan: ExecutionPlan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Layout {
    extents: [u64; 4],
    strides: [i64; 4],
}

impl Problem {
    /// Returns `None` if our own kernel is about as quick, or if cuDNN would not give the same results.
    pub fn of(step: &AttentionStep, target: &Target) -> Option<Self> {
        let AttentionStep { shape, operands, factor, output, .. } = step;
        if shape.is_gradient || shape.dropout > 0.0 {
            return None;
        }
        // cuDNN hides a key by scaling minus infinity, and compares scores before it scales them.
        let has_usual_scale = factor.is_none() && (1e-6..=1e3).contains(&shape.scale);
        // cuDNN gives zeros for a query that sees no key, where a plain softmax gives NaN.
        let gives_same_results = has_usual_scale && !shape.has_plain_softmax;
        let [batch, heads, queries, _] = shape.q;
        if !is_quicker(step, target) || !gives_same_results || batch.max(heads) > MOST_HEADS {
            return None;
        }
        let mut layouts = Vec::new();
        for (operand, extents) in operands.iter().zip([shape.q, shape.k, shape.v]) {
            layouts.push(Layout::of(operand, extents).filter(Layout::has_separate_rows)?);
        }
        if let Some(mask) = step.mask() {
            // cuDNN takes the lowest f32 or bf16 for minus infinity.
            if mask.dtype != DType::F16 || output.dtype != DType::F16 {
                return None;
            }
            let whole = [batch, heads, queries, shape.k[2]];
            let extents =
                std::array::from_fn(|axis| if mask.position.strides[axis] == 0 { 1 } else { whole[axis] });
            layouts.push(Layout::of(mask, extents).filter(|mask| mask.extents[3] > 1)?);
        }
        Some(Self {
            dtype: output.dtype,
            is_causal: shape.is_causal,
            operands: layouts,
            output: Layout::of(output, shape.q)?,
        })
    }

    pub fn operations(&self) -> Result<Operations> {
        let dtype = float_type(self.dtype);
        let stored = |id, layout: Layout| Tensor::stored(id, dtype, &layout.extents, &layout.strides);
        let operand = |position: usize| stored(FIRST_OPERAND + position as i64, self.operands[position]);
        let [batch, heads, queries, _] = self.output.extents;
        let keys = self.operands[1].extents[2];
        let mut graph = Operations::default();

        let k = stored(FIRST_OPERAND + 1, self.operands[1].transposed())?;
        let products = graph.multiply(
            &operand(0)?,
            &k,
            graph.result(CUDNN_DATA_FLOAT, &[batch, heads, queries, keys])?,
        )?;
        let mut scores = graph.apply(CUDNN_POINTWISE_MUL, &[&products, &Tensor::number(SCALE)?])?;
        if self.exposes_overflow() {
            let poison = graph.apply(CUDNN_POINTWISE_MUL, &[&scores, &Tensor::number(ZERO)?])?;
            scores = graph.apply(CUDNN_POINTWISE_ADD, &[&scores, &poison])?;
        }
        if self.operands.len() > 3 {
            scores = graph.apply(CUDNN_POINTWISE_ADD, &[&scores, &operand(3)?])?;
        }
        if self.is_causal {
            let query = graph.positions(&scores, 2)?;
            let key = graph.positions(&scores, 3)?;
            let is_seen = graph.apply_as(CUDNN_DATA_BOOLEAN, CUDNN_POINTWISE_CMP_GE, &[&query, &key])?;
            scores =
                graph.apply(CUDNN_POINTWISE_BINARY_SELECT, &[&scores, &Tensor::number(HIDDEN)?, &is_seen])?;
        }

        let most = graph.reduce(CUDNN_REDUCE_TENSOR_MAX, &scores)?;
        let shifted = graph.apply(CUDNN_POINTWISE_SUB, &[&scores, &most])?;
        let powers = graph.apply(CUDNN_POINTWISE_EXP, &[&shifted])?;
        let total = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, &powers)?;
        // Nothing reads the logarithm of the whole sum, but without it cuDNN does not recognise the softmax.
        let logarithm = graph.apply(CUDNN_POINTWISE_LOG, &[&total])?;
        graph.apply(CUDNN_POINTWISE_ADD, &[&most, &logarithm])?;
        let weights = graph.apply_as(dtype, CUDNN_POINTWISE_DIV, &[&powers, &total])?;
        graph.multiply(&weights, &operand(2)?, stored(OUTPUT, self.output)?)?;
        Ok(graph)
    }

    /// Whether an infinite score becomes NaN, so that an overflow of Q or K cannot pass for a mask. That takes up to a
    /// fifth of the time, and bf16 has the range of f32.
    fn exposes_overflow(&self) -> bool {
        self.dtype == DType::F16
    }

    /// Lists the numbers that a launch binds, with their ids.
    fn numbers(&self, shape: &AttentionShape) -> Vec<(i64, f32)> {
        let hidden = self.is_causal.then_some((HIDDEN, f32::NEG_INFINITY));
        let zero = self.exposes_overflow().then_some((ZERO, 0.0));
        [(SCALE, shape.scale as f32)].into_iter().chain(hidden).chain(zero).collect()
    }
}

impl Attention {
    pub fn launch(&self, context: LaunchContext, step: &AttentionStep) -> Result<()> {
        let numbers = self.problem.numbers(&step.shape);
        let on_host = numbers.iter().map(|(id, number)| (*id, std::ptr::from_ref(number) as u64));
        let tensors = (FIRST_OPERAND..).zip(&step.operands).chain([(OUTPUT, &step.output)]);
        let on_device = tensors.map(|(id, access)| {
            let offset_bytes = access.position.offset * access.dtype.size() as i64;
            (id, context.bindings.buffer(access.place).address().wrapping_add_signed(offset_bytes))
        });
        // SAFETY: the step has the plan's layouts, and cuDNN copies the numbers before it returns.
        unsafe { self.plan.launch(context.stream, on_host.chain(on_device), context.workspace) }
    }
}

fn is_quicker(step: &AttentionStep, target: &Target) -> bool {
    let shape = &step.shape;
    let [.., queries, width] = shape.q;
    // Our kernel skips the keys that a mask hides from all heads, and cuDNN does not.
    let has_shared_mask = step.mask().is_some_and(|mask| mask.position.strides[1] == 0);
    if shape.packing.is_some() || has_shared_mask || queries.min(shape.k[2]) < FEWEST_POSITIONS {
        return false;
    }
    if target.has_hopper_products && width <= 128 && step.mask().is_none() {
        // Here cuDNN saves only a tenth, and less than nothing if it has to expose an overflow in every tile.
        let saves_time = width > 64 && (shape.is_causal || step.output.dtype == DType::BF16);
        return saves_time && shape.flops() >= 4.0 * LEAST_FLOPS;
    }
    shape.flops() >= LEAST_FLOPS
}

impl Layout {
    fn of(Access { dtype, position, .. }: &Access, extents: [u64; 4]) -> Option<Self> {
        let Affine { offset, strides } = position;
        let (_, last) = position.span(extents.map(|extent| 0..extent));
        // The stride of an axis of extent 1 means nothing, but cuDNN checks it like any other.
        let dense = dense_strides(&extents);
        let strides =
            std::array::from_fn(|axis| if extents[axis] == 1 { dense[axis] } else { strides[axis] });
        let is_aligned = offset * dtype.size() as i64 % ALIGNMENT == 0;
        let is_usable = is_aligned && last < LONGEST_SPAN && strides.iter().all(|&stride| stride > 0);
        is_usable.then_some(Self { extents, strides })
    }

    /// Whether no two rows share an element, as they would in a sliding window.
    fn has_separate_rows(&self) -> bool {
        self.strides[..3].iter().all(|&stride| stride >= self.extents[3] as i64)
    }

    fn transposed(mut self) -> Self {
        self.extents.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}
