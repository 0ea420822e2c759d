//! Operations that find a number of things that depends on the data. Each returns its padded results, and then the count.

use telegpu_graph::ops::Elementwise::{Equal, Greater, GreaterOrEqual, Max, Min, Remainder};
use telegpu_graph::ops::{Combination, Selection, Sorting};
use telegpu_graph::{DType, HostTensor, Result, Scalar, TensorSpec, dense_strides};

use super::builder::Builder;
use super::formula::of;
use super::sorting;
use crate::ir::Reducer;
use crate::ir::dataflow::{Primitive, Tensor};

pub fn decompose(builder: &mut Builder, selection: Selection, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    match selection {
        Selection::NonZero => non_zero(builder, operands[0]),
        Selection::Unique { axis, is_sorted } => unique(builder, operands[0], axis, is_sorted),
        Selection::NonMaxSuppression { has_centers, most_per_class, has_thresholds } => {
            let mut given = operands[2..].iter().copied();
            let [overlap, score] = has_thresholds.map(|has| has.then(|| given.next()).flatten());
            let corners = corners(builder, operands[0], has_centers)?;
            suppress(builder, [corners, operands[1]], [overlap, score], most_per_class)
        }
    }
}

/// Numbers the true elements of a vector from 0, and gives the others the number of the last true one before them.
/// Also returns their count.
fn number(builder: &mut Builder, flags: Tensor) -> Result<[Tensor; 2]> {
    let ones = builder.convert(flags, DType::I64)?;
    let length = builder.spec(flags).elements();
    let scan = Primitive::Scan { axis: 0, is_exclusive: false, is_reversed: false };
    let counts = builder.add(scan, &[ones], builder.spec(ones).clone());
    Ok([builder.compute(of(counts) - 1_i64)?, builder.slice(counts, 0, length - 1..length)?])
}

/// Writes each of a vector's values to the place that it names, in a vector of the same length that starts as `rest`.
fn placed(
    builder: &mut Builder,
    values: Tensor,
    places: Tensor,
    rest: u64,
    combination: Combination,
) -> Result<Tensor> {
    let base = builder.fill(Scalar::Unsigned(rest), &builder.spec(values).clone())?;
    Ok(builder.scatter(base, places, values, combination))
}

/// Lists the positions of a vector's true elements, with zeros behind them. Also returns their count.
fn positions_of(builder: &mut Builder, flags: Tensor) -> Result<[Tensor; 2]> {
    let [numbers, count] = number(builder, flags)?;
    let places = builder.compute(of(flags).select(numbers, -1_i64))?;
    let positions = builder.positions(&builder.shape(flags))?;
    Ok([placed(builder, positions, places, 0, Combination::Replace)?, count])
}

fn non_zero(builder: &mut Builder, x: Tensor) -> Result<Vec<Tensor>> {
    let shape = builder.shape(x);
    let rounded = builder.rounded(x);
    let flat = builder.reshape(rounded, &[builder.spec(x).elements()])?;
    let flags = builder.convert(flat, DType::Bool)?;
    let [positions, count] = positions_of(builder, flags)?;
    let column = [shape.len() as u64, 1];
    let strides = builder.literal(&HostTensor::new(column, dense_strides(&shape))?);
    let extents =
        builder.literal(&HostTensor::new(column, Vec::from_iter(shape.iter().map(|&extent| extent as i64)))?);
    Ok(vec![builder.compute((of(positions) / strides).with(Remainder, extents))?, count])
}

/// Returns the positions that put a vector in rising order. Equal elements keep theirs.
fn order_of(builder: &mut Builder, keys: Tensor) -> Result<Tensor> {
    let whole = Sorting { axis: 0, count: builder.spec(keys).elements(), is_descending: false };
    Ok(sorting::decompose(builder, &whole, keys)?[1])
}

