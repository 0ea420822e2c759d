//! Rows by their indices.

use telegpu_graph::{DType, Result};

use super::memory::Frozen;
use crate::BadIndex;
use crate::plan::GatherStep;

pub fn run(step: &GatherStep, bindings: &Frozen) -> Result<Option<BadIndex>> {
    let (data, indices, output) =
        (bindings.memory(step.data)?, bindings.memory(step.indices)?, bindings.memory(step.output)?);
    let (data, indices, mut output) = (data.read::<u8>(), indices.read::<u8>(), output.write::<u8>());
    let index_at = |position: usize| match step.index_dtype {
        DType::I32 => bytemuck::cast_slice::<u8, i32>(&indices)[position].into(),
        _ => bytemuck::cast_slice::<u8, i64>(&indices)[position],
    };
    let ([outer, count, row_bytes], mut bad) =
        ([step.outer, step.count, step.row_bytes].map(|extent| extent as usize), None);
    for (position, target) in output[..outer * count * row_bytes].chunks_exact_mut(row_bytes).enumerate() {
        let index = index_at(position % count);
        let row = if index < 0 { step.extent.checked_add_signed(index) } else { Some(index as u64) };
        match row.filter(|&row| row < step.extent) {
            Some(row) => target.copy_from_slice(
                &data[(position / count * step.extent as usize + row as usize) * row_bytes..][..row_bytes],
            ),
            None => {
                target.fill(0);
                bad.get_or_insert(BadIndex { check: step.check, index });
            }
        }
    }
    Ok(bad)
}
