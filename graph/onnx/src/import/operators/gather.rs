//! `GatherElements` and `GatherND`, as one `Gather` from the flattened data.
//!
//! Each index is first looked up in a table of its axis's offsets. That checks it, and counts a negative one
//! from the end.

use telegpu_graph::{HostTensor, NodeDef, Result, refuse};

use crate::import::attributes::take_int;
use crate::import::draft::{Draft, step};
use crate::import::shapes::index;

pub fn elements(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let number = take_int(node, "axis", 0)?;
    let data = &node.inputs[0];
    let indices = &node.inputs[1];
    let rank = draft.rank(indices).or_else(|_| draft.rank(data))?;
    let Some(axis) = index(number, rank).filter(|_| draft.shape(data).is_none_or(|data| data.len() == rank))
    else {
        refuse!(
            ShapeMismatch,
            "data and indices must be of one rank, with an axis {number}; export the model again"
        );
    };
    let (flat, tables) = draft.flattened(data, rank)?;
    let mut offsets = draft.look_up(&node.op, &tables[axis], indices)?;
    for (other, table) in tables.iter().enumerate().filter(|&(other, _)| other != axis) {
        let along = draft.positions(table, indices, other, rank)?;
        offsets = draft.apply("Add", [&offsets, &along])?;
    }
    Ok(step("Gather", [flat, offsets]))
}

pub fn slices(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    let batches = take_int(node, "batch_dims", 0)?;
    let data = &node.inputs[0];
    let indices = &node.inputs[1];
    let rank = draft.rank(indices)?;
    let Some(depth) = draft.shape(indices).and_then(|shape| shape.last()?.fixed()) else {
        refuse!(
            Unsupported,
            "indices without a fixed last extent are not supported; export the model with one"
        );
    };
    let most = draft.rank(data)? as i64;
    if !(0..rank as i64).contains(&batches) || !(1..=most - batches).contains(&depth) {
        refuse!(
            ShapeMismatch,
            "{batches} batch axes and indices of {depth} do not fit data of {most} axes; export the model again"
        );
    }
    let (flat, tables) = draft.flattened(data, (batches + depth) as usize)?;
    let mut parts = Vec::new();
    for (axis, table) in tables.iter().enumerate() {
        let column = axis as i64 - batches;
        parts.push(if column < 0 {
            draft.positions(table, indices, axis, rank - 1)?
        } else {
            let slice = step("Slice", [indices]).with("starts", [column]).with("ends", [column + 1]);
            let slice = draft.step(slice.with("axes", [-1]))?;
            let column = draft.step(step("Squeeze", [slice]).with("axes", [-1]))?;
            draft.look_up(&node.op, table, &column)?
        });
    }
    let offsets =
        parts[1..].iter().try_fold(parts[0].clone(), |sum, part| draft.apply("Add", [&sum, part]))?;
    Ok(step("Gather", [flat, offsets]))
}

impl Draft {
    /// Returns the data with its first `axes` merged, and for each of those axes a table of its positions' offsets.
    fn flattened(&mut self, data: &str, axes: usize) -> Result<(String, Vec<String>)> {
        let zero = self.literal(HostTensor::new([], [0_i64])?)?;
        let one = self.literal(HostTensor::new([], [1_i64])?)?;
        let mut stride = one.clone();
        let mut tables = Vec::new();
        for axis in (0..axes).rev() {
            let extent = self.extent(data, axis)?;
            let positions = self.apply("Range", [&zero, &extent, &one])?;
            tables.insert(0, self.apply("Mul", [&positions, &stride])?);
            stride = self.apply("Mul", [&stride, &extent])?;
        }
        let rest = self.step(step("Shape", [data]).with("start", axes as i64))?;
        let shape = self.step(step("Concat", [stride, rest]).with("axis", 0))?;
        Ok((self.step(step("Reshape", [data, &shape]).with("allowzero", true))?, tables))
    }

    /// Adds the `Gather` that checks the indices. It is named after the operator, because the error for a bad index
    /// shows that name.
    fn look_up(&mut self, op: &str, table: &str, indices: &str) -> Result<String> {
        self.push(NodeDef::new(self.fresh_name(op), "Gather", [table, indices]))
    }

    /// Returns the offsets along an axis that is not indexed, to be broadcast to `rank` axes. If the indices are
    /// longer there than the data, the reshape fails.
    fn positions(&mut self, table: &String, indices: &str, axis: usize, rank: usize) -> Result<String> {
        let zero = self.literal(HostTensor::new([1], [0_i64])?)?;
        let length = self.extent(indices, axis)?;
        let ones = vec![1_i64; rank - axis - 1];
        let used = self.apply("Slice", [table, &zero, &length])?;
        let ones = self.literal(HostTensor::new([ones.len() as u64], ones)?)?;
        let shape = self.step(step("Concat", [length, ones]).with("axis", 0))?;
        self.step(step("Reshape", [used, shape]).with("allowzero", true))
    }
}
