//! Spreads the lines of a loop over threads.

use telegpu_compiler::ir::{Axis, Loop};

use super::{
    BLOCK_THREADS, Kind, LONG_CODE, Lines, MOST_WIDTH, Mapping, VECTOR_BYTES, WARP, contiguous_bytes,
    width_along,
};

const MOST_BLOCK_THREADS: u64 = 1024;
/// A thread can keep this many points of a line in registers between the passes over it.
const MOST_RESIDENT_POINTS: u64 = 32;
const MOST_DEPTH: u64 = 16;
/// The splits lie along a grid's second axis, which ends here.
const MOST_SPLITS: u64 = 65_535;
/// With fewer threads on a line, a warp's load touches so many cache lines that the cache becomes the limit.
const LEAST_TEAM: u64 = 4;

impl Mapping {
    pub(super) fn of_lines(code: &mut Loop, threads_to_fill: u64) -> Self {
        let is_reduced = Vec::from_iter(code.axes.iter().map(|axis| axis.is_reduced));
        let innermost_reduced = is_reduced.iter().rposition(|&is_reduced| is_reduced);
        let bytes_along = |axis| contiguous_bytes(code, axis, |access| !code.is_per_line(&access.position));
        let kept = (0..is_reduced.len()).filter(|&axis| !is_reduced[axis]);
        let across = kept.max_by(|&a, &b| bytes_along(a).total_cmp(&bytes_along(b)));
        let across = across.filter(|&axis| bytes_along(axis) > innermost_reduced.map_or(0.0, bytes_along));
        if across.is_none()
            && let Some(mapping) = Self::of_pairs(code, threads_to_fill)
        {
            return mapping;
        }
        // A line of a few bytes is too little work for a thread, so that takes several neighbouring ones.
        let narrowest = code.loads().map(|load| load.access.dtype.size() as u64).min().unwrap_or(4);
        let is_tiny = code.line_length() * narrowest <= VECTOR_BYTES / 2 && has_only_line_stores(code);
        let most_width = if across.is_some() || !is_tiny { MOST_WIDTH } else { MOST_WIDTH / 2 };
        let innermost_kept = code.axes.iter().rposition(|axis| !axis.is_reduced && axis.extent > 1);
        let across = across.or(innermost_kept.filter(|_| is_tiny));
        // The reduced axes keep their order, which gives a point its position in its line.
        code.sort_axes(|axis| (is_reduced[axis], Some(axis) == across));
        code.merge_axes();

        let kept_axes = code.axes.iter().filter(|axis| !axis.is_reduced).count();
        let vector_axis = if across.is_some() { kept_axes - 1 } else { code.axes.len() - 1 };
        let width = width_along(code, vector_axis).min(most_width);
        if across.is_some()
            && width == 1
            && let Some(mapping) = Self::of_short_unaligned_lines(code, vector_axis, threads_to_fill)
        {
            return mapping;
        }
        let most_points = if has_wide_values(code) { MOST_RESIDENT_POINTS / 2 } else { MOST_RESIDENT_POINTS };
        let job = Job {
            lines: code.points() / code.line_length(),
            length: code.line_length(),
            width,
            most_depth: (most_points / width).min(MOST_DEPTH),
            revisits: revisits(code),
            stores_points: !has_only_line_stores(code),
            threads_to_fill,
        };
        let (lines, depth, threads) =
            if across.is_some() { job.across(code.axes[vector_axis].extent / width) } else { job.along() };
        Self { kind: Kind::Lines(lines), vector_axis, width, depth, threads }
    }

