//! GEMMs, in the layouts that libraries take.

use telegpu_graph::limits::MAX_GEMM_EXTENT;
use telegpu_graph::ops::{Elementwise, Form, Gemm, GemmShape};
use telegpu_graph::{DType, Result, Scalar};

use super::{Lowering, Tensor};
use crate::plan::Instruction::{self, Load};
use crate::plan::fuse_products::{Product, is_row_of};
use crate::plan::{GemmStep, Place, Step};

/// Tensor cores read 8-bit operands in rows of this many.
const NARROW_ALIGNMENT: u64 = 16;

#[derive(Default)]
pub(super) struct Epilogue {
    bias: Option<Place>,
    activation: Option<Elementwise>,
}

impl Lowering<'_> {
    pub(super) fn fused_product(&mut self, product: &Product, output: &Tensor) -> Result<()> {
        let node = product.nodes[0];
        let Form::Gemm(mut gemm) = self.draft.concrete.forms[node] else {
            unreachable!("a product starts with a GEMM")
        };
        let output = output.reshaped(self.draft.concrete.spec(node).shape())?;
        let mut operands: Vec<_> =
            self.draft.operands(node).into_iter().map(|operand| self.tensor(operand)).collect();
        if let Some(residual) = product.residual {
            operands.push(self.tensor(residual).reshaped(output.spec.shape())?);
            gemm.beta = 1.0;
        }
        self.origins.clone_from(&product.nodes);
        let epilogue = Epilogue {
            bias: product.bias.map(|bias| self.tensor(bias).place),
            activation: product.activation,
        };
        self.gemm(&gemm, &operands, epilogue, &output)
    }

    pub(super) fn gemm(
        &mut self,
        gemm: &Gemm,
        operands: &[Tensor],
        mut epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        let shape = gemm.shape(&operands.iter().map(|operand| &operand.spec).collect::<Vec<_>>())?;
        let (alpha, beta) = (self.plan.scalars.len(), self.plan.scalars.len() + 1);
        self.plan.scalars.extend([gemm.factor(), gemm.beta]);

        // BLAS's rules: a zero beta leaves C unread, and a zero alpha leaves A and B unread.
        let c = operands.get(2).filter(|_| gemm.beta != 0.0);
        if shape.k == 0 || gemm.factor() == 0.0 || output.spec.elements() == 0 {
            match c {
                Some(c) => self.map(output.dtype().domain(), scaled(0, beta).to_vec(), &[c], output),
                None => self.fill(Scalar::Int(0), output),
            }
            return Ok(());
        }

        let (a, b) =
            (self.batched(&operands[0], &shape, shape.m)?, self.batched(&operands[1], &shape, shape.n)?);
        let mut step = GemmStep {
            a_dtype: a.dtype(),
            b_dtype: b.dtype(),
            dtype: output.dtype(),
            tf32: gemm.tf32,
            m: shape.m,
            n: shape.n,
            k: shape.k,
            batch: shape.batch.iter().product(),
            trans_a: gemm.trans_a,
            trans_b: gemm.trans_b,
            stride_a: stride(&a),
            stride_b: stride(&b),
            alpha,
            beta,
            a: a.place,
            b: b.place,
            c: None,
            bias: None,
            activation: epilogue.activation,
            output: output.place,
        };
        if a.dtype().size() == 1 {
            return self.narrow_gemm(step, [a, b], gemm.factor() != 1.0, c, output);
        }
        let takes_bias = !self.draft.graph.no_fuse && gemm.beta == 1.0 && operands[1].spec.shape().len() > 1;
        match c {
            Some(c) if c.spec.elements() == output.spec.elements() => step.c = Some(c.place),
            Some(c) if takes_bias && is_row_of(c.spec.shape(), output.spec.shape()) => {
                epilogue.bias = Some(c.place)
            }
            Some(c) => {
                self.copy_view(c.view(output.spec.shape().len()), output);
                step.c = Some(output.place);
            }
            None => {}
        }
        self.push_gemm(GemmStep { bias: epilogue.bias, ..step });
        Ok(())
    }

    fn push_gemm(&mut self, mut step: GemmStep) {
        if step.stride_b == 0 && !step.trans_a && step.m * step.batch <= MAX_GEMM_EXTENT {
            // With one B for all, the batch is just more rows of A.
            (step.m, step.batch, step.stride_a) = (step.m * step.batch, 1, 0);
        }
        self.push(Step::Gemm(step));
    }

    /// The operand as one matrix, or one for each product. One that broadcasts only some batch axes is expanded.
    fn batched(&mut self, operand: &Tensor, shape: &GemmShape, outer: u64) -> Result<Tensor> {
        let (elements, count) = (outer * shape.k, shape.batch.iter().product::<u64>());
        let matrices = operand.spec.elements() / elements;
        if matrices == 1 || matrices == count {
            return operand.reshaped([matrices, elements]);
        }
        let own = operand.spec.shape();
        let expanded = self.scratch(&operand.spec.reshaped([&shape.batch, &own[own.len() - 2..]].concat())?);
        self.copy_view(operand.view(shape.batch.len() + 2), &expanded);
        expanded.reshaped([count, elements])
    }

    /// Pads and transposes 8-bit operands, and leaves to a second step what the library will not do for them.
    fn narrow_gemm(
        &mut self,
        step: GemmStep,
        [a, b]: [Tensor; 2],
        is_scaled: bool,
        c: Option<&Tensor>,
        output: &Tensor,
    ) -> Result<()> {
        let [n, k] = [step.n, step.k].map(|extent| extent.next_multiple_of(NARROW_ALIGNMENT));
        let a = self.padded(&a, [step.m, step.k], step.trans_a, [step.m, k])?;
        let b = self.padded(&b, [step.n, step.k], !step.trans_b, [n, k])?;
        let scales_after = is_scaled && step.dtype == DType::I32;
        let product = if scales_after || c.is_some() { self.scratch(&output.spec) } else { output.clone() };
        let rows = step.batch * step.m;
        let wide =
            if n == step.n { product.clone() } else { self.scratch(&output.spec.reshaped([rows, n])?) };
        let layout =
            GemmStep { trans_a: false, trans_b: true, stride_a: stride(&a), stride_b: stride(&b), ..step };
        self.push_gemm(GemmStep { n, k, a: a.place, b: b.place, output: wide.place, ..layout });
        if wide.place != product.place {
            self.copy_view(wide.strided(0, vec![n as i64, 1]), &product.reshaped([rows, step.n])?);
        }
        if product.place != output.place {
            let mut program = if scales_after { scaled(0, step.alpha).to_vec() } else { vec![Load(0)] };
            program.extend(
                c.into_iter().flat_map(|_| scaled(1, step.beta).into_iter().chain([Elementwise::Add.into()])),
            );
            self.map(
                output.dtype().domain(),
                program,
                &Vec::from_iter([&product].into_iter().chain(c)),
                output,
            );
        }
        Ok(())
    }

    fn padded(
        &mut self,
        operand: &Tensor,
        [rows, columns]: [u64; 2],
        is_transposed: bool,
        padded: [u64; 2],
    ) -> Result<Tensor> {
        if !is_transposed && [rows, columns] == padded {
            return Ok(operand.clone());
        }
        let matrices = operand.spec.shape()[0];
        let output = self.scratch(&operand.spec.reshaped([matrices, padded[0], padded[1]])?);
        if [rows, columns] != padded {
            self.fill(Scalar::Int(0), &output);
        }
        let strides = if is_transposed { [rows * columns, 1, rows] } else { [rows * columns, columns, 1] };
        self.copy_views(
            &[matrices, rows, columns],
            operand.strided(0, strides.map(|stride| stride as i64).to_vec()),
            output.view(3),
        );
        output.reshaped([matrices, padded[0] * padded[1]])
    }
}

fn scaled(input: usize, factor: usize) -> [Instruction; 3] {
    [Load(input), Instruction::Scalar(factor), Elementwise::Mul.into()]
}

/// Of an operand shaped as matrices × elements.
fn stride(operand: &Tensor) -> u64 {
    if operand.spec.shape()[0] == 1 { 0 } else { operand.spec.shape()[1] }
}
