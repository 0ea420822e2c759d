//! `softmax(scale · Q · Kᵀ + mask) · V`, for each head.
//!
//! `PackedAttention` takes the lengths of sequences that lie one behind the other, in place of a mask.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::elementwise::check_broadcasts;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::{DType, Dims, Result, TensorSpec, refuse};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    is_causal: bool,
    scale: Option<f64>,
    heads: Option<i64>,
    key_heads: Option<i64>,
    /// Whether the mask may repeat Q, K and V, as it does where attention is spelled out with `Add`.
    broadcasts: bool,
    /// This is set if the sequences are packed, and is the most tokens that one may have.
    max_length: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionShape {
    /// Q, K and V are each given as batch, heads, positions and width. An extent of 1 is broadcast to fit.
    pub q: [u64; 4],
    pub k: [u64; 4],
    pub v: [u64; 4],
    /// Whether operands and result are stored as batch, positions, and all heads side by side.
    pub has_merged_heads: bool,
    pub is_causal: bool,
    pub scale: f64,
    pub packing: Option<Packing>,
    /// Whether infinities act as in a plain softmax, where a query that may see no key gives NaN and not zeros.
    pub has_plain_softmax: bool,
}

/// The positions hold several sequences, and a query sees only the keys of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packing {
    pub sequences: u64,
    /// This is never more than the number of positions.
    pub max_length: u64,
}

impl Attention {
    fn parse(given: &mut Attributes) -> Result<Self> {
        Ok(Self { broadcasts: given.flag("broadcast")?, ..Self::parse_common(given)? })
    }

    fn parse_packed(given: &mut Attributes) -> Result<Self> {
        let max_length = match given.int("max_length")? {
            None => u64::MAX,
            Some(length @ 1..) => length as u64,
            Some(length) => refuse!(InvalidGraph, "max_length is {length}; make it 1 or more"),
        };
        Ok(Self { max_length: Some(max_length), ..Self::parse_common(given)? })
    }

    fn parse_common(given: &mut Attributes) -> Result<Self> {
        let scale = Some(given.number("scale", f64::NAN)?).filter(|scale| !scale.is_nan());
        Ok(Self {
            is_causal: given.flag("is_causal")?,
            scale,
            heads: given.int("q_num_heads")?,
            key_heads: given.int("kv_num_heads")?,
            broadcasts: false,
            max_length: None,
        })
    }
}

impl Packing {
    fn of(lengths: &TensorSpec, max_length: u64, queries: u64, keys: u64) -> Result<Self> {
        if !matches!(lengths.dtype(), DType::I32 | DType::I64) {
            refuse!(TypeMismatch, "the lengths are {}; make them i32 or i64", lengths.dtype());
        }
        let &[sequences @ (1..)] = lengths.shape() else {
            refuse!(ShapeMismatch, "the lengths are {lengths}; make them a vector with at least one element");
        };
        if queries != keys {
            refuse!(
                ShapeMismatch,
                "Q has {queries} positions and K has {keys}; packed sequences need the same in both"
            );
        }
        Ok(Self { sequences, max_length: max_length.min(queries) })
    }
}

impl Signature for Attention {
    type Work = Box<AttentionShape>;

