//! Decides whether two loops can be one, and makes them one.

use super::lower::Draft;
use crate::ir::{Access, Affine, Axis, Loop, Op, Place, Register, Value};

/// These limits keep a kernel's arguments within the 4 KiB that every driver takes, and its values in registers.
pub const MOST_AXES: usize = 10;
const MOST_POSITIONS: usize = 28;
const MOST_VALUES: usize = 160;

/// A space in which two loops can run together.
pub struct Pairing {
    axes: Vec<Axis>,
    /// For the earlier loop and the later one, and for each axis of the space: its own axis that moves with that, and
    /// by how many steps.
    sources: [Vec<Option<(usize, u64)>>; 2],
    /// Whether both read a whole tensor in the same way, so that fusing saves a pass over it.
    pub shares_a_load: bool,
}

impl Pairing {
    pub fn of(earlier: &Loop, later: &Loop) -> Option<Self> {
        let loops = [earlier, later];
        let is_small = earlier.values.len() + later.values.len() <= MOST_VALUES
            && count_positions(earlier) + count_positions(later) <= MOST_POSITIONS;
        // A scan must be in the last pass over its line.
        let scans_beside_lines =
            loops.iter().all(|code| code.has_lines()) && loops.iter().any(|code| code.has_scan());
        if !is_small || scans_beside_lines {
            return None;
        }
        let mut pairing = Self::common_space(loops)?;
        let later_loads = Vec::from_iter(later.loads().map(|load| (load, pairing.moved(1, &load.access))));
        let later_stores = Vec::from_iter(later.stores.iter().map(|store| pairing.moved(1, &store.access)));

        // Points run in any order, so no point may touch an element that another one writes.
        for store in &earlier.stores {
            let place = store.access.place;
            let is_same = |access: &Access| *access == pairing.moved(0, &store.access);
            let mut loads = later_loads.iter().filter(|(_, access)| access.place == place);
            let mut stores = later_stores.iter().filter(|access| access.place == place);
            if !loads.all(|(load, access)| load.row.is_none() && is_same(access)) || !stores.all(is_same) {
                return None;
            }
        }
        let mut shares_a_load = false;
        for load in earlier.loads() {
            let place = load.access.place;
            let is_same = |access: &Access| load.row.is_none() && *access == pairing.moved(0, &load.access);
            if !later_stores.iter().filter(|access| access.place == place).all(is_same) {
                return None;
            }
            let is_whole = |access: &Access| !access.position.strides.contains(&0);
            shares_a_load |= later_loads
                .iter()
                .any(|(_, access)| access.place == place && is_whole(access) && is_same(access));
        }
        pairing.shares_a_load = shares_a_load;
        (!pairing.updates_a_line_in_place(loops)).then_some(pairing)
    }

    /// All points of a line read a value of that line, so none of them may overwrite it.
    fn updates_a_line_in_place(&self, loops: [&Loop; 2]) -> bool {
        let is_loaded =
            |place| loops.iter().flat_map(|code| code.loads()).any(|load| load.access.place == place);
        let is_per_line = |access: &Access| {
            let mut along_lines =
                self.axes.iter().zip(&access.position.strides).filter(|(axis, _)| axis.is_reduced);
            along_lines.next().is_some_and(|(_, &stride)| stride == 0)
        };
        loops.iter().enumerate().any(|(side, code)| {
            let mut of_state =
                code.stores.iter().filter(|store| matches!(store.access.place, Place::Input(_)));
            of_state
                .any(|store| is_per_line(&self.moved(side, &store.access)) && is_loaded(store.access.place))
        })
    }

    /// The two have the same points, or else one has a point for each line of the other.
    fn common_space(loops: [&Loop; 2]) -> Option<Self> {
        let is_per_line = [0, 1].map(|side| {
            let other = loops[1 - side];
            !loops[side].has_lines()
                && other.has_lines()
                && loops[side].points() == other.points() / other.line_length()
        });
        if loops[0].points() != loops[1].points() && !is_per_line.contains(&true) {
            return None;
        }
        let mut cursors = loops.map(Cursor::new);
        let mut pairing = Self { axes: Vec::new(), sources: Default::default(), shares_a_load: false };
        loop {
            let mut next = [cursors[0].peek(), cursors[1].peek()];
            for side in [0, 1] {
                if is_per_line[side] && next[1 - side].is_some_and(|axis| axis.is_reduced) {
                    next[side] = None;
                }
            }
            let Some(extent) = next.iter().flatten().map(|axis| axis.extent).min() else { break };
            let is_reduced = next.iter().flatten().any(|axis| axis.is_reduced);
            for (side, axis) in next.into_iter().enumerate() {
                let disagrees = |axis: Axis| loops[side].has_lines() && axis.is_reduced != is_reduced;
                if axis.is_some_and(|axis| !axis.extent.is_multiple_of(extent) || disagrees(axis)) {
                    return None;
                }
                pairing.sources[side].insert(0, axis.map(|_| cursors[side].advance(extent)));
            }
            pairing.axes.insert(0, Axis { extent, is_reduced });
        }
        (pairing.axes.len() <= MOST_AXES).then_some(pairing)
    }

