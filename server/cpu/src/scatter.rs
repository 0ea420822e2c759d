//! Applies a scatter's updates one after another, so the last one for a row is the one that stays.

use telegpu_compiler::ir::ScatterStep;
use telegpu_graph::ops::{Combination, Elementwise};
use telegpu_graph::{DType, Result};

use crate::memory::CapturedBindings;

pub fn run(step: &ScatterStep, bindings: &CapturedBindings) -> Result<()> {
    let function = match step.combination {
        Combination::Replace => return combine::<u8>(step, bindings, |_, new| new),
        Combination::Add | Combination::Mean => Elementwise::Add,
        Combination::Mul => Elementwise::Mul,
        Combination::Max => Elementwise::Max,
        Combination::Min => Elementwise::Min,
    };
    match step.dtype {
        DType::F32 => combine(step, bindings, |x: f32, y| function.of_floats(x.into(), y.into(), 0.0) as f32),
        DType::F64 => combine(step, bindings, |x, y| function.of_floats(x, y, 0.0)),
        DType::I32 => combine(step, bindings, |x: i32, y| function.of_ints(x.into(), y.into(), 0) as i32),
        DType::U64 => combine(step, bindings, |x, y| function.of_u64s(x, y, 0)),
        _ => combine(step, bindings, |x, y| function.of_ints(x, y, 0)),
    }
}

fn combine<T: bytemuck::Pod>(
    step: &ScatterStep,
    bindings: &CapturedBindings,
    function: impl Fn(T, T) -> T,
) -> Result<()> {
    let width = step.width as usize * step.dtype.size() / size_of::<T>();
    let [rows, updates, output] =
        [bindings.memory(step.rows)?, bindings.memory(step.updates)?, bindings.memory(step.output)?];
    let mut output = output.write::<T>();
    for (&row, update) in
        rows.read::<u64>()[..step.count as usize].iter().zip(updates.read::<T>().chunks(width))
    {
        if row < step.length {
            let old = &mut output[row as usize * width..][..width];
            old.iter_mut().zip(update).for_each(|(old, &new)| *old = function(*old, new));
        }
    }
    Ok(())
}
