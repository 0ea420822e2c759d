//! Checks a kernel's arguments against its parameters.

use serde::{Deserialize, Serialize};

use super::Kernel;
use super::term::{Reference, Term};
use crate::{DType, Result, TensorSpec, printable, refuse};

/// A kernel that a worker has loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linked {
    pub id: u64,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// As the code spells it.
    pub name: String,
    pub kind: ParameterKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParameterKind {
    /// `to` is empty for a pointer that may point at anything, such as `void*` or `float4*`.
    Pointer {
        to: Vec<DType>,
        is_const: bool,
    },
    Integer {
        least: i128,
        most: i128,
    },
    /// PTX does not tell pointers from 64-bit integers.
    Word,
    F32,
    F64,
    /// Such as a struct.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchArgument {
    Operand(usize),
    Result,
    /// A number, of which the parameter takes as many low bytes as it has.
    Bits(u64),
}

impl Kernel {
    /// Makes the checks that need no shapes.
    pub fn link(&mut self, linked: Linked) -> Result<()> {
        if linked.parameters.len() != self.arguments.len() {
            let (count, signature) = (linked.parameters.len(), self.signature(&linked));
            refuse!(
                InvalidKernel,
                "{signature} takes {count} arguments, not {}; correct arguments",
                self.arguments.len()
            );
        }
        self.linked = Some(linked);
        Ok(())
    }

    fn signature(&self, linked: &Linked) -> String {
        let parameters: Vec<_> = linked.parameters.iter().map(|parameter| parameter.name.as_str()).collect();
        printable(&format!("{}({})", self.code.entry, parameters.join(", ")))
    }

    pub(super) fn bind(
        &self,
        linked: &Linked,
        inputs: &[&TensorSpec],
        result: &TensorSpec,
    ) -> Result<Vec<LaunchArgument>> {
        let bind = |(position, (term, parameter)): (usize, (&Term, &Parameter))| match self.fit(
            term.evaluate(inputs, Some(result))?,
            &parameter.kind,
            inputs,
            result,
        ) {
            Ok(argument) => Ok(argument),
            Err(given) => refuse!(
                InvalidKernel,
                "argument {position} of {} must be {}, but is {given}",
                self.signature(linked),
                printable(&parameter.name)
            ),
        };
        self.arguments.iter().zip(&linked.parameters).enumerate().map(bind).collect()
    }

    /// An error says what was given instead.
    fn fit(
        &self,
        term: Term,
        kind: &ParameterKind,
        inputs: &[&TensorSpec],
        result: &TensorSpec,
    ) -> Result<LaunchArgument, String> {
        use ParameterKind::*;
        let number = match term {
            Term::Int(number) => number as f64,
            Term::Float(number) => number,
            _ => 0.0,
        };
        let (argument, dtype, is_written) = match (term, kind) {
            (Term::Tensor(Reference::Input(position)), _) => {
                (LaunchArgument::Operand(position), inputs[position].dtype(), self.writes.contains(&position))
            }
            (Term::Tensor(Reference::Result), _) => (LaunchArgument::Result, result.dtype(), true),
            (Term::Int(number), Integer { least, most }) if (*least..=*most).contains(&number) => {
                return Ok(LaunchArgument::Bits(number as u64));
            }
            (Term::Int(number), Word) if (i64::MIN.into()..=u64::MAX.into()).contains(&number) => {
                return Ok(LaunchArgument::Bits(number as u64));
            }
            (_, F32) if (number as f32).is_finite() == number.is_finite() => {
                return Ok(LaunchArgument::Bits((number as f32).to_bits().into()));
            }
            (_, F64) => return Ok(LaunchArgument::Bits(number.to_bits())),
            _ => return Err(format!("the number {number}")),
        };
        match kind {
            Pointer { is_const: true, .. } if is_written => {
                Err("a tensor that the kernel must write".to_owned())
            }
            Pointer { to, .. } if to.is_empty() || to.contains(&dtype) => Ok(argument),
            Word => Ok(argument),
            _ => Err(format!("a tensor of {dtype}")),
        }
    }
}
