//! The operations: their names, attributes and shape rules.

mod attributes;
mod elementwise;
mod gemm;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use elementwise::Elementwise;
pub use gemm::{Gemm, GemmShape};

use crate::{DType, NodeDef, Quoted, Result, TensorSpec, refuse};
use attributes::Attributes;

/// An operation means what the ONNX operator of its name means, with NumPy's broadcasting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    Gemm(Gemm),
    Elementwise(Elementwise),
}

/// What one run of some operations asks of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Effort {
    pub flops: f64,
    pub bytes_moved: f64,
    /// Matrix products, each of which has a cost however small it is.
    pub products: f64,
}

type Parse = fn(&mut Attributes) -> Result<Op>;

/// Every operation: its name, how many inputs it takes, and how its attributes are read.
const CATALOGUE: &[(&str, RangeInclusive<usize>, Parse)] = &[
    ("Gemm", 2..=3, |attributes| Gemm::parse(attributes).map(Op::Gemm)),
    ("Add", 2..=2, |_| Ok(Op::Elementwise(Elementwise::Add))),
    ("Mul", 2..=2, |_| Ok(Op::Elementwise(Elementwise::Mul))),
    ("Relu", 1..=1, |_| Ok(Op::Elementwise(Elementwise::Relu))),
];

impl Op {
    pub(crate) fn parse(node: &NodeDef) -> Result<Self> {
        let Some((name, arity, parse)) =
            CATALOGUE.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&node.op))
        else {
            let known: Vec<_> = CATALOGUE.iter().map(|(name, ..)| *name).collect();
            refuse!(
                InvalidGraph,
                "{} is not an operation; use one of {}",
                Quoted(&node.op),
                known.join(", ")
            );
        };
        if !arity.contains(&node.inputs.len()) {
            let wanted = match (arity.start(), arity.end()) {
                (1, 1) => "1 input".to_owned(),
                (least, most) if least == most => format!("{least} inputs"),
                (least, most) => format!("{least} to {most} inputs"),
            };
            refuse!(InvalidGraph, "{name} takes {wanted}, not {}", node.inputs.len());
        }
        let mut attributes = Attributes::new(&node.attributes);
        let op = parse(&mut attributes)?;
        attributes.refuse_unread(name)?;
        Ok(op)
    }

    pub(crate) fn result_dtype(&self, inputs: &[DType]) -> Result<DType> {
        match self {
            Op::Gemm(gemm) => gemm.result_dtype(inputs),
            Op::Elementwise(_) => common_dtype(inputs),
        }
    }

    pub(crate) fn result(&self, inputs: &[&TensorSpec]) -> Result<TensorSpec> {
        match self {
            Op::Gemm(gemm) => Ok(gemm.shape(inputs)?.result),
            Op::Elementwise(_) => elementwise::result(inputs),
        }
    }

    /// The effort for inputs that have passed the shape rule.
    pub fn effort(&self, inputs: &[&TensorSpec], result: &TensorSpec) -> Effort {
        let per_element = match self {
            Op::Gemm(gemm) => 2 * gemm.inner_extent(inputs[0].shape()),
            Op::Elementwise(_) => 1,
        };
        let (products, expanded_bytes) = match self {
            Op::Gemm(gemm) => gemm.batch_effort(inputs),
            Op::Elementwise(_) => (0.0, 0.0),
        };
        Effort {
            products,
            flops: result.elements() as f64 * per_element as f64,
            bytes_moved: inputs.iter().chain([&result]).map(|spec| spec.bytes() as f64).sum::<f64>()
                + 2.0 * expanded_bytes,
        }
    }
}

fn common_dtype(inputs: &[DType]) -> Result<DType> {
    match inputs.iter().find(|&&dtype| dtype != inputs[0]) {
        Some(other) => {
            refuse!(TypeMismatch, "the operands are {} and {other}; convert them to one type", inputs[0])
        }
        None => Ok(inputs[0]),
    }
}
