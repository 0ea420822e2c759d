//! What lowering has decided so far about each tensor's memory, and the steps that it has made.

use telegpu_graph::{DType, ValueId};

use crate::ir::dataflow::{Dataflow, Primitive, Tensor};
use crate::ir::{Affine, Place, Step};

/// A step on its way to becoming a task.
pub struct Draft {
    pub step: Step,
    /// The graph's nodes whose work it does.
    pub origins: Vec<ValueId>,
    /// The graph's node that it belongs to, if it may not be fused with another node's work.
    pub isolated_to: Option<ValueId>,
    /// Whether its result must reach memory, whoever reads it.
    pub is_boundary: bool,
    pub phase: Phase,
}

/// The steps of one phase all stand before those of the next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    Setup,
    Body,
    /// These steps copy into the outputs that are also inputs. Nothing says which inputs, so they wait for all others.
    Overwrite,
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub place: Place,
    pub dtype: DType,
}

pub struct Lowering<'a> {
    pub flow: &'a Dataflow,
    pub is_stored: Vec<bool>,
    /// The memory of each stored tensor that some step reads.
    pub memory: Vec<Option<Memory>>,
    /// Whether some step already names the tensor's node among its origins.
    pub is_credited: Vec<bool>,
    pub scratch_bytes: Vec<u64>,
}

impl Lowering<'_> {
    /// Stores the tensor in its own type, unless it has memory already.
    pub fn store(&mut self, tensor: Tensor) -> Memory {
        self.store_as(tensor, self.flow.nodes[tensor].spec.dtype())
    }

    /// Stores a tensor that other loops may have computed for themselves. They keep a 16-bit value in f32, and so must
    /// its buffer, or two readers would see different numbers.
    pub fn store_unrounded(&mut self, tensor: Tensor) {
        let dtype = self.flow.nodes[tensor].spec.dtype();
        let needs_more_digits = dtype.is_half() && !self.is_only_moved(tensor);
        self.store_as(tensor, if needs_more_digits { DType::F32 } else { dtype });
    }

    /// Whether each element comes from memory as it is.
    pub fn is_only_moved(&self, tensor: Tensor) -> bool {
        let base = self.chain_of_views(tensor).last().copied().unwrap_or(tensor);
        let node = &self.flow.nodes[base];
        match node.op {
            _ if self.is_stored[base] => true,
            Primitive::Constant(_) | Primitive::Window(_) | Primitive::Gather { .. } => true,
            Primitive::Concat { .. } => node.operands.iter().all(|&part| self.is_only_moved(part)),
            _ => false,
        }
    }

    fn store_as(&mut self, tensor: Tensor, dtype: DType) -> Memory {
        self.is_stored[tensor] = true;
        let node = &self.flow.nodes[tensor];
        *self.memory[tensor].get_or_insert_with(|| {
            if let Primitive::Input = node.op {
                return Memory { place: Place::Input(tensor), dtype };
            }
            self.scratch_bytes.push(node.spec.elements().saturating_mul(dtype.size() as u64));
            Memory { place: Place::Scratch(self.scratch_bytes.len() - 1), dtype }
        })
    }

    /// Lists the tensor, the tensor that it is a view of, and so on, up to one that is stored or is no view.
    fn chain_of_views(&self, tensor: Tensor) -> Vec<Tensor> {
        let viewed = |&tensor: &Tensor| {
            let node = &self.flow.nodes[tensor];
            (node.is_view() && !self.is_stored[tensor]).then(|| node.operands[0])
        };
        std::iter::successors(Some(tensor), viewed).collect()
    }

    /// Looks past the reshapes that are not stored.
    pub fn dense_base(&self, tensor: Tensor) -> Tensor {
        let is_reshape = |tensor: &Tensor| matches!(self.flow.nodes[*tensor].op, Primitive::Reshape);
        let chain = self.chain_of_views(tensor);
        chain.iter().copied().find(|tensor| !is_reshape(tensor)).unwrap_or(chain[chain.len() - 1])
    }

    /// Returns a place that holds the tensor's elements in their order, and in its own type.
    pub fn dense(&mut self, tensor: Tensor) -> Place {
        self.store(self.dense_base(tensor)).place
    }

    /// Returns where the tensor's elements lie if no copy is made, as a stored tensor and the positions in that.
    pub fn in_place(&self, tensor: Tensor) -> Option<(Tensor, Affine)> {
        let shape = self.flow.nodes[tensor].spec.shape();
        let bounds = Vec::from_iter(shape.iter().map(|&extent| 0..extent));
        let chain = self.chain_of_views(tensor);
        let (&base, views) = chain.split_last()?;
        let mut position = Affine::dense(shape);
        for node in views.iter().map(|&view| &self.flow.nodes[view]) {
            if let Primitive::View(view) = &node.op {
                position = position.through(&bounds, node.spec.shape(), view).ok()?;
            }
        }
        Some((base, position))
    }
}
