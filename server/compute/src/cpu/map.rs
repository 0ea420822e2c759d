//! Elementwise steps, interpreted a block of a row at a time.

use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Domain, Element, Result, Scalar, with_element};

use super::memory::Frozen;
use crate::plan::{Instruction, MapStep, STACK_DEPTH, View};

const BLOCK: usize = 512;

/// The type on the stack. f32 is computed in f64, and rounded after each instruction.
trait Wide: Element + Default {
    fn apply(function: Elementwise, x: Self, y: Self, z: Self) -> Self;
}

impl Wide for f64 {
    #[inline(always)]
    fn apply(function: Elementwise, x: Self, y: Self, z: Self) -> Self {
        function.of_floats(x, y, z)
    }
}

impl Wide for i64 {
    #[inline(always)]
    fn apply(function: Elementwise, x: Self, y: Self, z: Self) -> Self {
        function.of_ints(x, y, z)
    }
}

pub fn run(step: &MapStep, bindings: &Frozen) -> Result<()> {
    if step.domain == Domain::Int { run_in::<i64>(step, bindings) } else { run_in::<f64>(step, bindings) }
}

fn run_in<W: Wide>(step: &MapStep, bindings: &Frozen) -> Result<()> {
    let inputs: Vec<_> =
        step.inputs.iter().map(|input| bindings.memory(input.place)).collect::<Result<_>>()?;
    let output = bindings.memory(step.output.place)?;
    // Two spare entries stand in for the operands that a function does not have.
    let mut stack = [[W::default(); BLOCK]; STACK_DEPTH + 2];
    let native = (step.domain == Domain::F32).then_some(DType::F32);
    for (row, column) in
        (0..step.rows()).flat_map(|row| (0..step.extents[0]).step_by(BLOCK).map(move |column| (row, column)))
    {
        let (length, mut height) = (BLOCK.min((step.extents[0] - column) as usize), 0);
        let positions = |view: &View| {
            let (start, stride) = (start_of(view, &step.extents, row, column), view.strides[0]);
            (0..length as i64).map(move |count| (start + count * stride) as usize)
        };
        for instruction in &step.program {
            let top = &mut stack[height][..length];
            match *instruction {
                Instruction::Load(input) => with_element!(step.inputs[input].dtype, T => {
                    let values = inputs[input].read::<T>();
                    top.iter_mut().zip(positions(&step.inputs[input])).for_each(|(wide, at)| *wide = Scalar::of(values[at]).to());
                }),
                Instruction::Constant(value) => top.fill(value.to()),
                Instruction::Scalar(id) => top.fill(W::from_f64(bindings.scalar(id, step.output.dtype))),
                Instruction::Position => top
                    .iter_mut()
                    .zip(column as i64..)
                    .for_each(|(wide, position)| *wide = W::from_i64(position)),
                Instruction::Apply { function, swapped, rounds_to } => {
                    height -= function.arity();
                    apply(function, swapped, &mut stack[height..], length);
                    [native, rounds_to]
                        .into_iter()
                        .flatten()
                        .for_each(|dtype| round(&mut stack[height][..length], dtype));
                }
            }
            height += 1;
        }
        with_element!(step.output.dtype, T => {
            let mut values = output.write::<T>();
            stack[0].iter().zip(positions(&step.output)).for_each(|(&wide, at)| values[at] = Scalar::of(wide).to());
        });
    }
    Ok(())
}

fn apply<W: Wide>(function: Elementwise, swapped: bool, operands: &mut [[W; BLOCK]], length: usize) {
    let [first, second, third, ..] = operands else { unreachable!("the stack has spare entries") };
    for ((x, &y), &z) in first[..length].iter_mut().zip(&*second).zip(&*third) {
        *x = if swapped { W::apply(function, y, *x, z) } else { W::apply(function, *x, y, z) };
    }
}

fn round<W: Wide>(values: &mut [W], dtype: DType) {
    with_element!(dtype, T => values.iter_mut().for_each(|value| *value = Scalar::of(Scalar::of(*value).to::<T>()).to()));
}

fn start_of(view: &View, extents: &[u64], row: u64, column: u64) -> i64 {
    let start = view.offset as i64 + column as i64 * view.strides[0];
    let outer = extents.iter().zip(&view.strides).skip(1);
    outer
        .fold((row, start), |(rest, start), (extent, stride)| {
            (rest / extent, start + (rest % extent) as i64 * stride)
        })
        .1
}
