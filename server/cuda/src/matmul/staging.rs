//! The loops that move a GEMM's tiles between its tensors and its workspace.
//!
//! The staged sums come first in the workspace, so that they stay in one place while the tiles of k change in size.

use telegpu_compiler::ir::{Access, Affine, GemmStep, Loop, Op, Place, Store, Value};
use telegpu_graph::ops::Elementwise;

use super::tiling::{Matrix, Tile, Window};

impl Tile {
    /// Returns where the staged sums, A and B start in the workspace, and where they end.
    pub(super) fn staging_offsets(&self) -> [u64; 4] {
        let [sums, a, b] = [self.output, self.a, self.b].map(|window| window.staged_bytes(self.batch));
        [0, sums, sums + a, sums + a + b]
    }
}

/// Gives the output the values of C, for a library that reads C only from there.
pub(super) fn copy_c_to_output(step: &GemmStep, c: Place) -> Loop {
    let whole = |place| Access { place, dtype: step.dtype, position: Affine::new(0, [1]) };
    Loop::copy(&[step.batch * step.m * step.n], whole(c), whole(step.output))
}

/// Copies those of a tile's operands that are staged.
pub(super) fn stage(step: &GemmStep, tile: &Tile) -> Vec<Loop> {
    let [_, a_bytes, b_bytes, _] = tile.staging_offsets();
    let copy = |(place, window, offset_bytes): (Place, Window, u64)| {
        let staged = window.staged?;
        let shape = [if staged.stride == 0 { 1 } else { tile.batch }, staged.rows, staged.columns];
        Some(Loop::copy(
            &shape,
            access(place, window.offset, window.matrix),
            in_workspace(offset_bytes, staged),
        ))
    };
    [(step.a.place, tile.a, a_bytes), (step.b.place, tile.b, b_bytes)].into_iter().filter_map(copy).collect()
}

/// Writes a tile of the output from its staged sums, with C, the bias and the activation, once the sums are complete.
pub(super) fn finish(step: &GemmStep, tile: &Tile) -> Option<Loop> {
    let sums = tile.output.staged.filter(|_| tile.ends_sum)?;
    let Window { offset, matrix, .. } = tile.output;
    let mut code = Loop::over(&[tile.batch, matrix.rows, matrix.columns]);
    let mut value = code.load(in_workspace(0, sums));
    if let Some(c) = step.c {
        let addend = code.load(access(c, offset, matrix));
        let beta = code.add(Value { dtype: sums.dtype, op: Op::Scalar(step.beta) });
        let scaled = code.apply(Elementwise::Mul, sums.dtype, &[addend, beta]);
        value = code.apply(Elementwise::Add, sums.dtype, &[value, scaled]);
    }
    let value = step.apply_epilogue(&mut code, value, Affine::new(tile.first_column as i64, [0, 0, 1]));
    code.stores.push(Store { access: access(step.output, offset, matrix), value });
    code.merge_axes();
    Some(code)
}

fn access(place: Place, offset: u64, matrix: Matrix) -> Access {
    let position = Affine::new(offset as i64, [matrix.stride as i64, matrix.pitch as i64, 1]);
    Access { place, dtype: matrix.dtype, position }
}

fn in_workspace(offset_bytes: u64, matrix: Matrix) -> Access {
    access(Place::Workspace, offset_bytes / matrix.dtype.size() as u64, matrix)
}
