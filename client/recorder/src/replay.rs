//! Runs a failed launch again, an operation at a time.
//!
//! The server passes a failure on to whatever reads its results. So a bad index, or a tensor that does not fit, then costs only
//! what depends on it, as if nothing had been fused.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures_util::FutureExt;
use telegpu_client::Tensor;
use telegpu_graph::ops::Op;
use telegpu_graph::{Error, Result};

use crate::array::Memory;
use crate::graphs::{Graphs, Guard};
use crate::operation::Operation;
use crate::program::{Call, Id, Kind, Program, Source, Value};

/// A part of a program, with the positions that the program's values have in it.
#[derive(Default)]
struct Piece {
    values: Vec<Value>,
    inputs: Vec<Source>,
    ids: HashMap<Id, Id>,
}

/// What training knows of the launches that have run again, since their state does not show a failure.
#[derive(Default)]
pub(crate) struct Failures {
    /// One of these holds an error if any piece has failed.
    pub witnesses: Vec<Result<Tensor>>,
    /// A write that fails leaves an old value, which no update may take for a new one. So it fails this guard of all updates.
    updates: Option<Guard>,
}

/// With `failures`, a write that fails leaves its tensor as it was.
pub(crate) fn in_pieces(call: Call, graphs: &mut Graphs, mut failures: Option<&mut Failures>) {
    let Call { program, inputs, outputs, update, .. } = call;
    let values = &program.values;
    let pieces = pieces(&program, update);
    let mut last_readers = HashMap::default();
    for (&root, members) in &pieces {
        last_readers
            .extend(members.iter().flat_map(|&id| values[id].operands()).map(|operand| (operand, root)));
    }
    let mut sources =
        HashMap::from_iter(program.outputs.iter().copied().zip(outputs.iter().cloned().map(Source::Memory)));
    for (id, value) in values.iter().enumerate() {
        if let Kind::Input(position, _) = value.kind {
            sources.insert(id, inputs[position].clone());
        }
    }
    // Each tensor is freed behind its last reader, since the launch may have failed for want of memory.
    drop(inputs);
    for (root, members) in pieces {
        match failures.as_deref_mut().filter(|_| spares(values, root, &members, &sources)) {
            Some(failures) => {
                let is_update = update.is_some_and(|first| values[root].operand(1) >= first);
                let proof = failures.launch(&call_of(values, &members, &sources), is_update, graphs);
                failures.witnesses.push(proof);
            }
            None => launch(values, root, &members, &mut sources, graphs),
        }
        for operand in members.iter().flat_map(|&id| values[id].operands()) {
            if last_readers[&operand] == root {
                sources.remove(&operand);
            }
        }
    }
    if let Some(failures) = failures {
        failures.witnesses.extend(outputs.iter().map(|memory| memory.tensor()));
    }
}

impl Failures {
    /// Returns the proof of the call's success.
    fn launch(&mut self, call: &Call, is_update: bool, graphs: &mut Graphs) -> Result<Tensor> {
        let updates = match &mut self.updates {
            Some(guard) => guard,
            none => none.insert(Guard::new(&graphs.client)?),
        };
        if is_update {
            graphs.launch(call, Some(updates))?;
            return Ok(updates.proof.clone());
        }
        let mut own = Guard::new(&graphs.client)?;
        graphs.launch(call, Some(&mut own))?;
        let nothing = Call::new(Program::new(Vec::new(), Vec::new()), Vec::new(), Vec::new());
        graphs.launch(&nothing, Some(&mut Guard { flag: updates.flag.clone(), proof: own.proof.clone() }))?;
        Ok(own.proof)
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
/// in place needs no further memory. All writes of the values from `update` on are one piece.
fn pieces(program: &Program, update: Option<Id>) -> BTreeMap<Id, Vec<Id>> {
    let values = &program.values;
    let is_of_update = |id: Id| {
        matches!(values[id].kind, Kind::Store(_))
            && update.is_some_and(|first| values[id].operand(1) >= first)
    };
    let last_of_update = (0..values.len()).rfind(|&id| is_of_update(id));
    let own_root = |id: Id| last_of_update.filter(|_| is_of_update(id)).unwrap_or(id);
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
            let comes_between = |&write: &Id| (id..root).contains(&own_root(write));
            matches!(values[root].kind, Kind::Store(_))
                && !conflicts.any(comes_between)
                && !is_spread_over_itself(value, &values[root], values)
        };
        let root = match &value.kind {
            Kind::Result(_) => value.operand(0),
            _ => wanted_by
                .get(&id)
                .copied()
                .filter(|root| is_elementwise(value) && may_join(root))
                .unwrap_or(own_root(id)),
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

/// In `x -= x[0]`, one piece would need a copy of all of `x`, where a piece of its own copies only the row.
fn is_spread_over_itself(value: &Value, store: &Value, values: &[Value]) -> bool {
    matches!(value.kind, Kind::View(_))
        && value.operand(0) == store.operand(0)
        && value.spec.elements() < values[store.operand(1)].spec.elements()
}

fn is_elementwise(value: &Value) -> bool {
    match &value.kind {
        Kind::Operation(operation) => {
            matches!(operation.op(), Op::Elementwise(_) | Op::Cast(_)) || operation.is_identity()
        }
        kind => matches!(kind, Kind::View(_)),
    }
}

/// A tensor that was never made has nothing to spare, and only a plain overwrite can mend it.
fn spares(values: &[Value], root: Id, members: &[Id], sources: &HashMap<Id, Source>) -> bool {
    let is_store = |id: Id| matches!(values[id].kind, Kind::Store(_));
    let has_failed = || match &sources[&values[root].operand(0)] {
        Source::Memory(memory) => {
            memory.tensor().map_or(true, |tensor| matches!(tensor.ready().now_or_never(), Some(Err(_))))
        }
        Source::Host(_) => false,
    };
    is_store(root) && (members.iter().filter(|&&id| is_store(id)).count() > 1 || !has_failed())
}

fn call_of(values: &[Value], members: &[Id], sources: &HashMap<Id, Source>) -> Call {
    let mut piece = Piece::default();
    for &id in members {
        piece.add(id, values[id].clone(), values, sources);
    }
    Call::new(Program::new(piece.values, Vec::new()), piece.inputs, Vec::new())
}

fn launch(
    values: &[Value],
    root: Id,
    members: &[Id],
    sources: &mut HashMap<Id, Source>,
    graphs: &mut Graphs,
) {
    // An output over a tensor that the piece also reads would be computed in a copy. Such a write could mend nothing anyway.
    let uses_of =
        |target| members.iter().flat_map(|&id| values[id].operands()).filter(move |&id| id == target);
    let overwrites =
        matches!(values[root].kind, Kind::Store(None)) && uses_of(values[root].operand(0)).count() == 1;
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
        Kind::Store(_) if overwrites => vec![(root, values[root].operand(0))],
        Kind::Store(_) => Vec::new(),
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
    let call = Call::new(program, piece.inputs, outputs);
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
