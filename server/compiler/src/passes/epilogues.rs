//! Moves a bias, a residual and an activation into the GEMM or the convolution that they follow.

use telegpu_graph::Scalar;
use telegpu_graph::ops::{Direction, Elementwise};

use crate::ir::dataflow::{Dataflow, Epilogue, Primitive, Tensor};
use crate::ops::is_row;

pub fn run(flow: &mut Dataflow, is_ordered: &[bool]) {
    let uses = flow.uses();
    // The product moves to its user's position, which it must not do past a write of what it may read.
    let mut latest_write = 0;
    for user in 0..flow.nodes.len() {
        let node = &flow.nodes[user];
        if !node.written_inputs().is_empty() {
            latest_write = user;
        }
        let Primitive::Map(function) = node.op else { continue };
        let is_movable = |product: Tensor| {
            let call = &flow.nodes[product];
            uses[product] == 1
                && product > latest_write
                && !(call.is_boundary || is_ordered[node.origin] || call.origin == node.origin)
                && call.is_constant == node.is_constant
                && call.spec.elements() == node.spec.elements()
        };
        let mut pairs = node.operands.iter().copied().zip(node.operands.iter().copied().rev());
        let found = pairs.find_map(|(product, other)| {
            let extended = is_movable(product).then(|| extend(flow, product, function, other))??;
            Some((product, other, extended))
        });
        let Some((product, other, mut extended)) = found else { continue };

        let mut operands = std::mem::take(&mut flow.nodes[product].operands);
        let adds_c = extended.c == Some(operands.len());
        if function == Elementwise::Add {
            operands.push(other);
        }
        extended.absorbed.push(flow.nodes[product].origin);
        let mut call = std::mem::replace(&mut flow.nodes[product].op, Primitive::Constant(Scalar::Int(0)));
        match &mut call {
            Primitive::Gemm(gemm) => {
                if adds_c {
                    flow.scalars[gemm.alpha + 1] = 1.0;
                }
                gemm.epilogue = extended;
            }
            Primitive::Convolution(_, epilogue) => **epilogue = extended,
            _ => unreachable!("only those have an epilogue to extend"),
        }
        flow.nodes[user].op = call;
        flow.nodes[user].operands = operands;
    }
}

/// Returns the product's epilogue with the function in it, if the library can apply that. `other` is the function's other
/// operand, which would become the product's last.
fn extend(flow: &Dataflow, product: Tensor, function: Elementwise, other: Tensor) -> Option<Epilogue> {
    let node = &flow.nodes[product];
    let weights = &flow.nodes[*node.operands.get(1)?].spec;
    let (epilogue, columns, has_gelu) = match &node.op {
        // The library's tanh is approximate, which only 16-bit results hide.
        Primitive::Gemm(gemm) => {
            (&gemm.epilogue, weights.shape()[if gemm.trans_b { 1 } else { 2 }], weights.dtype().is_half())
        }
        Primitive::Convolution(shape, epilogue)
            if shape.direction == Direction::Forward && !shape.is_depthwise() =>
        {
            (&**epilogue, shape.filters, false)
        }
        _ => return None,
    };
    if weights.dtype().size() == 1 || epilogue.activation.is_some() {
        return None;
    }
    let addend = &flow.nodes[other].spec;
    let position = Some(node.operands.len());
    let mut extended = epilogue.clone();
    match function {
        Elementwise::Relu => extended.activation = Some(function),
        Elementwise::GeluTanh if has_gelu => extended.activation = Some(function),
        Elementwise::Add if addend.dtype() != node.spec.dtype() => return None,
        Elementwise::Add if epilogue.bias.is_none() && is_row(addend, &node.spec, columns) => {
            extended.bias = position
        }
        Elementwise::Add if epilogue.c.is_none() && addend.elements() == node.spec.elements() => {
            extended.c = position
        }
        _ => return None,
    }
    Some(extended)
}
