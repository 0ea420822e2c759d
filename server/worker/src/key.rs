//! What identifies a plan.

use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::LazyLock;

use foldhash::fast::RandomState;
use telegpu_graph::Known;
use telegpu_ipc::messages::{GraphId, ProgramId, Structure};
use telegpu_shm::Payer;

static KEY_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// The key of a cached plan, which holds all that decides its steps. Addresses and the values of scalars are
/// not part of it.
#[derive(PartialEq, Eq)]
pub struct Key {
    /// The hash is computed once, so that finding a plan takes no longer for a launch with many inputs.
    hash: u64,
    /// A plan's memory counts against one user's quota, so users share none.
    pub payer: Payer,
    structure: Structure,
    pub inputs: Vec<Known>,
    pub aliased: Vec<bool>,
}

impl Key {
    pub fn new(payer: Payer, program: ProgramId, inputs: Vec<Known>, aliased: Vec<bool>) -> Rc<Self> {
        let structure = Structure::of(program);
        let hash = KEY_HASHER.hash_one((payer, structure, &inputs, &aliased));
        Rc::new(Self { hash, payer, structure, inputs, aliased })
    }

    pub fn is_of(&self, graph: GraphId) -> bool {
        self.structure == Structure::Graph(graph)
    }

    pub fn host_bytes(&self) -> u64 {
        let shapes = self.inputs.iter().map(|input| size_of_val(input.spec.shape()));
        let values = self.inputs.iter().flat_map(|input| &input.value).map(|value| value.bytes().len());
        (size_of_val(&self.inputs[..]) + self.aliased.len() + shapes.chain(values).sum::<usize>()) as u64
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
