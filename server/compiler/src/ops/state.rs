//! Operations on a graph's state.

use telegpu_graph::ops::Elementwise::{Max, Where};
use telegpu_graph::ops::{Region, StateChange};
use telegpu_graph::{DType, Result};

use super::builder::Builder;
use crate::ir::dataflow::{Primitive, Tensor};
use crate::ir::{Affine, Check, Reducer};

/// `has_failed` is set by a graph that spares its state, before its first assignment.
pub fn decompose(
    builder: &mut Builder,
    name: &str,
    change: &StateChange,
    operands: &[Tensor],
    has_failed: &mut Option<Tensor>,
) -> Result<Tensor> {
    let state = operands[0];
    match change {
        StateChange::Assign(None) => {
            write(builder, state, Affine::dense(&builder.shape(state)), operands[1], *has_failed)?;
            // Whoever reads the result gets the same digits as the state does.
            Ok(builder.rounded(operands[1]))
        }
        StateChange::Assign(Some(Region { shape, offset, strides })) => {
            let value = builder.expand(operands[1], shape)?;
            // The value may be the state itself, which lowering can only set aside if it is a node of its own.
            let value = builder.add(Primitive::Reshape, &[value], builder.spec(value).clone());
            write(builder, state, Affine::new(*offset as i64, &strides[..]), value, *has_failed)?;
            Ok(state)
        }
        StateChange::Spare => {
            let new_flag = raise_flag(builder, name, state)?;
            *has_failed = Some(builder.reshape(new_flag, &[])?);
            Ok(new_flag)
        }
    }
}

/// Once the launch has failed, it writes the old elements back.
fn write(
    builder: &mut Builder,
    state: Tensor,
    position: Affine,
    mut value: Tensor,
    has_failed: Option<Tensor>,
) -> Result<()> {
    let spec = builder.spec(value).clone();
    if let Some(has_failed) = has_failed {
        let old = builder.view(state, spec.shape(), position.clone())?;
        value = builder.map(Where, spec.dtype(), &[has_failed, old, value])?;
    }
    builder.add(Primitive::Write { input: state, position }, &[value], spec);
    Ok(())
}

/// Sets the flag if any check has failed, all of which stand before this. It stays set for the launches that are queued
/// behind this one, so they write nothing either.
fn raise_flag(builder: &mut Builder, name: &str, flag: Tensor) -> Result<Tensor> {
    let checks = builder.flow.nodes.iter().filter(|node| matches!(node.op, Primitive::Fail { .. }));
    let conditions = Vec::from_iter(checks.map(|check| check.operands[0]));
    let no_detail = builder.int(0)?;
    builder.fail_if(name, Check::Flag, flag, no_detail);

    let mut any = builder.convert(flag, DType::I8)?;
    for condition in conditions {
        let count = builder.spec(condition).elements();
        if count > 0 {
            let numbers = builder.convert(condition, DType::I8)?;
            let line = builder.reshape(numbers, &[count])?;
            let largest = builder.reduce(Reducer::Max, DType::I8, line, &[0])?;
            let largest = builder.reshape(largest, &[])?;
            any = builder.map(Max, DType::I8, &[any, largest])?;
        }
    }
    let new_flag = builder.convert(any, DType::Bool)?;
    let new_flag = builder.stored(new_flag);
    write(builder, flag, Affine::dense(&builder.shape(flag)), new_flag, None)?;
    Ok(new_flag)
}
