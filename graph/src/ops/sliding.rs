//! The window that a convolution or a pool slides over its input, which is batch × channels × one to three spatial axes.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use crate::{Dims, Result, TensorSpec, refuse};

/// No kernel, stride, dilation or padding is larger, so that libraries can count them in 32 bits, and positions cannot overflow.
const LARGEST: i64 = 1 << 20;
/// A spatial axis has at most this many elements, for the same reason.
const LONGEST_AXIS: u64 = 1 << 40;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sliding {
    pub(super) kernel: Option<Vec<u64>>,
    strides: Option<Vec<u64>>,
    dilations: Option<Vec<u64>>,
    pads: Option<Vec<u64>>,
    auto_pad: AutoPad,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum AutoPad {
    NotSet,
    Valid,
    SameUpper,
    SameLower,
}

/// The window along one axis. At the step `o`, its tap `k` lies at `o · stride + k · dilation - before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    /// The extents of the axis that is slid over, and of the axis that counts the steps.
    pub length: u64,
    pub steps: u64,
    pub taps: u64,
    pub stride: u64,
    pub dilation: u64,
    /// The padding at both ends. A negative one cuts elements off.
    pub before: i64,
    pub after: i64,
}

impl Slide {
    /// Returns how many elements lie from the first tap to the last.
    pub fn reach(&self) -> u64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// Returns the window that takes each element once.
    pub fn pointwise(length: u64) -> Self {
        Self { length, steps: length, taps: 1, stride: 1, dilation: 1, before: 0, after: 0 }
    }
}

/// Reads a list whose numbers are at least `least`.
pub(super) fn sizes(given: &mut Attributes, name: &'static str, least: i64) -> Result<Option<Vec<u64>>> {
    let Some(numbers) = given.ints(name)? else { return Ok(None) };
    if let Some(number) = numbers.iter().find(|number| !(least..=LARGEST).contains(number)) {
        refuse!(InvalidGraph, "{name} holds {number}; each must be from {least} to {LARGEST}");
    }
    Ok(Some(numbers.into_iter().map(|number| number as u64).collect()))
}

/// Checks that a list has `count` numbers, and gives that many of the usual one if there is no list.
pub(super) fn fitted(list: &Option<Vec<u64>>, name: &str, count: usize, usual: u64) -> Result<Vec<u64>> {
    match list {
        Some(list) if list.len() != count => {
            refuse!(
                ShapeMismatch,
                "{name} has {} numbers, and the input's spatial axes need {count}",
                list.len()
            )
        }
        Some(list) => Ok(list.clone()),
        None => Ok(vec![usual; count]),
    }
}

pub(super) fn spatial_extents(input: &TensorSpec) -> Result<&[u64]> {
    match input.shape() {
        [_, _, spatial @ ..] if spatial.iter().any(|&extent| extent > LONGEST_AXIS) => {
            refuse!(LimitExceeded, "the input is {input}, and a spatial axis may have 2⁴⁰ elements at most")
        }
        [_, _, spatial @ ..] if (1..=3).contains(&spatial.len()) => Ok(spatial),
        shape => refuse!(
            ShapeMismatch,
            "the input is {}; make it batch × channels × one to three more axes",
            Dims(shape)
        ),
    }
}

