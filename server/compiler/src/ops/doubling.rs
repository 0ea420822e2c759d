//! Reductions and scans that loops do not have. Each pass here doubles the number of elements that a partial result covers.

use std::f64::consts::LN_2;

use telegpu_graph::ops::Elementwise::{Abs, Equal, Exp, Log1p, Max};
use telegpu_graph::{Result, Scalar};

use super::builder::Builder;
use super::formula::{Formula, of};
use crate::ir::dataflow::Tensor;

pub fn product(builder: &mut Builder, x: Tensor, axes: &[usize]) -> Result<Tensor> {
    let mut product = widened(builder, x)?;
    for &axis in axes {
        while let length @ 2.. = builder.shape(product)[axis] {
            let half = length / 2;
            let first = builder.slice(product, axis, 0..half)?;
            let second = builder.slice(product, axis, half..2 * half)?;
            let odd_one = builder.slice(product, axis, 2 * half..length)?;
            let pairs = builder.compute(of(first) * second)?;
            product = builder.concat(&[pairs, odd_one], axis)?;
        }
    }
    builder.convert(product, builder.dtype(x))
}

pub fn running_product(
    builder: &mut Builder,
    x: Tensor,
    axis: usize,
    is_exclusive: bool,
    is_reversed: bool,
) -> Result<Tensor> {
    let scan = Scan { axis, is_reversed, neutral: Scalar::Int(1), combine: |own, earlier| of(own) * earlier };
    let factors = if is_exclusive { scan.shifted(builder, x, 1)? } else { x };
    scan.run(builder, factors)
}

pub fn running_log_sum(builder: &mut Builder, x: Tensor, axis: usize) -> Result<Tensor> {
    // Two equal infinities have no difference.
    let combine = |a, b| {
        let excess = (-(of(a) - b).apply(Abs)).apply(Exp).apply(Log1p);
        of(a).with(Max, b) + of(a).with(Equal, b).select(LN_2, excess)
    };
    Scan { axis, is_reversed: false, neutral: Scalar::Float(f64::NEG_INFINITY), combine }.run(builder, x)
}

fn widened(builder: &mut Builder, x: Tensor) -> Result<Tensor> {
    let dtype = builder.dtype(x);
    builder.convert(x, if dtype.is_half() { dtype.accumulator() } else { dtype })
}

struct Scan {
    axis: usize,
    is_reversed: bool,
    neutral: Scalar,
    combine: fn(Tensor, Tensor) -> Formula,
}

impl Scan {
    fn run(&self, builder: &mut Builder, x: Tensor) -> Result<Tensor> {
        let mut partial = widened(builder, x)?;
        for pass in 0..builder.shape(x)[self.axis].next_power_of_two().ilog2() {
            let earlier = self.shifted(builder, partial, 1 << pass)?;
            partial = builder.compute((self.combine)(partial, earlier))?;
        }
        builder.convert(partial, builder.dtype(x))
    }

    /// Moves the elements that far in the scan's direction.
    fn shifted(&self, builder: &mut Builder, x: Tensor, distance: u64) -> Result<Tensor> {
        let mut shape = builder.shape(x);
        let length = std::mem::replace(&mut shape[self.axis], distance);
        let filling = builder.fill(self.neutral, &builder.spec(x).reshaped(shape)?)?;
        let kept = builder.slice(
            x,
            self.axis,
            if self.is_reversed { distance..length } else { 0..length - distance },
        )?;
        builder.concat(&if self.is_reversed { [kept, filling] } else { [filling, kept] }, self.axis)
    }
}
