//! Brings a GEMM into the form that libraries take: one batch axis, and sizes that tensor cores can use.

use telegpu_graph::ops::Elementwise::{Add, Mul};
use telegpu_graph::ops::{Gemm as Attributes, GemmShape};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use crate::ir::dataflow::{Epilogue, Gemm, Primitive, Tensor};
use crate::ir::{Reducer, ScalarId};

/// Tensor cores read rows of a multiple of this many bytes.
const ROW_BYTES: u64 = 16;
/// With every side at least this long, padding a 16-bit product costs far less than the slow kernel that it avoids.
const SHORTEST_PADDED_SIDE: u64 = 256;
const LEAST_PADDED_MULTIPLICATIONS: f64 = (1 << 29) as f64;
/// A larger matrix is not copied only to gain speed, since the memory may not be there.
const MOST_PADDED_ELEMENTS: u64 = 1 << 30;
/// A library gives each matrix of a batch a whole block of threads. Up to this many multiplications, a loop is quicker.
const MOST_LOOPED_MULTIPLICATIONS: u64 = 512;
const LEAST_LOOPED_BATCH: u64 = 256;
/// An operand's view is looked for behind this many reshapes.
const LONGEST_CHAIN: usize = 8;

/// `may_fuse` allows a C that is one row to be added by the library's epilogue, and tiny products to become a loop.
pub fn decompose(
    builder: &mut Builder,
    attributes: &Attributes,
    operands: &[Tensor],
    may_fuse: bool,
) -> Result<Tensor> {
    let shape = attributes.shape(&Vec::from_iter(operands.iter().map(|&operand| builder.spec(operand))))?;
    let alpha = builder.flow.scalars.len();
    builder.flow.scalars.extend([attributes.factor(), attributes.beta]);

    // BLAS's rules: a zero beta leaves C unread, and a zero alpha leaves A and B unread.
    let c = operands.get(2).copied().filter(|_| attributes.beta != 0.0);
    if shape.k == 0 || attributes.factor() == 0.0 || shape.result.elements() == 0 {
        let Some(c) = c else { return builder.fill(Scalar::Int(0), &shape.result) };
        let c = builder.expand(c, shape.result.shape())?;
        return scaled(builder, c, alpha + 1);
    }

    let a = matrices(builder, operands[0], &shape, stored([shape.m, shape.k], attributes.trans_a))?;
    let b = matrices(builder, operands[1], &shape, stored([shape.k, shape.n], attributes.trans_b))?;
    let mut product = Product {
        gemm: Gemm {
            trans_a: attributes.trans_a,
            trans_b: attributes.trans_b,
            tf32: attributes.tf32,
            alpha,
            epilogue: Epilogue::default(),
        },
        operands: vec![a, b],
        shape: &shape,
    };
    if Attributes::has_no_library(builder.dtype(a)) {
        return product.looped(builder, c);
    }
    if builder.dtype(a).size() == 1 {
        return product.of_narrow_operands(builder, attributes.factor() != 1.0, c);
    }
    if may_fuse && product.is_a_batch_of_tiny_ones() {
        return product.looped(builder, c);
    }
    product.undo_odd_transposition(builder)?;
    let is_padded = product.gains_from_padding();
    if let Some(c) = c {
        let is_bias = may_fuse && attributes.beta == 1.0 && is_row(builder.spec(c), &shape.result, shape.n);
        if is_bias && !is_padded {
            product.gemm.epilogue.bias = Some(product.operands.len());
            product.operands.push(c);
        } else {
            product.gemm.epilogue.c = Some(product.operands.len());
            product.operands.push(builder.expand(c, shape.result.shape())?);
        }
    }
    if is_padded {
        return product.padded(builder);
    }
    Ok(builder.add(Primitive::Gemm(Box::new(product.gemm)), &product.operands, shape.result.clone()))
}

