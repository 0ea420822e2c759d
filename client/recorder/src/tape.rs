//! Writes down operations on arrays.
//!
//! A write only gives its storage a new value. The storages that are still in use get their last values when the tape ends,
//! so that nothing else needs an order, and the planner may fuse across the writes.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
use telegpu_graph::ops::{Op, Primitive, Role, StateChange};
use telegpu_graph::{HostTensor, Known, Result, TensorSpec, refuse};

use crate::array::{Array, Memory, Operand, Storage, has_no_values};
use crate::layout::Layout;
use crate::operation::Operation;
use crate::program::{COPIED_BYTES, Call, Id, Kind, Program, Source, Value, Write};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// The operations were written one by one. Each rounds its result, so that no value depends on where the tape is cut.
    Plain,
    Function,
    /// A function whose program is launched again with other arguments.
    Frozen,
}

pub struct Tape {
    purpose: Purpose,
    owner: u64,
    pub(crate) values: Vec<Value>,
    pub(crate) inputs: Vec<Source>,
    slots: Vec<Slot>,
    /// The position of each storage's slot, by the address of its memory.
    positions: HashMap<usize, usize>,
    /// The values on the host that are small enough to decide a shape.
    known: HashMap<Id, HostTensor>,
    kept: Vec<Arc<Storage>>,
    /// The inputs that stand for a frozen function's arguments.
    pub(crate) parameters: Vec<usize>,
    results: Vec<Id>,
    /// The values before this one may have read memory that an operation has overwritten since.
    latest_state: Id,
    pub(crate) update: Option<Id>,
    writes: Vec<Write>,
}

/// What the tape knows of one storage.
struct Slot {
    storage: Weak<Storage>,
    memory: Arc<Memory>,
    /// The input that is its memory, unless the tape has made it.
    input: Option<Id>,
    value: Id,
    is_parameter: bool,
}

impl Tape {
    pub(crate) fn new(purpose: Purpose, owner: u64) -> Self {
        Self {
            purpose,
            owner,
            values: Vec::new(),
            inputs: Vec::new(),
            slots: Vec::new(),
            positions: HashMap::default(),
            known: HashMap::default(),
            kept: Vec::new(),
            parameters: Vec::new(),
            results: Vec::new(),
            latest_state: 0,
            update: None,
            writes: Vec::new(),
        }
    }

    /// Records an operation, and returns its results. A wrong type or shape is an error at once.
    pub fn apply(&mut self, operation: &Operation, operands: &[Option<Operand>]) -> Result<Vec<Array>> {
        let mut ids = Vec::with_capacity(operands.len());
        let mut known = Vec::with_capacity(operands.len());
        for (position, operand) in operands.iter().enumerate() {
            let id = operand.as_ref().map(|operand| self.read(operand)).transpose()?;
            let decides_shape = operation.op().role(position) == Role::Value;
            let value = id.filter(|_| decides_shape).and_then(|id| self.known.get(&id)).cloned();
            known.push(id.map(|id| Known { spec: self.values[id].spec.clone(), value }));
            ids.push(id);
        }
        let (spec, primitive) = operation.resolve(&known, 0)?;
        if let (Primitive::State(StateChange::Assign(region)), [Some(state), Some(value), ..]) =
            (primitive, &ids[..])
        {
            let value = self.computed(*value);
            let new = match region {
                Some(region) => {
                    let part = Layout::new(spec.reshaped(region.shape)?, region.strides, region.offset);
                    self.push(spec, Kind::Scatter(part), [*state, value])
                }
                None => value,
            };
            self.write_value(written_array(operands, 0)?, new)?;
            return Ok(vec![self.array_of(new)]);
        }
        let further = (1..operation.results()).map(|result| Ok(operation.resolve(&known, result)?.0));
        let further = further.collect::<Result<Vec<_>>>()?;
        for (id, known) in ids.iter_mut().zip(known) {
            if let Some(Known { spec, value: Some(value) }) = known {
                *id = Some(self.push(spec, Kind::Literal(value), []));
            }
        }
        for &position in operation.written_operands() {
            ids[position] = Some(self.state_of(written_array(operands, position)?)?);
        }

        let first = self.values.len();
        self.values.push(Value { spec, kind: Kind::Operation(operation.clone()), operands: ids });
        for (result, spec) in (1..).zip(further) {
            self.push(spec, Kind::Result(result), [first]);
        }
        let rounds =
            self.purpose == Purpose::Plain && !matches!(operation.op(), Op::Movement(_) | Op::Cast(_));
        let array = |id| {
            let id = if rounds { self.rounded(id)? } else { id };
            Ok(self.array_of(id))
        };
        (first..first + usize::from(operation.results())).map(array).collect()
    }

