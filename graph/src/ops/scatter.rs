//! Operations that copy a tensor, and write updates into the copy at given indices.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::attributes::Attributes;
use super::inputs::axis;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, check_indices, common_dtype};
use crate::{Dims, Result, TensorSpec, refuse};

/// How an update meets what is already there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Combination {
    Replace,
    Add,
    Mul,
    Max,
    Min,
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScatterOp {
    axis: Option<i64>,
    combination: Combination,
}

/// The operands are the data, the indices and the updates.
#[derive(Clone, Copy, Debug)]
pub struct Scatter {
    /// Each index stands for one element, along this axis. Without one, the indices' last axis names a slice.
    pub axis: Option<usize>,
    pub combination: Combination,
}

fn parse(axis: Option<i64>, given: &mut Attributes) -> Result<ScatterOp> {
    use Combination::*;
    let words = [("none", Replace), ("add", Add), ("mul", Mul), ("max", Max), ("min", Min), ("mean", Mean)];
    Ok(ScatterOp { axis, combination: given.choice("reduction", &words)?.unwrap_or(Replace) })
}

impl Signature for ScatterOp {
    type Work = Scatter;

    const ROWS: &[Row<Self>] = &[
        ("ScatterElements", 3..=3, |given| parse(given.int("axis")?.or(Some(0)), given)),
        ("ScatterND", 3..=3, |given| parse(None, given)),
    ];

    fn can_fail(&self) -> bool {
        true
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Scatter>)> {
        let [data, indices, updates] = [0, 1, 2].map(|position| inputs.spec(position));
        let accepts = match self.combination {
            Combination::Replace => Accepts::Anything,
            Combination::Mean => Accepts::Numbers,
            _ => Accepts::NumbersOrBooleans,
        };
        common_dtype(&[data.dtype(), updates.dtype()], accepts)?;
        check_indices(indices.dtype())?;
        let result = data.clone();
        let [data, indices, updates] = [data, indices, updates].map(TensorSpec::shape);
        let axis = self.axis.map(|number| axis(number, data.len())).transpose()?;
        let (fits, rule) = match axis {
            Some(axis) => {
                let is_inside = |other: usize| other == axis || indices[other] <= data[other];
                let fits =
                    indices == updates && indices.len() == data.len() && (0..data.len()).all(is_inside);
                (fits, "the last two must have one shape, which fits into the data along the other axes")
            }
            None => {
                let wanted = indices
                    .split_last()
                    .and_then(|(&depth, outer)| Some([outer, data.get(depth as usize..)?].concat()));
                (
                    wanted.as_deref() == Some(updates),
                    "each row of indices must have one slice of the data among the updates",
                )
            }
        };
        if !fits {
            refuse!(
                ShapeMismatch,
                "the data is {}, the indices are {} and the updates {}; {rule}",
                Dims(data),
                Dims(indices),
                Dims(updates)
            );
        }
        let scatter = Scatter { axis, combination: self.combination };
        Ok((result, if updates.contains(&0) { Resolved::Alias } else { Resolved::Computed(scatter) }))
    }
}
