//! Rewrites a failed call so that each write happens in place, where the caller made it.
//!
//! A tape stores only a storage's last value, at its end. In pieces, a version that something else reads would then need memory
//! of its own, and without that memory the storage would hold an error in place of its values.

use foldhash::{HashMap, HashSet};

use crate::operation::Operation;
use crate::program::{Call, Id, Kind, Program, Value, Write};

struct Rewriter<'p> {
    old: &'p [Value],
    new: Vec<Value>,
    /// The new position of each old value.
    ids: Vec<Id>,
    /// The old value that each written input holds by now, and the other way round.
    contents: HashMap<Id, Id>,
    holders: HashMap<Id, Id>,
}

/// Later pieces read the written tensors, so this suits only a replay in which a failed write leaves its error there.
pub(crate) fn rewrite(call: Call) -> Call {
    let old = &call.program.values;
    let targets = targets(old, &call.writes);
    let mut writes = call.writes.iter().filter(|write| targets.contains(&write.input)).peekable();
    let mut rewriter = Rewriter {
        old,
        new: Vec::new(),
        ids: Vec::new(),
        contents: HashMap::default(),
        holders: HashMap::default(),
    };
    for (id, value) in old.iter().enumerate() {
        while let Some(write) = writes.next_if(|write| write.position <= id) {
            rewriter.store(write);
        }
        rewriter.ids.push(rewriter.new.len());
        if !is_store(value) || !targets.contains(&value.operand(0)) {
            rewriter.copy(value);
        }
    }
    let outputs = call.program.outputs.iter().map(|&output| rewriter.ids[output]).collect();
    Call::new(Program::new(rewriter.new, outputs), call.inputs, call.outputs)
}

fn is_store(value: &Value) -> bool {
    matches!(value.kind, Kind::Store(_))
}

/// Lists the inputs that the tape stores, unless something still reads their memory after their first write.
fn targets(values: &[Value], writes: &[Write]) -> HashSet<Id> {
    let first_writes = HashMap::from_iter(writes.iter().rev().map(|write| (write.input, write.position)));
    let stores = values.iter().filter(|value| is_store(value));
    let mut targets = HashSet::from_iter(stores.map(|store| store.operand(0)));
    targets.retain(|input| first_writes.contains_key(input));
    for (id, value) in values.iter().enumerate().filter(|(_, value)| !is_store(value)) {
        for operand in value.operands() {
            if first_writes.get(&operand).is_some_and(|&position| position <= id) {
                targets.remove(&operand);
            }
        }
    }
    targets
}

impl Rewriter<'_> {
    /// Says where a reader finds an old value now.
    fn find(&self, value: Id) -> Id {
        self.ids[self.holders.get(&value).copied().unwrap_or(value)]
    }

    fn copy(&mut self, value: &Value) {
        let operands = value.operands.iter().map(|operand| operand.map(|operand| self.find(operand)));
        self.new.push(Value { operands: operands.collect(), ..value.clone() });
    }

    fn store(&mut self, &Write { input, value, .. }: &Write) {
        let former = self.contents.insert(input, value).unwrap_or(input);
        if former == value {
            return;
        }
        let written = &self.old[value];
        let (part, source) = match &written.kind {
            Kind::Scatter(part) if written.operand(0) == former => (Some(part.clone()), written.operand(1)),
            _ => (None, value),
        };
        let spec = &self.old[input].spec;
        let memory = self.ids[input];
        self.new.push(Value::new(spec.clone(), Kind::Store(part), [memory, self.find(source)]));
        self.holders.remove(&former);
        self.holders.insert(value, input);
        // Whatever needs the value beyond the next write gets a copy, so that a lack of memory for that costs only the copy.
        self.ids[value] = self.new.len();
        self.new.push(Value::new(spec.clone(), Kind::Operation(Operation::identity()), [memory]));
    }
}