    /// Overwrites an array with values of its type, which broadcast to its shape.
    pub fn write(&mut self, target: &Array, source: &Operand) -> Result<()> {
        target.check_writable()?;
        if source.spec().dtype() != target.spec().dtype() {
            refuse!(
                TypeMismatch,
                "the tensor is {}, and the values are {}; convert them",
                target.spec(),
                source.spec()
            );
        }
        let stretched = Layout::dense(source.spec().clone()).broadcast(target.spec().shape())?;
        let is_itself = matches!(source, Operand::Array(source) if source.is_same_view(target));
        if is_itself || target.spec().elements() == 0 {
            return Ok(());
        }
        let mut value = self.read(source)?;
        if source.spec() != target.spec() {
            value = self.push(target.spec().clone(), Kind::View(stretched), [value]);
        }
        self.write_value(target, value)
    }

    /// Gives an array that has these values, and a storage of its own.
    pub fn copy(&mut self, source: &Operand) -> Result<Array> {
        let value = self.read(source)?;
        let value = self.computed(value);
        Ok(self.array_of(value))
    }

    /// Names a function's argument, for inspections. One on the host becomes an array.
    pub fn argument(&mut self, name: &str, given: &Operand) -> Result<Array> {
        let first_new = self.values.len();
        let array = match given {
            Operand::Array(array) => self.slot_of(array).map(|_| array.clone())?,
            Operand::Host(_) => self.copy(given)?,
        };
        if let Some(Value { kind: Kind::Input(_, label), .. }) = self.values.get_mut(first_new) {
            *label = Some(name.into());
        }
        Ok(array)
    }

    /// Gives an array that stands for a frozen function's next argument.
    pub fn parameter(&mut self, name: &str, spec: TensorSpec) -> Array {
        self.parameters.push(self.inputs.len());
        let input = self.input(spec, Source::Memory(Arc::default()), Some(name.into()));
        let array = self.array_of(input);
        let slot = self.slots.last_mut().expect("the array has a slot");
        slot.input = Some(input);
        slot.is_parameter = true;
        array
    }

    /// Makes the operand's present values a frozen function's next result.
    pub fn result(&mut self, operand: &Operand) -> Result<()> {
        let value = self.read(operand)?;
        let value = self.computed(value);
        self.results.push(value);
        Ok(())
    }

    /// Whether an array that this tape has made is still in use.
    pub fn has_live_arrays(&self) -> bool {
        let is_own = |slot: &&Slot| slot.input.is_none() || slot.is_parameter;
        self.slots.iter().filter(is_own).any(|slot| slot.storage.strong_count() > 0)
    }

    /// Ends the recording. The call writes every storage that has changed and is still in use.
    pub fn finish(mut self) -> Call {
        let mut outputs = std::mem::take(&mut self.results);
        let mut memories = Vec::from_iter(outputs.iter().map(|_| Arc::default()));
        let mut uses = None;
        for slot in std::mem::take(&mut self.slots) {
            match slot.input {
                _ if slot.storage.strong_count() == 0 && !slot.is_parameter => {}
                Some(input) => {
                    if slot.value != input {
                        slot.memory.set_as_uploaded(false);
                    }
                    self.store(input, slot.value, &mut uses);
                }
                None => {
                    outputs.push(slot.value);
                    memories.push(slot.memory);
                }
            }
        }
        let mut taken = HashSet::default();
        for output in &mut outputs {
            if !taken.insert(*output) {
                *output = self.identity(*output);
            }
        }
        let call = Call::new(Program::new(self.values, outputs), self.inputs, memories);
        Call { kept: self.kept, update: self.update, writes: self.writes, ..call }
    }

