//! The words in a kernel's arguments and launch sizes: `$0`, `$out`, `size($0)`, `dim($0, -1)` and numbers.

use serde::{Deserialize, Serialize};

use crate::ops::inputs::axis;
use crate::{Quoted, Reason, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reference {
    Input(usize),
    Result,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Term {
    Tensor(Reference),
    Size(Reference),
    Dim(Reference, i64),
    Int(i128),
    Float(f64),
}

impl Reference {
    fn parse(text: &str) -> Option<Self> {
        match text.trim().strip_prefix('$')? {
            "out" => Some(Reference::Result),
            position => position.parse().ok().map(Reference::Input),
        }
    }

    pub fn spec<'a>(
        self,
        inputs: &[&'a TensorSpec],
        result: Option<&'a TensorSpec>,
    ) -> Result<&'a TensorSpec> {
        match self {
            Reference::Input(position) => Ok(inputs[position]),
            Reference::Result => {
                result.ok_or_else(|| Reason::InvalidGraph.error("the result's shape cannot depend on $out"))
            }
        }
    }
}

impl Term {
    pub fn parse(attribute: &str, text: &str) -> Result<Self> {
        let text = text.trim();
        let inside = |function: &str| text.strip_prefix(function)?.strip_prefix('(')?.strip_suffix(')');
        let dim = |(tensor, axis): (&str, &str)| {
            Some(Term::Dim(Reference::parse(tensor)?, axis.trim().parse().ok()?))
        };
        let term = (Reference::parse(text).map(Term::Tensor))
            .or_else(|| Reference::parse(inside("size")?).map(Term::Size))
            .or_else(|| dim(inside("dim")?.split_once(',')?))
            .or_else(|| text.parse().ok().map(Term::Int))
            .or_else(|| text.parse().ok().map(Term::Float));
        term.ok_or_else(|| {
            Reason::InvalidGraph.error(format!(
                "{attribute} holds {}; write a number, $0 for the first input, $out, size($0) or dim($0, 1)",
                Quoted(text)
            ))
        })
    }

    pub fn input(&self) -> Option<usize> {
        match self {
            Term::Tensor(Reference::Input(position))
            | Term::Size(Reference::Input(position))
            | Term::Dim(Reference::Input(position), _) => Some(*position),
            _ => None,
        }
    }

    /// Returns the term with sizes and dimensions turned into numbers.
    pub fn evaluate(self, inputs: &[&TensorSpec], result: Option<&TensorSpec>) -> Result<Self> {
        Ok(match self {
            Term::Size(tensor) => Term::Int(tensor.spec(inputs, result)?.elements().into()),
            Term::Dim(tensor, number) => {
                let shape = tensor.spec(inputs, result)?.shape();
                Term::Int(shape[axis(number, shape.len())?].into())
            }
            other => other,
        })
    }

    pub fn extent(self, attribute: &str, inputs: &[&TensorSpec], result: Option<&TensorSpec>) -> Result<u64> {
        match self.evaluate(inputs, result)? {
            Term::Int(number) if u64::try_from(number).is_ok() => Ok(number as u64),
            _ => refuse!(InvalidGraph, "{attribute} must hold whole numbers from 0 up, size(…) or dim(…)"),
        }
    }
}
