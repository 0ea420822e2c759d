//! The shapes that the layers of images, of sequences and of detectors give. Often only the rank can be told.

use telegpu_graph::ops::Op;
use telegpu_graph::{DType, Known, NodeDef, Part, TensorSpec};

use super::{Shape, Shapes, index, int};
use crate::import::extent::Extent;

impl Shapes {
    /// Returns the extent that a convolution reads its channels from, with the number that its weights need.
    pub fn needed_channels(&self, node: &NodeDef) -> Option<(Extent, u64)> {
        let [x, weights] = [0, 1].map(|position| self.input(node, position).filter(|_| node.op == "Conv"));
        let channels = weights?.get(1)?.times(&int(node, "group", 1).into())?.fixed()?;
        Some((x?.get(1)?.clone(), channels.try_into().ok()?))
    }

    /// `result` is a position among the node's results.
    pub(super) fn layer(&mut self, node: &NodeDef, op: &Op, result: usize) -> Option<Shape> {
        let x = self.input(node, 0);
        let unknown = |rank: usize| vec![None; rank];
        let list = match (op, node.op.as_str()) {
            (
                Op::Activation(_)
                | Op::Normalization(_)
                | Op::Quantization(_)
                | Op::Rotary(_)
                | Op::Scatter(_),
                _,
            )
            | (_, "Trilu") => return x,
            (Op::Convolution(_) | Op::Pool(_), _) => return self.slid_over(node, op, x?),
            (Op::Choice(_), _) => {
                let [then, otherwise] = [self.input(node, 1)?, self.input(node, 2)?];
                let common = then
                    .iter()
                    .zip(&otherwise)
                    .map(|(one, other)| Some(one.clone()).filter(|_| one == other));
                (then.len() == otherwise.len()).then(|| common.collect())?
            }
            (Op::Random(_), _) => self.list(node, "shape", 0)?,
            (Op::Recurrent(_), _) => unknown(if result == 0 { 4 } else { 3 }),
            (Op::Einsum(_), _) => unknown(self.result_with(node, op, |_, _, _| Some(1))?.shape().len()),
            (_, "Tile") if x.is_none() => unknown(self.list(node, "repeats", 1)?.len()),
            (_, "OneHot") => {
                let mut list = Vec::from_iter(x?.into_iter().map(Some));
                list.insert(index(int(node, "axis", -1), list.len() + 1)?, None);
                list
            }
            (Op::Resize(_) | Op::GridSample(_) | Op::Arrangement(_), _) => unknown(x?.len()),
            (_, "PaddedNonZero") if result == 0 => vec![x.map(|x| (x.len() as i64).into()), None],
            (_, "PaddedNonMaxSuppression") if result == 0 => vec![None, Some(3.into())],
            (_, "PaddedUnique") if result == 0 && node.attributes.contains_key("axis") => unknown(x?.len()),
            (Op::Selection(_), _) if result + 1 == node.outputs.len() => vec![Some(1.into())],
            (Op::Selection(_), _) => unknown(1),
            _ => return None,
        };
        Some(self.extents(list))
    }

    fn slid_over(&mut self, node: &NodeDef, op: &Op, x: Shape) -> Option<Shape> {
        let [batch, channels, spatial @ ..] = &x[..] else { return None };
        let weights = self.input(node, 1);
        let filters = match node.op.as_str() {
            "Conv" => weights.and_then(|weights| weights.first().cloned()),
            "ConvTranspose" => {
                weights.and_then(|weights| weights.get(1)?.times(&int(node, "group", 1).into()))
            }
            _ => Some(channels.clone()),
        };
        let usual_channels = self.needed_channels(node).map_or(1, |(_, channels)| channels as i64);
        let example = self.result_with(node, op, |input, axis, extent| match (input, axis) {
            (0, 0) => Some(1),
            (0, 1) => extent.fixed().or(Some(usual_channels)),
            _ => extent.fixed(),
        });
        let steps = |axis: usize| match &example {
            _ if node.op.starts_with("Global") => Some(1.into()),
            example => Some((example.as_ref()?.shape()[2 + axis] as i64).into()),
        };
        Some(self.extents(
            [Some(batch.clone()), filters].into_iter().chain((0..spatial.len()).map(steps)).collect(),
        ))
    }

    /// Applies the operation's own rule, with the number that `stand_in` gives for each axis of each input.
    fn result_with(
        &self,
        node: &NodeDef,
        op: &Op,
        stand_in: impl Fn(usize, usize, &Extent) -> Option<i64>,
    ) -> Option<TensorSpec> {
        let known = |(input, name): (usize, &String)| {
            let extents = self
                .of(name)?
                .iter()
                .enumerate()
                .map(|(axis, extent)| u64::try_from(stand_in(input, axis, extent)?).ok());
            Some(Some(Known::from(TensorSpec::new(DType::F32, extents.collect::<Option<Vec<_>>>()?).ok()?)))
        };
        let inputs = node.inputs.iter().enumerate().map(known).collect::<Option<Vec<_>>>()?;
        op.result_spec(&inputs, Part::ONLY).ok()
    }
}
