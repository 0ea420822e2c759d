//! The gradients of an attention's Q, K and V. They are found from its operands, so no weights are kept for them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::signature::{Resolved, Row, Signature};
use super::{Attention, AttentionShape, Inputs};
use crate::{Dims, Result, Scalar, TensorSpec, refuse};

/// The inputs are Q, K, V, the attention's result and that one's gradient, and then its mask and its dropout's key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionGradient(Attention);

impl Signature for AttentionGradient {
    type Work = Box<AttentionShape>;

    const ROWS: &[Row<Self>] =
        &[("AttentionGradient", 5..=7, |given| Attention::parse_trained(given).map(Self))];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let q = inputs.spec(0).shape();
        if q.len() != 4 {
            refuse!(ShapeMismatch, "Q is {}; make it batch × heads × positions × width", Dims(q));
        }
        let ids = [&inputs.ids[..3], &inputs.ids[5..]].concat();
        let (result, mut work) = self.0.resolve(&Inputs { ids: &ids, ..*inputs })?;
        for (name, given) in [("the result", inputs.spec(3)), ("its gradient", inputs.spec(4))] {
            if *given != result {
                refuse!(ShapeMismatch, "{name} is {given}; make it {result}, as the attention gives it");
            }
        }
        let has_terms = (0..4).all(|position| inputs.spec(position).elements() > 0);
        match &mut work {
            Resolved::Computed(shape) if has_terms => shape.is_gradient = true,
            _ => work = Resolved::Fill(Scalar::Int(0)),
        }
        Ok((inputs.spec(inputs.part.index.into()).clone(), work))
    }

    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        Some(3..=3)
    }
}
