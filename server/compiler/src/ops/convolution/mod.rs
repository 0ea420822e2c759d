//! Convolution, as a library call, as GEMMs or as a loop. All of them work with the channels last.

mod by_products;
mod parts;
mod transposed;

use telegpu_graph::ops::Elementwise::Mul;
use telegpu_graph::ops::{Convolution, Slide};
use telegpu_graph::{DType, Result, Scalar};

use super::builder::Builder;
use crate::ir::Reducer;
use crate::ir::dataflow::{self, Primitive, Tensor};
use parts::{Operands, joined, result_spec, with_bias};

/// Says whether a back end can run that convolution as one step.
pub type HasConvolution<'a> = &'a dyn Fn(&Convolution) -> bool;

/// The library runs in the worker that all users share, so it gets no tensor whose offsets might overflow 32 bits.
const MOST_ELEMENTS_IN_A_CALL: u64 = 1 << 30;
/// Below this, a depthwise convolution is quicker as a loop, which also takes in the activation after it.
const LEAST_DEPTHWISE_FLOPS_IN_A_CALL: f64 = 6e7;
/// Tensor cores take 16-bit channels in eights, and libraries have kernels for the four of an image.
const CHANNELS_IN_A_VECTOR: u64 = 8;
const CHANNELS_OF_AN_IMAGE: u64 = 4;

pub fn decompose(
    builder: &mut Builder,
    shape: &Convolution,
    operands: &[Tensor],
    has_convolution: HasConvolution,
) -> Result<Tensor> {
    let input = builder.channels_last(operands[0])?;
    let bias = operands.get(2).copied();
    let result = if shape.is_transposed {
        let (forward, weights) = transposed::as_forward(builder, shape, operands[1])?;
        let phases = convolve(builder, &forward, Operands { input, weights, bias: None }, has_convolution)?;
        let result = transposed::interleave(builder, shape, phases)?;
        with_bias(builder, result, bias)?
    } else {
        let weights = builder.channels_last(operands[1])?;
        convolve(builder, shape, Operands { input, weights, bias }, has_convolution)?
    };
    builder.channels_first(result)
}

fn convolve(
    builder: &mut Builder,
    shape: &Convolution,
    operands: Operands,
    has_convolution: HasConvolution,
) -> Result<Tensor> {
    let is_small_depthwise = shape.is_depthwise() && shape.cost().flops < LEAST_DEPTHWISE_FLOPS_IN_A_CALL;
    if is_one_product(shape) {
        return by_products::convolve(builder, shape, operands);
    }
    if !is_small_depthwise && shape.dtype != DType::F64 {
        if let Some(result) = by_library(builder, shape, operands, has_convolution)? {
            return Ok(result);
        }
        builder.flow.lacks_a_library = true;
    }
    if shape.is_depthwise() {
        by_loop(builder, shape, operands)
    } else {
        by_products::convolve(builder, shape, operands)
    }
}

/// Whether the windows are the pixels themselves, or else patches of an image that a copy can lay out cheaply.
fn is_one_product(shape: &Convolution) -> bool {
    let is_tiling = |slide: &Slide| {
        slide.taps == slide.stride && slide.reach() == slide.taps && [slide.before, slide.after] == [0; 2]
    };
    let is_pointwise = shape.slides.iter().all(|slide| slide.taps == 1);
    shape.groups == 1
        && shape.slides.iter().all(is_tiling)
        && (is_pointwise || shape.channels <= CHANNELS_OF_AN_IMAGE)
}

fn by_library(
    builder: &mut Builder,
    shape: &Convolution,
    Operands { input, weights, bias }: Operands,
    has_convolution: HasConvolution,
) -> Result<Option<Tensor>> {
    let channels = match shape.channels {
        channels if shape.groups > 1 || !shape.dtype.is_half() => channels,
        ..=CHANNELS_OF_AN_IMAGE => CHANNELS_OF_AN_IMAGE,
        channels => channels.next_multiple_of(CHANNELS_IN_A_VECTOR),
    };
    let pixels = builder.spec(input).elements() / shape.channels;
    let largest = pixels.saturating_mul(channels).max(result_spec(shape)?.elements());
    let images = MOST_ELEMENTS_IN_A_CALL / (largest / shape.batch);
    if images == 0 {
        return Ok(None);
    }
    let piece_at =
        |start: u64| Convolution { batch: images.min(shape.batch - start), channels, ..shape.clone() };
    if !has_convolution(&piece_at(0)) || !has_convolution(&piece_at((shape.batch - 1) / images * images)) {
        return Ok(None);
    }

    let last = shape.slides.len() + 1;
    let input = builder.pad(input, last, channels)?;
    let weights = builder.pad(weights, last, channels / shape.groups)?;
    // Libraries have no quick depthwise kernels with an epilogue.
    let [own_bias, later_bias] = if shape.is_depthwise() { [None, bias] } else { [bias, None] };
    let mut pieces = Vec::new();
    for start in (0..shape.batch).step_by(images as usize) {
        let shape = piece_at(start);
        let input = builder.slice(input, 0, start..start + shape.batch)?;
        let operands = Vec::from_iter([input, weights].into_iter().chain(own_bias));
        let spec = result_spec(&shape)?;
        let epilogue = dataflow::Epilogue { bias: own_bias.map(|_| 2), ..Default::default() };
        pieces.push(builder.add(
            Primitive::Convolution(Box::new(shape), Box::new(epilogue)),
            &operands,
            spec,
        ));
    }
    let result = joined(builder, &pieces, 0)?;
    with_bias(builder, result, later_bias).map(Some)
}

fn by_loop(
    builder: &mut Builder,
    shape: &Convolution,
    Operands { input, weights, bias }: Operands,
) -> Result<Tensor> {
    let spatial = shape.slides.len();
    let taps = shape.along(|slide| slide.taps);
    let by_channel = builder.reshape(weights, &[shape.channels, taps.iter().product()])?;
    let by_tap = builder.permute(by_channel, &[1, 0])?;
    let by_tap = builder.stored(by_tap);
    let by_tap = builder.reshape(by_tap, &[&taps[..], &[shape.channels]].concat())?;
    let windows = builder.windows(input, 1, &shape.slides, Scalar::Int(0))?;
    let wide = shape.dtype.accumulator();
    let terms = builder.map(Mul, wide, &[windows, by_tap])?;
    let sums =
        builder.reduce(Reducer::Sum, shape.dtype, terms, &Vec::from_iter(1 + spatial..=2 * spatial))?;
    let result = builder.reshape(sums, result_spec(shape)?.shape())?;
    with_bias(builder, result, bias)
}
