//! What a convolution's weights say of an infinity in its input.

use telegpu_graph::ops::{ConvolutionOp, Movement, Op};
use telegpu_graph::{HostTensor, Node};

use crate::model::Constants;

/// The constant weights of a convolution that is not transposed.
pub struct Filters<'a> {
    op: &'a ConvolutionOp,
    /// The filters are along the first axis.
    values: &'a HostTensor,
    taps: &'a [u64],
}

impl<'a> Filters<'a> {
    pub fn of(constants: Constants<'a>, node: &'a Node) -> Option<Self> {
        let Op::Convolution(op) = &node.op else { return None };
        let weights = node.inputs[1].filter(|_| !op.is_transposed())?;
        if let Some(values) = constants.get(weights) {
            return Some(Self { op, values, taps: values.shape().get(2..)? });
        }
        let stored = constants.graph.node(weights)?;
        let Op::Movement(Movement::Transpose { order: Some(order) }) = &stored.op else { return None };
        let values = constants.get(stored.operands().next()?)?;
        let last = values.shape().len().checked_sub(1).filter(|&last| last > 1)?;
        let has_channels_last = order.iter().copied().eq([0, last as i64].into_iter().chain(1..last as i64));
        has_channels_last.then(|| Self { op, values, taps: &values.shape()[1..last] })
    }

    pub fn read_every_element(&self) -> bool {
        self.op.sliding.reads_every_element(self.taps)
    }

    /// Whether an infinity of either sign gives plus infinity or NaN in some filter, whichever tap reads it. A ReLU after the
    /// convolution then lets it through.
    pub fn have_both_signs(&self) -> bool {
        let per_filter = self.values.shape()[1..].iter().product::<u64>() as usize;
        let per_group = (self.values.spec().elements() / self.op.groups) as usize;
        if per_filter == 0 || per_group < per_filter {
            return false;
        }
        let mut weights = self.values.iter_f64();
        (0..self.op.groups).all(|_| {
            let mut signs = vec![[false; 2]; per_filter];
            for (at, weight) in weights.by_ref().take(per_group).enumerate() {
                signs[at % per_filter][0] |= weight <= 0.0;
                signs[at % per_filter][1] |= weight >= 0.0;
            }
            signs.iter().all(|&found| found == [true; 2])
        })
    }
}
