//! Finds an operation by its name, and parses its attributes.

use std::ops::RangeInclusive;

use super::attributes::Attributes;
use super::signature::MANY;
use super::{Elementwise, Op};
use crate::{NodeDef, Quoted, Result, refuse};

impl Op {
    pub fn names() -> impl Iterator<Item = &'static str> {
        Op::names_in_rows().chain(Elementwise::PLAIN.iter().map(|(name, _)| *name))
    }

    pub fn parse(node: &NodeDef) -> Result<Self> {
        let mut attributes = Attributes::new(&node.attributes);
        let is_named = |name: &str| name.eq_ignore_ascii_case(&node.op);
        let (name, arity, op) =
            if let Some(&(name, function)) = Elementwise::PLAIN.iter().find(|(name, _)| is_named(name)) {
                (name, function.arity()..=function.arity(), Op::Elementwise(function))
            } else if let Some((name, arity, op)) = Op::from_row(&node.op, &mut attributes) {
                (name, arity, op?)
            } else {
                refuse!(
                    InvalidGraph,
                    "{} is not an operation; use one of {}",
                    Quoted(&node.op),
                    Vec::from_iter(Op::names()).join(", ")
                );
            };
        attributes.refuse_unread(name)?;
        check_arity(name, &arity, &node.inputs)?;
        if let Op::Kernel(kernel) = &op {
            kernel.check_references(node.inputs.len())?;
        }
        Ok(op)
    }
}

fn check_arity(name: &str, arity: &RangeInclusive<usize>, inputs: &[String]) -> Result<()> {
    if !arity.contains(&inputs.len()) {
        let wanted = match (*arity.start(), *arity.end()) {
            (1, 1) => "1 input".to_owned(),
            (least, MANY) => format!("{least} or more inputs"),
            (least, most) if least == most => format!("{least} inputs"),
            (least, most) => format!("{least} to {most} inputs"),
        };
        refuse!(InvalidGraph, "{name} takes {wanted}, not {}", inputs.len());
    }
    let needed = if *arity.end() == MANY { inputs } else { &inputs[..*arity.start()] };
    match needed.iter().position(String::is_empty) {
        Some(position) => refuse!(InvalidGraph, "input {position} of {name} is not optional; name it"),
        None => Ok(()),
    }
}
