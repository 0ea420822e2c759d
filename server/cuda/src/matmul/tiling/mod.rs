//! Cuts a GEMM into tiles, each of which is a call that the library gets right. Nearly every GEMM is a single tile.
//!
//! The library's kernels keep some offsets in 32 bits, so no call has a very long extent, a row of 2 GiB, or a
//! batch that spans 2³¹ elements. A matrix that the library cannot use where it lies is *staged*: each tile of it
//! is copied to the workspace. A staged output sums the tiles of k in the accumulator's type, and is rounded once.

use telegpu_compiler::ir::{GemmStep, Matrices};
use telegpu_graph::{DType, Result, refuse};

use super::faults::{Fault, Faults, SMALLEST_STAGE, takes_algorithm_66};
use super::types::sum_dtype;

/// The longest m, n or k of a call. It is also below the extent from which NVIDIA's note CUB-10445 applies.
const MAX_EXTENT: u64 = 1 << 21;
/// Kernels put the batch in a grid dimension that ends at 65,535.
const MAX_BATCH: u64 = 32_768;
/// From this distance between two rows on, the library reads and writes wrong addresses (CUB-9572).
const FAULTY_PITCH_BYTES: u64 = 1 << 31;
/// The most elements that a batch may span, and a matrix that is multiplied by a vector (5113092, 6207926).
const MAX_SPAN: u64 = 1 << 30;
/// Tensor cores take 8-bit operands only in multiples of this many rows.
const MIN_TILE_ROWS: u64 = 16;
/// The worker's thread makes the calls, so one GEMM may not keep it for longer than these take.
const MAX_CALLS: u64 = 1 << 17;
/// The library is offered at most this much workspace for a call.
pub(super) const OFFERED_WORKSPACE_BYTES: u64 = 32 << 20;
/// Every buffer starts at a multiple of this many bytes.
pub(super) const ALIGNMENT: u64 = 256;

/// The library's quick kernels load this many bytes at a time.
const VECTOR_BYTES: u64 = 16;
/// A product with a longer m or n keeps several multiprocessors busy without splitting its sums.
const MAX_THIN_SIDE: u64 = 64;

const MAX_INT8_ROWS: u64 = 65_536;
/// A batch that the library may refuse is taken apart up to this size. A larger one is left for the library to try.
const MAX_SINGLE_INT8_PRODUCTS: u64 = 4096;
/// A shared operand is safe from this size on.
const OVERREAD_OPERAND_BYTES: u64 = 1 << 20;
/// The most that the copies of a shared operand take.
const SHARED_COPIES_BYTES: u64 = 16 << 20;
/// Two partial sums of a larger output do not fit the library's workspace, so it does not split k.
const MAX_SPLIT_OUTPUT: u64 = OFFERED_WORKSPACE_BYTES / 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Lt,
    Cublas,
}

/// A batch of row-major matrices, as it is stored. Distances are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Matrix {
    pub dtype: DType,
    pub rows: u64,
    pub columns: u64,
    /// The distance from one row to the next.
    pub pitch: u64,
    /// The distance from one matrix to the next, which is 0 if all products share one.
    pub stride: u64,
    pub transposed: bool,
}

/// What one call of the library multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub a: Matrix,
    pub b: Matrix,
    pub output: Matrix,
    pub batch: u64,
    pub tf32: bool,
    /// The addresses of all three matrices are multiples of this many bytes.
    pub alignment: u64,
}

impl Problem {
    pub fn k(&self) -> u64 {
        if self.a.transposed { self.a.rows } else { self.a.columns }
    }
}

/// The part of a tensor that belongs to a tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// The position of its first element in the tensor.
    pub offset: u64,
    pub matrix: Matrix,
    /// The layout of its copy in the workspace, if it is staged.
    pub staged: Option<Matrix>,
}

impl Window {
    pub fn offset_bytes(&self) -> u64 {
        self.offset * self.matrix.dtype.size() as u64
    }

