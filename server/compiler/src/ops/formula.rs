//! Elementwise arithmetic, written with operators.
//!
//! Operands are converted to the widest of their types. A plain number takes the type of the tensors beside it, but is
//! never rounded to 16 bits.

use std::ops;

use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Domain, Error, Result, Scalar, TensorSpec};

use super::builder::Builder;
use crate::ir::dataflow::Tensor;

pub enum Formula {
    Tensor(Tensor),
    Number(Scalar),
    Apply(Elementwise, Vec<Formula>),
    Convert(DType, Box<Formula>),
}

pub fn of(tensor: Tensor) -> Formula {
    Formula::Tensor(tensor)
}

impl From<Tensor> for Formula {
    fn from(tensor: Tensor) -> Self {
        Formula::Tensor(tensor)
    }
}

impl From<f64> for Formula {
    fn from(number: f64) -> Self {
        Formula::Number(Scalar::Float(number))
    }
}

impl From<i64> for Formula {
    fn from(number: i64) -> Self {
        Formula::Number(Scalar::Int(number))
    }
}

impl From<u64> for Formula {
    fn from(number: u64) -> Self {
        Formula::Number(Scalar::Unsigned(number))
    }
}

impl Formula {
    pub fn apply(self, function: Elementwise) -> Self {
        Formula::Apply(function, vec![self])
    }

    pub fn with(self, function: Elementwise, other: impl Into<Self>) -> Self {
        Formula::Apply(function, vec![self, other.into()])
    }

    pub fn clip(self, lowest: impl Into<Self>, highest: impl Into<Self>) -> Self {
        Formula::Apply(Elementwise::Clip, vec![self, lowest.into(), highest.into()])
    }

    /// Takes this as the condition.
    pub fn select(self, chosen: impl Into<Self>, other: impl Into<Self>) -> Self {
        Formula::Apply(Elementwise::Where, vec![self, chosen.into(), other.into()])
    }

    pub fn to(self, dtype: DType) -> Self {
        Formula::Convert(dtype, Box::new(self))
    }
}

/// Says where a tensor is at least `start`, and below `end`.
pub fn is_within(tensor: Tensor, start: i64, end: i64) -> Formula {
    of(tensor).with(Elementwise::GreaterOrEqual, start) & of(tensor).with(Elementwise::Less, end)
}

macro_rules! operators {
    ($($operator:ident::$method:ident is $function:ident,)*) => {$(
        impl<T: Into<Formula>> ops::$operator<T> for Formula {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.with(Elementwise::$function, other)
            }
        }
    )*};
}

operators! {
    Add::add is Add,
    Sub::sub is Sub,
    Mul::mul is Mul,
    Div::div is Div,
    BitAnd::bitand is And,
    BitOr::bitor is Or,
}

impl ops::Neg for Formula {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Elementwise::Neg)
    }
}

impl ops::Not for Formula {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(Elementwise::Not)
    }
}

impl Builder {
    pub fn compute(&mut self, formula: Formula) -> Result<Tensor> {
        match formula {
            Formula::Tensor(tensor) => Ok(tensor),
            Formula::Number(_) => Err(Error::internal("a number has no tensor to take its type from")),
            Formula::Convert(dtype, operand) => {
                let operand = self.compute(*operand)?;
                self.convert(operand, dtype)
            }
            Formula::Apply(function, operands) => self.apply(function, operands),
        }
    }

    fn apply(&mut self, function: Elementwise, mut operands: Vec<Formula>) -> Result<Tensor> {
        let mut tensors = Vec::new();
        if function == Elementwise::Where {
            tensors.push(self.compute(operands.remove(0))?);
        }
        let mut dtypes = Vec::new();
        for operand in operands.iter_mut().filter(|operand| !matches!(operand, Formula::Number(_))) {
            let tensor = self.compute(std::mem::replace(operand, of(0)))?;
            dtypes.push(self.dtype(tensor));
            *operand = of(tensor);
        }
        let widest = dtypes.into_iter().max_by_key(|dtype| (dtype.is_float(), dtype.size()));
        let dtype = widest.ok_or_else(|| Error::internal("a function has only numbers for operands"))?;
        let held = if dtype.is_half() { DType::F32 } else { dtype };
        for operand in operands {
            tensors.push(match operand {
                Formula::Number(number) => self.fill(number, &TensorSpec::new(held, [])?)?,
                Formula::Tensor(tensor) if self.dtype(tensor).is_half() && held.domain() == Domain::F32 => {
                    tensor
                }
                other => self.compute(other.to(held))?,
            });
        }
        self.map(function, if function.compares() { DType::Bool } else { dtype }, &tensors)
    }
}