impl Sliding {
    pub(super) fn parse(given: &mut Attributes) -> Result<Self> {
        use AutoPad::*;
        let words =
            [("NOTSET", NotSet), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)];
        let sliding = Self {
            kernel: sizes(given, "kernel_shape", 1)?,
            strides: sizes(given, "strides", 1)?,
            dilations: sizes(given, "dilations", 1)?,
            pads: sizes(given, "pads", 0)?,
            auto_pad: given.choice("auto_pad", &words)?.unwrap_or(NotSet),
        };
        if sliding.auto_pad != NotSet && sliding.pads.iter().flatten().any(|&pad| pad > 0) {
            refuse!(InvalidGraph, "both auto_pad and pads are given; keep one");
        }
        Ok(sliding)
    }

    /// Whether a window of these taps reads every element, whatever the input's extents are.
    pub fn reads_every_element(&self, taps: &[u64]) -> bool {
        self.outlines(taps).is_ok_and(|slides| {
            slides.iter().all(|slide| {
                let has_no_gaps = slide.stride == 1 && slide.reach() as i64 <= slide.before + slide.after + 1;
                let reaches_the_end = self.pads_to_the_same() || slide.after + 1 >= slide.stride as i64;
                (slide.dilation == 1 || has_no_gaps) && slide.taps >= slide.stride && reaches_the_end
            })
        })
    }

    fn pads_to_the_same(&self) -> bool {
        matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower)
    }

    /// Returns the windows as the attributes give them, without their extents.
    fn outlines(&self, taps: &[u64]) -> Result<Vec<Slide>> {
        let rank = taps.len();
        if self.kernel.as_ref().is_some_and(|kernel| kernel != taps) {
            refuse!(ShapeMismatch, "kernel_shape differs from the weights' {}; leave it out", Dims(taps));
        }
        if taps.iter().any(|&taps| !(1..=LARGEST as u64).contains(&taps)) {
            refuse!(
                ShapeMismatch,
                "the kernel is {}; each of its extents must be from 1 to {LARGEST}",
                Dims(taps)
            );
        }
        let strides = fitted(&self.strides, "strides", rank, 1)?;
        let dilations = fitted(&self.dilations, "dilations", rank, 1)?;
        let pads = fitted(&self.pads, "pads", 2 * rank, 0)?;
        let outline = |axis: usize| Slide {
            taps: taps[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            before: pads[axis] as i64,
            after: pads[rank + axis] as i64,
            ..Slide::pointwise(0)
        };
        Ok((0..rank).map(outline).collect())
    }

    /// Shares out a total of padding between the two ends.
    fn pad(&self, slide: &mut Slide, total: i64) {
        let lesser = total.div_euclid(2);
        slide.before = if self.auto_pad == AutoPad::SameUpper { lesser } else { total - lesser };
        slide.after = total - slide.before;
    }

    /// Slides over axes of these lengths. With `rounds_up`, a last window may reach past the padding.
    pub(super) fn over(&self, lengths: &[u64], taps: &[u64], rounds_up: bool) -> Result<Vec<Slide>> {
        let mut slides = self.outlines(taps)?;
        for (slide, &length) in slides.iter_mut().zip(lengths) {
            let [length, stride, reach] = [length, slide.stride, slide.reach()].map(|size| size as i64);
            if self.pads_to_the_same() {
                let last_start = (length - 1).div_euclid(stride) * stride;
                self.pad(slide, (last_start + reach - length).max(0));
            }
            let room = length + slide.before + slide.after - reach;
            let mut last_step = room.div_euclid(stride);
            let starts_inside = (last_step + 1) * stride < length + slide.before;
            if rounds_up && self.auto_pad == AutoPad::NotSet && room % stride != 0 && starts_inside {
                last_step += 1;
            }
            if last_step < 0 || length == 0 {
                refuse!(
                    ShapeMismatch,
                    "the window spans {reach} elements, and the input's spatial axes are {}; give a larger input, or pad it",
                    Dims(lengths)
                );
            }
            slide.length = length as u64;
            slide.steps = last_step as u64 + 1;
        }
        Ok(slides)
    }

    /// Returns the windows of the convolution whose transpose takes axes of these `steps`. Its result has their lengths.
    pub(super) fn transposed(
        &self,
        steps: &[u64],
        taps: &[u64],
        extras: &[u64],
        wanted: Option<&[u64]>,
    ) -> Result<Vec<Slide>> {
        let mut slides = self.outlines(taps)?;
        for (axis, slide) in slides.iter_mut().enumerate() {
            slide.steps = steps[axis];
            let whole =
                (slide.steps as i64 - 1) * slide.stride as i64 + (slide.reach() + extras[axis]) as i64;
            let same = self.pads_to_the_same().then_some(slide.steps * slide.stride);
            match wanted.map(|wanted| wanted[axis]).or(same).map(|length| whole - length as i64) {
                // A result that is asked to be longer grows at its end.
                Some(total @ ..0) => [slide.before, slide.after] = [0, total],
                Some(total) => self.pad(slide, total),
                None => {}
            }
            let length = whole - slide.before - slide.after;
            if length < 1 || slide.steps == 0 {
                refuse!(
                    ShapeMismatch,
                    "the input's spatial axes are {}, and the pads leave nothing of them",
                    Dims(steps)
                );
            }
            slide.length = length as u64;
        }
        Ok(slides)
    }
}
