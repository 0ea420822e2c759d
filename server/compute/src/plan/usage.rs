//! Passes that find out how each value is used.

use telegpu_graph::ops::Form;

use super::Draft;

/// A node lives if an output depends on it, or if it writes state.
pub(super) fn drop_dead_nodes(draft: &mut Draft) {
    for &output in draft.graph.outputs() {
        draft.values[output].uses += 1;
    }
    for (value, node) in draft.graph.results().rev() {
        let info = &mut draft.values[value];
        info.is_live |= info.uses > 0 || !node.op.written_inputs().is_empty();
        if info.is_live {
            draft.operands(value).into_iter().for_each(|operand| draft.values[operand].uses += 1);
            node.after.iter().for_each(|&earlier| draft.values[earlier].is_live = true);
        }
    }
}

pub(super) fn mark_ordering(draft: &mut Draft) {
    let mut epoch = 0;
    for (value, node) in draft.graph.results() {
        draft.values[value].epoch = epoch;
        epoch += usize::from(!node.op.written_inputs().is_empty());
        for &earlier in &node.after {
            (draft.values[earlier].is_ordered, draft.values[value].is_ordered) = (true, true);
        }
    }
}

/// Constants that are too large for the host to have folded are computed once, on the device.
pub(super) fn find_constants(draft: &mut Draft) {
    for (value, _) in draft.graph.results() {
        // A bad index must fail every launch, and a caller's kernel may do anything.
        let is_pure =
            !matches!(draft.concrete.forms[value], Form::Gather { .. } | Form::Kernel(_) | Form::Assign);
        let is_constant = |operand: &usize| draft.values[*operand].is_constant;
        draft.values[value].is_constant =
            is_pure && !draft.values[value].is_ordered && draft.operands(value).iter().all(is_constant);
    }
}