    /// Maps a reduction over every pair of rows of two tensors, such as their distances. That is bound by the L1 cache, so
    /// a thread takes whole lines, and several that share a row.
    fn of_pairs(code: &mut Loop, threads_to_fill: u64) -> Option<Self> {
        let reduced = code.axes.iter().position(|axis| axis.is_reduced)?;
        let length = code.axes[reduced].extent;
        if length != code.line_length() || revisits(code) || code.has_scan() || !has_only_line_stores(code) {
            return None;
        }
        let kept = Vec::from_iter((0..code.axes.len()).filter(|&axis| axis != reduced));
        let &[.., outer, inner] = &kept[..] else { return None };
        let is_shared = |strides: &[i64]| [reduced, outer, inner].iter().any(|&axis| strides[axis] == 0);
        let is_light = !has_wide_values(code) && code.values.len() < LONG_CODE;
        let most_width = if is_light { MOST_WIDTH } else { MOST_WIDTH / 2 };
        let width_of = |axis: usize| (1 << code.axes[axis].extent.trailing_zeros()).min(most_width);
        // A thread's own lines lie along one axis, and neighbouring threads go along the other.
        let [own, other] = if width_of(inner) > width_of(outer) { [inner, outer] } else { [outer, inner] };
        let width = width_of(own);
        let fills_the_card = code.points() / length / width >= threads_to_fill / 4;
        let are_all_shared = code.loads().all(|load| is_shared(&load.access.position.strides));
        if width == 1 || !fills_the_card || code.axes[other].extent < LEAST_TEAM || !are_all_shared {
            return None;
        }
        let depth = if is_light && length.is_multiple_of(8) { 8 } else { length.min(4) };
        Some(Self::of_whole_lines(code, [own, other], width, depth))
    }

    /// Where short lines lie side by side in an odd number, a thread would take only one, and have too few loads in flight.
    /// It takes several along another axis instead.
    fn of_short_unaligned_lines(code: &mut Loop, side_by_side: usize, threads_to_fill: u64) -> Option<Self> {
        const WIDTH: u64 = 4;
        let length = code.line_length();
        let own = (0..side_by_side).rfind(|&axis| code.axes[axis].extent.is_multiple_of(WIDTH))?;
        let suits = length <= 4
            && code.axes[side_by_side].extent >= WARP
            && code.points() / length >= 2 * threads_to_fill;
        suits.then(|| Self::of_whole_lines(code, [own, side_by_side], WIDTH, length))
    }

    /// Gives each thread `width` whole lines that are neighbours along `own`. Neighbouring threads go along `other`.
    fn of_whole_lines(code: &mut Loop, [own, other]: [usize; 2], width: u64, depth: u64) -> Self {
        let vector_axis = code.axes.iter().filter(|axis| !axis.is_reduced).count();
        let added = code.axes.len();
        code.axes[own].extent /= width;
        code.axes.push(Axis { extent: width, is_reduced: false });
        for position in code.positions_mut() {
            position.strides.push(position.strides[own]);
            position.strides[own] *= width as i64;
        }
        let is_reduced = Vec::from_iter(code.axes.iter().map(|axis| axis.is_reduced));
        code.sort_axes(|axis| (is_reduced[axis], axis == added, axis == other));
        let steps = code.line_length();
        let is_resident = steps <= depth;
        let lines = Lines {
            is_along: false,
            threads_per_line: 1,
            spacing: 1,
            is_resident,
            splits: 1,
            steps,
            share: steps,
        };
        Self { kind: Kind::Lines(lines), vector_axis, width, depth, threads: BLOCK_THREADS / 2 }
    }
}

/// The sizes of a loop with lines. Both ways to map it return the lines, the depth and the threads of a block.
struct Job {
    lines: u64,
    length: u64,
    width: u64,
    /// The greatest depth at which a thread's values still fit its registers.
    most_depth: u64,
    /// Whether several passes go over each line.
    revisits: bool,
    stores_points: bool,
    threads_to_fill: u64,
}