    const ROWS: &[Row<Self>] =
        &[("Attention", 3..=4, Attention::parse), ("PackedAttention", 4..=4, Attention::parse_packed)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let dtype = common_dtype(&inputs.dtypes()[..3], Accepts::Floats)?;
        let shapes = [0, 1, 2].map(|position| inputs.spec(position).shape());
        let has_merged_heads = shapes[0].len() == 3;
        let by_head = |shape: &[u64], heads: Option<i64>| match (
            shape,
            heads.and_then(|heads| u64::try_from(heads).ok()),
        ) {
            (&[batch, heads, positions, width], _) if !has_merged_heads => {
                Some([batch, heads, positions, width])
            }
            (&[batch, positions, width], Some(heads @ 1..)) if has_merged_heads && width % heads == 0 => {
                Some([batch, heads, positions, width / heads])
            }
            _ => None,
        };
        let described =
            || format!("Q is {}, K is {} and V is {}", Dims(shapes[0]), Dims(shapes[1]), Dims(shapes[2]));
        let key_heads = self.key_heads.or(self.heads);
        let (Some(mut q), Some(mut k), Some(mut v)) =
            (by_head(shapes[0], self.heads), by_head(shapes[1], key_heads), by_head(shapes[2], key_heads))
        else {
            refuse!(
                ShapeMismatch,
                "{}: each must be batch × heads × positions × width, or batch × positions × a multiple of q_num_heads or kv_num_heads",
                described()
            );
        };
        if q[0] != k[0] || k[..3] != v[..3] || q[3] != k[3] || k[1] == 0 || q[1] % k[1] != 0 {
            refuse!(
                ShapeMismatch,
                "{}: K needs Q's batch and width, and V's heads and positions, and its heads must divide Q's",
                described()
            );
        }
        let packing =
            self.max_length.map(|most| Packing::of(inputs.spec(3), most, q[2], k[2])).transpose()?;
        let mask = inputs.get(3).filter(|_| packing.is_none()).map(|mask| &mask.spec);
        if let Some(mask) = mask.filter(|_| self.broadcasts) {
            for (axis, &extent) in (0..4).rev().zip(mask.shape().iter().rev()).skip(1) {
                // Heads that lie side by side are counted by an attribute, which no mask changes.
                let is_fixed = axis == 1 && has_merged_heads;
                if q[axis] == 1 && !is_fixed {
                    q[axis] = extent;
                }
            }
            k[0] = q[0];
            v[0] = q[0];
        }
        let scores =
            TensorSpec::new(dtype, [q[0], q[1], q[2], packing.map_or(k[2], |packing| packing.max_length)])?;
        if let Some(mask) = mask {
            if ![dtype, dtype.accumulator(), DType::Bool].contains(&mask.dtype()) {
                refuse!(TypeMismatch, "the mask is {}; make it bool, or {dtype} like Q", mask.dtype());
            }
            check_broadcasts("the mask", mask.shape(), scores.shape())?;
        }
        let by_heads = TensorSpec::new(dtype, [q[0], q[1], q[2], v[3]])?;
        let result = if has_merged_heads { by_heads.reshaped([q[0], q[2], q[1] * v[3]])? } else { by_heads };
        let scale = self.scale.unwrap_or(1.0 / (q[3].max(1) as f64).sqrt());
        if !scale.is_finite() || (dtype != DType::F64 && !(scale as f32).is_finite()) {
            refuse!(
                InvalidGraph,
                "scale is {scale:e}; make it a finite number that {} can hold",
                dtype.accumulator()
            );
        }
        let shape = AttentionShape {
            q,
            k,
            v,
            has_merged_heads,
            is_causal: self.is_causal,
            scale,
            packing,
            has_plain_softmax: false,
        };
        Ok((result, Resolved::Computed(Box::new(shape))))
    }

    fn can_fail(&self) -> bool {
        self.max_length.is_some()
    }
}

impl AttentionShape {
    /// Returns the most keys that one query can see.
    pub fn keys_per_query(&self) -> u64 {
        self.packing.map_or(self.k[2], |packing| packing.max_length)
    }

    pub fn scores(&self) -> f64 {
        [self.q[0], self.q[1], self.q[2], self.keys_per_query()].map(|extent| extent as f64).iter().product()
    }

    pub fn flops(&self) -> f64 {
        2.0 * self.scores() * (self.q[3] as f64 + self.v[3] as f64)
    }

    pub(super) fn cost(&self, dtype: DType) -> Cost {
        const BYTES_PER_SCORE: f64 = 40.0;
        let operands: f64 = [self.q, self.k, self.v]
            .map(|shape| shape.iter().map(|&extent| extent as f64).product::<f64>())
            .iter()
            .sum();
        Cost {
            dtype,
            flops: self.flops(),
            bytes_moved: BYTES_PER_SCORE * self.scores() + 16.0 * operands,
            products: 2.0 * self.k[0] as f64 * self.k[1] as f64,
        }
    }
}
