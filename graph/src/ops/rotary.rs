//! `RotaryEmbedding`, which turns pairs of each head's elements by angles that depend on the token's position.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::attributes::Attributes;
use super::elementwise::check_broadcasts;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use crate::{Result, TensorSpec, refuse};

/// The operands are the input, and the cosines and the sines as batch × positions × pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotary {
    /// Whether a pair is two neighbours. Otherwise it has an element from each half.
    pub is_interleaved: bool,
    /// An input with three axes has this many heads side by side.
    pub heads: Option<u64>,
    rotated_width: Option<u64>,
}

fn parse(given: &mut Attributes) -> Result<Rotary> {
    Ok(Rotary {
        is_interleaved: given.flag("interleaved")?,
        heads: given.count("num_heads")?,
        rotated_width: given.count("rotary_embedding_dim")?,
    })
}

impl Signature for Rotary {
    type Work = Self;

    const ROWS: &[Row<Self>] = &[("RotaryEmbedding", 3..=3, parse)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self>)> {
        common_dtype(&inputs.dtypes(), Accepts::Floats)?;
        let input = inputs.spec(0);
        let [batch, positions, width] = match (input.shape(), self.heads) {
            (&[batch, _, positions, width], _) => [batch, positions, width],
            (&[batch, positions, all], Some(heads)) if all.is_multiple_of(heads) => {
                [batch, positions, all / heads]
            }
            _ => refuse!(
                ShapeMismatch,
                "the input is {input}; make it batch × heads × positions × width, or batch × positions × a multiple of num_heads"
            ),
        };
        let rotated = self.rotated_width.unwrap_or(width);
        let [cosines, sines] = [1, 2].map(|position| inputs.spec(position));
        if rotated > width
            || rotated % 2 == 1
            || cosines != sines
            || !matches!(cosines.shape(), &[_, _, pairs] if pairs == rotated / 2)
        {
            refuse!(
                ShapeMismatch,
                "a head has {width} elements, of which {rotated} turn, and the caches are {cosines} and {sines}; \
                 each must be batch × positions × half of those that turn"
            );
        }
        check_broadcasts("a cache", cosines.shape(), &[batch, positions, rotated / 2])?;
        Ok((input.clone(), Resolved::Computed(*self)))
    }
}
