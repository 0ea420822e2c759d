//! Decides how a loop's points are spread over threads.
//!
//! A thread takes `width` neighbours along one axis, which move in one access, at each of `depth` places, whose loads
//! are in flight together.

use telegpu_compiler::ir::{Access, Axis, Loop};

const VECTOR_BYTES: u64 = 16;
const MOST_WIDTH: u64 = 8;
const BLOCK_THREADS: u64 = 256;
const MOST_BLOCK_THREADS: u64 = 1024;
const WARP: u64 = 32;
/// A multiprocessor is busy with about this many threads.
const THREADS_TO_FILL: u64 = 1024;
/// A thread can keep this many points of a line in registers between the passes over it.
const MOST_RESIDENT_POINTS: u64 = 32;
const MOST_DEPTH: u64 = 16;
/// With fewer threads on a line, a warp's load touches so many cache lines that the cache becomes the limit.
const LEAST_TEAM: u64 = 4;
/// Code of more values than this keeps a thread busy enough with few points.
const LONG_CODE: usize = 40;

pub struct Mapping {
    pub kind: Kind,
    /// The axis along which a thread's neighbours lie.
    pub vector_axis: usize,
    pub width: u64,
    pub depth: u64,
    pub threads: u64,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// Threads take the points in their order.
    Pointwise,
    /// Some loads are contiguous along the last axis but one, so a thread takes its depth along that. The block has this
    /// many threads side by side along the last axis.
    Tiled {
        across: u64,
    },
    Lines(Lines),
}

/// The kept axes come first, and the reduced ones last.
#[derive(Clone, Copy)]
pub struct Lines {
    /// Whether a thread's neighbours lie in one line. Otherwise each lies in another.
    pub is_along: bool,
    pub threads_per_line: u64,
    /// Whether the threads take a whole line at once, and so keep its values from pass to pass.
    pub is_resident: bool,
    /// A line is cut into this many shares, each for another block. With more than one, each pass is a launch.
    pub splits: u64,
    /// The length of a line and of a share, in steps of one thread.
    pub steps: u64,
    pub share: u64,
}

impl Mapping {
    /// Also puts the loop's axes in the order that the mapping needs.
    pub fn choose(code: &mut Loop, multiprocessors: u64) -> Self {
        let threads_to_fill = multiprocessors * THREADS_TO_FILL;
        if code.has_lines() {
            return Self::of_lines(code, threads_to_fill);
        }
        let last = code.axes.len() - 1;
        let is_across = |access: &Access| access.position.strides[last].abs() > 1;
        let transposed = (0..last).map(|axis| (axis, contiguous_bytes(code, axis, is_across)));
        let all_bytes: f64 = accesses(code).map(|access| code.bytes_of(access, false)).sum();
        match transposed.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((axis, bytes)) if bytes > all_bytes / 16.0 && !is_transposed_within_a_warp(code, axis) => {
                reorder(code, |other| [axis, last].iter().position(|&late| late == other));
                Self::tiled(code)
            }
            _ => Self::pointwise(code, threads_to_fill),
        }
    }

    fn pointwise(code: &Loop, threads_to_fill: u64) -> Self {
        let vector_axis = code.axes.len() - 1;
        let width = width_along(code, vector_axis).min(most_width_for_strides(code, vector_axis));
        let widest = accesses(code).map(|access| access.dtype.size() as u64).max().unwrap_or(4);
        let is_large = code.points() / width >= 4 * threads_to_fill && code.values.len() < LONG_CODE;
        let depth = if is_large { (2 * VECTOR_BYTES / (width * widest)).clamp(1, 8) } else { 1 };
        Self { kind: Kind::Pointwise, vector_axis, width, depth, threads: BLOCK_THREADS }
    }

    fn tiled(code: &Loop) -> Self {
        let vector_axis = code.axes.len() - 1;
        let [rows, columns] = [vector_axis - 1, vector_axis].map(|axis| code.axes[axis].extent);
        let width = width_along(code, vector_axis).min(4);
        let depth = match width_along(code, vector_axis - 1) {
            1 => rows.min(if width == 1 { 8 } else { 4 }),
            depth => depth.min(if code.values.len() <= 4 { 8 } else { 4 }),
        };
        let most_across = columns.div_ceil(width).next_power_of_two();
        let most_down = rows.div_ceil(depth).next_power_of_two();
        let usual = if width == 1 { WARP } else { 16 };
        let across = usual.max(BLOCK_THREADS / most_down).min(most_across).min(BLOCK_THREADS);
        let threads = (across * most_down).clamp(WARP, BLOCK_THREADS);
        Self { kind: Kind::Tiled { across }, vector_axis, width, depth, threads }
    }

    fn of_lines(code: &mut Loop, threads_to_fill: u64) -> Self {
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
        reorder(code, |axis| (is_reduced[axis], Some(axis) == across));
        code.merge_axes();

        let kept_axes = code.axes.iter().filter(|axis| !axis.is_reduced).count();
        let visits = code.passes().iter().filter(|pass| pass.visits_points()).count();
        let widest = code.values.iter().map(|value| value.dtype.size() as u64).max().unwrap_or(4);
        let vector_axis = if across.is_some() { kept_axes - 1 } else { code.axes.len() - 1 };
        let width = width_along(code, vector_axis).min(most_width);
        let most_points = if widest > 4 { MOST_RESIDENT_POINTS / 2 } else { MOST_RESIDENT_POINTS };
        let job = Job {
            lines: code.points() / code.line_length(),
            length: code.line_length(),
            width,
            most_depth: (most_points / width).min(MOST_DEPTH),
            revisits: visits > 1,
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
        let visits = code.passes().iter().filter(|pass| pass.visits_points()).count();
        if length != code.line_length() || visits > 1 || code.has_scan() || !has_only_line_stores(code) {
            return None;
        }
        let strides = Vec::from_iter(code.loads().map(|load| &load.access.position.strides));
        let strides = Vec::from_iter(strides.into_iter().filter(|strides| strides[reduced] != 0));
        let kept = Vec::from_iter((0..code.axes.len()).filter(|&axis| axis != reduced));
        // Neighbouring threads go along the inner axis, and a thread's own lines along the outer one.
        let &[.., outer, inner] = &kept[..] else { return None };
        let is_shared = |strides: &&Vec<i64>| strides[outer] == 0 || strides[inner] == 0;
        let widest = code.values.iter().map(|value| value.dtype.size() as u64).max()?;
        let most_width =
            if widest > 4 || code.values.len() >= LONG_CODE { MOST_WIDTH / 2 } else { MOST_WIDTH };
        let width = (1 << code.axes[outer].extent.trailing_zeros()).min(most_width);
        let threads = code.points() / length / width;
        if width == 1
            || threads < threads_to_fill / 4
            || code.axes[inner].extent < LEAST_TEAM
            || !strides.iter().all(is_shared)
        {
            return None;
        }

        code.axes[outer].extent /= width;
        code.axes.push(Axis { extent: width, is_reduced: false });
        for position in code.positions_mut() {
            position.strides.push(position.strides[outer]);
            position.strides[outer] *= width as i64;
        }
        reorder(code, |axis| axis == reduced);
        let lines = Lines {
            is_along: false,
            threads_per_line: 1,
            is_resident: false,
            splits: 1,
            steps: length,
            share: length,
        };
        let depth = if widest <= 4 && length.is_multiple_of(8) { 8 } else { length.min(4) };
        Some(Self {
            kind: Kind::Lines(lines),
            vector_axis: code.axes.len() - 2,
            width,
            depth,
            threads: BLOCK_THREADS / 2,
        })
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
        if self.length.div_ceil(threads) <= self.most_depth {
            return (
                self.resident(false, threads, self.length),
                self.length.div_ceil(threads),
                BLOCK_THREADS,
            );
        }
        let depth = if self.width == 1 { 8 } else { 4 };
        (self.streamed(false, threads, self.length, depth, groups * threads), depth, BLOCK_THREADS)
    }

    fn resident(&self, is_along: bool, threads_per_line: u64, steps: u64) -> Lines {
        Lines { is_along, threads_per_line, is_resident: true, splits: 1, steps, share: steps }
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
        let splits = wanted.min(steps / (2 * round)).clamp(1, MOST_SPLITS_PER_THREAD * threads_per_line);
        let share = steps.div_ceil(splits).next_multiple_of(round);
        Lines { is_along, threads_per_line, is_resident: false, splits: steps.div_ceil(share), steps, share }
    }
}

