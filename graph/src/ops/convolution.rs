//! Convolution, its transpose, which is also its gradient with respect to the input, and the gradient of its weights.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::cost::volume;
use super::signature::{Resolved, Row, Signature};
use super::sliding::{Slide, Sliding, fitted, sizes, spatial_extents};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::limits::MAX_GEMM_EXTENT;
use crate::{DType, Dims, Result, Scalar, TensorSpec, refuse};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConvolutionOp {
    pub sliding: Sliding,
    pub groups: u64,
    tf32: bool,
    direction: Direction,
    output_padding: Option<Vec<u64>>,
    output_shape: Option<Vec<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    Forward,
    /// It takes an input with the slides' steps, and gives a result with their lengths.
    Transposed,
    /// It takes the gradient of a forward result in place of the weights, and gives their gradient.
    OfWeights,
}

/// The operands are the input, the weights and perhaps a bias, all laid out as in ONNX.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub dtype: DType,
    pub batch: u64,
    /// These count the channels of the input and of the result, over all groups.
    pub channels: u64,
    pub filters: u64,
    pub groups: u64,
    pub slides: Vec<Slide>,
    pub direction: Direction,
    pub tf32: bool,
}

impl ConvolutionOp {
    pub fn is_transposed(&self) -> bool {
        self.direction == Direction::Transposed
    }

    fn parse(given: &mut Attributes) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            sliding: Sliding::parse(given)?,
            groups: given.count("group")?.unwrap_or(1),
            tf32: given.flag("tf32")?,
            direction: Direction::Forward,
            output_padding: None,
            output_shape: None,
        }))
    }

    fn parse_transposed(given: &mut Attributes) -> Result<Box<Self>> {
        let mut op = Self::parse(given)?;
        op.direction = Direction::Transposed;
        op.output_padding = sizes(given, "output_padding", 0)?;
        op.output_shape = sizes(given, "output_shape", 1)?;
        Ok(op)
    }

    fn parse_of_weights(given: &mut Attributes) -> Result<Box<Self>> {
        let mut op = Self::parse(given)?;
        op.direction = Direction::OfWeights;
        Ok(op)
    }

    /// Returns the shape of the weights, which are the second operand unless their gradient is asked for.
    fn weights(&self, input: &[u64], second: &[u64]) -> Result<Vec<u64>> {
        match (&self.sliding.kernel, second) {
            _ if self.direction != Direction::OfWeights => Ok(second.to_vec()),
            (Some(kernel), &[_, filters, ..]) => {
                Ok([&[filters, input[1] / self.groups], &kernel[..]].concat())
            }
            (Some(_), _) => {
                refuse!(ShapeMismatch, "the gradient is {}; give it the result's shape", Dims(second))
            }
            (None, _) => {
                refuse!(InvalidGraph, "kernel_shape is missing; give the extents of the weights' window")
            }
        }
    }

    /// Returns the channels of the result, if the weights fit the input.
    fn filters(&self, input: &[u64], weights: &[u64]) -> Option<u64> {
        let (channels, filters) = match *weights {
            _ if weights.len() != input.len() || !weights[0].is_multiple_of(self.groups) => return None,
            [all, in_a_group, ..] if self.is_transposed() => (all, in_a_group.checked_mul(self.groups)?),
            [all, in_a_group, ..] => (in_a_group.checked_mul(self.groups)?, all),
            _ => return None,
        };
        (channels == input[1] && channels > 0).then_some(filters)
    }
}

impl Signature for Box<ConvolutionOp> {
    type Work = Box<Convolution>;

