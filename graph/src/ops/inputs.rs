//! What a shape rule can ask about a node's inputs.

use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::{DType, HostTensor, Known, Part, Result, Scalar, TensorSpec, ValueId, refuse};

pub(crate) struct Inputs<'a> {
    pub values: &'a [Known],
    pub ids: &'a [Option<ValueId>],
    /// Which of the node's results is asked about.
    pub part: Part,
}

impl<'a> Inputs<'a> {
    pub fn get(&self, position: usize) -> Option<&'a Known> {
        Some(&self.values[(*self.ids.get(position)?)?])
    }

    /// Returns the spec of an input that the operation requires.
    pub fn spec(&self, position: usize) -> &'a TensorSpec {
        &self.get(position).expect("the graph's check has counted the inputs").spec
    }

    /// Returns the specs of the inputs, without the optional ones that were left out.
    pub fn specs(&self) -> Vec<&'a TensorSpec> {
        self.ids.iter().flatten().map(|&id| &self.values[id].spec).collect()
    }

    pub fn dtypes(&self) -> Vec<DType> {
        self.specs().iter().map(|spec| spec.dtype()).collect()
    }

    pub fn value(&self, position: usize, name: &str) -> Result<Option<&'a HostTensor>> {
        let Some(known) = self.get(position) else { return Ok(None) };
        match known.value.as_ref().filter(|_| known.spec.elements() <= MAX_FOLDED_ELEMENTS) {
            Some(value) => Ok(Some(value)),
            None => refuse!(
                InvalidGraph,
                "{name} must be known before the graph runs. Compute it from constants, shapes and inline inputs, \
                 in tensors of up to {MAX_FOLDED_ELEMENTS} elements"
            ),
        }
    }

    /// Reads a list that may be an attribute, as in older ONNX, or the input at `position`.
    pub fn ints(
        &self,
        attribute: &Option<Vec<i64>>,
        position: usize,
        name: &str,
    ) -> Result<Option<Vec<i64>>> {
        match (attribute, self.get(position)) {
            (_, None) => return Ok(attribute.clone()),
            (Some(_), Some(_)) => refuse!(InvalidGraph, "{name} is both an attribute and an input; keep one"),
            (None, Some(Known { spec, .. })) if !spec.dtype().is_integer() => {
                refuse!(TypeMismatch, "{name} is {spec}; make it i64")
            }
            (None, Some(Known { spec, .. })) if spec.shape().len() > 1 => {
                refuse!(ShapeMismatch, "{name} is {spec}; make it a vector")
            }
            (None, Some(_)) => {}
        }
        Ok(self.value(position, name)?.map(|value| value.scalars().map(Scalar::to).collect()))
    }

    pub fn required_ints(
        &self,
        attribute: &Option<Vec<i64>>,
        position: usize,
        name: &str,
    ) -> Result<Vec<i64>> {
        match self.ints(attribute, position, name)? {
            Some(values) => Ok(values),
            None => {
                refuse!(InvalidGraph, "{name} is missing; give it as an attribute, or as input {position}")
            }
        }
    }
}

/// Checks an axis against the rank. A negative one counts from the end.
pub(super) fn axis(number: i64, rank: usize) -> Result<usize> {
    match usize::try_from(if number < 0 { number + rank as i64 } else { number }) {
        Ok(axis) if axis < rank => Ok(axis),
        _ => refuse!(
            ShapeMismatch,
            "there is no axis {number} among {rank} dimensions; count from 0, or from -1 at the end"
        ),
    }
}

pub(super) fn distinct_axes(numbers: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &number in numbers {
        let axis = axis(number, rank)?;
        if axes.contains(&axis) {
            refuse!(ShapeMismatch, "axis {axis} is named twice; name each once");
        }
        axes.push(axis);
    }
    Ok(axes)
}

pub(super) fn extents(numbers: &[i64]) -> Result<Vec<u64>> {
    match numbers.iter().find(|&&number| number < 0) {
        Some(number) => refuse!(ShapeMismatch, "an extent is {number}; none may be negative"),
        None => Ok(numbers.iter().map(|&number| number as u64).collect()),
    }
}

pub(super) fn check_one_number(name: &str, spec: &TensorSpec) -> Result<()> {
    if spec.elements() != 1 {
        refuse!(ShapeMismatch, "{name} is {spec}; make it one number");
    }
    Ok(())
}
