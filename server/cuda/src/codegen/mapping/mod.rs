//! Decides how a loop's points are spread over threads.
//!
//! A thread takes `width` neighbours along one axis, which move in one access, at each of `depth` places, whose loads
//! are in flight together.

mod lines;

use telegpu_compiler::ir::{Access, Loop};

const VECTOR_BYTES: u64 = 16;
const MOST_WIDTH: u64 = 8;
const BLOCK_THREADS: u64 = 256;
const WARP: u64 = 32;
/// A multiprocessor is busy with about this many threads.
const THREADS_TO_FILL: u64 = 1024;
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
    /// How far apart the threads of a line are in their block.
    pub spacing: u64,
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
                code.sort_axes(|other| [axis, last].iter().position(|&late| late == other));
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
