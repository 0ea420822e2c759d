//! A finished recording: values in the order in which they were made, and what each is made of.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::quality::FixedState;
use telegpu_graph::{Error, HostTensor, Reason, Result, TensorSpec};

use crate::array::{Memory, Operand, Storage};
use crate::layout::Layout;
use crate::operation::Operation;

/// Up to this size, copying a storage to change a part of it takes less time than planning a write at a new position.
pub(crate) const COPIED_BYTES: u64 = 32 << 20;

/// The position of a value in its program.
pub(crate) type Id = usize;

#[derive(Clone)]
pub(crate) struct Value {
    pub spec: TensorSpec,
    pub kind: Kind,
    pub operands: Vec<Option<Id>>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    /// The call's input at this position, perhaps with a name. A reader sees the writes that stand before it.
    Input(usize, Option<Arc<str>>),
    /// One number, which may be another in the next launch of the same graph.
    Number(HostTensor),
    /// Values that are a part of the graph.
    Literal(HostTensor),
    Operation(Operation),
    /// A further result of the operand's operation.
    Result(u8),
    View(Layout),
    /// The first operand, with the second in place of these elements.
    Scatter(Layout),
    /// Overwrites the first operand, which is an input, or these elements of it, with the second.
    Store(Option<Layout>),
}

pub(crate) struct Program {
    pub values: Vec<Value>,
    pub outputs: Vec<Id>,
    pub signature: Signature,
    /// The positions of the inputs that it overwrites.
    pub written: Vec<usize>,
    /// Whether an operation does what a failed launch could not take back.
    pub has_own_effects: bool,
}

/// It is equal for programs that differ only in their numbers, and in offsets that may move.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Signature {
    hash: u64,
    words: Arc<Vec<u64>>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Memory(Arc<Memory>),
    Host(HostTensor),
}

/// A program with the memory that it reads and fills.
#[derive(Clone)]
pub struct Call {
    pub(crate) program: Arc<Program>,
    pub(crate) inputs: Vec<Source>,
    pub(crate) outputs: Vec<Arc<Memory>>,
    /// The storages that a function reads. They must count as in use until the operations that make them have been sent.
    pub(crate) kept: Vec<Arc<Storage>>,
    /// The values from this one on are an update, which is stored whole or not at all.
    pub(crate) update: Option<Id>,
    /// Every write to an input, in order, of which the program stores only the last.
    pub(crate) writes: Vec<Write>,
}

/// Gives an input's storage a new value. It was made when the tape had reached `position`.
#[derive(Clone)]
pub(crate) struct Write {
    pub input: Id,
    pub value: Id,
    pub position: Id,
}

impl Value {
    pub fn new(spec: TensorSpec, kind: Kind, operands: impl IntoIterator<Item = Id>) -> Self {
        Self { spec, kind, operands: operands.into_iter().map(Some).collect() }
    }

    pub fn operands(&self) -> impl Iterator<Item = Id> {
        self.operands.iter().flatten().copied()
    }

    pub fn operand(&self, position: usize) -> Id {
        self.operands[position].expect("only an operation's optional operands are left out")
    }

    pub fn written(&self) -> impl Iterator<Item = Id> {
        let positions = match &self.kind {
            Kind::Store(_) => &[0],
            Kind::Operation(operation) => operation.written_operands(),
            _ => &[],
        };
        positions.iter().filter_map(|&position| self.operands[position])
    }

    /// Whether it comes with the launch or with the graph, and is not computed.
    pub fn is_given(&self) -> bool {
        matches!(self.kind, Kind::Input(..) | Kind::Number(_) | Kind::Literal(_))
    }

    /// Returns its offset, if a graph can take that as an input.
    pub fn movable_offset(&self) -> Option<u64> {
        match &self.kind {
            Kind::View(layout) => Some(layout.offset),
            Kind::Scatter(layout) if self.spec.bytes() <= COPIED_BYTES => Some(layout.offset),
            _ => None,
        }
    }