    pub fn staged_bytes(&self, batch: u64) -> u64 {
        let bytes = |copy: Matrix| copy.elements(batch) * copy.dtype.size() as u64;
        self.staged.map_or(0, bytes).next_multiple_of(ALIGNMENT)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub a: Window,
    pub b: Window,
    pub output: Window,
    pub batch: u64,
    /// The first of the output's columns, and so of the bias's.
    pub first_column: u64,
    /// Whether this is the first of the tiles whose products are summed.
    pub starts_sum: bool,
    pub ends_sum: bool,
    tf32: bool,
}

impl Tile {
    pub fn problem(&self) -> Problem {
        let windows = [self.a, self.b, self.output];
        let in_place = windows.iter().filter(|window| window.staged.is_none());
        let offset_bits = in_place.fold(ALIGNMENT, |bits, window| bits | window.offset_bytes());
        let [a, b, output] = windows.map(|window| window.staged.unwrap_or(window.matrix));
        Problem {
            a,
            b,
            output,
            batch: self.batch,
            tf32: self.tf32,
            alignment: 1 << offset_bits.trailing_zeros(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    a: Operand,
    b: Operand,
    output: Operand,
    tf32: bool,
    batch: Axis,
    m: Axis,
    n: Axis,
    k: Axis,
}

impl Tiling {
    pub fn new(step: &GemmStep, api: Api, faults: &Faults) -> Result<Self> {
        let mut tiling = Self {
            a: Operand::new(step.a, [step.m, step.k]),
            b: Operand::new(step.b, [step.k, step.n]),
            output: Operand::new(step.outputs(), [step.m, step.n]),
            tf32: step.tf32,
            batch: Axis::new(step.batch, MAX_BATCH),
            m: Axis::new(step.m, MAX_EXTENT),
            n: Axis::new(step.n, MAX_EXTENT),
            k: Axis::new(step.k, MAX_EXTENT),
        };
        tiling.avoid_overflows();
        tiling.align_long_sums();
        tiling.avoid_faults(api, faults);

        let is_output_staged = tiling.k.count() > 1 || tiling.output.staged_as.is_some();
        tiling.output.staged_as = is_output_staged.then_some(sum_dtype(step.dtype));
        if api == Api::Cublas && step.a.dtype.is_fp8() {
            // cuBLAS has no fp8, and both 16-bit types hold every fp8 value exactly.
            let wide = if step.dtype == DType::BF16 { DType::BF16 } else { DType::F16 };
            tiling.a.staged_as = Some(wide);
            tiling.b.staged_as = Some(wide);
        }
        let calls = tiling.batch.count() * tiling.m.count() * tiling.n.count() * tiling.k.count();
        if calls > MAX_CALLS {
            refuse!(
                LimitExceeded,
                "a batch of {} {} products takes {calls} calls of this cuBLAS, and the limit is {MAX_CALLS}; split the batch",
                step.batch,
                step.a.dtype
            );
        }
        Ok(tiling)
    }

    fn avoid_overflows(&mut self) {
        // The library spreads a long sum over the whole card only in a call with one product.
        if self.m.count() > 1 || self.n.count() > 1 || self.k.count() > 1 {
            self.batch.limit(1);
        }
        for operand in [&mut self.a, &mut self.b, &mut self.output] {
            let Matrix { dtype, rows, pitch, stride, .. } = operand.whole;
            if rows > 1 && pitch * dtype.size() as u64 >= FAULTY_PITCH_BYTES {
                operand.staged_as = Some(dtype);
            }
            self.batch.limit(MAX_SPAN / stride.max(1));
        }
        if self.m.extent == 1 {
            let rows = if self.b.whole.transposed { &mut self.n } else { &mut self.k };
            self.b.limit_span(rows);
        }
        if self.n.extent == 1 {
            let rows = if self.a.whole.transposed { &mut self.k } else { &mut self.m };
            self.a.limit_span(rows);
        }
    }

    /// The library spreads a long sum over the card only if its operands are aligned. Otherwise a thin product runs on
    /// one multiprocessor, a thousand times longer than it was estimated to.
    fn align_long_sums(&mut self) {
        if self.k.count() == 1 {
            return;
        }
        self.k.tail = self.k.extent % SMALLEST_STAGE;
        for (operand, side) in [(&mut self.a, self.m.tile), (&mut self.b, self.n.tile)] {
            let Matrix { dtype, pitch, .. } = operand.whole;
            let is_aligned = (self.k.extent * dtype.size() as u64).is_multiple_of(VECTOR_BYTES);
            let has_long_rows = pitch == self.k.extent || side == 1;
            if !is_aligned && has_long_rows && side <= MAX_THIN_SIDE {
                operand.staged_as = Some(dtype);
            }
        }
    }

    fn avoid_faults(&mut self, api: Api, faults: &Faults) {
        let dtype = self.a.whole.dtype;
        let may_be_wrong = faults.has(Fault::LargeInt8IsWrong);
        if dtype == DType::I8 && (may_be_wrong || faults.has(Fault::LargeInt8IsRefused)) {
            self.m.limit(MAX_INT8_ROWS);
            if may_be_wrong || self.batch.extent <= MAX_SINGLE_INT8_PRODUCTS {
                self.batch.limit(1);
            }
        }
        if faults.has(Fault::SharedOperandOverread) && self.batch.tile > 1 {
            for operand in [&mut self.a, &mut self.b] {
                let bytes = operand.whole.elements(1) * dtype.size() as u64;
                if operand.whole.stride == 0 && bytes < OVERREAD_OPERAND_BYTES {
                    operand.staged_as = Some(operand.whole.dtype);
                    operand.is_copied_for_each_product = true;
                    self.batch.limit(SHARED_COPIES_BYTES / bytes);
                }
            }
        }
        // cuBLASLt says how it splits k, so `lt` passes over a faulty choice. cuBLAS does not say.
        let may_split = self.k.extent > 2 * SMALLEST_STAGE
            && self.batch.tile * self.m.tile * self.n.tile <= MAX_SPLIT_OUTPUT;
        if api == Api::Cublas
            && faults.has(Fault::UnevenSplitK)
            && takes_algorithm_66(dtype, self.tf32)
            && may_split
        {
            self.k.tail = self.k.extent % SMALLEST_STAGE;
        }
    }

    /// The tiles of one sum follow each other, and none is larger than the first.
    pub fn tiles(&self) -> impl Iterator<Item = Tile> {
        let outputs = self.batch.pieces().flat_map(move |batch| {
            self.m.pieces().flat_map(move |m| self.n.pieces().map(move |n| (batch, m, n)))
        });
        outputs.flat_map(move |(batch, m, n)| {
            self.k.pieces().map(move |k| Tile {
                a: self.a.window(batch, m, k),
                b: self.b.window(batch, k, n),
                output: self.output.window(batch, m, n),
                batch: batch.length,
                first_column: n.start,
                starts_sum: k.start == 0,
                ends_sum: k.start + k.length == self.k.extent,
                tf32: self.tf32,
            })
        })
    }

    pub fn is_output_staged(&self) -> bool {
        self.output.staged_as.is_some()
    }

    /// cuBLASLt takes a call apart by itself if a matrix spans 2³¹ elements, and can then leave out the activation.
    pub fn allows_fused_epilogue(&self) -> bool {
        let is_huge = |operand: &Operand| operand.whole.elements(1) >= 2 * MAX_SPAN;
        self.n.count() == 1 && ![self.a, self.b, self.output].iter().any(is_huge)
    }
}

impl Matrix {
    /// Counts the elements in a dense batch of matrices of this shape.
    /// Counts the elements from the first to the last, with those between the rows.
    pub fn span(&self, batch: u64) -> u64 {
        (batch - 1) * self.stride + self.rows * self.pitch
    }

    pub fn elements(&self, batch: u64) -> u64 {
        self.rows * self.columns * if self.stride == 0 { 1 } else { batch }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Operand {
    whole: Matrix,
    offset: u64,
    staged_as: Option<DType>,
    is_copied_for_each_product: bool,
}

impl Operand {
    /// `shape` is the one that the product sees, after the transposition.
    fn new(Matrices { dtype, offset, pitch, stride, is_transposed, .. }: Matrices, shape: [u64; 2]) -> Self {
        let [rows, columns] = if is_transposed { [shape[1], shape[0]] } else { shape };
        let whole = Matrix { dtype, rows, columns, pitch, stride, transposed: is_transposed };
        Self { whole, offset, staged_as: None, is_copied_for_each_product: false }
    }

    /// Shortens the axis of its rows until a tile spans no more than [`MAX_SPAN`].
    fn limit_span(&mut self, rows: &mut Axis) {
        let Matrix { dtype, pitch, .. } = self.whole;
        if rows.extent == 1 || rows.extent * pitch <= MAX_SPAN {
            return;
        }
        if MAX_SPAN / pitch < MIN_TILE_ROWS {
            self.staged_as = Some(dtype);
            rows.limit(MAX_SPAN / MAX_EXTENT);
        } else {
            rows.limit(MAX_SPAN / pitch);
        }
    }

    fn window(&self, batch: Piece, down: Piece, across: Piece) -> Window {
        let whole = self.whole;
        let [rows, columns] = if whole.transposed { [across, down] } else { [down, across] };
        // Nothing follows a single row, and a single matrix, so the library is not shown those distances.
        let matrix = Matrix {
            rows: rows.length,
            columns: columns.length,
            pitch: if rows.length == 1 { columns.length } else { whole.pitch },
            stride: if batch.length == 1 { 0 } else { whole.stride },
            ..whole
        };
        let is_shared = matrix.stride == 0 && !self.is_copied_for_each_product;
        let dense_stride = if is_shared { 0 } else { matrix.rows * matrix.columns };
        Window {
            offset: self.offset + batch.start * whole.stride + rows.start * whole.pitch + columns.start,
            matrix,
            staged: self.staged_as.map(|dtype| Matrix {
                dtype,
                pitch: matrix.columns,
                stride: dense_stride,
                ..matrix
            }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    extent: u64,
    /// The length of a full piece.
    tile: u64,
    /// How many positions at the end are a piece of their own.
    tail: u64,
}

#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    length: u64,
}

impl Axis {
    fn new(extent: u64, longest: u64) -> Self {
        let mut axis = Self { extent, tile: extent, tail: 0 };
        axis.limit(longest);
        axis
    }

    /// The pieces are about equal, so that no sliver is left over, and they start at aligned positions.
    fn limit(&mut self, longest: u64) {
        if self.tile > longest {
            let longest = 1 << longest.max(1).ilog2();
            let equal_share = self.extent.div_ceil(self.extent.div_ceil(longest));
            self.tile = equal_share.next_multiple_of(ALIGNMENT).min(longest);
        }
    }

    fn count(&self) -> u64 {
        (self.extent - self.tail).div_ceil(self.tile) + u64::from(self.tail > 0)
    }

    fn pieces(self) -> impl Iterator<Item = Piece> {
        let end = self.extent - self.tail;
        let starts = (0..end).step_by(self.tile as usize);
        let tail = (self.tail > 0).then_some(Piece { start: end, length: self.tail });
        starts.map(move |start| Piece { start, length: self.tile.min(end - start) }).chain(tail)
    }
}

#[cfg(test)]
mod tests;
