//! Cleans up a loop after fusion: it drops needless roundings, repeated values and unused code.

use super::merge::Merger;
use crate::ir::{Loop, Op, Place, Register, Value};

pub fn simplify(code: &mut Loop, merger: &mut Merger) {
    code.stores.retain(|store| merger.is_read(store.access.place));
    let is_used = used_values(code);
    let values = std::mem::take(&mut code.values);
    let mut registers: Vec<Register> = Vec::with_capacity(values.len());
    for (mut value, is_used) in values.into_iter().zip(is_used) {
        let loaded = if let Op::Load(load) = &value.op { Some(load.access.place) } else { None };
        let count = code.values.len();
        if is_used {
            value.op.renumber(|operand| registers[operand]);
            registers.push(add(code, value, merger));
        } else {
            registers.push(Register::MAX);
        }
        if let Some(place) = loaded.filter(|_| code.values.len() == count) {
            merger.forget_read(place);
        }
    }
    code.stores.iter_mut().for_each(|store| store.value = registers[store.value]);
    for failure in &mut code.failures {
        failure.condition = registers[failure.condition];
        failure.detail = registers[failure.detail];
    }
    code.merge_axes();
    // The plan may be cached for long.
    code.values.shrink_to_fit();
    code.stores.shrink_to_fit();
}

fn add(code: &mut Loop, Value { dtype, op }: Value, merger: &Merger) -> Register {
    let operand = match op {
        // All readers of a buffer must see the same number, so a value that is still stored is rounded here too.
        Op::Reload(operand, place) if matches!(place, Place::Scratch(_)) && !merger.is_read(place) => {
            return operand;
        }
        Op::Reload(operand, _) | Op::Convert(operand) => operand,
        _ => return code.add(Value { dtype, op }),
    };
    let source = &code.values[operand];
    let is_rounded = !dtype.is_half() || matches!(source.op, Op::Load(_) | Op::Convert(_) | Op::Constant(_));
    if source.dtype == dtype && is_rounded {
        operand
    } else {
        code.add(Value { dtype, op: Op::Convert(operand) })
    }
}

fn used_values(code: &Loop) -> Vec<bool> {
    let mut is_used = vec![false; code.values.len()];
    let checked = code.failures.iter().flat_map(|failure| [failure.condition, failure.detail]);
    code.stores.iter().map(|store| store.value).chain(checked).for_each(|register| is_used[register] = true);
    for (register, value) in code.values.iter().enumerate().rev() {
        if is_used[register] {
            value.op.operands().for_each(|operand| is_used[operand] = true);
        }
    }
    is_used
}
