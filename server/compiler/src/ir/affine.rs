//! Positions that are linear in the coordinates of a loop.
//!
//! Every access of a loop is of this form, so that a back end can see at a glance which ones are contiguous.

use std::ops::Range;

use telegpu_graph::dense_strides;

/// `offset + Σ stride · coordinate`, with one stride for each axis, outermost first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: i64,
    pub strides: Vec<i64>,
}

/// Why a position, seen through a view, is not linear.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Obstacle {
    /// It may become linear once this axis is cut into an outer one and an inner one of that extent.
    Split {
        axis: usize,
        inner: u64,
    },
    Irregular,
}

/// One axis of a view, after its neighbours have been merged with it wherever their strides allow.
#[derive(Clone, Copy)]
struct Run {
    extent: i64,
    stride: i64,
}

impl Affine {
    pub fn new(offset: i64, strides: impl Into<Vec<i64>>) -> Self {
        Self { offset, strides: strides.into() }
    }

    /// Counts the elements of a tensor of this shape in their order.
    pub fn dense(shape: &[u64]) -> Self {
        Self::new(0, dense_strides(shape))
    }

    /// Whether this counts the elements of that shape in their order. The strides of axes of extent 1 mean nothing.
    pub fn is_dense(&self, shape: &[u64]) -> bool {
        self.offset == 0 && matches!(runs(shape, &self.strides)[..], [] | [Run { stride: 1, .. }])
    }

    /// Returns the lowest and the highest value over these ranges of the coordinates, none of which is empty.
    pub fn span(&self, bounds: impl IntoIterator<Item = Range<u64>>) -> (i128, i128) {
        let mut lowest = i128::from(self.offset);
        let mut highest = lowest;
        for (&stride, bound) in self.strides.iter().zip(bounds) {
            let [first, last] = [bound.start, bound.end - 1].map(|at| i128::from(stride) * i128::from(at));
            lowest += first.min(last);
            highest += first.max(last);
        }
        (lowest, highest)
    }

    /// Puts a linear function of other coordinates in place of each of this one's. There is at least one.
    pub(crate) fn at(&self, coordinates: &[Self]) -> Self {
        let mut result = Self::new(self.offset, vec![0; coordinates[0].strides.len()]);
        for (&stride, coordinate) in self.strides.iter().zip(coordinates) {
            // Far outside a tensor, a position may wrap around. It is never loaded there.
            let add = |sum: &mut i64, term: i64| *sum = sum.wrapping_add(stride.wrapping_mul(term));
            add(&mut result.offset, coordinate.offset);
            result.strides.iter_mut().zip(&coordinate.strides).for_each(|(sum, &term)| add(sum, term));
        }
        result
    }

    /// Takes this as a position in a dense tensor of `shape`, and returns what `view` makes of that element's
    /// coordinates. The result is right only while the loop's coordinates are within `bounds`.
    pub(crate) fn through(
        &self,
        bounds: &[Range<u64>],
        shape: &[u64],
        view: &Self,
    ) -> Result<Self, Obstacle> {
        let runs = runs(shape, &view.strides);
        let origin = self.at_start_of(bounds);
        let moves = |bound: &Range<u64>| bound.end - bound.start > 1;
        let strides =
            self.strides.iter().zip(bounds).map(|(&stride, bound)| stride * i64::from(moves(bound)));
        let strides = Vec::from_iter(strides);

        // The position is linear as long as no coordinate of the view ever carries into the next.
        let mut unit = 1;
        for run in &runs[..runs.len().saturating_sub(1)] {
            let digit = |number: i64| number / unit % run.extent;
            let along_run = Self::new(0, Vec::from_iter(strides.iter().map(|&stride| digit(stride))));
            let (lowest, highest) = along_run.span(bounds.iter().map(|bound| 0..bound.end - bound.start));
            let first = i128::from(digit(origin));
            if first + lowest < 0 || first + highest >= run.extent.into() {
                return Err(suggest_split(&along_run.strides, bounds, run.extent));
            }
            unit *= run.extent;
        }

        let strides = Vec::from_iter(strides.iter().map(|&stride| distance(&runs, stride)));
        let mut result = Self::new(0, strides);
        let wanted = view.offset.wrapping_add(distance(&runs, origin));
        result.offset = wanted.wrapping_sub(result.at_start_of(bounds));
        Ok(result)
    }

    fn at_start_of(&self, bounds: &[Range<u64>]) -> i64 {
        let terms =
            self.strides.iter().zip(bounds).map(|(stride, bound)| stride.wrapping_mul(bound.start as i64));
        terms.fold(self.offset, i64::wrapping_add)
    }
}

/// The runs come innermost first.
fn runs(shape: &[u64], strides: &[i64]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (&extent, &stride) in shape.iter().zip(strides).rev().filter(|&(&extent, _)| extent != 1) {
        match runs.last_mut() {
            Some(inner) if inner.stride.checked_mul(inner.extent) == Some(stride) => {
                inner.extent *= extent as i64
            }
            _ => runs.push(Run { extent: extent as i64, stride }),
        }
    }
    runs
}

/// Returns how far a view moves when its dense position moves by `steps`.
fn distance(runs: &[Run], mut steps: i64) -> i64 {
    let mut distance = 0_i64;
    for run in runs {
        distance = distance.wrapping_add((steps % run.extent).wrapping_mul(run.stride));
        steps /= run.extent;
    }
    distance
}

/// Looks for an axis that runs through a view's axis of this extent several times.
fn suggest_split(steps: &[i64], bounds: &[Range<u64>], extent: i64) -> Obstacle {
    let split = steps.iter().zip(bounds).enumerate().find_map(|(axis, (step, bound))| {
        let inner = extent.checked_div(step.abs())? as u64;
        let length = bound.end - bound.start;
        let fits = extent % step == 0 && length > inner && length.is_multiple_of(inner);
        fits.then_some(Obstacle::Split { axis, inner })
    });
    split.unwrap_or(Obstacle::Irregular)
}
