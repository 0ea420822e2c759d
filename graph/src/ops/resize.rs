//! `Resize`, which interpolates along each axis in turn.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::inputs::{distinct_axes, extents};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs, Role};
use crate::{Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interpolation {
    Nearest(Rounding),
    Linear,
    Cubic { coefficient: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Alignment {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    PixelCenter,
    Corners,
    /// Where a scale gives a fractional extent, the last corner is that of the extent rounded down.
    PytorchCorners,
    Asymmetric,
    Crop,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Aspect {
    Stretch,
    NotLarger,
    NotSmaller,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResizeOp {
    interpolation: Interpolation,
    alignment: Alignment,
    aspect: Aspect,
    antialiases: bool,
    excludes_outside: bool,
    extrapolation: f64,
    axes: Option<Vec<i64>>,
    scales: Option<Vec<f64>>,
    sizes: Option<Vec<i64>>,
}

#[derive(Clone, Debug)]
pub struct Resize {
    pub interpolation: Interpolation,
    /// Whether taps outside the input get no weight. Otherwise they repeat its edge.
    pub excludes_outside: bool,
    /// What a position outside the input gives, if it is not interpolated like any other.
    pub extrapolation: Option<f64>,
    /// Only the axes that change are listed.
    pub axes: Vec<ResizedAxis>,
}

/// The result's position `x` lies at `(x + shift) · numerator / denominator + offset` in the input. The quotient is left
/// to the end, so that a position that is exactly a whole number or a half stays one.
#[derive(Clone, Copy, Debug)]
pub struct ResizedAxis {
    pub axis: usize,
    pub extent: u64,
    pub shift: f64,
    pub numerator: f64,
    pub denominator: f64,
    pub offset: f64,
    /// How many times wider than usual the filter is.
    pub stretch: f64,
}

/// An axis's new extent, with the scale as a fraction.
#[derive(Clone, Copy)]
struct Scaled {
    extent: u64,
    scale: [f64; 2],
}

impl ResizeOp {
    fn parse(given: &mut Attributes) -> Result<Box<Self>> {
        use Alignment::*;
        use Rounding::*;
        let roundings =
            [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Down), ("ceil", Up)];
        let nearest = Interpolation::Nearest(given.choice("nearest_mode", &roundings)?.unwrap_or(HalfDown));
        let cubic = Interpolation::Cubic { coefficient: given.number("cubic_coeff_a", -0.75)? };
        let modes = [("nearest", nearest), ("linear", Interpolation::Linear), ("cubic", cubic)];
        let alignments = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", HalfPixelSymmetric),
            ("pytorch_half_pixel", PytorchHalfPixel),
            ("tf_half_pixel_for_nn", PixelCenter),
            ("align_corners", Corners),
            ("pytorch_align_corners", PytorchCorners),
            ("asymmetric", Asymmetric),
            ("tf_crop_and_resize", Crop),
        ];
        let aspects = [
            ("stretch", Aspect::Stretch),
            ("not_larger", Aspect::NotLarger),
            ("not_smaller", Aspect::NotSmaller),
        ];
        Ok(Box::new(Self {
            interpolation: given.choice("mode", &modes)?.unwrap_or(nearest),
            alignment: given.choice("coordinate_transformation_mode", &alignments)?.unwrap_or(HalfPixel),
            aspect: given.choice("keep_aspect_ratio_policy", &aspects)?.unwrap_or(Aspect::Stretch),
            antialiases: given.flag("antialias")?,
            excludes_outside: given.flag("exclude_outside")?,
            extrapolation: given.number("extrapolation_value", 0.0)?,
            axes: given.ints("axes")?,
            scales: given.numbers("scales")?,
            sizes: given.ints("sizes")?,
        }))
    }

    fn scaled(&self, inputs: &Inputs, lengths: &[f64]) -> Result<Vec<Scaled>> {
        let scales = inputs.value(2, "scales")?.map(|scales| scales.to_f64_vec()).or(self.scales.clone());
        let sizes = inputs.ints(&self.sizes, 3, "sizes")?.unwrap_or_default();
        let scales = scales.unwrap_or_default();
        if scales.len() + sizes.len() != lengths.len() || !(scales.is_empty() || sizes.is_empty()) {
            refuse!(
                ShapeMismatch,
                "give either scales or sizes, with one number for each of the {} axes",
                lengths.len()
            );
        }
        if let Some(scale) = scales.iter().find(|&&scale| !(scale > 0.0 && scale.is_finite())) {
            refuse!(ShapeMismatch, "a scale is {scale}; each must be a positive number");
        }
        // Exporters and ONNX Runtime multiply in f32, where ten times 0.7 is not below 7.
        let by_scale = |(&scale, &length): (&f64, &f64)| {
            let product = scale * length;
            let extent = if product < f64::from(1 << 24) { f64::from(product as f32) } else { product };
            Scaled { extent: extent as u64, scale: [scale, 1.0] }
        };
        let by_size = |(extent, &length): (u64, &f64)| Scaled { extent, scale: [extent as f64, length] };
        let stretched = Vec::from_iter(extents(&sizes)?.into_iter().zip(lengths).map(by_size));
        let order =
            |a: &&Scaled, b: &&Scaled| (a.scale[0] / a.scale[1]).total_cmp(&(b.scale[0] / b.scale[1]));
        let common = match self.aspect {
            _ if sizes.is_empty() => return Ok(scales.iter().zip(lengths).map(by_scale).collect()),
            Aspect::Stretch => None,
            Aspect::NotLarger => stretched.iter().min_by(order),
            Aspect::NotSmaller => stretched.iter().max_by(order),
        };
        let Some(&Scaled { scale, .. }) = common else { return Ok(stretched) };
        Ok(lengths
            .iter()
            .map(|length| Scaled { extent: (length * scale[0] / scale[1]).round() as u64, scale })
            .collect())
    }

    /// `crop` has the start and the end of the part that is resized, as shares of the axis.
    fn resized(
        &self,
        axis: usize,
        length: f64,
        Scaled { extent, scale }: Scaled,
        crop: [f64; 2],
    ) -> ResizedAxis {
        let exact_extent = length * scale[0] / scale[1];
        let [start, end] = crop.map(|share| share * (length - 1.0));
        let [shift, numerator, denominator, offset] = match self.alignment {
            Alignment::PytorchHalfPixel | Alignment::Corners | Alignment::PytorchCorners if extent <= 1 => {
                [0.0, 0.0, 1.0, 0.0]
            }
            Alignment::HalfPixel | Alignment::PytorchHalfPixel => [0.5, scale[1], scale[0], -0.5],
            Alignment::HalfPixelSymmetric => {
                [0.5, scale[1], scale[0], length / 2.0 * (1.0 - extent as f64 / exact_extent) - 0.5]
            }
            Alignment::PixelCenter => [0.5, scale[1], scale[0], 0.0],
            Alignment::Asymmetric => [0.0, scale[1], scale[0], 0.0],
            Alignment::Corners | Alignment::PytorchCorners => [0.0, length - 1.0, extent as f64 - 1.0, 0.0],
            Alignment::Crop if extent <= 1 => [0.0, 0.0, 1.0, (start + end) / 2.0],
            Alignment::Crop => [0.0, end - start, extent as f64 - 1.0, start],
        };
        let stretch = if self.antialiases && extent > 0 { (scale[1] / scale[0]).max(1.0) } else { 1.0 };
        ResizedAxis { axis, extent, shift, numerator, denominator, offset, stretch }
    }
}

impl Signature for Box<ResizeOp> {
    type Work = Resize;

    const ROWS: &[Row<Self>] = &[("Resize", 1..=4, ResizeOp::parse)];

    fn role(&self, position: usize) -> Role {
        if position == 0 { Role::Data } else { Role::Value }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Resize>)> {
        let input = inputs.spec(0);
        let picks = matches!(self.interpolation, Interpolation::Nearest(_));
        common_dtype(&[input.dtype()], if picks { Accepts::NumbersOrBooleans } else { Accepts::Numbers })?;
        let mut shape = input.shape().to_vec();
        let axes = self
            .axes
            .as_ref()
            .map_or_else(|| Ok((0..shape.len()).collect()), |axes| distinct_axes(axes, shape.len()))?;
        let lengths = Vec::from_iter(axes.iter().map(|&axis| shape[axis] as f64));
        let is_cropped = self.alignment == Alignment::Crop;
        let roi =
            inputs.value(1, "roi")?.filter(|_| is_cropped).map(|roi| roi.to_f64_vec()).unwrap_or_default();
        if is_cropped && (roi.len() != 2 * axes.len() || !roi.iter().all(|share| share.is_finite())) {
            refuse!(
                ShapeMismatch,
                "roi must hold a start for each of the {} axes, and then an end for each",
                axes.len()
            );
        }

        let mut changed = Vec::new();
        for (index, scaled) in self.scaled(inputs, &lengths)?.into_iter().enumerate() {
            let axis = axes[index];
            let crop = if is_cropped { [roi[index], roi[axes.len() + index]] } else { [0.0, 1.0] };
            if shape[axis] == 0 && scaled.extent > 0 {
                refuse!(
                    ShapeMismatch,
                    "axis {axis} of {input} is empty, so it cannot be resized to {}",
                    scaled.extent
                );
            }
            let is_whole =
                (lengths[index] * scaled.scale[0] / scaled.scale[1]) as f32 == scaled.extent as f32;
            if self.alignment == Alignment::Corners && !is_whole {
                refuse!(
                    Unsupported,
                    "align_corners is not supported where a scale gives a fractional extent, as on axis {axis} of {input}, \
                     since ONNX and its runtimes then disagree; give sizes instead"
                );
            }
            if scaled.scale[0] != scaled.scale[1] || crop != [0.0, 1.0] {
                changed.push(self.resized(axis, lengths[index], scaled, crop));
            }
            shape[axis] = scaled.extent;
        }
        // The axes that shrink the most go first, so that no step has more elements than the input or the result.
        let growth = |resized: &ResizedAxis| resized.extent as f64 / input.shape()[resized.axis] as f64;
        changed.sort_by(|a, b| growth(a).total_cmp(&growth(b)));
        let resize = Resize {
            interpolation: self.interpolation,
            excludes_outside: self.excludes_outside,
            extrapolation: is_cropped.then_some(self.extrapolation),
            axes: changed,
        };
        Ok((input.reshaped(shape)?, Resolved::Computed(resize)))
    }
}

impl Resize {
    pub(super) fn cost(&self, input: &TensorSpec, result: &TensorSpec) -> Cost {
        Cost::moving(3.0 * self.axes.len() as f64 * input.bytes().max(result.bytes()) as f64)
    }
}