    const ROWS: &[Row<Self>] = &[
        ("Conv", 2..=3, ConvolutionOp::parse),
        ("ConvTranspose", 2..=3, ConvolutionOp::parse_transposed),
        ("ConvWeightGradient", 2..=2, ConvolutionOp::parse_of_weights),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let dtype = common_dtype(&inputs.dtypes(), Accepts::Floats)?;
        if self.tf32 && dtype != DType::F32 {
            refuse!(TypeMismatch, "tf32 is for f32 operands, and these are {dtype}; leave it out");
        }
        let spatial = spatial_extents(inputs.spec(0))?;
        let [input, second] = [0, 1].map(|position| inputs.spec(position).shape());
        let weights = &self.weights(input, second)?[..];
        let Some(filters) = self.filters(input, weights) else {
            let layout = if self.is_transposed() {
                "channels × filters / group"
            } else {
                "filters × channels / group"
            };
            refuse!(
                ShapeMismatch,
                "the input is {}, the weights are {}, and group is {}; the weights must be {layout} × the kernel",
                Dims(input),
                Dims(weights),
                self.groups
            );
        };
        if let Some(bias) = inputs.get(2).filter(|bias| bias.spec.shape() != [filters]) {
            refuse!(ShapeMismatch, "the bias is {}; make it a vector of {filters}", bias.spec);
        }
        let slides = if self.is_transposed() {
            let extras = fitted(&self.output_padding, "output_padding", spatial.len(), 0)?;
            let wanted = fitted(&self.output_shape, "output_shape", spatial.len(), 0)?;
            let wanted = self.output_shape.is_some().then_some(&wanted[..]);
            self.sliding.transposed(spatial, &weights[2..], &extras, wanted)?
        } else {
            self.sliding.over(spatial, &weights[2..], false)?
        };
        let convolution = Convolution {
            dtype,
            batch: input[0],
            channels: input[1],
            filters,
            groups: self.groups,
            slides,
            direction: self.direction,
            tf32: self.tf32,
        };
        let result =
            TensorSpec::new(dtype, [&[input[0], filters][..], &convolution.result_extents()].concat())?;
        let of_weights = TensorSpec::new(dtype, weights)?;
        if of_weights.elements() > MAX_GEMM_EXTENT {
            refuse!(
                LimitExceeded,
                "the weights are {}, and may have {MAX_GEMM_EXTENT} elements at most",
                Dims(weights)
            );
        }
        if self.direction != Direction::OfWeights {
            return Ok((result, Resolved::Computed(Box::new(convolution))));
        }
        if second != result.shape() {
            refuse!(ShapeMismatch, "the gradient is {}; make it {result}, like the result", Dims(second));
        }
        let has_terms = result.elements() > 0;
        let work = if has_terms {
            Resolved::Computed(Box::new(convolution))
        } else {
            Resolved::Fill(Scalar::Int(0))
        };
        Ok((of_weights, work))
    }
}

impl Convolution {
    /// Returns one number of each slide.
    pub fn along(&self, number: fn(&Slide) -> u64) -> Vec<u64> {
        self.slides.iter().map(number).collect()
    }

    pub fn is_transposed(&self) -> bool {
        self.direction == Direction::Transposed
    }

    fn result_extents(&self) -> Vec<u64> {
        self.along(if self.is_transposed() { |slide| slide.length } else { |slide| slide.steps })
    }

    /// Returns the extents of the input, the second operand and the result, each with its channels last.
    pub fn extents(&self) -> [Vec<u64>; 3] {
        let Self { batch, channels, filters, groups, .. } = *self;
        let of = |first, extent, last| [&[first], &self.along(extent)[..], &[last]].concat();
        let before = |channels| of(batch, |slide| slide.length, channels);
        let after = |channels| of(batch, |slide| slide.steps, channels);
        let weights = |all, others: u64| of(all, |slide| slide.taps, others / groups);
        match self.direction {
            Direction::Forward => [before(channels), weights(filters, channels), after(filters)],
            Direction::Transposed => [after(channels), weights(channels, filters), before(filters)],
            Direction::OfWeights => [before(channels), after(filters), weights(filters, channels)],
        }
    }

    /// Whether each channel has one filter to itself.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.channels && self.groups == self.filters
    }

    pub fn cost(&self) -> Cost {
        let [lengths, steps, taps] = [
            self.along(|slide| slide.length),
            self.along(|slide| slide.steps),
            self.along(|slide| slide.taps),
        ]
        .map(|extents| volume(&extents));
        let [batch, channels, filters] = [self.batch, self.channels, self.filters].map(|count| count as f64);
        let weights = filters * channels / self.groups as f64 * taps;
        // A transposed convolution with strides also multiplies the zeros that its dilation puts between the taps.
        let gaps = self.along(|slide| if slide.stride > 1 { slide.dilation } else { 1 });
        let multiplications =
            batch * steps * weights * if self.is_transposed() { volume(&gaps) } else { 1.0 };
        let [read, written] = if self.is_transposed() { [steps, lengths] } else { [lengths, steps] };
        // Small groups leave a card's matrix units idle, so each of their multiplications counts as a read.
        let unshared = multiplications / (filters / self.groups as f64).max(1.0).powi(2) / 4.0;
        let elements = batch * (read * channels + written * filters) + weights + unshared;
        let bytes_moved = elements * self.dtype.size() as f64;
        Cost { dtype: self.dtype, flops: 2.0 * multiplications, bytes_moved, products: 1.0 }
    }
}
