//! Finds keys and values whose heads a model has repeated, so that attention can read each head once instead.

use telegpu_graph::{DType, Result};

use crate::ir::dataflow::{Primitive, Tensor};
use crate::ops::builder::Builder;

/// This bounds the search, so that planning stays linear.
const LONGEST_CHAIN: usize = 8;

/// A tensor of batch × heads × positions × width, in which each `group` of neighbouring heads is the same.
pub struct RepeatedHeads {
    pub group: u64,
    /// The view of batch × groups × group × positions × width that repeats them.
    expanded: Tensor,
    /// The types that the view is then converted to, with the last one first.
    conversions: Vec<DType>,
}

impl RepeatedHeads {
    pub fn find(builder: &Builder, operand: Tensor) -> Option<Self> {
        let &[batch, heads, positions, width] = builder.spec(operand).shape() else { return None };
        let mut conversions = Vec::new();
        let mut tensor = operand;
        for _ in 0..LONGEST_CHAIN {
            let node = &builder.flow.nodes[tensor];
            match &node.op {
                _ if node.is_boundary => return None,
                Primitive::Reshape => {}
                Primitive::Convert => conversions.push(node.spec.dtype()),
                Primitive::View(position) => {
                    let &[_, _, group, _, _] = node.spec.shape() else { return None };
                    let is_repeated = position.strides[2] == 0
                        && node.spec.shape() == [batch, heads / group, group, positions, width];
                    return is_repeated.then_some(Self { group, expanded: tensor, conversions });
                }
                _ => return None,
            }
            tensor = node.operands[0];
        }
        None
    }

    /// Returns the operand with one head of each group.
    pub fn once(&self, builder: &mut Builder) -> Result<Tensor> {
        let mut shape = builder.shape(self.expanded);
        shape.remove(2);
        let firsts = builder.slice(self.expanded, 2, 0..1)?;
        let mut tensor = builder.reshape(firsts, &shape)?;
        for &dtype in self.conversions.iter().rev() {
            let is_rounding = builder.dtype(tensor) == dtype;
            tensor = if is_rounding { builder.rounded(tensor) } else { builder.convert(tensor, dtype)? };
        }
        Ok(tensor)
    }
}