    /// Lists the storages that the tape has made and that are still in use, in the order of their outputs.
    pub(crate) fn made_storages(&self) -> Vec<Arc<Storage>> {
        self.slots
            .iter()
            .filter(|slot| slot.input.is_none())
            .filter_map(|slot| slot.storage.upgrade())
            .collect()
    }

    /// Whether the tape has a value for the array that its memory lacks.
    pub fn has_written(&self, array: &Array) -> bool {
        let slot = self.positions.get(&array.storage.memory.address()).map(|&slot| &self.slots[slot]);
        slot.is_some_and(|slot| slot.input != Some(slot.value))
    }

    /// Gives a new value to a storage that a frozen function has made, and that may have none yet.
    pub(crate) fn renew(&mut self, storage: Arc<Storage>, value: Id) -> Result<()> {
        let array = Array::of(storage);
        if array.awaits_function() && !self.has_written(&array) {
            self.add_slot(&array.storage, None, value);
            return Ok(());
        }
        self.write_value(&array, value)
    }

    pub(crate) fn push(
        &mut self,
        spec: TensorSpec,
        kind: Kind,
        operands: impl IntoIterator<Item = Id>,
    ) -> Id {
        self.values.push(Value::new(spec, kind, operands));
        self.values.len() - 1
    }

    pub(crate) fn input(&mut self, spec: TensorSpec, source: Source, name: Option<Arc<str>>) -> Id {
        self.inputs.push(source);
        self.push(spec, Kind::Input(self.inputs.len() - 1, name), [])
    }

    fn identity(&mut self, id: Id) -> Id {
        let copy = self.push(self.values[id].spec.clone(), Kind::Operation(Operation::identity()), [id]);
        if let Some(known) = self.known.get(&id).cloned() {
            self.known.insert(copy, known);
        }
        copy
    }

    /// An input may be overwritten later, so a storage that takes its values needs a node of its own.
    fn computed(&mut self, id: Id) -> Id {
        if self.values[id].is_given() { self.identity(id) } else { id }
    }

    fn rounded(&mut self, mut id: Id) -> Result<Id> {
        let spec = self.values[id].spec.clone();
        if spec.dtype().is_half() {
            for (cast, dtype) in Operation::rounding(spec.dtype()) {
                id = self.push(TensorSpec::new(dtype, spec.shape())?, Kind::Operation(cast), [id]);
            }
        }
        Ok(id)
    }

    pub(crate) fn array_of(&mut self, value: Id) -> Array {
        let array = Array::new(self.values[value].spec.clone(), self.owner, self.purpose != Purpose::Plain);
        self.add_slot(&array.storage, None, value);
        array
    }

    fn add_slot(&mut self, storage: &Arc<Storage>, input: Option<Id>, value: Id) -> usize {
        let memory = storage.memory.clone();
        self.positions.insert(memory.address(), self.slots.len());
        self.slots.push(Slot { storage: Arc::downgrade(storage), memory, input, value, is_parameter: false });
        self.slots.len() - 1
    }

    fn slot_of(&mut self, array: &Array) -> Result<usize> {
        let storage = &array.storage;
        if let Some(&slot) = self.positions.get(&storage.memory.address()) {
            return Ok(slot);
        }
        array.check_owner(self.owner)?;
        if array.awaits_function() {
            return Err(has_no_values());
        }
        if self.purpose != Purpose::Plain {
            self.kept.push(storage.clone());
        }
        let input = self.input(storage.spec.clone(), Source::Memory(storage.memory.clone()), None);
        Ok(self.add_slot(storage, Some(input), input))
    }

