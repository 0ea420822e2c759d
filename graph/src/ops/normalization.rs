//! Normalisations of an input that is batch × channels × any further axes.
//!
//! Their parameters may have any float type, since a variance or a scale can be too small for 16 bits.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::attributes::{Attributes, required};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use crate::{Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Normalization {
    /// The operands are the input, a scale, a bias, a mean and a variance.
    Batch { epsilon: f64 },
    /// The operands are the input, a scale and a bias. Without a count of groups, each channel is one.
    Group { epsilon: f64, groups: Option<u64> },
    /// Divides by `(bias + alpha · m)^beta`, where `m` is the mean square of `size` neighbouring channels.
    LocalResponse { alpha: f64, beta: f64, bias: f64, size: u64 },
}

const MOST_NEIGHBOURS: u64 = 1024;

fn batch(given: &mut Attributes) -> Result<Normalization> {
    Ok(Normalization::Batch { epsilon: given.number("epsilon", 1e-5)? })
}

fn group(groups: Option<u64>, given: &mut Attributes) -> Result<Normalization> {
    Ok(Normalization::Group { epsilon: given.number("epsilon", 1e-5)?, groups })
}

fn local_response(given: &mut Attributes) -> Result<Normalization> {
    let size = required(given.count("size")?, "size")?;
    if size > MOST_NEIGHBOURS {
        refuse!(InvalidGraph, "size is {size}; make it {MOST_NEIGHBOURS} at most");
    }
    Ok(Normalization::LocalResponse {
        alpha: given.number("alpha", 1e-4)?,
        beta: given.number("beta", 0.75)?,
        bias: given.number("bias", 1.0)?,
        size,
    })
}

impl Signature for Normalization {
    type Work = Self;

    const ROWS: &[Row<Self>] = &[
        ("BatchNormalization", 5..=5, batch),
        ("InstanceNormalization", 3..=3, |given| group(None, given)),
        ("GroupNormalization", 3..=3, |given| {
            group(Some(required(given.count("num_groups")?, "num_groups")?), given)
        }),
        ("LRN", 1..=1, local_response),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self>)> {
        inputs
            .dtypes()
            .into_iter()
            .try_for_each(|dtype| common_dtype(&[dtype], Accepts::Floats).map(drop))?;
        let input = inputs.spec(0);
        let &[_, channels, ..] = input.shape() else {
            refuse!(ShapeMismatch, "the input is {input}; make it batch × channels × any further axes")
        };
        let groups =
            if let Normalization::Group { groups: Some(groups), .. } = *self { groups } else { channels };
        if !channels.is_multiple_of(groups) {
            refuse!(ShapeMismatch, "num_groups is {groups}, which does not divide the {channels} channels");
        }
        // In opset 18, a group normalisation has parameters for each group.
        let fits = |parameter: &TensorSpec| parameter.shape() == [channels] || parameter.shape() == [groups];
        if let Some(parameter) = inputs.specs()[1..].iter().find(|parameter| !fits(parameter)) {
            refuse!(
                ShapeMismatch,
                "a parameter is {parameter}; make it a vector of {channels}, one for each channel"
            );
        }
        Ok((input.clone(), Resolved::Computed(*self)))
    }
}
