//! A launch that the front has defined, with what can be worked out once for all of its runs.

use std::cell::OnceCell;
use std::rc::Rc;

use foldhash::HashSet;
use telegpu_compiler::Backend;
use telegpu_graph::{Known, Result};
use telegpu_ipc::messages::{LaunchDef, ProgramId, TensorId};

use crate::key::Key;
use crate::tensors::Tensors;

/// Up to this many outputs, searching the inputs is quicker than hashing them.
const FEW_OUTPUTS: usize = 8;

pub struct Prepared {
    pub definition: LaunchDef,
    /// The tensors that a run writes, which are its outputs and the inputs that it overwrites.
    pub writes: Vec<TensorId>,
    /// Those of them that hold the error if a run fails.
    pub at_stake: Vec<TensorId>,
    /// A GEMM's alpha and beta, which are arguments of its plan. This is `None` for a graph, whose plan has
    /// its own scalars.
    pub scalars: Option<Rc<[f64]>>,
    key: OnceCell<Rc<Key>>,
}

impl Prepared {
    pub fn new(definition: LaunchDef) -> Self {
        let scalars = match definition.program {
            ProgramId::Gemm(gemm) => Some(Rc::from([gemm.factor(), gemm.beta])),
            ProgramId::Graph(_) => None,
        };
        let writes = [&definition.outputs[..], &definition.overwritten].concat();
        let at_stake = definition
            .flag
            .map_or_else(|| writes.clone(), |flag| [&definition.outputs[..], &[flag]].concat());
        Self { definition, writes, at_stake, scalars, key: OnceCell::new() }
    }

    /// Returns the key of the launch's plan. It is computed once, since a tensor never changes its type or shape.
    pub fn key<B: Backend>(&self, tensors: &Tensors<B>) -> Result<&Rc<Key>> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let LaunchDef { program, inputs, shape_values, plan_owner, .. } = &self.definition;
        let known = |&id| Ok(Known::from(tensors.get(id)?.spec.clone()));
        let mut inputs: Vec<_> = inputs.iter().map(known).collect::<Result<_>>()?;
        for (input, value) in shape_values {
            inputs[*input].value = Some(value.clone());
        }
        Ok(self.key.get_or_init(|| Key::new(*plan_owner, *program, inputs, self.aliased_outputs())))
    }

    /// Returns whether this launch writes a tensor that the other launch reads or writes.
    pub fn writes_to(&self, other: &Self) -> bool {
        let LaunchDef { inputs, outputs, .. } = &other.definition;
        self.writes.iter().any(|tensor| inputs.contains(tensor) || outputs.contains(tensor))
    }

    pub fn reads_what_it_writes(&self) -> bool {
        !self.definition.overwritten.is_empty()
            || self.key.get().is_none_or(|key| key.aliased.contains(&true))
    }

    /// Returns, for each output, whether it is also an input.
    fn aliased_outputs(&self) -> Vec<bool> {
        let LaunchDef { inputs, outputs, .. } = &self.definition;
        if outputs.len() <= FEW_OUTPUTS {
            return outputs.iter().map(|output| inputs.contains(output)).collect();
        }
        let inputs = HashSet::from_iter(inputs);
        outputs.iter().map(|output| inputs.contains(output)).collect()
    }
}
