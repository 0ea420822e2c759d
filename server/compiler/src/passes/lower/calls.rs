//! Lowers the library calls and callers' kernels. An operand is read where it lies if the library can do that, and is
//! copied otherwise.

use telegpu_graph::Result;
use telegpu_graph::limits::MAX_GEMM_EXTENT;
use telegpu_graph::ops::{Combination, Convolution, KernelLaunch};

use super::nodes::{Lowered, alone};
use super::state::Lowering;
use crate::ir::dataflow::{Attention, Epilogue, Gemm, Tensor};
use crate::ir::{
    Access, Affine, AttentionStep, ConvolutionStep, GemmStep, KernelStep, Matrices, Place, ScatterStep, Step,
    SuppressionStep,
};

/// The libraries' quick kernels load this many bytes at a time.
const VECTOR_BYTES: i64 = 16;
/// Some of the libraries' kernels keep offsets in 32 bits, which the back ends work around only for dense operands.
const LONGEST_STRIDED_SPAN: i128 = 1 << 30;

impl Lowering<'_> {
    pub(super) fn gemm(&mut self, tensor: Tensor, gemm: &Gemm) -> Result<Vec<Lowered>> {
        let node = &self.flow.nodes[tensor];
        let output = self.store(tensor).place;
        let [a_shape, b_shape] = [0, 1].map(|position| self.flow.nodes[node.operands[position]].spec.shape());
        let mut step = GemmStep {
            a: self.matrices(node.operands[0], gemm.trans_a),
            b: self.matrices(node.operands[1], gemm.trans_b),
            dtype: node.spec.dtype(),
            tf32: gemm.tf32,
            m: a_shape[if gemm.trans_a { 2 } else { 1 }],
            n: b_shape[if gemm.trans_b { 1 } else { 2 }],
            k: a_shape[if gemm.trans_a { 1 } else { 2 }],
            batch: a_shape[0].max(b_shape[0]),
            alpha: gemm.alpha,
            beta: gemm.alpha + 1,
            c: None,
            bias: gemm.epilogue.bias.map(|bias| self.dense(node.operands[bias])),
            activation: gemm.epilogue.activation,
            output,
        };
        let rows_go_on = !step.a.is_transposed && step.a.stride == step.m * step.a.pitch;
        if step.b.stride == 0 && rows_go_on && step.m * step.batch <= MAX_GEMM_EXTENT {
            // With one B for all, the batch is just more rows of A.
            step.m *= step.batch;
            step.batch = 1;
            step.a.stride = 0;
        }

        let mut steps = Vec::new();
        if let Some(c) = gemm.epilogue.c.map(|c| node.operands[c]) {
            let base = self.dense_base(c);
            let memory = self.is_stored[base].then(|| self.store(base));
            step.c = memory.filter(|memory| memory.dtype == step.dtype).map(|memory| memory.place);
            if step.c.is_none() {
                steps.push(alone(self.copy(c, output, None)?));
                step.c = Some(output);
            }
        }
        steps.push((Step::Gemm(Box::new(step)), gemm.epilogue.absorbed.clone()));
        Ok(steps)
    }

    fn matrices(&mut self, operand: Tensor, is_transposed: bool) -> Matrices {
        let spec = &self.flow.nodes[operand].spec;
        let dtype = spec.dtype();
        let [count, rows, columns] = [0, 1, 2].map(|axis| spec.shape()[axis]);
        let usable = self.in_place(operand).and_then(|(base, position)| {
            let layout = Layout::of(&position, spec.shape(), dtype.size() as i64)?;
            Some((base, position.offset as u64, layout))
        });
        let dense =
            Layout { pitch: columns, stride: if count == 1 { 0 } else { rows * columns }, is_flipped: false };
        let (place, offset, layout) = match usable {
            Some((base, offset, layout)) => (self.store(base).place, offset, layout),
            None => (self.dense(operand), 0, dense),
        };
        let Layout { pitch, stride, is_flipped } = layout;
        Matrices { place, dtype, offset, pitch, stride, is_transposed: is_transposed != is_flipped }
    }

    pub(super) fn attention(
        &mut self,
        tensor: Tensor,
        Attention { shape, has_factor, .. }: &Attention,
    ) -> Step {
        let node = &self.flow.nodes[tensor];
        let mut operands = node.operands.clone();
        let backward = operands.split_off(operands.len() - if shape.is_gradient { 2 } else { 0 });
        let backward = backward.into_iter().map(|operand| self.by_head(operand, true)).collect();
        let draws = operands.pop_if(|_| shape.dropout > 0.0).map(|draws| self.dense(draws));
        let factor = operands.pop_if(|_| *has_factor).map(|factor| self.dense(factor));
        let operands = operands.iter().enumerate();
        let operands = operands.map(|(position, &operand)| self.by_head(operand, position < 3)).collect();
        let mut position = Affine::dense(if shape.is_gradient { &shape.q } else { node.spec.shape() });
        if shape.has_merged_heads {
            position.strides.swap(1, 2);
        }
        let output = Access { place: self.store(tensor).place, dtype: node.spec.dtype(), position };
        Step::Attention(Box::new(AttentionStep {
            shape: shape.clone(),
            operands,
            factor,
            draws,
            backward,
            output,
        }))
    }

    /// An axis of extent 1 gets the stride 0, so that it broadcasts.
    fn by_head(&mut self, operand: Tensor, needs_vectors: bool) -> Access {
        let spec = &self.flow.nodes[operand].spec;
        let dtype = spec.dtype();
        let without_lone_axes = |mut position: Affine| {
            let axes = position.strides.iter_mut().zip(spec.shape());
            axes.for_each(|(stride, &extent)| *stride *= i64::from(extent > 1));
            position
        };
        let is_usable = |Affine { offset, strides }: &Affine| {
            let is_aligned = |distance: &i64| (distance * dtype.size() as i64) % VECTOR_BYTES == 0;
            let has_vectors = strides[3] == 1 && strides[..3].iter().chain([offset]).all(is_aligned);
            has_vectors || (!needs_vectors && [0, 1].contains(&strides[3]))
        };
        let in_place = self.in_place(operand).map(|(base, position)| (base, without_lone_axes(position)));
        match in_place.filter(|(_, position)| is_usable(position)) {
            Some((base, position)) => Access { place: self.store(base).place, dtype, position },
            None => Access {
                place: self.dense(operand),
                dtype,
                position: without_lone_axes(Affine::dense(spec.shape())),
            },
        }
    }

    pub(super) fn convolution(&mut self, tensor: Tensor, shape: &Convolution, epilogue: &Epilogue) -> Step {
        let operands = self.dense_operands(tensor);
        Step::Convolution(Box::new(ConvolutionStep {
            shape: shape.clone(),
            input: operands[0],
            weights: operands[1],
            residual: epilogue.c.map(|position| operands[position]),
            bias: epilogue.bias.map(|position| operands[position]),
            activation: epilogue.activation,
            output: self.store(tensor).place,
        }))
    }

    /// A loop writes the first operand to the result, which the scatter then changes in place.
    pub(super) fn scatter(&mut self, tensor: Tensor, combination: Combination) -> Result<Vec<Lowered>> {
        let node = &self.flow.nodes[tensor];
        let output = self.store(tensor).place;
        let length = node.spec.shape()[0];
        let step = ScatterStep {
            combination,
            dtype: node.spec.dtype(),
            length,
            width: node.spec.elements() / length,
            count: self.flow.nodes[node.operands[1]].spec.elements(),
            rows: self.dense(node.operands[1]),
            updates: self.dense(node.operands[2]),
            output,
        };
        Ok(vec![
            alone(self.copy(node.operands[0], output, None)?),
            (Step::Scatter(Box::new(step)), Vec::new()),
        ])
    }

    pub(super) fn suppression(&mut self, tensor: Tensor) -> Step {
        let node = &self.flow.nodes[tensor];
        let operands = self.dense_operands(tensor);
        let [batch, classes, boxes] =
            [0, 1, 2].map(|axis| self.flow.nodes[node.operands[1]].spec.shape()[axis]);
        Step::Suppression(Box::new(SuppressionStep {
            batch,
            classes,
            boxes,
            most: node.spec.elements() / (batch * classes),
            corners: operands[0],
            scores: operands[1],
            overlap: operands[2],
            output: self.store(tensor).place,
        }))
    }

    fn dense_operands(&mut self, tensor: Tensor) -> Vec<Place> {
        self.flow.nodes[tensor].operands.iter().map(|&operand| self.dense(operand)).collect()
    }

    pub(super) fn kernel(&mut self, tensor: Tensor, launch: &KernelLaunch) -> Option<Step> {
        if launch.grid.contains(&0) {
            return None;
        }
        let operands = self.dense_operands(tensor);
        let states = launch.writes.iter().map(|&position| operands[position]).collect();
        let output = self.store(tensor).place;
        Some(Step::Kernel(Box::new(KernelStep { launch: launch.clone(), operands, states, output })))
    }
}

