//! A loop is scalar code that runs at every point of an index space.
//!
//! The points that differ only along the reduced axes form a *line*. A reduction gives one value for each line, which
//! later code of the same loop may use again at every point of that line.

use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Domain, Scalar};

use super::{Affine, Place, ScalarId};

/// The position of a value in its loop.
pub type Register = usize;

/// Every load sees memory as it was before the loop. A loop that writes a place reads it only through the same access.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loop {
    /// The axes come outermost first, and none is empty.
    pub axes: Vec<Axis>,
    /// Each value uses only earlier ones.
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
    pub failures: Vec<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub extent: u64,
    pub is_reduced: bool,
}

/// A value of a 16-bit type is held in f32, and is rounded only by [`Op::Convert`] or by a store. An fp8 value is held
/// as its bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub dtype: DType,
    pub op: Op,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The bits of an f64, an i64 or a u64, as the type's [`register_domain`] says.
    Constant(u64),
    /// One of the launch's scalars.
    Scalar(ScalarId),
    Position(Affine),
    /// Whether the position is at least 0, and below that end.
    InRange(Affine, u64),
    Load(Box<Load>),
    /// The operands past the function's arity repeat the first, so that all three are valid registers.
    Apply(Elementwise, [Register; 3]),
    Convert(Register),
    /// A value that the loop stores to that place and then reads again. It occurs only during fusion, until it is known
    /// whether the store remains.
    Reload(Register, Place),
    Reduce(Reducer, Register),
    /// The sum of the line so far.
    Scan {
        operand: Register,
        is_exclusive: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    Sum,
    /// NaN counts as the largest value, as in NumPy.
    Max,
    /// Gives the position in the line of the first or the last of the largest values.
    ArgMax {
        takes_last: bool,
    },
}

/// Elements of a buffer, with positions that count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub place: Place,
    pub dtype: DType,
    pub position: Affine,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    pub access: Access,
    /// A row number, and the distance between rows, which move the position further.
    pub row: Option<(Register, u64)>,
    /// Where this is false, the position may be outside the buffer, and the load gives 0.
    pub guard: Option<Register>,
}

/// A store whose position does not change along the reduced axes happens once for each line.
#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    pub access: Access,
    pub value: Register,
}

/// Fails the launch if `condition` holds at any point, and reports the i64 `detail` of one such point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure {
    /// Its position among the plan's checks.
    pub check: usize,
    pub condition: Register,
    pub detail: Register,
}

/// Returns the kind of number that a loop holds a value of this type in.
pub fn register_domain(dtype: DType) -> Domain {
    if dtype == DType::Bool || dtype.is_fp8() { Domain::Int } else { dtype.domain() }
}

impl Value {
    pub fn constant(dtype: DType, number: Scalar) -> Self {
        let bits = match register_domain(dtype) {
            Domain::Int | Domain::U64 => number.to::<i64>() as u64,
            Domain::F32 | Domain::F64 => number.to::<f64>().to_bits(),
        };
        Self { dtype, op: Op::Constant(bits) }
    }
}

impl Op {
    pub fn operands(&self) -> impl Iterator<Item = Register> + use<> {
        let operands = match *self {
            Op::Load(ref load) => [load.row.map(|(row, _)| row), load.guard, None],
            Op::Apply(_, operands) => operands.map(Some),
            Op::Convert(operand)
            | Op::Reload(operand, _)
            | Op::Reduce(_, operand)
            | Op::Scan { operand, .. } => [Some(operand), None, None],
            Op::Constant(_) | Op::Scalar(_) | Op::Position(_) | Op::InRange(..) => [None; 3],
        };
        operands.into_iter().flatten()
    }

    pub(crate) fn renumber(&mut self, new: impl Fn(Register) -> Register) {
        match self {
            Op::Load(load) => {
                load.row = load.row.map(|(row, distance)| (new(row), distance));
                load.guard = load.guard.map(new);
            }
            Op::Apply(_, operands) => *operands = operands.map(new),
            Op::Convert(operand)
            | Op::Reload(operand, _)
            | Op::Reduce(_, operand)
            | Op::Scan { operand, .. } => *operand = new(*operand),
            Op::Constant(_) | Op::Scalar(_) | Op::Position(_) | Op::InRange(..) => {}
        }
    }

    pub fn position(&self) -> Option<&Affine> {
        match self {
            Op::Position(position) | Op::InRange(position, _) => Some(position),
            Op::Load(load) => Some(&load.access.position),
            _ => None,
        }
    }

    fn position_mut(&mut self) -> Option<&mut Affine> {
        match self {
            Op::Position(position) | Op::InRange(position, _) => Some(position),
            Op::Load(load) => Some(&mut load.access.position),
            _ => None,
        }
    }
}