impl Job {
    fn along(&self) -> (Lines, u64, u64) {
        let steps = self.length / self.width;
        // With few lines, each thread takes one step, so that the whole takes as little time as it can.
        let usual_depth = (self.most_depth / 2).max(1);
        let wanted_depth = (self.lines.saturating_mul(steps) / self.threads_to_fill).clamp(1, usual_depth);
        let has_many_lines = self.lines * BLOCK_THREADS >= self.threads_to_fill;
        let most_threads = if self.revisits || !has_many_lines { MOST_BLOCK_THREADS } else { BLOCK_THREADS };
        let mut threads = steps.div_ceil(wanted_depth).next_power_of_two().min(most_threads);
        let slots = |threads: u64| steps.next_multiple_of(threads);
        if wanted_depth > 1
            && threads > 1
            && slots(threads / 2) < slots(threads)
            && steps.div_ceil(threads / 2) <= self.most_depth
        {
            threads /= 2;
        }
        // Loads of a short line meet in the cache, but stores that lie far apart each write a part of a sector.
        if steps >= 2 * LEAST_TEAM || self.stores_points {
            threads = threads.max(LEAST_TEAM.min(steps.next_power_of_two()));
        }
        if steps.div_ceil(threads) <= self.most_depth {
            return (
                self.resident(true, threads, steps),
                steps.div_ceil(threads),
                threads.max(BLOCK_THREADS / 2),
            );
        }
        // Few blocks at a time leave a line in the cache for its next pass.
        let threads = if self.revisits { MOST_BLOCK_THREADS / 2 } else { BLOCK_THREADS };
        let depth = (16 / self.width).clamp(2, 8);
        (self.streamed(true, threads, steps, depth, self.lines * threads), depth, threads)
    }

    fn across(&self, side_by_side: u64) -> (Lines, u64, u64) {
        let side_by_side = side_by_side.next_power_of_two();
        let least_across = side_by_side.min(if self.width == 1 { WARP } else { WARP / 2 });
        let groups = self.lines / self.width;
        let to_fill = self.threads_to_fill.div_ceil(groups).next_power_of_two();
        // Where few lines lie side by side, a warp must also go along them to read whole sectors.
        let threads = to_fill
            .max(WARP / side_by_side)
            .min(BLOCK_THREADS / least_across)
            .min(self.length.next_power_of_two());
        let teams_in_a_block = BLOCK_THREADS / threads;
        let spacing = if side_by_side < WARP { side_by_side.min(teams_in_a_block) } else { teams_in_a_block };
        let resident_depth = self.length.div_ceil(threads);
        let (lines, depth) = if resident_depth <= self.most_depth {
            (self.resident(false, threads, self.length), resident_depth)
        } else {
            let depth = if self.width == 1 { 8 } else { 4 };
            (self.streamed(false, threads, self.length, depth, groups * threads), depth)
        };
        (Lines { spacing, ..lines }, depth, BLOCK_THREADS)
    }

    fn resident(&self, is_along: bool, threads_per_line: u64, steps: u64) -> Lines {
        Lines { is_along, threads_per_line, spacing: 1, is_resident: true, splits: 1, steps, share: steps }
    }

    fn streamed(
        &self,
        is_along: bool,
        threads_per_line: u64,
        steps: u64,
        depth: u64,
        all_threads: u64,
    ) -> Lines {
        const MOST_SPLITS_PER_THREAD: u64 = 8;
        let round = threads_per_line * depth;
        let is_full =
            all_threads >= if self.revisits { self.threads_to_fill / 2 } else { self.threads_to_fill };
        let wanted = if is_full { 1 } else { (4 * self.threads_to_fill).div_ceil(all_threads) };
        // Every block of a later pass gathers the parts of all splits, which must stay little beside its own share.
        let most_splits =
            (MOST_SPLITS_PER_THREAD * threads_per_line).max((steps / 8).isqrt()).min(MOST_SPLITS);
        let splits = wanted.min(steps / (2 * round)).clamp(1, most_splits);
        let share = steps.div_ceil(splits).next_multiple_of(round);
        Lines {
            is_along,
            threads_per_line,
            spacing: 1,
            is_resident: false,
            splits: steps.div_ceil(share),
            steps,
            share,
        }
    }
}

fn has_only_line_stores(code: &Loop) -> bool {
    code.stores.iter().all(|store| code.is_per_line(&store.access.position))
}

/// Whether several passes go over each line.
fn revisits(code: &Loop) -> bool {
    code.passes().iter().filter(|pass| pass.visits_points()).count() > 1
}

/// Whether a value takes two registers.
fn has_wide_values(code: &Loop) -> bool {
    code.values.iter().any(|value| value.dtype.size() > 4)
}