/// How a batch of matrices lies in memory, in terms that a library takes.
struct Layout {
    pitch: u64,
    stride: u64,
    /// Whether its columns are contiguous, and not its rows.
    is_flipped: bool,
}

impl Layout {
    /// Returns `None` if the library cannot read those positions, or would be much slower than on a copy.
    fn of(position: &Affine, shape: &[u64], element_bytes: i64) -> Option<Self> {
        let [count, rows, columns] = [0, 1, 2].map(|axis| shape[axis] as i64);
        let [stride, down, across] = [0, 1, 2].map(|axis| position.strides[axis]);
        let stride = if count == 1 { 0 } else { stride };
        let is_flipped = across != 1 && columns > 1;
        let [lines, length, pitch, step] =
            if is_flipped { [columns, rows, across, down] } else { [rows, columns, down, across] };
        let pitch = if lines == 1 { length } else { pitch };
        let is_readable = (step == 1 || length == 1) && pitch >= length && stride >= 0;

        let is_dense = position.offset == 0 && pitch == length && [0, rows * columns].contains(&stride);
        let is_aligned = [position.offset, pitch, stride]
            .iter()
            .all(|distance| distance * element_bytes % VECTOR_BYTES == 0);
        let (lowest, highest) = position.span(shape.iter().map(|&extent| 0..extent));
        // Only 16-bit and 8-bit products lose their tensor cores to a misaligned operand.
        let is_quick =
            is_dense || ((is_aligned || element_bytes > 2) && highest - lowest < LONGEST_STRIDED_SPAN);
        let is_allowed = element_bytes > 1 || !is_flipped;
        (is_readable && is_quick && is_allowed).then_some(Self {
            pitch: pitch as u64,
            stride: stride as u64,
            is_flipped,
        })
    }
}
