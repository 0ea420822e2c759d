//! `Einsum`, as one batched GEMM for each operand after the first.

use telegpu_graph::ops::{Contraction, Gemm, Label};
use telegpu_graph::{Result, dense_strides};

use super::builder::Builder;
use super::formula::of;
use super::gemm;
use crate::ir::dataflow::Tensor;
use crate::ir::{Affine, Reducer};

/// A tensor with a different label for each axis, none of which has an extent of 1.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

struct Contractor<'a> {
    builder: &'a mut Builder,
    contraction: &'a Contraction,
}

pub fn decompose(builder: &mut Builder, contraction: &Contraction, operands: &[Tensor]) -> Result<Tensor> {
    let mut contractor = Contractor { builder, contraction };
    let mut product = contractor.term(operands[0], &contraction.operands[0])?;
    for (position, &operand) in operands.iter().enumerate().skip(1) {
        let next = contractor.term(operand, &contraction.operands[position])?;
        product =
            contractor.multiply(product, next, &|label| contraction.is_needed_after(position, label))?;
    }
    let result = contractor.summed(product, &|label| contraction.result.contains(&label))?;
    let order =
        Vec::from_iter(contraction.result.iter().copied().filter(|label| result.labels.contains(label)));
    contractor.arranged(&result, [&order])
}

impl Contractor<'_> {
    fn extents(&self, labels: &[Label]) -> Vec<u64> {
        labels.iter().map(|label| self.contraction.extents[label]).collect()
    }

    /// A label that stands twice takes the diagonal.
    fn term(&mut self, operand: Tensor, own: &[Label]) -> Result<Term> {
        let shape = self.builder.shape(operand);
        let mut labels = Vec::new();
        let mut strides = Vec::new();
        for ((label, stride), _) in
            own.iter().zip(dense_strides(&shape)).zip(&shape).filter(|&(_, &extent)| extent > 1)
        {
            match labels.iter().position(|known| known == label) {
                Some(axis) => strides[axis] += stride,
                None => {
                    labels.push(*label);
                    strides.push(stride);
                }
            }
        }
        let tensor = self.builder.view(operand, &self.extents(&labels), Affine::new(0, strides))?;
        Ok(Term { tensor, labels })
    }

    fn summed(&mut self, Term { tensor, mut labels }: Term, is_kept: &dyn Fn(Label) -> bool) -> Result<Term> {
        let axes = Vec::from_iter((0..labels.len()).filter(|&axis| !is_kept(labels[axis])));
        if axes.is_empty() {
            return Ok(Term { tensor, labels });
        }
        labels.retain(|&label| is_kept(label));
        let sums = self.builder.reduce(Reducer::Sum, self.builder.dtype(tensor), tensor, &axes)?;
        Ok(Term { tensor: self.builder.reshape(sums, &self.extents(&labels))?, labels })
    }

    /// Merges each of these groups of the term's axes into one.
    fn arranged<const N: usize>(&mut self, term: &Term, groups: [&[Label]; N]) -> Result<Tensor> {
        let order =
            groups.concat().into_iter().filter_map(|label| term.labels.iter().position(|&own| own == label));
        let permuted = self.builder.permute(term.tensor, &Vec::from_iter(order))?;
        self.builder.reshape(permuted, &groups.map(|group| self.extents(group).iter().product()))
    }

    fn multiply(&mut self, left: Term, right: Term, is_needed: &dyn Fn(Label) -> bool) -> Result<Term> {
        let left = self.summed(left, &|label| is_needed(label) || right.labels.contains(&label))?;
        let right = self.summed(right, &|label| is_needed(label) || left.labels.contains(&label))?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, terms): (Vec<_>, Vec<_>) = shared.iter().partition(|&&label| is_needed(label));
        let columns = Vec::from_iter(right.labels.iter().copied().filter(|label| !shared.contains(label)));
        let a = self.arranged(&left, [&batch, &rows, &terms])?;
        let b = self.arranged(&right, [&batch, &terms, &columns])?;
        let product = match terms.is_empty() {
            true => self.builder.compute(of(a) * b)?,
            false => gemm::decompose(self.builder, &Gemm::default(), &[a, b], true)?,
        };
        let product = self.builder.convert(product, self.builder.dtype(a))?;
        let labels = [batch, rows, columns].concat();
        Ok(Term { tensor: self.builder.reshape(product, &self.extents(&labels))?, labels })
    }
}