impl Loop {
    /// Starts a loop with no code, and no reduced axis.
    pub fn over(shape: &[u64]) -> Self {
        Self {
            axes: shape.iter().map(|&extent| Axis { extent, is_reduced: false }).collect(),
            ..Self::default()
        }
    }

    /// Makes a loop that copies elements, and converts them if the two types differ.
    pub fn copy(shape: &[u64], source: Access, target: Access) -> Self {
        let mut copy = Self::over(shape);
        let is_converted = source.dtype != target.dtype;
        let mut value = copy.load(source);
        if is_converted {
            value = copy.add(Value { dtype: target.dtype, op: Op::Convert(value) });
        }
        copy.stores.push(Store { access: target, value });
        copy.merge_axes();
        copy
    }

    /// Adds a value, unless the loop has it already.
    pub fn add(&mut self, value: Value) -> Register {
        self.values.iter().position(|known| *known == value).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }

    pub fn load(&mut self, access: Access) -> Register {
        let dtype = access.dtype;
        self.add(Value { dtype, op: Op::Load(Box::new(Load { access, row: None, guard: None })) })
    }

    pub fn apply(&mut self, function: Elementwise, dtype: DType, operands: &[Register]) -> Register {
        let operands = std::array::from_fn(|position| *operands.get(position).unwrap_or(&operands[0]));
        self.add(Value { dtype, op: Op::Apply(function, operands) })
    }

    pub fn points(&self) -> u64 {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    pub fn line_length(&self) -> u64 {
        self.axes.iter().filter(|axis| axis.is_reduced).map(|axis| axis.extent).product()
    }

    pub fn has_lines(&self) -> bool {
        self.axes.iter().any(|axis| axis.is_reduced)
    }

    pub fn has_scan(&self) -> bool {
        self.values.iter().any(|value| matches!(value.op, Op::Scan { .. }))
    }

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        self.values
            .iter()
            .filter_map(|value| if let Op::Load(load) = &value.op { Some(&**load) } else { None })
    }

    pub fn positions(&self) -> impl Iterator<Item = &Affine> {
        let of_values = self.values.iter().filter_map(|value| value.op.position());
        of_values.chain(self.stores.iter().map(|store| &store.access.position))
    }

    pub fn positions_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let of_values = self.values.iter_mut().filter_map(|value| value.op.position_mut());
        of_values.chain(self.stores.iter_mut().map(|store| &mut store.access.position))
    }

    /// Whether the loop has lines, and the position is the same all along each.
    pub fn is_per_line(&self, position: &Affine) -> bool {
        let mut axes = self.axes.iter().zip(&position.strides);
        self.has_lines() && axes.all(|(axis, &stride)| !axis.is_reduced || stride == 0)
    }

    /// Counts the bytes that an access touches. One that looks up rows is taken to touch a new one at each point.
    pub fn bytes_of(&self, access: &Access, looks_up_rows: bool) -> f64 {
        let axes = self.axes.iter().zip(&access.position.strides);
        let moving = axes.filter(|&(_, &stride)| looks_up_rows || stride != 0);
        moving.map(|(axis, _)| axis.extent as f64).product::<f64>() * access.dtype.size() as f64
    }

    /// Sorts the axes by a key, and keeps the order of those with the same.
    pub fn sort_axes<K: Ord>(&mut self, key: impl Fn(usize) -> K) {
        let mut order = Vec::from_iter(0..self.axes.len());
        order.sort_by_key(|&axis| key(axis));
        self.axes = order.iter().map(|&axis| self.axes[axis]).collect();
        for position in self.positions_mut() {
            position.strides = order.iter().map(|&axis| position.strides[axis]).collect();
        }
    }

    /// Drops the axes of extent 1, and merges neighbours wherever every position allows. One axis always remains.
    pub fn merge_axes(&mut self) {
        if self.axes.is_empty() {
            self.axes.push(Axis { extent: 1, is_reduced: false });
            self.positions_mut().for_each(|position| position.strides.push(0));
        }
        let mut axis = 0;
        while axis < self.axes.len() && self.axes.len() > 1 {
            let outer = self.axes[axis];
            if outer.extent == 1 {
                self.remove_axis(axis);
                // Its neighbours now meet.
                axis = axis.saturating_sub(1);
            } else if self.continues_into_next(axis) {
                self.axes[axis + 1].extent *= outer.extent;
                self.remove_axis(axis);
            } else {
                axis += 1;
            }
        }
    }

    fn continues_into_next(&self, axis: usize) -> bool {
        let Some(inner) = self.axes.get(axis + 1) else { return false };
        let continues = |Affine { strides, .. }: &Affine| {
            strides[axis + 1].checked_mul(inner.extent as i64) == Some(strides[axis])
        };
        inner.is_reduced == self.axes[axis].is_reduced && self.positions().all(continues)
    }

    fn remove_axis(&mut self, axis: usize) {
        self.axes.remove(axis);
        self.positions_mut().for_each(|position| _ = position.strides.remove(axis));
    }
}
