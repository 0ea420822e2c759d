//! Elementwise steps.

use telegpu_graph::ops::Elementwise;
use telegpu_graph::{Element, Result, with_element};

use super::memory::Frozen;
use crate::plan::{Function, MapStep};

pub fn run(step: &MapStep, bindings: &Frozen) -> Result<()> {
    match step.function {
        Function::Zero => with_element!(step.dtype, T => apply::<T, 0>(step, bindings, |[]| 0.0)),
        Function::Copy => unary(step, bindings, |x| x),
        Function::Scale(factor) => {
            let factor = bindings.scalar(factor, step.dtype);
            unary(step, bindings, |x| factor * x)
        }
        Function::Apply(Elementwise::Relu) => unary(step, bindings, |x| if x < 0.0 { 0.0 } else { x }),
        Function::Apply(Elementwise::Add) => binary(step, bindings, |x, y| x + y),
        Function::Apply(Elementwise::Mul) => binary(step, bindings, |x, y| x * y),
    }
}

fn unary(step: &MapStep, bindings: &Frozen, function: impl Fn(f64) -> f64) -> Result<()> {
    with_element!(step.dtype, T => apply::<T, 1>(step, bindings, |[x]| function(x)))
}

fn binary(step: &MapStep, bindings: &Frozen, function: impl Fn(f64, f64) -> f64) -> Result<()> {
    with_element!(step.dtype, T => apply::<T, 2>(step, bindings, |[x, y]| function(x, y)))
}

fn apply<T: Element, const N: usize>(
    step: &MapStep,
    bindings: &Frozen,
    function: impl Fn([f64; N]) -> f64,
) -> Result<()> {
    let inputs: Vec<_> =
        step.inputs.iter().map(|input| bindings.memory(input.place)).collect::<Result<_>>()?;
    let inputs: [_; N] = std::array::from_fn(|index| inputs[index].read::<T>());
    let output = bindings.memory(step.output)?;
    let mut output = output.write::<T>();

    let steps: [usize; N] = std::array::from_fn(|index| step.inputs[index].strides[0] as usize);
    let rows = output[..step.elements() as usize].chunks_exact_mut(step.extents[0] as usize);
    for (row, results) in rows.enumerate() {
        let sources: [&[T]; N] = std::array::from_fn(|index| {
            &inputs[index][row_start(row, &step.extents, &step.inputs[index].strides)..]
        });
        for (column, result) in results.iter_mut().enumerate() {
            *result = T::from_f64(function(std::array::from_fn(|index| {
                sources[index][column * steps[index]].to_f64()
            })));
        }
    }
    Ok(())
}

fn row_start(row: usize, extents: &[u64], strides: &[u64]) -> usize {
    let outer = extents.iter().zip(strides).skip(1);
    outer
        .fold((row as u64, 0), |(rest, start), (extent, stride)| {
            (rest / extent, start + rest % extent * stride)
        })
        .1 as usize
}
