//! Moves a bias, a residual and an activation into the GEMM that they follow.

use telegpu_graph::Scalar;
use telegpu_graph::ops::Elementwise;

use crate::ir::dataflow::{Dataflow, Gemm, Primitive, Tensor};
use crate::ops::is_row;

pub fn run(flow: &mut Dataflow, is_ordered: &[bool]) {
    let uses = flow.uses();
    // The GEMM moves to its user's position, which it must not do past a write of what it may read.
    let mut latest_write = 0;
    for user in 0..flow.nodes.len() {
        let node = &flow.nodes[user];
        if !node.written_inputs().is_empty() {
            latest_write = user;
        }
        let Primitive::Map(function) = node.op else { continue };
        let is_movable = |product: Tensor| {
            let gemm = &flow.nodes[product];
            uses[product] == 1
                && product > latest_write
                && !(gemm.is_boundary || is_ordered[node.origin] || gemm.origin == node.origin)
                && gemm.is_constant == node.is_constant
                && gemm.spec.elements() == node.spec.elements()
        };
        let mut pairs = node.operands.iter().copied().zip(node.operands.iter().copied().rev());
        let found = pairs.find_map(|(product, other)| {
            let extended = is_movable(product).then(|| extend(flow, product, function, other))??;
            Some((product, other, extended))
        });
        let Some((product, other, mut gemm)) = found else { continue };

        let mut operands = std::mem::take(&mut flow.nodes[product].operands);
        if function == Elementwise::Add {
            operands.push(other);
        }
        if gemm.c.is_some_and(|c| c == operands.len() - 1) && function == Elementwise::Add {
            flow.scalars[gemm.alpha + 1] = 1.0;
        }
        gemm.absorbed.push(flow.nodes[product].origin);
        flow.nodes[product].op = Primitive::Constant(Scalar::Int(0));
        flow.nodes[user].op = Primitive::Gemm(Box::new(gemm));
        flow.nodes[user].operands = operands;
    }
}

/// Returns the GEMM with the function in its epilogue, if the library can apply that. `other` is the function's other
/// operand, which would become the GEMM's last.
fn extend(flow: &Dataflow, product: Tensor, function: Elementwise, other: Tensor) -> Option<Gemm> {
    let node = &flow.nodes[product];
    let Primitive::Gemm(gemm) = &node.op else { return None };
    let b = &flow.nodes[node.operands[1]].spec;
    if b.dtype().size() == 1 || gemm.activation.is_some() {
        return None;
    }
    let n = b.shape()[if gemm.trans_b { 1 } else { 2 }];
    let addend = &flow.nodes[other].spec;
    let position = Some(node.operands.len());
    let mut extended = (**gemm).clone();
    match function {
        Elementwise::Relu => extended.activation = Some(function),
        // The library's tanh is approximate, which only 16-bit results hide.
        Elementwise::GeluTanh if b.dtype().size() == 2 => extended.activation = Some(function),
        Elementwise::Add if addend.dtype() != node.spec.dtype() => return None,
        Elementwise::Add if gemm.bias.is_none() && is_row(addend, &node.spec, n) => extended.bias = position,
        Elementwise::Add if gemm.c.is_none() && addend.elements() == node.spec.elements() => {
            extended.c = position
        }
        _ => return None,
    }
    Some(extended)
}
