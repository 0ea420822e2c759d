//! Moves a bias, a residual and an activation into the GEMM that they follow.

use telegpu_graph::ValueId;
use telegpu_graph::ops::{Elementwise, Form};

use super::Draft;

/// A GEMM with what it has taken in. It belongs to the last of its `nodes`.
#[derive(Clone)]
pub(super) struct Product {
    /// The GEMM first.
    pub nodes: Vec<ValueId>,
    pub bias: Option<ValueId>,
    pub residual: Option<ValueId>,
    pub activation: Option<Elementwise>,
}

pub(super) fn run(draft: &mut Draft) {
    for (value, _) in draft.graph.results() {
        let (true, Form::Map(function)) = (draft.values[value].is_live, &draft.concrete.forms[value]) else {
            continue;
        };
        let operands = draft.operands(value);
        let extended = operands.iter().enumerate().find_map(|(position, &operand)| {
            let other = operands[operands.len() - 1 - position];
            Some((operand, extend(draft, product_of(draft, value, operand)?, *function, other)?))
        });
        if let Some((absorbed, mut product)) = extended {
            product.nodes.push(value);
            draft.values[absorbed].is_absorbed = true;
            draft.values[value].product = Some(product.into());
        }
    }
}

fn product_of(draft: &Draft, user: ValueId, value: ValueId) -> Option<Product> {
    if !draft.may_absorb(user, value) {
        return None;
    }
    let Form::Gemm(gemm) = &draft.concrete.forms[value] else {
        return draft.values[value].product.as_deref().cloned();
    };
    let b = draft.concrete.spec(draft.operands(value)[1]);
    // The library must run, on floats, and the result's last axis must be B's.
    let has_epilogue =
        gemm.factor() != 0.0 && b.elements() > 0 && b.dtype().size() > 1 && b.shape().len() > 1;
    has_epilogue.then(|| Product { nodes: vec![value], bias: None, residual: None, activation: None })
}

fn extend(draft: &Draft, product: Product, function: Elementwise, other: ValueId) -> Option<Product> {
    let (result, addend) = (draft.concrete.spec(product.nodes[0]), draft.concrete.spec(other));
    let has_own_c = draft.operands(product.nodes[0]).len() == 3;
    match function {
        _ if product.activation.is_some() => None,
        Elementwise::Relu => Some(Product { activation: Some(function), ..product }),
        // The library's tanh is approximate, which only 16-bit results hide.
        Elementwise::GeluTanh if result.dtype().size() == 2 => {
            Some(Product { activation: Some(function), ..product })
        }
        Elementwise::Add if has_own_c => None,
        Elementwise::Add if product.bias.is_none() && is_row_of(addend.shape(), result.shape()) => {
            Some(Product { bias: Some(other), ..product })
        }
        Elementwise::Add if product.residual.is_none() && addend.elements() == result.elements() => {
            Some(Product { residual: Some(other), ..product })
        }
        _ => None,
    }
}

pub(super) fn is_row_of(shape: &[u64], matrix: &[u64]) -> bool {
    shape
        .split_last()
        .is_some_and(|(last, others)| Some(last) == matrix.last() && others.iter().all(|&extent| extent == 1))
}
