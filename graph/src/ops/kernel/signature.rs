//! Checks a kernel's arguments against its parameters.

use super::Kernel;
use super::parameter::{LaunchArgument, Linked, Parameter, ParameterKind};
use super::term::{Reference, Term};
use crate::{Result, TensorSpec, printable, refuse};

impl Kernel {
    /// Attaches the loaded kernel, after the checks that need no shapes.
    pub fn link(&mut self, linked: Linked) -> Result<()> {
        if linked.parameters.len() != self.arguments.len() {
            let count = linked.parameters.len();
            let signature = self.signature(&linked);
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

    /// Converts a term to an argument for that kind of parameter. An error says what was given instead.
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