fn accesses(code: &Loop) -> impl Iterator<Item = &Access> {
    code.loads().map(|load| &load.access).chain(code.stores.iter().map(|store| &store.access))
}

fn contiguous_bytes(code: &Loop, axis: usize, counts: impl Fn(&Access) -> bool) -> f64 {
    let contiguous =
        accesses(code).filter(|access| access.position.strides[axis].abs() == 1 && counts(access));
    contiguous.map(|access| code.bytes_of(access, false)).sum()
}

/// Returns the most neighbours along an axis that its narrowest contiguous access can move as one.
fn width_along(code: &Loop, axis: usize) -> u64 {
    let contiguous = || accesses(code).filter(|access| access.position.strides[axis] == 1);
    let sizes = || contiguous().map(|access| access.dtype.size() as u64);
    let (Some(narrowest), Some(widest)) = (sizes().min(), sizes().max()) else { return 1 };
    let divides_extent = 1 << code.axes[axis].extent.trailing_zeros();
    (VECTOR_BYTES / narrowest).min(2 * VECTOR_BYTES / widest).min(MOST_WIDTH).min(divides_extent)
}

/// Whether the matrices that a loop transposes are so small or so narrow that threads in their plain order read whole sectors.
fn is_transposed_within_a_warp(code: &Loop, row_axis: usize) -> bool {
    let [.., rows, columns] = code.axes[..] else { return false };
    row_axis == code.axes.len() - 2 && (columns.extent <= 8 || rows.extent * columns.extent <= 512)
}

/// A load that is not contiguous takes one neighbour at a time, so more of them only spread a warp over more cache lines.
fn most_width_for_strides(code: &Loop, axis: usize) -> u64 {
    let all_bytes: f64 = accesses(code).map(|access| code.bytes_of(access, false)).sum();
    let strided = || accesses(code).filter(|access| access.position.strides[axis].abs() > 1);
    let strided_bytes: f64 = strided().map(|access| code.bytes_of(access, false)).sum();
    if strided_bytes < all_bytes / 4.0 {
        return MOST_WIDTH;
    }
    strided().map(|access| (4 / access.dtype.size() as u64).max(1)).min().unwrap_or(MOST_WIDTH)
}

fn has_only_line_stores(code: &Loop) -> bool {
    code.stores.iter().all(|store| code.is_per_line(&store.access.position))
}

/// Sorts the axes by a key, and keeps the order of those with the same.
fn reorder<K: Ord>(code: &mut Loop, key: impl Fn(usize) -> K) {
    let mut order = Vec::from_iter(0..code.axes.len());
    order.sort_by_key(|&axis| key(axis));
    code.axes = order.iter().map(|&axis| code.axes[axis]).collect();
    code.positions_mut()
        .for_each(|position| position.strides = order.iter().map(|&axis| position.strides[axis]).collect());
}
