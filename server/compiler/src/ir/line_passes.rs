//! Sorts a loop's code into the passes that a back end makes over each line.

use super::{Loop, Op, Register};

/// The work of one pass, in the order of these fields. Stores and failures are named by their positions in the loop.
#[derive(Clone, Debug, Default)]
pub struct LinePass {
    /// The values that are the same all along the line, and have become known. Among them are the results of the
    /// previous pass's reductions.
    pub line_values: Vec<Register>,
    /// The values to compute at each point. An earlier pass may have computed some of them too.
    pub point_values: Vec<Register>,
    /// The reductions that take in their operands at each point.
    pub reductions: Vec<Register>,
    pub point_stores: Vec<usize>,
    pub failures: Vec<usize>,
    /// Only the last pass has these.
    pub line_stores: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Level {
    is_per_line: bool,
    /// How many passes must have ended before the value can be computed.
    pass: usize,
}

impl LinePass {
    pub fn visits_points(&self) -> bool {
        !(self.reductions.is_empty() && self.point_stores.is_empty() && self.failures.is_empty())
    }
}

impl Loop {
    /// A loop without lines has one pass, in which all that has a position counts as a value of the point.
    pub fn passes(&self) -> Vec<LinePass> {
        let levels = self.levels();
        let mut passes =
            vec![LinePass::default(); 1 + levels.iter().map(|level| level.pass).max().unwrap_or(0)];
        let last = passes.len() - 1;
        for (register, level) in levels.iter().enumerate().filter(|(_, level)| level.is_per_line) {
            passes[level.pass].line_values.push(register);
            if let Op::Reduce(..) = self.values[register].op {
                passes[level.pass - 1].reductions.push(register);
            }
        }
        for (number, failure) in self.failures.iter().enumerate() {
            passes[levels[failure.condition].pass.max(levels[failure.detail].pass)].failures.push(number);
        }
        for (number, store) in self.stores.iter().enumerate() {
            // A later pass may load the place again, and must still find the old value.
            let is_in_place = self.loads().any(|load| load.access.place == store.access.place);
            match if is_in_place { last } else { levels[store.value].pass } {
                _ if self.is_per_line(&store.access.position) => passes[last].line_stores.push(number),
                pass => passes[pass].point_stores.push(number),
            }
        }
        passes.iter_mut().for_each(|pass| pass.point_values = self.values_needed_by(pass, &levels));
        passes
    }

    fn levels(&self) -> Vec<Level> {
        let mut levels: Vec<Level> = Vec::with_capacity(self.values.len());
        for op in self.values.iter().map(|value| &value.op) {
            let pass = op.operands().map(|operand| levels[operand].pass).max().unwrap_or(0);
            let is_per_line = op.operands().all(|operand| levels[operand].is_per_line)
                && op.position().is_none_or(|position| self.is_per_line(position));
            levels.push(match op {
                Op::Reduce(..) => Level { is_per_line: true, pass: pass + 1 },
                Op::Scan { .. } => Level { is_per_line: false, pass },
                _ => Level { is_per_line, pass },
            });
        }
        levels
    }

    fn values_needed_by(&self, pass: &LinePass, levels: &[Level]) -> Vec<Register> {
        let reduced = pass.reductions.iter().flat_map(|&reduction| self.values[reduction].op.operands());
        let stored = pass.point_stores.iter().map(|&store| self.stores[store].value);
        let failures = pass.failures.iter().map(|&failure| self.failures[failure]);
        let checked = failures.flat_map(|failure| [failure.condition, failure.detail]);
        let mut is_needed = vec![false; self.values.len()];
        reduced.chain(stored).chain(checked).for_each(|register| is_needed[register] = true);
        for register in (0..self.values.len()).rev() {
            is_needed[register] &= !levels[register].is_per_line;
            if is_needed[register] {
                self.values[register].op.operands().for_each(|operand| is_needed[operand] = true);
            }
        }
        (0..self.values.len()).filter(|&register| is_needed[register]).collect()
    }
}
