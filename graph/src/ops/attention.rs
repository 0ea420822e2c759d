//! `softmax(scale · Q · Kᵀ + mask) · V`, for each head.
//!
//! `PackedAttention` takes the lengths of sequences that lie one behind the other, in place of a mask.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::elementwise::check_broadcasts;
use super::inputs::check_one_number;
use super::signature::{Resolved, Role, Row, Signature};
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
    dropout: f64,
    packed: Option<PackedAttributes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PackedAttributes {
    /// The most tokens that a sequence may have. It may come as an input instead.
    max_length: Option<i64>,
    window: Option<u64>,
}

const MAX_LENGTH_POSITION: usize = 4;
const DROPOUT_KEY_POSITION: usize = 4;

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
    /// The chance that a weight is left out. If there is one, the last operand is the key of the random numbers.
    pub dropout: f64,
    /// Whether the work is that of `AttentionGradient`.
    pub is_gradient: bool,
}

/// The positions hold several sequences, and a query sees only the keys of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packing {
    pub sequences: u64,
    /// This is never more than the number of positions.
    pub max_length: u64,
    /// A query sees only the keys that are at most this far away. It is `None` if that hides no key.
    pub window: Option<u64>,
}

impl Attention {
    fn parse(given: &mut Attributes) -> Result<Self> {
        Ok(Self { broadcasts: given.flag("broadcast")?, ..Self::parse_trained(given)? })
    }

    pub(super) fn parse_trained(given: &mut Attributes) -> Result<Self> {
        let dropout = given.number("dropout", 0.0)?;
        if !(0.0..1.0).contains(&dropout) {
            refuse!(InvalidGraph, "dropout is {dropout}; make it at least 0, and less than 1");
        }
        Ok(Self { dropout, ..Self::parse_common(given)? })
    }

    fn check_dropout_key(&self, inputs: &Inputs) -> Result<()> {
        match (inputs.get(DROPOUT_KEY_POSITION).filter(|_| self.packed.is_none()), self.dropout > 0.0) {
            (None, false) => Ok(()),
            (Some(key), true) => {
                common_dtype(&[key.spec.dtype()], Accepts::Integers)?;
                check_one_number("the dropout's key", &key.spec)
            }
            _ => refuse!(
                InvalidGraph,
                "dropout needs an integer key as the input behind the mask; give both or neither"
            ),
        }
    }

    fn parse_packed(given: &mut Attributes) -> Result<Self> {
        let window = match given.int("window")? {
            Some(window @ ..0) => refuse!(InvalidGraph, "window is {window}; make it 0 or more"),
            window => window.map(|window| window as u64),
        };
        let packed = PackedAttributes { max_length: given.int("max_length")?, window };
        Ok(Self { packed: Some(packed), ..Self::parse_common(given)? })
    }

    fn parse_common(given: &mut Attributes) -> Result<Self> {
        let scale = Some(given.number("scale", f64::NAN)?).filter(|scale| !scale.is_nan());
        Ok(Self {
            is_causal: given.flag("is_causal")?,
            scale,
            heads: given.int("q_num_heads")?,
            key_heads: given.int("kv_num_heads")?,
            broadcasts: false,
            dropout: 0.0,
            packed: None,
        })
    }
}

impl Packing {
    fn of(attributes: &PackedAttributes, inputs: &Inputs, queries: u64, keys: u64) -> Result<Self> {
        let given = attributes.max_length.map(|length| vec![length]);
        let max_length = match inputs.ints(&given, MAX_LENGTH_POSITION, "max_length")?.as_deref() {
            None => queries,
            Some(&[length @ (1..)]) => queries.min(length as u64),
            Some(other) => refuse!(InvalidGraph, "max_length is {other:?}; make it one number, 1 or more"),
        };
        let lengths = inputs.spec(3);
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
        let window = attributes.window.filter(|window| window + 1 < max_length);
        Ok(Self { sequences, max_length, window })
    }
}

impl Signature for Attention {
    type Work = Box<AttentionShape>;

    const ROWS: &[Row<Self>] =
        &[("Attention", 3..=5, Attention::parse), ("PackedAttention", 4..=5, Attention::parse_packed)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let dtype = common_dtype(&inputs.dtypes()[..3], Accepts::Floats)?;
        self.check_dropout_key(inputs)?;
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
            self.packed.as_ref().map(|packed| Packing::of(packed, inputs, q[2], k[2])).transpose()?;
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
            dropout: self.dropout,
            is_gradient: false,
        };
        Ok((result, Resolved::Computed(Box::new(shape))))
    }

    fn role(&self, position: usize) -> Role {
        if position == MAX_LENGTH_POSITION && self.packed.is_some() { Role::Value } else { Role::Data }
    }

    fn can_fail(&self) -> bool {
        self.packed.is_some()
    }
}

impl AttentionShape {
    /// Returns the most keys that one query can see.
    pub fn keys_per_query(&self) -> u64 {
        let Some(Packing { max_length, window, .. }) = self.packing else { return self.k[2] };
        window.map_or(max_length, |window| max_length.min(2 * window + 1))
    }

    pub fn window(&self) -> Option<u64> {
        self.packing?.window
    }

    pub fn scores(&self) -> f64 {
        [self.q[0], self.q[1], self.q[2], self.keys_per_query()].map(|extent| extent as f64).iter().product()
    }

    pub fn flops(&self) -> f64 {
        // The gradients take seven products, where the result takes two.
        let passes = if self.is_gradient { 3.5 } else { 1.0 };
        2.0 * passes * self.scores() * (self.q[3] as f64 + self.v[3] as f64)
    }

    pub(super) fn cost(&self, dtype: DType) -> Cost {
        const BYTES_PER_SCORE: f64 = 40.0;
        let operands: f64 = [self.q, self.k, self.v]
            .map(|shape| shape.iter().map(|&extent| extent as f64).product::<f64>())
            .iter()
            .sum();
        // Each of the three gradients has its share of the work.
        let shares = if self.is_gradient { 3.0 } else { 1.0 };
        Cost {
            dtype,
            flops: self.flops() / shares,
            bytes_moved: BYTES_PER_SCORE * self.scores() + 16.0 * operands,
            products: 2.0 * self.k[0] as f64 * self.k[1] as f64,
        }
    }
}