/// The results are the distinct slices, where each first stands, which of them each slice is, and how often each occurs.
fn unique(builder: &mut Builder, x: Tensor, axis: Option<usize>, is_sorted: bool) -> Result<Vec<Tensor>> {
    let x = builder.rounded(x);
    let x = if axis.is_some() { x } else { builder.reshape(x, &[builder.spec(x).elements()])? };
    let axis = axis.unwrap_or(0);
    let shape = builder.shape(x);
    let length = shape[axis];
    let width = builder.spec(x).elements() / length;
    let turned =
        builder.permute(x, &Vec::from_iter((0..shape.len()).filter(|&other| other != axis).chain([axis])))?;
    let columns = builder.reshape(turned, &[width, length])?;
    let columns =
        if builder.dtype(x) == DType::Bool { builder.convert(columns, DType::I8)? } else { columns };

    // Sorting by the last element first leaves the slices in the order of a dictionary.
    let positions = builder.positions(&[length])?;
    let mut order = positions;
    for element in (0..width).rev() {
        let keys = builder.slice(columns, 0, element..element + 1)?;
        let keys = builder.reshape(keys, &[length])?;
        let keys = builder.gather(keys, 0, order)?;
        let moves = order_of(builder, keys)?;
        order = builder.gather(order, 0, moves)?;
    }
    let is_first = starts_of_runs(builder, columns, order)?;
    let [runs, count] = number(builder, is_first)?;
    let places = builder.compute(of(is_first).select(runs, -1_i64))?;
    let mut firsts = placed(builder, order, places, length, Combination::Replace)?;
    let mut inverse = placed(builder, runs, order, 0, Combination::Replace)?;
    if !is_sorted {
        let moves = order_of(builder, firsts)?;
        let new_numbers = placed(builder, positions, moves, 0, Combination::Replace)?;
        firsts = builder.gather(firsts, 0, moves)?;
        inverse = builder.gather(new_numbers, 0, inverse)?;
    }
    let ones = builder.fill(Scalar::Int(1), &builder.spec(positions).clone())?;
    let counts = placed(builder, ones, inverse, 0, Combination::Add)?;
    Ok(vec![builder.gather(x, axis, firsts)?, firsts, inverse, counts, count])
}

/// Says, for the columns in that order, whether each differs from the one before it. As in NumPy, all NaNs are one value.
fn starts_of_runs(builder: &mut Builder, columns: Tensor, order: Tensor) -> Result<Tensor> {
    let length = builder.spec(order).elements();
    let first = builder.fill(Scalar::Int(1), &TensorSpec::new(DType::Bool, [1])?)?;
    if length == 1 {
        return Ok(first);
    }
    let sorted = builder.gather(columns, 1, order)?;
    let earlier = builder.slice(sorted, 1, 0..length - 1)?;
    let later = builder.slice(sorted, 1, 1..length)?;
    let has_a_number = of(earlier).with(Equal, earlier) | of(later).with(Equal, later);
    let differs = builder.compute((!of(earlier).with(Equal, later) & has_a_number).to(DType::I8))?;
    let differs = builder.reduce(Reducer::Max, DType::I8, differs, &[0])?;
    let differs = builder.convert(differs, DType::Bool)?;
    let differs = builder.reshape(differs, &[length - 1])?;
    builder.concat(&[first, differs], 0)
}

/// Gives each box in f32, as its two least coordinates and then its two greatest.
fn corners(builder: &mut Builder, boxes: Tensor, has_centers: bool) -> Result<Tensor> {
    let boxes = builder.convert(boxes, DType::F32)?;
    let first = builder.slice(boxes, 2, 0..2)?;
    let second = builder.slice(boxes, 2, 2..4)?;
    let [least, greatest] = match has_centers {
        true => [of(first) - of(second) * 0.5, of(first) + of(second) * 0.5],
        false => [of(first).with(Min, second), of(first).with(Max, second)],
    };
    let parts = [builder.compute(least)?, builder.compute(greatest)?];
    builder.concat(&parts, 2)
}

/// Each kept box is a row of its batch, its class and its number.
fn suppress(
    builder: &mut Builder,
    [corners, scores]: [Tensor; 2],
    [overlap, least]: [Option<Tensor>; 2],
    most: u64,
) -> Result<Vec<Tensor>> {
    let shape = builder.shape(scores);
    let [batch, classes] = [shape[0], shape[1]];
    let scores = builder.rounded(scores);
    let mut scores = builder.convert(scores, DType::F32)?;
    if let Some(least) = least {
        let least = builder.reshape(least, &[])?;
        scores =
            builder.compute(of(scores).with(Greater, of(least).to(DType::F32)).select(scores, f64::NAN))?;
    }
    let overlap = match overlap {
        Some(overlap) => builder.convert(overlap, DType::F32)?,
        None => builder.float(0.0, DType::F32)?,
    };
    let room = batch * classes * most;
    let kept = builder.add(
        Primitive::Suppression,
        &[corners, scores, overlap],
        TensorSpec::new(DType::I64, [room])?,
    );
    let flags = builder.compute(of(kept).with(GreaterOrEqual, 0_i64))?;
    let [slots, count] = positions_of(builder, flags)?;
    let slots = builder.reshape(slots, &[room, 1])?;
    let columns = [
        builder.compute(of(slots) / (classes * most))?,
        builder.compute((of(slots) / most).with(Remainder, classes))?,
        builder.gather(kept, 0, slots)?,
    ];
    Ok(vec![builder.concat(&columns, 1)?, count])
}
