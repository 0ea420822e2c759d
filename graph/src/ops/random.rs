//! Random numbers. Each is a function of a seed and its own position, so a launch can be repeated exactly.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::inputs::{check_one_number, extents};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role};
use crate::{Attribute, DType, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Distribution {
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, deviation: f64 },
}

/// An operand, if there is one, is an integer that varies the seed from launch to launch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Random {
    pub distribution: Distribution,
    pub seed: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RandomOp {
    random: Random,
    dtype: DType,
    shape: Option<Vec<i64>>,
}

fn parse(distribution: Distribution, given: &mut Attributes) -> Result<RandomOp> {
    let seed = match given.take("seed")? {
        None => 0,
        Some(&Attribute::Int(seed)) => seed as u64,
        Some(&Attribute::Float(seed)) if seed.fract() == 0.0 => seed as i64 as u64,
        Some(Attribute::Float(seed)) => seed.to_bits(),
        Some(_) => refuse!(InvalidGraph, "seed must be a number"),
    };
    let dtype = common_dtype(&[given.dtype("dtype")?.unwrap_or(DType::F32)], Accepts::Floats)?;
    Ok(RandomOp { random: Random { distribution, seed }, dtype, shape: given.ints("shape")? })
}

impl Signature for RandomOp {
    type Work = Random;

    const ROWS: &[Row<Self>] = &[
        ("RandomUniform", 0..=2, |given| {
            parse(
                Distribution::Uniform { low: given.number("low", 0.0)?, high: given.number("high", 1.0)? },
                given,
            )
        }),
        ("RandomNormal", 0..=2, |given| {
            parse(
                Distribution::Normal {
                    mean: given.number("mean", 0.0)?,
                    deviation: given.number("scale", 1.0)?,
                },
                given,
            )
        }),
    ];

    fn dtype(&self, _: &[DType], _: usize) -> DType {
        self.dtype
    }

    fn role(&self, position: usize) -> Role {
        if position == 0 { Role::Value } else { Role::Data }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Random>)> {
        if let Some(key) = inputs.get(1) {
            common_dtype(&[key.spec.dtype()], Accepts::Integers)?;
            check_one_number("the key", &key.spec)?;
        }
        let shape = extents(&inputs.required_ints(&self.shape, 0, "shape")?)?;
        Ok((TensorSpec::new(self.dtype, shape)?, Resolved::Computed(self.random)))
    }
}