/// Whether `addend` is one row of a product that has `n` columns and several rows.
pub fn is_row(addend: &TensorSpec, product: &TensorSpec, n: u64) -> bool {
    let ends_in_columns = |spec: &TensorSpec| spec.shape().last() == Some(&n);
    addend.elements() == n && ends_in_columns(addend) && ends_in_columns(product)
}

fn stored([rows, columns]: [u64; 2], is_transposed: bool) -> [u64; 2] {
    if is_transposed { [columns, rows] } else { [rows, columns] }
}

/// Returns the operand as one matrix, or as one for each product.
fn matrices(
    builder: &mut Builder,
    mut operand: Tensor,
    shape: &GemmShape,
    [rows, columns]: [u64; 2],
) -> Result<Tensor> {
    let mut count = builder.spec(operand).elements() / (rows * columns);
    if count > 1 {
        operand = builder.expand(operand, &[&shape.batch[..], &[rows, columns]].concat())?;
        count = shape.batch.iter().product();
    }
    builder.reshape(operand, &[count, rows, columns])
}

fn summing_type(dtype: DType) -> DType {
    if dtype.is_integer() { dtype } else { dtype.accumulator() }
}

fn scaled(builder: &mut Builder, tensor: Tensor, scalar: ScalarId) -> Result<Tensor> {
    let dtype = builder.dtype(tensor);
    // A negative factor of an unsigned type has to wrap around.
    let held = if dtype.is_integer() { DType::I32 } else { dtype.accumulator() };
    let factor = builder.add(Primitive::Scalar(scalar), &[], TensorSpec::new(held, [])?);
    let factor = builder.convert(factor, summing_type(dtype))?;
    builder.map(Mul, dtype, &[tensor, factor])
}

struct Product<'a> {
    gemm: Gemm,
    operands: Vec<Tensor>,
    shape: &'a GemmShape,
}