    fn moved(&self, side: usize, access: &Access) -> Access {
        Access { position: self.moved_position(side, &access.position), ..*access }
    }

    fn moved_position(&self, side: usize, position: &Affine) -> Affine {
        let stride = |source: &Option<(usize, u64)>| {
            source.map_or(0, |(axis, steps)| position.strides[axis].wrapping_mul(steps as i64))
        };
        Affine::new(position.offset, Vec::from_iter(self.sources[side].iter().map(stride)))
    }

    fn move_loop(&self, side: usize, code: &mut Loop) {
        if code.axes != self.axes {
            code.positions_mut().for_each(|position| *position = self.moved_position(side, position));
            code.axes.clone_from(&self.axes);
        }
    }
}

/// A position that never moves has no strides, and the tests of ranges along one axis share theirs.
fn count_positions(code: &Loop) -> usize {
    let moving = code.positions().filter(|position| position.strides.iter().any(|&stride| stride != 0));
    let tests = code.values.iter().filter(|value| matches!(value.op, Op::InRange(..))).count();
    moving.count().saturating_sub(tests) + tests.min(code.axes.len())
}

/// Walks a loop's axes from the innermost, and may take each in several factors.
struct Cursor<'a> {
    axes: &'a [Axis],
    /// The product of the factors that have been taken from the last of the axes.
    taken: u64,
}

impl<'a> Cursor<'a> {
    fn new(code: &'a Loop) -> Self {
        Self { axes: &code.axes, taken: 1 }
    }

    /// Returns what is left of the innermost axis that is not used up.
    fn peek(&mut self) -> Option<Axis> {
        while let [outer @ .., last] = self.axes {
            if last.extent > self.taken {
                return Some(Axis { extent: last.extent / self.taken, ..*last });
            }
            *self = Self { axes: outer, taken: 1 };
        }
        None
    }

    /// Takes a factor, and returns its axis with the distance between its steps along that.
    fn advance(&mut self, factor: u64) -> (usize, u64) {
        let source = (self.axes.len() - 1, self.taken);
        self.taken *= factor;
        source
    }
}

/// Merges loops, and counts the reads of each scratch buffer, so that a store can go once nothing reads it.
pub struct Merger {
    reads: Vec<usize>,
}

impl Merger {
    pub fn new(drafts: &[Draft], scratch_buffers: usize) -> Self {
        let mut reads = vec![0; scratch_buffers];
        for (place, is_written) in drafts.iter().flat_map(|draft| draft.step.places()) {
            if let (Place::Scratch(index), false) = (place, is_written) {
                reads[index] += 1;
            }
        }
        // A node that only an ordering edge keeps alive must still run, so its result counts as read.
        for (place, is_written) in
            drafts.iter().filter(|draft| draft.is_boundary).flat_map(|draft| draft.step.places())
        {
            if let (Place::Scratch(index), true) = (place, is_written) {
                reads[index] += 1;
            }
        }
        Self { reads }
    }

    pub fn is_read(&self, place: Place) -> bool {
        !matches!(place, Place::Scratch(index) if self.reads[index] == 0)
    }

    pub fn forget_read(&mut self, place: Place) {
        if let Place::Scratch(index) = place {
            self.reads[index] -= 1;
        }
    }

    pub fn merge(&mut self, earlier: &mut Loop, mut later: Loop, pairing: &Pairing) {
        pairing.move_loop(0, earlier);
        pairing.move_loop(1, &mut later);
        let mut registers: Vec<Register> = Vec::with_capacity(later.values.len());
        for mut value in later.values {
            value.op.renumber(|operand| registers[operand]);
            registers.push(self.add(earlier, value));
        }
        for mut store in later.stores {
            store.value = registers[store.value];
            earlier.stores.retain(|overwritten| overwritten.access != store.access);
            earlier.stores.push(store);
        }
        for mut failure in later.failures {
            failure.condition = registers[failure.condition];
            failure.detail = registers[failure.detail];
            earlier.failures.push(failure);
        }
        earlier.stores.retain(|store| self.is_read(store.access.place));
    }

    fn add(&mut self, code: &mut Loop, value: Value) -> Register {
        let Op::Load(load) = &value.op else { return code.add(value) };
        let place = load.access.place;
        if let Some(store) = code.stores.iter().find(|store| store.access == load.access) {
            let op = Op::Reload(store.value, place);
            self.forget_read(place);
            return code.add(Value { dtype: value.dtype, op });
        }
        let count = code.values.len();
        let register = code.add(value);
        if register < count {
            self.forget_read(place);
        }
        register
    }
}
