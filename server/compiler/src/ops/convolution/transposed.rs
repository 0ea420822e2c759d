//! A transposed convolution as a forward one.
//!
//! With the stride `s`, the positions that leave the remainder `r` get only the taps `r`, `r + s` and so on. So each
//! such *phase* is a convolution with a stride of 1. All phases run as the filters of one, and are interleaved after it.

use telegpu_graph::ops::{Convolution, Direction, Slide};
use telegpu_graph::{Result, Scalar};

use crate::ir::Affine;
use crate::ir::dataflow::{Tensor, Window};
use crate::ops::builder::Builder;

/// Returns the convolution of the phases, with its weights as filters × taps × a group's channels.
pub fn as_forward(
    builder: &mut Builder,
    shape: &Convolution,
    mut weights: Tensor,
) -> Result<(Convolution, Tensor)> {
    let Convolution { channels, filters, groups, .. } = *shape;
    let spatial = shape.slides.len();
    let slides = Vec::from_iter(shape.slides.iter().map(phase_of));
    for (axis, slide) in (2..).zip(&shape.slides).filter(|(_, slide)| slide.stride > 1 && slide.dilation > 1)
    {
        weights = dilated(builder, weights, axis, slide.dilation)?;
    }

    // The weights become channels × phases × a group's filters × taps, with the taps in reverse.
    let phases = shape.along(|slide| slide.stride);
    let taps = Vec::from_iter(slides.iter().map(|slide| slide.taps));
    let by_phase = [&[channels], &phases[..], &[filters / groups], &taps].concat();
    let unit =
        |axis| Affine::new(0, Vec::from_iter((0..by_phase.len()).map(|other| i64::from(other == axis))));
    let mut coordinates = vec![unit(0), unit(1 + spatial)];
    for axis in 0..spatial {
        let mut coordinate = unit(1 + axis);
        coordinate.offset = (phases[axis] * (taps[axis] - 1)) as i64;
        coordinate.strides[2 + spatial + axis] = -(phases[axis] as i64);
        coordinates.push(coordinate);
    }
    let weights = builder.window(weights, &by_phase, Window { coordinates, fill: Scalar::Int(0) })?;

    let all_filters = phases.iter().product::<u64>() * filters;
    let by_group = builder
        .reshape(weights, &[groups, channels / groups, all_filters / groups, taps.iter().product()])?;
    let by_filter = builder.permute(by_group, &[0, 2, 3, 1])?;
    let weights = builder.reshape(by_filter, &[&[all_filters], &taps[..], &[channels / groups]].concat())?;
    Ok((
        Convolution { filters: all_filters, slides, direction: Direction::Forward, ..shape.clone() },
        weights,
    ))
}

fn phase_of(slide: &Slide) -> Slide {
    let [taps, dilation] = if slide.stride == 1 {
        [slide.taps, slide.dilation]
    } else {
        [slide.reach().div_ceil(slide.stride), 1]
    };
    let margin = (taps - 1) * dilation;
    Slide {
        length: slide.steps,
        steps: slide.steps + margin,
        taps,
        stride: 1,
        dilation,
        before: margin as i64,
        after: margin as i64,
    }
}

/// Puts zeros behind each tap.
fn dilated(builder: &mut Builder, weights: Tensor, axis: usize, dilation: u64) -> Result<Tensor> {
    let mut shape = builder.shape(weights);
    let apart = builder
        .reshape(weights, &[shape[..=axis].iter().product(), 1, shape[axis + 1..].iter().product()])?;
    let padded = builder.pad(apart, 1, dilation)?;
    shape[axis] *= dilation;
    builder.reshape(padded, &shape)
}

/// Turns the result of the phases into that of the transposed convolution, as batch × space × filters.
pub fn interleave(builder: &mut Builder, shape: &Convolution, result: Tensor) -> Result<Tensor> {
    let Convolution { batch, filters, groups, .. } = *shape;
    let spatial = shape.slides.len();
    let phases = shape.along(|slide| slide.stride);
    let steps = shape.along(|slide| phase_of(slide).steps);
    let pixels = batch * steps.iter().product::<u64>();
    let by_group = builder.reshape(result, &[pixels, groups, phases.iter().product(), filters / groups])?;
    let by_phase = builder.permute(by_group, &[0, 2, 1, 3])?;
    let apart = builder.reshape(by_phase, &[&[batch], &steps[..], &phases, &[filters]].concat())?;
    let pairs = (1..=spatial).flat_map(|axis| [axis, axis + spatial]);
    let in_order =
        builder.permute(apart, &Vec::from_iter([0].into_iter().chain(pairs).chain([2 * spatial + 1])))?;
    let lengths = Vec::from_iter(steps.iter().zip(&phases).map(|(steps, phases)| steps * phases));
    let whole = builder.reshape(in_order, &[&[batch], &lengths[..], &[filters]].concat())?;

    // The pads cut positions off, and an output padding may add some that no tap reaches.
    let cut = |(slide, &length): (&Slide, &u64)| Slide {
        steps: slide.length,
        before: -slide.before,
        ..Slide::pointwise(length)
    };
    let kept = builder.windows(
        whole,
        1,
        &Vec::from_iter(shape.slides.iter().zip(&lengths).map(cut)),
        Scalar::Int(0),
    )?;
    builder.reshape(kept, &[&[batch], &shape.along(|slide| slide.length)[..], &[filters]].concat())
}