impl Product<'_> {
    fn batch(&self) -> u64 {
        self.shape.batch.iter().product()
    }

    fn is_a_batch_of_tiny_ones(&self) -> bool {
        let GemmShape { m, n, k, .. } = *self.shape;
        (m * n).saturating_mul(k) <= MOST_LOOPED_MULTIPLICATIONS && self.batch() >= LEAST_LOOPED_BATCH
    }

    fn looped(self, builder: &mut Builder, c: Option<Tensor>) -> Result<Tensor> {
        let result = &self.shape.result;
        let wide = summing_type(result.dtype());
        // Both become matrices × m × n × k, with an extent of 1 for the side that they lack.
        let mut with_four_axes = |operand: Tensor, order: [usize; 4]| {
            let longer = builder.reshape(operand, &[&builder.shape(operand)[..], &[1]].concat())?;
            builder.permute(longer, &order)
        };
        let a =
            with_four_axes(self.operands[0], if self.gemm.trans_a { [0, 2, 3, 1] } else { [0, 1, 3, 2] })?;
        let b =
            with_four_axes(self.operands[1], if self.gemm.trans_b { [0, 3, 1, 2] } else { [0, 3, 2, 1] })?;
        let terms = builder.map(Mul, wide, &[a, b])?;
        let sums = builder.reduce(Reducer::Sum, wide, terms, &[3])?;
        let sums = builder.reshape(sums, result.shape())?;
        let mut total = scaled(builder, sums, self.gemm.alpha)?;
        if let Some(c) = c {
            let c = builder.convert(c, wide)?;
            let addend = scaled(builder, c, self.gemm.alpha + 1)?;
            total = builder.map(Add, wide, &[total, addend])?;
        }
        builder.convert(total, result.dtype())
    }

    /// Returns m, n and k, each rounded up if it is the length of some stored row.
    fn aligned_sizes(&self, element_bytes: usize) -> [u64; 3] {
        let GemmShape { m, n, k, .. } = *self.shape;
        let Gemm { trans_a, trans_b, .. } = self.gemm;
        [(m, trans_a), (n, true), (k, !trans_a || trans_b)].map(|(extent, is_row_length)| {
            if is_row_length { extent.next_multiple_of(ROW_BYTES / element_bytes as u64) } else { extent }
        })
    }

    /// If A is a transposed view, its rows in memory are m long, so it is m that may need padding.
    fn undo_odd_transposition(&mut self, builder: &mut Builder) -> Result<()> {
        let nodes = &builder.flow.nodes;
        let reshaped = |&tensor: &Tensor| {
            matches!(nodes[tensor].op, Primitive::Reshape).then(|| nodes[tensor].operands[0])
        };
        let mut chain = std::iter::successors(Some(self.operands[0]), reshaped).take(LONGEST_CHAIN);
        let is_transposed = chain.any(|tensor| match (&nodes[tensor].op, nodes[tensor].spec.shape()) {
            (Primitive::View(position), &[.., rows, _]) => position.strides.ends_with(&[1, rows as i64]),
            _ => false,
        });
        let is_odd = self.shape.result.dtype().is_half() && !(self.shape.m * 2).is_multiple_of(ROW_BYTES);
        if is_transposed && is_odd && !self.gemm.trans_a && self.shape.m >= SHORTEST_PADDED_SIDE {
            self.operands[0] = builder.permute(self.operands[0], &[0, 2, 1])?;
            self.gemm.trans_a = true;
        }
        Ok(())
    }

    fn gains_from_padding(&self) -> bool {
        let GemmShape { m, n, k, ref result, .. } = *self.shape;
        let largest = [m * n, m * k, n * k].into_iter().fold(0, u64::max).saturating_mul(self.batch());
        result.dtype().size() == 2
            && self.aligned_sizes(2) != [m, n, k]
            && m.min(n).min(k) >= SHORTEST_PADDED_SIDE
            && result.elements() as f64 * k as f64 >= LEAST_PADDED_MULTIPLICATIONS
            && largest <= MOST_PADDED_ELEMENTS
    }

    fn padded(mut self, builder: &mut Builder) -> Result<Tensor> {
        let [m, n, k] = self.aligned_sizes(builder.dtype(self.operands[0]).size());
        let batch = self.batch();
        if let Some(c) = self.gemm.epilogue.c {
            self.operands[c] = builder.reshape(self.operands[c], &[batch, self.shape.m, self.shape.n])?;
        }
        let sizes = [stored([m, k], self.gemm.trans_a), stored([k, n], self.gemm.trans_b), [m, n]];
        for (operand, [rows, columns]) in self.operands.iter_mut().zip(sizes) {
            *operand = builder.pad(*operand, 2, columns)?;
            *operand = builder.pad(*operand, 1, rows)?;
        }
        let spec = self.shape.result.reshaped([batch, m, n])?;
        let result = builder.add(Primitive::Gemm(Box::new(self.gemm)), &self.operands, spec);
        let result = builder.slice(result, 1, 0..self.shape.m)?;
        let result = builder.slice(result, 2, 0..self.shape.n)?;
        builder.reshape(result, self.shape.result.shape())
    }

    /// Libraries take 8-bit operands only along k, and neither add C to their product nor scale one of integers.
    fn of_narrow_operands(
        mut self,
        builder: &mut Builder,
        is_scaled: bool,
        c: Option<Tensor>,
    ) -> Result<Tensor> {
        for (operand, is_across_k) in self.operands.iter_mut().zip([self.gemm.trans_a, !self.gemm.trans_b]) {
            if is_across_k {
                *operand = builder.permute(*operand, &[0, 2, 1])?;
            }
        }
        self.gemm.trans_a = false;
        self.gemm.trans_b = true;
        let alpha = self.gemm.alpha;
        let dtype = self.shape.result.dtype();
        let mut result = self.padded(builder)?;
        if is_scaled && dtype == DType::I32 {
            result = scaled(builder, result, alpha)?;
        }
        let Some(c) = c else { return Ok(result) };
        let addend = scaled(builder, c, alpha + 1)?;
        builder.map(Add, dtype, &[result, addend])
    }
}
