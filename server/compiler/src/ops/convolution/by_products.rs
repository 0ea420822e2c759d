//! Convolution as GEMMs, on a copy in which each window is a row.

use telegpu_graph::ops::{Convolution, Gemm, Slide};
use telegpu_graph::{Result, Scalar};

use super::parts::{Operands, joined, result_spec, summed, with_bias};
use crate::ir::dataflow::{Primitive, Tensor};
use crate::ops::builder::Builder;
use crate::ops::gemm;

/// The copy is made for this many bytes of windows at a time, unless that would take more than `MOST_PIECES`.
const PIECE_BYTES: f64 = (128 << 20) as f64;
const MOST_PIECES: f64 = 256.0;

fn pieces(shape: &Convolution) -> u64 {
    let taps = shape.slides.iter().map(|slide| slide.taps as f64).product::<f64>();
    let pixels = shape.batch as f64 * shape.slides.iter().map(|slide| slide.steps as f64).product::<f64>();
    let bytes = pixels * taps * shape.channels as f64 * shape.dtype.size() as f64;
    if taps == 1.0 { 1 } else { (bytes / PIECE_BYTES).ceil().min(MOST_PIECES) as u64 }
}

/// Each group has one product, of its gradient with its windows.
pub fn of_weights(
    builder: &mut Builder,
    shape: &Convolution,
    input: Tensor,
    gradient: Tensor,
) -> Result<Tensor> {
    let Convolution { batch, filters, groups, .. } = *shape;
    let mut attributes = Gemm::default();
    attributes.trans_a = true;
    attributes.tf32 = shape.tf32;
    let images = batch.div_ceil(pieces(shape));
    let mut terms = Vec::new();
    for start in (0..batch).step_by(images as usize) {
        let images = start..batch.min(start + images);
        let input = builder.slice(input, 0, images.clone())?;
        let gradient = builder.slice(gradient, 0, images)?;
        let pixels = builder.spec(gradient).elements() / filters;
        let by_pixel = builder.reshape(gradient, &[pixels, groups, filters / groups])?;
        let by_group = builder.permute(by_pixel, &[1, 0, 2])?;
        let rows = rows_by_group(builder, shape, input, pixels)?;
        terms.push(gemm::decompose(builder, &attributes, &[by_group, rows], true)?);
    }
    let sum = summed(builder, &terms)?;
    builder.reshape(sum, result_spec(shape)?.shape())
}

/// Gives the windows as groups × pixels × a group's terms.
fn rows_by_group(builder: &mut Builder, shape: &Convolution, input: Tensor, pixels: u64) -> Result<Tensor> {
    let Convolution { channels, groups, .. } = *shape;
    let taps: u64 = shape.along(|slide| slide.taps).iter().product();
    let windows = builder.windows(input, 1, &shape.slides, Scalar::Int(0))?;
    let by_tap = builder.reshape(windows, &[pixels, taps, groups, channels / groups])?;
    let by_group = builder.permute(by_tap, &[2, 0, 1, 3])?;
    builder.reshape(by_group, &[groups, pixels, taps * channels / groups])
}

pub fn convolve(builder: &mut Builder, shape: &Convolution, operands: Operands) -> Result<Tensor> {
    let pieces = pieces(shape);
    let mut by_batch = Vec::new();
    let images = shape.batch.div_ceil(pieces);
    let first = shape.slides[0];
    let rows = first.steps.div_ceil(pieces.div_ceil(shape.batch));
    for start in (0..shape.batch).step_by(images as usize) {
        let mut piece = Convolution { batch: images.min(shape.batch - start), ..shape.clone() };
        let input = builder.slice(operands.input, 0, start..start + piece.batch)?;
        let mut by_rows = Vec::new();
        for row in (0..first.steps).step_by(rows as usize) {
            let before = first.before - (row * first.stride) as i64;
            piece.slides[0] = Slide { steps: rows.min(first.steps - row), before, ..first };
            by_rows.push(multiply(builder, &piece, Operands { input, ..operands })?);
        }
        by_batch.push(joined(builder, &by_rows, 1)?);
    }
    joined(builder, &by_batch, 0)
}

fn multiply(
    builder: &mut Builder,
    shape: &Convolution,
    Operands { input, weights, bias }: Operands,
) -> Result<Tensor> {
    let Convolution { channels, filters, groups, .. } = *shape;
    let spec = result_spec(shape)?;
    let pixels = spec.elements() / filters;
    let taps: u64 = shape.along(|slide| slide.taps).iter().product();
    let terms = taps * channels / groups;
    let mut attributes = Gemm::default();
    attributes.trans_b = true;
    attributes.tf32 = shape.tf32;

    if groups == 1 {
        let windows = builder.windows(input, 1, &shape.slides, Scalar::Int(0))?;
        let rows = builder.reshape(windows, &[pixels, terms])?;
        let weights = builder.reshape(weights, &[filters, terms])?;
        let operands = Vec::from_iter([rows, weights].into_iter().chain(bias));
        let product = gemm::decompose(builder, &attributes, &operands, true)?;
        // Without a reshape in between, the GEMM can take in a residual and an activation.
        let node = &mut builder.flow.nodes[product];
        if let Primitive::Gemm(_) = node.op {
            node.spec = spec.clone();
        }
        return builder.reshape(product, spec.shape());
    }
    let rows = rows_by_group(builder, shape, input, pixels)?;
    let weights = builder.reshape(weights, &[groups, filters / groups, terms])?;
    let products = gemm::decompose(builder, &attributes, &[rows, weights], true)?;
    let by_pixel = builder.permute(products, &[1, 0, 2])?;
    let result = builder.reshape(by_pixel, spec.shape())?;
    with_bias(builder, result, bias)
}
