//! Cuts a loop's space into blocks along one axis, and those into items that threads can take.

use telegpu_compiler::ir::{Axis, Loop};

/// A few dozen values of this many points stay in a core's cache.
const BLOCK_POINTS: u64 = 512;
/// Along an axis of this extent, interpreting a value costs little beside computing it.
const LONG_ENOUGH: u64 = 32;

/// An item is a line if the blocks lie along a reduced axis, and otherwise a block of lines side by side.
pub struct Traversal<'a> {
    axes: &'a [Axis],
    pub block_axis: usize,
}

impl<'a> Traversal<'a> {
    pub fn of(code: &'a Loop) -> Self {
        let axes = &code.axes[..];
        let last = axes.len() - 1;
        // A line's points must be visited in their order, so only its innermost axis can be the blocks'.
        let innermost_reduced = axes.iter().rposition(|axis| axis.is_reduced);
        let candidates = (0..=last).filter(|&axis| !axes[axis].is_reduced || Some(axis) == innermost_reduced);
        let block_axis = candidates.max_by_key(|&axis| axes[axis].extent.min(LONG_ENOUGH)).unwrap_or(last);
        Self { axes, block_axis }
    }

    pub fn is_along_lines(&self) -> bool {
        self.axes[self.block_axis].is_reduced
    }

    pub fn longest_block(&self) -> usize {
        self.axes[self.block_axis].extent.min(BLOCK_POINTS) as usize
    }

    pub fn items(&self) -> u64 {
        self.count(false)
    }

    pub fn blocks_in_an_item(&self) -> u64 {
        self.count(true)
    }

    /// Sets the coordinates of the axes that are not reduced to the start of an item.
    pub fn go_to_item(&self, item: u64, coordinates: &mut [u64]) {
        self.go_to(false, item, coordinates);
    }

    /// Sets the coordinates of the reduced axes to the start of one of an item's blocks.
    pub fn go_to_block(&self, block: u64, coordinates: &mut [u64]) {
        self.go_to(true, block, coordinates);
    }

    pub fn block_length(&self, coordinates: &[u64]) -> usize {
        (self.axes[self.block_axis].extent - coordinates[self.block_axis]).min(BLOCK_POINTS) as usize
    }

    fn steps(&self, is_reduced: bool) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        let axes = (0..self.axes.len()).filter(move |&axis| self.axes[axis].is_reduced == is_reduced);
        axes.map(|axis| (axis, if axis == self.block_axis { BLOCK_POINTS } else { 1 }))
    }

    fn count(&self, is_reduced: bool) -> u64 {
        self.steps(is_reduced).map(|(axis, step)| self.axes[axis].extent.div_ceil(step)).product()
    }

    fn go_to(&self, is_reduced: bool, mut number: u64, coordinates: &mut [u64]) {
        for (axis, step) in self.steps(is_reduced).rev() {
            let steps = self.axes[axis].extent.div_ceil(step);
            coordinates[axis] = number % steps * step;
            number /= steps;
        }
    }
}
