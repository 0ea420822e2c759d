//! Convolution, as a library call, as GEMMs or as a loop. All of them work with the channels last.

mod by_library;
mod by_products;
mod parts;
mod transposed;

use telegpu_graph::ops::Elementwise::Mul;
use telegpu_graph::ops::{Convolution, Direction, Slide};
use telegpu_graph::{DType, Result, Scalar};

use super::builder::Builder;
use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;
use by_library::CHANNELS_OF_AN_IMAGE;
pub use by_library::HasConvolution;
use parts::{Operands, result_spec, with_bias};

/// Below this, a depthwise convolution is quicker as a loop, which also takes in the activation after it.
const LEAST_DEPTHWISE_FLOPS_IN_A_CALL: f64 = 6e7;

pub fn decompose(
    builder: &mut Builder,
    shape: &Convolution,
    operands: &[Tensor],
    has_convolution: HasConvolution,
) -> Result<Tensor> {
    let input = builder.channels_last(operands[0])?;
    let bias = operands.get(2).copied();
    let second = builder.channels_last(operands[1])?;
    let given = Operands { input, weights: second, bias };
    let result = match shape.direction {
        Direction::Forward => convolve(builder, shape, given, has_convolution)?,
        Direction::Transposed => {
            let direct = by_library::transposed(builder, shape, given, has_convolution)?;
            let result =
                direct.map_or_else(|| by_phases(builder, shape, input, operands[1], has_convolution), Ok)?;
            with_bias(builder, result, bias)?
        }
        Direction::OfWeights => {
            let direct = by_library::of_weights(builder, shape, input, second, has_convolution)?;
            builder.flow.lacks_a_library |= direct.is_none() && shape.dtype != DType::F64;
            let result = direct.map_or_else(|| by_products::of_weights(builder, shape, input, second), Ok)?;
            // Weights are no image, and what follows works on tensors that have their channels first.
            let last = shape.slides.len() + 1;
            return builder.permute(result, &Vec::from_iter([0, last].into_iter().chain(1..last)));
        }
    };
    builder.channels_first(result)
}

fn by_phases(
    builder: &mut Builder,
    shape: &Convolution,
    input: Tensor,
    weights: Tensor,
    has_convolution: HasConvolution,
) -> Result<Tensor> {
    let (forward, weights) = transposed::as_forward(builder, shape, weights)?;
    let phases = convolve(builder, &forward, Operands { input, weights, bias: None }, has_convolution)?;
    transposed::interleave(builder, shape, phases)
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
        if let Some(result) = by_library::forward(builder, shape, operands, has_convolution)? {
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
