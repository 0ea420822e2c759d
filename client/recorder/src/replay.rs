//! Runs a failed launch again, an operation at a time.
//!
//! The server passes a failure on to whatever reads its results. So a bad index, or a tensor that does not fit, then costs only
//! what depends on it, as if nothing had been fused.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use telegpu_graph::ops::Op;
use telegpu_graph::{Error, Result};

use crate::array::Memory;
use crate::graphs::Graphs;
use crate::operation::Operation;
use crate::program::{Call, Id, Kind, Program, Source, Value};

/// A part of a program, with the positions that the program's values have in it.
#[derive(Default)]
struct Piece {
    values: Vec<Value>,
    inputs: Vec<Source>,
    ids: HashMap<Id, Id>,
}

pub(crate) fn in_pieces(Call { program, inputs, outputs, .. }: Call, graphs: &mut Graphs) {
    let values = &program.values;
    let pieces = pieces(&program);
    let mut last_readers = HashMap::default();
    for (&root, members) in &pieces {
        last_readers
            .extend(members.iter().flat_map(|&id| values[id].operands()).map(|operand| (operand, root)));
    }
    let mut sources =
        HashMap::from_iter(program.outputs.iter().copied().zip(outputs.into_iter().map(Source::Memory)));
    for (id, value) in values.iter().enumerate() {
        if let Kind::Input(position, _) = value.kind {
            sources.insert(id, inputs[position].clone());
        }
    }
    // Each tensor is freed behind its last reader, since the launch may have failed for want of memory.
    drop(inputs);
    for (root, members) in pieces {
        launch(values, root, &members, &mut sources, graphs);
        for operand in members.iter().flat_map(|&id| values[id].operands()) {
            if last_readers[&operand] == root {
                sources.remove(&operand);
            }
        }
    }
}

/// Gives a call's error to all that it would have written.
pub(crate) fn fail(call: &Call, error: &Error) {
    let written = call.program.written.iter().filter_map(|&position| match &call.inputs[position] {
        Source::Memory(memory) => Some(memory),
        Source::Host(_) => None,
    });
    call.outputs.iter().chain(written).for_each(|memory| memory.set(Err(error.clone())));
}

/// Groups the values by the one at which they run. A write takes in the elementwise work that only it needs, so that an update
/// in place needs no further memory.
fn pieces(program: &Program) -> BTreeMap<Id, Vec<Id>> {
    let values = &program.values;
    let is_live = program.live_values();
    let mut writes = HashMap::<Id, Vec<Id>>::default();
    for (id, value) in values.iter().enumerate() {
        value.written().for_each(|input| writes.entry(input).or_default().push(id));
    }
    // For each value, this has the piece of its readers, or the value itself once they are in several.
    let mut wanted_by = HashMap::from_iter(program.outputs.iter().map(|&output| (output, output)));
    let mut pieces = BTreeMap::<Id, Vec<Id>>::new();
    let outputs = HashSet::from_iter(&program.outputs);
    for (id, value) in values.iter().enumerate().rev().filter(|&(id, _)| is_live[id]) {
        if value.is_given() || (is_one_number(value, values) && !outputs.contains(&id)) {
            continue;
        }
        let may_join = |&root: &Id| {
            let mut conflicts = value.operands().filter_map(|operand| writes.get(&operand)).flatten();
            matches!(values[root].kind, Kind::Store(_)) && !conflicts.any(|write| (id..root).contains(write))
        };
        let root = match &value.kind {
            Kind::Result(_) => value.operand(0),
            _ => wanted_by
                .get(&id)
                .copied()
                .filter(|root| is_elementwise(value) && may_join(root))
                .unwrap_or(id),
        };
        pieces.entry(root).or_default().push(id);
        for operand in value.operands() {
            wanted_by
                .entry(operand)
                .and_modify(|other| *other = if *other == root { root } else { operand })
                .or_insert(root);
        }
    }
    pieces.values_mut().for_each(|members| members.reverse());
    pieces
}

/// Each piece that reads such a broadcast has its own, which takes no memory.
fn is_one_number(value: &Value, values: &[Value]) -> bool {
    matches!(value.kind, Kind::View(_)) && matches!(values[value.operand(0)].kind, Kind::Number(_))
}

fn is_elementwise(value: &Value) -> bool {
    match &value.kind {
        Kind::Operation(operation) => matches!(operation.op(), Op::Elementwise(_) | Op::Cast(_)),
        kind => matches!(kind, Kind::View(_)),
    }
}

fn launch(
    values: &[Value],
    root: Id,
    members: &[Id],
    sources: &mut HashMap<Id, Source>,
    graphs: &mut Graphs,
) {
    let overwrites = matches!(values[root].kind, Kind::Store(None));
    let mut piece = Piece::default();
    for &id in members {
        let mut value = values[id].clone();
        if overwrites && id == root {
            value =
                Value::new(value.spec.clone(), Kind::Operation(Operation::identity()), [value.operand(1)]);
        }
        piece.add(id, value, values, sources);
    }
    // Each result is paired with the value whose memory it fills.
    let results = match values[root].kind {
        Kind::Store(None) => vec![(root, values[root].operand(0))],
        Kind::Store(Some(_)) => Vec::new(),
        _ => members.iter().map(|&id| (id, id)).collect(),
    };
    let outputs = results.iter().filter_map(|&(_, id)| {
        match sources.entry(id).or_insert_with(|| Source::Memory(Arc::default())) {
            Source::Memory(memory) => Some(memory.clone()),
            Source::Host(_) => None,
        }
    });
    let outputs: Vec<Arc<Memory>> = outputs.collect();
    let program = Program::new(piece.values, results.iter().map(|(id, _)| piece.ids[id]).collect());
    let call = Call { program: Arc::new(program), inputs: piece.inputs, outputs, kept: Vec::new() };
    let outcome: Result<()> = match call.outputs.first().filter(|_| overwrites).map(|memory| memory.tensor())
    {
        Some(Ok(target)) => graphs.launch_over(&call, &target),
        _ => graphs.launch(&call, None),
    };
    if let Err(error) = outcome {
        fail(&call, &error);
    }
}

impl Piece {
    fn import(&mut self, id: Id, values: &[Value], sources: &HashMap<Id, Source>) -> Id {
        if let Some(&own) = self.ids.get(&id) {
            return own;
        }
        let mut value = values[id].clone();
        if let Some(source) = sources.get(&id) {
            value = Value::new(value.spec, Kind::Input(self.inputs.len(), None), []);
            self.inputs.push(source.clone());
        }
        self.add(id, value, values, sources)
    }

    fn add(&mut self, id: Id, mut value: Value, values: &[Value], sources: &HashMap<Id, Source>) -> Id {
        for operand in value.operands.iter_mut().flatten() {
            *operand = self.import(*operand, values, sources);
        }
        self.ids.insert(id, self.values.len());
        self.values.push(value);
        self.values.len() - 1
    }
}
