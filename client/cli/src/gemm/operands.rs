//! The operands of `telegpu gemm`: the types to compute in, and their way from a file to the device.

use std::sync::Arc;

use anyhow::Result;
use telegpu_client::{Client, Operand};
use telegpu_files::{Conversion, Rounding, StoredTensor, convert};
use telegpu_graph::{DType, Reason, TensorSpec};

pub const NAMES: [&str; 3] = ["A", "B", "C"];

/// Picks the types of A and B: their own if the device multiplies those, and else the float that NumPy would promote to.
pub fn working_types(own: &[DType], operands: &[StoredTensor]) -> [DType; 2] {
    use DType::*;
    match *own {
        [I8, I8] | [I8, I8, I8 | I32] => [I8; 2],
        [a, b, ..] if a.is_fp8() && b.is_fp8() && own.get(2) != Some(&F64) => [a, b],
        _ if !own.iter().any(|dtype| dtype.is_float()) => [F64; 2],
        _ => {
            // An integer needs a float of twice its size.
            let size = |(dtype, operand): (&DType, &StoredTensor)| {
                operand.spec.dtype().size() * if dtype.is_float() { 1 } else { 2 }
            };
            match (own.iter().zip(operands).map(size).max(), own.contains(&F16), own.contains(&BF16)) {
                (Some(2), true, false) => [F16; 2],
                (Some(2), false, true) => [BF16; 2],
                (Some(..=4), ..) => [F32; 2],
                _ => [F64; 2],
            }
        }
    }
}

/// Converts an operand to `dtype`. A large one is uploaded now, piece by piece, and a small one travels with the GEMM.
pub async fn upload(gpu: &Client, stored: StoredTensor, dtype: DType, rounding: Rounding) -> Result<Operand> {
    let Some(read_piece) = stored.piece_reader() else {
        return Ok(convert(&stored.load()?, dtype, rounding)?.into());
    };
    let conversion = Arc::new(Conversion::new(dtype, rounding));
    let piece_conversion = conversion.clone();
    let read = move |range| {
        let piece = read_piece(range).map_err(|error| Reason::InvalidTensor.error(format!("{error:#}")))?;
        piece_conversion.apply(&piece)
    };
    let tensor = gpu.upload_with(TensorSpec::new(dtype, stored.spec.shape())?, read)?;
    tensor.ready().await?;
    conversion.finish()?;
    Ok(tensor.into())
}
