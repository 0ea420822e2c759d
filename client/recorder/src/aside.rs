//! Takes a little work off a tape, so that its result can be read without waiting for the rest.
//!
//! Libraries check their inputs at the start of each step, as by `mask.all()`. If such a read waited for the step before, the
//! device would then stand idle while the next one is recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use foldhash::fast::RandomState;
use lru::LruCache;
use telegpu_graph::HostTensor;

use crate::array::{Array, Operand};
use crate::program::{Call, Id, Kind, Signature, Source, Value};
use crate::tape::{Purpose, Tape};

/// The work stays on its tape too, so it must be too little to matter if it runs twice.
const MOST_VALUES: usize = 128;
const MOST_BYTES: u64 = 16 << 20;
const CACHED_CONSTANTS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const LARGEST_CACHED_BYTES: u64 = 64;

/// A launch that gives an array's present values, and that depends on no other launch.
pub struct Aside {
    pub(crate) call: Call,
    pub(crate) result: Array,
}

/// The results of work that has no inputs, so that a check of constants at each step costs no round trip.
pub(crate) struct Constants(LruCache<(Signature, Vec<HostTensor>), HostTensor, RandomState>);

impl Default for Constants {
    fn default() -> Self {
        Self(LruCache::with_hasher(CACHED_CONSTANTS, RandomState::default()))
    }
}

impl Constants {
    pub fn get(&mut self, call: &Call) -> Option<HostTensor> {
        self.0.get(&Self::key(call)?).cloned()
    }

    pub fn put(&mut self, call: &Call, values: &HostTensor) {
        if let Some(key) = Self::key(call).filter(|_| values.spec().bytes() <= LARGEST_CACHED_BYTES) {
            self.0.put(key, values.clone());
        }
    }

    /// A signature leaves out the numbers and the offsets that may change.
    fn key(call: &Call) -> Option<(Signature, Vec<HostTensor>)> {
        let values = &call.program.values;
        let numbers = values.iter().filter_map(|value| match &value.kind {
            Kind::Number(number) => Some(number.clone()),
            _ => None,
        });
        let offsets = Vec::from_iter(values.iter().filter_map(Value::movable_offset));
        let offsets = HostTensor::new([offsets.len()], offsets).ok()?;
        call.inputs.is_empty().then(|| (call.program.signature.clone(), numbers.chain([offsets]).collect()))
    }
}

impl Tape {
    /// Gives `None` if the values take much work, or depend on a tensor from outside. With `takes_uploads`, they may
    /// depend on one that no launch has written.
    pub fn aside(&mut self, array: &Array, takes_uploads: bool) -> Option<Aside> {
        let root = self.value_of(array).ok()?;
        let mut side = Tape::new(Purpose::Plain, array.storage.owner);
        let mut ids = BTreeMap::new();
        for id in self.needed_for(root, takes_uploads)? {
            let mut value = self.values[id].clone();
            value.operands.iter_mut().flatten().for_each(|operand| *operand = ids[operand]);
            ids.insert(id, side.values.len());
            match value.kind {
                Kind::Input(position, _) => _ = side.input(value.spec, self.inputs[position].clone(), None),
                _ => side.values.push(value),
            }
        }
        let view = side.array_of(ids[&root]).view(array.layout.clone());
        let result = side.copy(&Operand::Array(view)).ok()?;
        Some(Aside { call: side.finish(), result })
    }

    fn needed_for(&self, root: Id, takes_uploads: bool) -> Option<BTreeSet<Id>> {
        let mut needed = BTreeSet::new();
        let mut pending = vec![root];
        let mut bytes: u64 = 0;
        while let Some(id) = pending.pop() {
            let value = &self.values[id];
            if !needed.insert(id) {
                continue;
            }
            bytes = bytes.saturating_add(value.spec.bytes());
            let is_free = match &value.kind {
                &Kind::Input(position, _) => takes_uploads && self.inputs[position].is_from_host(),
                _ => value.written().next().is_none(),
            };
            if !is_free || needed.len() > MOST_VALUES || bytes > MOST_BYTES {
                return None;
            }
            pending.extend(value.operands());
            // An operation's results stand together.
            if let Kind::Operation(operation) = &value.kind {
                pending.extend(id + 1..id + usize::from(operation.results()));
            }
        }
        Some(needed)
    }
}

impl Source {
    fn is_from_host(&self) -> bool {
        match self {
            Source::Memory(memory) => memory.is_as_uploaded(),
            Source::Host(_) => true,
        }
    }
}
