//! Convolution as calls of a library. Each function gives `None` if the library cannot take that one.

use std::ops::Range;

use telegpu_graph::ops::{Convolution, Direction};
use telegpu_graph::{DType, Result};

use super::parts::{Operands, joined, result_spec, summed, with_bias};
use crate::ir::dataflow::{Epilogue, Primitive, Tensor};
use crate::ops::builder::Builder;

/// Says whether a back end can run that convolution as one step.
pub type HasConvolution<'a> = &'a dyn Fn(&Convolution) -> bool;

/// The library runs in the worker that all users share, so it gets no tensor whose offsets might overflow 32 bits.
const MOST_ELEMENTS_IN_A_CALL: u64 = 1 << 30;
/// Tensor cores take 16-bit channels in eights, and libraries have kernels for the four of an image.
const CHANNELS_IN_A_VECTOR: u64 = 8;
pub const CHANNELS_OF_AN_IMAGE: u64 = 4;

/// A piece of the batch, with its convolution.
type Piece = (Range<u64>, Convolution);

pub fn forward(
    builder: &mut Builder,
    shape: &Convolution,
    Operands { input, weights, bias }: Operands,
    has_convolution: HasConvolution,
) -> Result<Option<Tensor>> {
    let padded = with_padded_channels(shape);
    let Some(pieces) = pieces(&padded, has_convolution) else { return Ok(None) };
    let last = shape.slides.len() + 1;
    let input = builder.pad(input, last, padded.channels)?;
    let weights = builder.pad(weights, last, padded.channels / shape.groups)?;
    // Libraries have no quick depthwise kernels with an epilogue.
    let [own_bias, later_bias] = if shape.is_depthwise() { [None, bias] } else { [bias, None] };
    let result = in_pieces(builder, pieces, Operands { input, weights, bias: own_bias })?;
    with_bias(builder, result, later_bias).map(Some)
}

/// It leaves out the bias.
pub fn transposed(
    builder: &mut Builder,
    shape: &Convolution,
    operands: Operands,
    has_convolution: HasConvolution,
) -> Result<Option<Tensor>> {
    let has_vectors = [shape.channels, shape.filters].iter().all(|count| count % CHANNELS_IN_A_VECTOR == 0);
    // A library's forward kernels are the better tried, so only the shapes of usual layers take this way.
    let is_usual = shape.slides.iter().all(|slide| slide.before == slide.after && slide.dilation == 1);
    let pieces = (has_vectors && is_usual).then(|| pieces(shape, has_convolution)).flatten();
    pieces.map(|pieces| in_pieces(builder, pieces, Operands { bias: None, ..operands })).transpose()
}

pub fn of_weights(
    builder: &mut Builder,
    shape: &Convolution,
    input: Tensor,
    gradient: Tensor,
    has_convolution: HasConvolution,
) -> Result<Option<Tensor>> {
    let padded = with_padded_channels(shape);
    let Some(pieces) = pieces(&padded, has_convolution) else { return Ok(None) };
    let last = shape.slides.len() + 1;
    let input = builder.pad(input, last, padded.channels)?;
    let mut terms = Vec::new();
    for (images, piece) in pieces {
        let input = builder.slice(input, 0, images.clone())?;
        let weights = builder.slice(gradient, 0, images)?;
        terms.push(call(builder, piece, Operands { input, weights, bias: None })?);
    }
    let sum = summed(builder, &terms)?;
    builder.slice(sum, last, 0..shape.channels / shape.groups).map(Some)
}

fn with_padded_channels(shape: &Convolution) -> Convolution {
    let channels = match shape.channels {
        channels if shape.groups > 1 || !shape.dtype.is_half() => channels,
        ..=CHANNELS_OF_AN_IMAGE => CHANNELS_OF_AN_IMAGE,
        channels => channels.next_multiple_of(CHANNELS_IN_A_VECTOR),
    };
    Convolution { channels, ..shape.clone() }
}

fn pieces(shape: &Convolution, has_convolution: HasConvolution) -> Option<Vec<Piece>> {
    let elements = |extents: Vec<u64>| extents.into_iter().fold(1, u64::saturating_mul);
    let [input, second, result] = Convolution { batch: 1, ..shape.clone() }.extents().map(elements);
    let image = input.max(if shape.direction == Direction::OfWeights { second } else { result });
    let images = MOST_ELEMENTS_IN_A_CALL / image;
    if images == 0 || shape.dtype == DType::F64 {
        return None;
    }
    let piece_at = |start: u64| {
        let batch = images.min(shape.batch - start);
        (start..start + batch, Convolution { batch, ..shape.clone() })
    };
    let last_start = (shape.batch - 1) / images * images;
    let is_supported = [0, last_start].into_iter().all(|start| has_convolution(&piece_at(start).1));
    is_supported.then(|| (0..shape.batch).step_by(images as usize).map(piece_at).collect())
}

fn in_pieces(builder: &mut Builder, pieces: Vec<Piece>, operands: Operands) -> Result<Tensor> {
    let mut results = Vec::new();
    for (images, piece) in pieces {
        let input = builder.slice(operands.input, 0, images)?;
        results.push(call(builder, piece, Operands { input, ..operands })?);
    }
    joined(builder, &results, 0)
}

fn call(
    builder: &mut Builder,
    shape: Convolution,
    Operands { input, weights, bias }: Operands,
) -> Result<Tensor> {
    let operands = Vec::from_iter([input, weights].into_iter().chain(bias));
    let spec = result_spec(&shape)?;
    let epilogue = Epilogue { bias: bias.map(|_| 2), ..Default::default() };
    Ok(builder.add(Primitive::Convolution(Box::new(shape), Box::new(epilogue)), &operands, spec))
}