    /// Appends all that decides the value's node in a graph, but for its operands.
    pub fn describe(&self, words: &mut Vec<u64>) {
        let describe_spec = |spec: &TensorSpec, words: &mut Vec<u64>| {
            words.extend([spec.dtype() as u64, spec.shape().len() as u64]);
            words.extend(spec.shape());
        };
        describe_spec(&self.spec, words);
        let (tag, layout) = match &self.kind {
            Kind::Input(_, name) => return words.extend([0, FixedState::default().hash_one(name)]),
            Kind::Number(_) => return words.push(1),
            Kind::Literal(values) => {
                return words
                    .extend([2].into_iter().chain(values.bytes().iter().map(|&byte| u64::from(byte))));
            }
            Kind::Operation(operation) => return words.extend([3].into_iter().chain(operation.digest())),
            Kind::Result(number) => return words.extend([4, u64::from(*number)]),
            Kind::Store(None) => return words.push(5),
            Kind::Store(Some(layout)) => (6, layout),
            Kind::View(layout) => (7, layout),
            Kind::Scatter(layout) => (8, layout),
        };
        words.extend([tag, if self.movable_offset().is_some() { 0 } else { layout.offset }]);
        describe_spec(&layout.spec, words);
        words.extend(layout.strides.iter().map(|&stride| stride as u64));
    }
}

impl Program {
    pub fn new(values: Vec<Value>, outputs: Vec<Id>) -> Self {
        let mut words = vec![values.len() as u64];
        let mut written = Vec::new();
        let mut has_own_effects = false;
        for value in &values {
            value.describe(&mut words);
            words.push(value.operands.len() as u64);
            words.extend(value.operands.iter().map(|operand| operand.map_or(u64::MAX, |id| id as u64)));
            for target in value.written() {
                if let Kind::Input(position, _) = values[target].kind {
                    written.push(position);
                }
            }
            has_own_effects |=
                matches!(&value.kind, Kind::Operation(operation) if operation.needs_own_launch());
        }
        words.extend(outputs.iter().map(|&output| output as u64));
        written.sort_unstable();
        written.dedup();
        let signature = Signature { hash: FixedState::default().hash_one(&words), words: Arc::new(words) };
        Self { values, outputs, signature, written, has_own_effects }
    }

    /// Says for each value whether an output or a write depends on it. An operation's results live and die together.
    pub fn live_values(&self) -> Vec<bool> {
        let mut is_live = vec![false; self.values.len()];
        self.outputs.iter().for_each(|&output| is_live[output] = true);
        for (id, value) in self.values.iter().enumerate().rev() {
            is_live[id] |= value.written().next().is_some();
            if is_live[id] {
                value.operands().for_each(|operand| is_live[operand] = true);
            }
        }
        for (id, value) in self.values.iter().enumerate() {
            if let Kind::Result(_) = value.kind {
                is_live[id] = is_live[value.operand(0)];
            }
        }
        is_live
    }
}

impl Hash for Signature {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.hash.hash(hasher);
    }
}

impl Source {
    /// An array must be whole.
    pub fn of(operand: &Operand) -> Self {
        match operand {
            Operand::Array(array) => Source::Memory(array.storage.memory.clone()),
            Operand::Host(values) => Source::Host(values.clone()),
        }
    }

    pub fn operand(&self) -> Result<telegpu_client::Operand> {
        match self {
            Source::Memory(memory) => memory.tensor().map(Into::into),
            Source::Host(values) => Ok(values.into()),
        }
    }
}

impl Call {
    pub(crate) fn new(program: Program, inputs: Vec<Source>, outputs: Vec<Arc<Memory>>) -> Self {
        Self {
            program: Arc::new(program),
            inputs,
            outputs,
            kept: Vec::new(),
            update: None,
            writes: Vec::new(),
        }
    }

    /// Whether it neither gives nor changes anything that is still in use.
    pub fn is_empty(&self) -> bool {
        self.outputs.is_empty() && self.program.written.is_empty()
    }
}

pub(crate) fn does_nothing() -> Error {
    Reason::InvalidGraph.error("the function returns no tensor and changes none; return its result")
}
