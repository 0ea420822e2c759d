//! Lets attention write its heads side by side, where its only reader would transpose them into that order.

use crate::ir::Affine;
use crate::ir::dataflow::{Dataflow, Primitive};

pub fn run(flow: &mut Dataflow) {
    let uses = flow.uses();
    for reader in 0..flow.nodes.len() {
        let (earlier, later) = flow.nodes.split_at_mut(reader);
        let transpose = &mut later[0];
        let Primitive::View(position) = &transpose.op else { continue };
        let source = transpose.operands[0];
        let attention = &mut earlier[source];
        let Primitive::Attention(call) = &mut attention.op else { continue };
        let shape = &mut call.shape;
        let has_own_order = shape.has_merged_heads || shape.is_gradient;
        if uses[source] > 1 || has_own_order || attention.is_boundary || transpose.is_boundary {
            continue;
        }
        let mut swapped_shape = attention.spec.shape().to_vec();
        let mut swapped = Affine::dense(&swapped_shape);
        swapped_shape.swap(1, 2);
        swapped.strides.swap(1, 2);
        if transpose.spec.shape() == swapped_shape && *position == swapped {
            shape.has_merged_heads = true;
            attention.spec = transpose.spec.clone();
            transpose.op = Primitive::Reshape;
        }
    }
}
