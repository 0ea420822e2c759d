//! Joins elementwise nodes into trees that one kernel computes without touching memory in between.

use telegpu_graph::ops::Form;
use telegpu_graph::{DType, Domain, ValueId};

use super::{Draft, MAX_INSTRUCTIONS, MAX_MAP_INPUTS, STACK_DEPTH};

/// What a tree asks of the kernel.
#[derive(Clone, Copy)]
struct Cost {
    instructions: usize,
    loads: usize,
    depth: usize,
}

pub(super) fn run(draft: &mut Draft) {
    let mut costs: Vec<Option<Cost>> = vec![None; draft.values.len()];
    for (value, _) in draft.graph.results() {
        let info = &draft.values[value];
        let Some(domain) = draft.map_domain(value).filter(|_| info.is_live && info.product.is_none()) else {
            continue;
        };
        let operands = draft.operands(value);
        let leaf = |&operand: &ValueId| Cost {
            instructions: 1,
            loads: usize::from(draft.immediate(operand).is_none()),
            depth: 1,
        };
        let mut parts: Vec<_> = operands.iter().map(leaf).collect();
        for (position, &operand) in operands.iter().enumerate() {
            let dtype = draft.concrete.spec(operand).dtype();
            let stays_in_domain = draft.map_domain(operand) == Some(domain)
                && (dtype.domain() == domain || dtype == DType::Bool);
            let Some(tree) = costs[operand].filter(|_| stays_in_domain && draft.may_absorb(value, operand))
            else {
                continue;
            };
            let leaf = std::mem::replace(&mut parts[position], tree);
            let Cost { instructions, loads, depth } = total(&parts);
            if instructions <= MAX_INSTRUCTIONS && loads <= MAX_MAP_INPUTS && depth <= STACK_DEPTH {
                draft.values[operand].is_absorbed = true;
            } else {
                parts[position] = leaf;
            }
        }
        costs[value] = Some(total(&parts));
    }
}

fn total(parts: &[Cost]) -> Cost {
    Cost {
        instructions: 1 + parts.iter().map(|part| part.instructions).sum::<usize>(),
        loads: parts.iter().map(|part| part.loads).sum(),
        depth: stack_depth(&Vec::from_iter(parts.iter().map(|part| part.depth))),
    }
}

/// Of two operands the deeper is computed first. Three are computed in order.
pub(super) fn stack_depth(operands: &[usize]) -> usize {
    match *operands {
        [left, right] => left.max(right).max(left.min(right) + 1),
        _ => operands.iter().enumerate().map(|(waiting, depth)| waiting + depth).max().unwrap_or(1),
    }
}

impl Draft<'_> {
    pub(super) fn map_domain(&self, value: ValueId) -> Option<Domain> {
        let Form::Map(function) = &self.concrete.forms[value] else { return None };
        let dtypes =
            Vec::from_iter(self.operands(value).iter().map(|&operand| self.concrete.spec(operand).dtype()));
        Some(function.domain(&dtypes, self.concrete.spec(value).dtype()))
    }

    /// A constant of one element rides in the kernel's arguments.
    pub(super) fn immediate(&self, value: ValueId) -> Option<telegpu_graph::Scalar> {
        self.concrete.values[value]
            .value
            .as_ref()
            .filter(|tensor| tensor.spec().elements() == 1)
            .map(|tensor| tensor.at(0))
    }
}