    /// Gives the present value of the array's whole storage.
    pub(crate) fn value_of(&mut self, array: &Array) -> Result<Id> {
        self.slot_of(array).map(|slot| self.slots[slot].value)
    }

    pub(crate) fn read(&mut self, operand: &Operand) -> Result<Id> {
        let array = match operand {
            Operand::Array(array) => array,
            Operand::Host(values) => return Ok(self.read_host(values)),
        };
        let whole = self.value_of(array)?;
        Ok(if array.is_whole() {
            whole
        } else {
            self.push(array.spec().clone(), Kind::View(array.layout.clone()), [whole])
        })
    }

    fn read_host(&mut self, values: &HostTensor) -> Id {
        let spec = values.spec().clone();
        let is_small = spec.elements() <= MAX_FOLDED_ELEMENTS;
        let id = if is_small && self.purpose == Purpose::Frozen {
            self.push(spec, Kind::Literal(values.clone()), [])
        } else if spec.shape().is_empty() {
            self.push(spec, Kind::Number(values.clone()), [])
        } else {
            self.input(spec, Source::Host(values.clone()), None)
        };
        if is_small {
            self.known.insert(id, values.clone());
        }
        id
    }

    /// `value` has the target's type and shape.
    pub(crate) fn write_value(&mut self, target: &Array, value: Id) -> Result<()> {
        target.check_writable()?;
        let slot = self.slot_of(target)?;
        let value = self.computed(value);
        self.slots[slot].value = if target.is_whole() {
            value
        } else {
            self.push(
                target.storage.spec.clone(),
                Kind::Scatter(target.layout.clone()),
                [self.slots[slot].value, value],
            )
        };
        if let Slot { input: Some(input), value, .. } = self.slots[slot]
            && self.purpose == Purpose::Plain
        {
            self.writes.push(Write { input, value, position: self.values.len() });
        }
        Ok(())
    }

    /// Puts an array's present values in its memory, for an operation that overwrites that, and returns the memory's input.
    fn state_of(&mut self, array: &Array) -> Result<Id> {
        let slot = self.slot_of(array)?;
        let Some(input) = self.slots[slot].input.filter(|_| array.is_whole()) else {
            refuse!(
                InvalidGraph,
                "in a graph function, this operation can overwrite only a whole tensor from outside; pass it one, and no view"
            );
        };
        let value = std::mem::replace(&mut self.slots[slot].value, input);
        self.store(input, value, &mut None);
        self.latest_state = self.values.len();
        Ok(input)
    }

    /// Writes a value over an input. If the input is large, and only parts of it have changed, it writes only those.
    fn store(&mut self, input: Id, value: Id, uses: &mut Option<Vec<usize>>) {
        let spec = self.values[input].spec.clone();
        let mut parts = Vec::new();
        let mut rest = value;
        while spec.bytes() > COPIED_BYTES
            && let Kind::Scatter(part) = &self.values[rest].kind
        {
            // A version that something else reads must be computed whole anyway.
            let is_read = rest != value && uses.get_or_insert_with(|| count_uses(&self.values))[rest] > 1;
            if is_read || rest < self.latest_state {
                break;
            }
            parts.push((Some(part.clone()), self.values[rest].operand(1)));
            rest = self.values[rest].operand(0);
        }
        if rest != input {
            parts = vec![(None, value)];
        }
        for (part, value) in parts.into_iter().rev() {
            self.push(spec.clone(), Kind::Store(part), [input, value]);
        }
    }
}

fn count_uses(values: &[Value]) -> Vec<usize> {
    let mut uses = vec![0; values.len()];
    values.iter().flat_map(Value::operands).for_each(|operand| uses[operand] += 1);
    uses
}

fn written_array(operands: &[Option<Operand>], position: usize) -> Result<&Array> {
    match &operands[position] {
        Some(Operand::Array(array)) => Ok(array),
        _ => {
            refuse!(InvalidRequest, "operand {position} is state, which is updated in place; upload it first")
        }
    }
}
