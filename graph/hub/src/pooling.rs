//! Makes one vector of the tokens of each packed text.

use serde::Deserialize;
use telegpu_graph::{DType, Value};

use crate::network::Network;
use crate::tokens::Tokens;

/// The names are those of sentence-transformers.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Mode {
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    SumOverRoot,
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    Last,
}

/// This floor lets a row without a text give zeros.
const LEAST_TOTAL: f64 = 1e-9;

/// Returns texts × width in f32.
pub fn pool<'a>(network: &Network<'a, '_>, tokens: &Tokens<'a>, hidden: Value<'a>, mode: Mode) -> Value<'a> {
    let builder = network.builder;
    let float = |value| builder.scalar(DType::F32, value);
    let is_pooled = tokens.numbers.greater(builder.scalar(DType::I32, 0.0));
    let members = builder.op("And", [belongs(network, tokens), is_pooled]);
    let counts = members.cast(DType::F32);
    match mode {
        Mode::First | Mode::Last => {
            let picked =
                counts.arg_max(1).with("keepdims", false).with("select_last_index", mode == Mode::Last);
            hidden.gather(picked, 0).cast(DType::F32)
        }
        Mode::Max => {
            let candidates =
                members.unsqueeze(&[2]).select(hidden.cast(DType::F32), float(f64::NEG_INFINITY));
            candidates.reduce_max(&[1]).with("keepdims", false)
        }
        Mode::Mean | Mode::SumOverRoot | Mode::WeightedMean => {
            let is_weighted = mode == Mode::WeightedMean;
            let weights = if is_weighted { counts * tokens.numbers.cast(DType::F32) } else { counts };
            // The filling behind the last text may have overflowed, which a weight of 0 would not remove.
            let kept = is_pooled.unsqueeze(&[1]).select(hidden.cast(DType::F32), float(0.0));
            // TF32 holds 0, 1 and every 16-bit value exactly, so the tensor cores lose nothing here.
            let sums = weights.matmul(kept).with("tf32", network.dtype != DType::F32 && !is_weighted);
            let totals = weights.reduce_sum(&[1]).max(float(LEAST_TOTAL));
            sums / if mode == Mode::SumOverRoot { totals.sqrt() } else { totals }
        }
    }
}

/// Returns texts × tokens, which is true where the token lies in the text.
fn belongs<'a>(network: &Network<'a, '_>, tokens: &Tokens<'a>) -> Value<'a> {
    let builder = network.builder;
    let [zero, one] = [0.0, 1.0].map(|value| builder.scalar(DType::I64, value));
    let place = builder.op("Range", [zero, tokens.ids.shape().squeeze(&[0]), one]);
    let lengths = tokens.lengths.cast(DType::I64).unsqueeze(&[1]);
    let ends = lengths.cum_sum(0);
    builder.op("And", [place.greater_or_equal(ends - lengths), place.less(ends)])
}
