//! Makes one reduction of two in a row, such as the maxima over a pool's columns and then over its rows.

use crate::ir::dataflow::{Dataflow, Primitive, Tensor};
use crate::ir::{Affine, Reducer};

/// After longer lines, so little is left that storing it costs next to nothing.
const LONGEST_FIRST_LINE: u64 = 32;

pub fn run(flow: &mut Dataflow) {
    let uses = flow.uses();
    // The first reduction moves to the second's position, which it must not do past a write of what it may read.
    let mut latest_write = 0;
    for second in 0..flow.nodes.len() {
        let node = &flow.nodes[second];
        if !node.written_inputs().is_empty() {
            latest_write = second;
        }
        let Primitive::Reduce { reducer: reducer @ (Reducer::Sum | Reducer::Max), axes } = node.op else {
            continue;
        };
        let can_go =
            |&tensor: &Tensor| uses[tensor] == 1 && tensor > latest_write && !flow.nodes[tensor].is_boundary;
        let reshaped = |&tensor: &Tensor| {
            let node = &flow.nodes[tensor];
            matches!(node.op, Primitive::Reshape).then(|| node.operands[0])
        };
        let chain = std::iter::successors(Some(node.operands[0]), reshaped).take_while(can_go);
        let Some(first) = chain.last() else { continue };
        let Some(axes) = joint_axes(flow, first, second, reducer, axes) else { continue };

        // A view keeps the first node's name in an inspection.
        let spec = flow.nodes[flow.nodes[first].operands[0]].spec.clone();
        flow.nodes[first].op = Primitive::View(Affine::dense(spec.shape()));
        flow.nodes[first].spec = spec;
        flow.nodes[second].op = Primitive::Reduce { reducer, axes };
        flow.nodes[second].operands = vec![first];
    }
}

/// Returns the axes of the first's operand that either reduces, if the two can be one.
fn joint_axes(
    flow: &Dataflow,
    first: Tensor,
    second: Tensor,
    reducer: Reducer,
    second_axes: u8,
) -> Option<u8> {
    let [first, second] = [first, second].map(|tensor| &flow.nodes[tensor]);
    let Primitive::Reduce { reducer: first_reducer, axes: first_axes } = first.op else { return None };
    let [source, between] = [first, second].map(|node| &flow.nodes[node.operands[0]].spec);
    let is_short = source.elements() / first.spec.elements() <= LONGEST_FIRST_LINE;
    if first_reducer != reducer || first.spec.dtype() != second.spec.dtype() || !is_short {
        return None;
    }
    let mut kept = long_axes(source.shape()).filter(|(axis, _)| first_axes >> axis & 1 == 0);
    long_axes(between.shape()).try_fold(first_axes, |axes, (axis, extent)| {
        let (source_axis, _) = kept.next().filter(|&(_, own)| own == extent)?;
        Some(axes | (second_axes >> axis & 1) << source_axis)
    })
}

/// Lists the axes whose extent is not 1, with their extents.
fn long_axes(shape: &[u64]) -> impl Iterator<Item = (usize, u64)> {
    shape.iter().copied().enumerate().filter(|&(_, extent)| extent != 1)
}
