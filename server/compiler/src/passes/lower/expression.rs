//! Builds the loop of one stored tensor, with all the tensors that are not stored computed inside it.
//!
//! A tensor is evaluated at a position that is linear in the loop's coordinates. Where a view would break that, the loop's
//! axes are cut finer and the building starts again. If that cannot help, the view is stored instead.

use std::ops::Range;

use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Scalar, ValueId, broadcast_strides, dense_strides, refuse};

use super::state::{Lowering, Memory};
use crate::ir::dataflow::{Node, Primitive, Tensor, Window};
use crate::ir::{Access, Affine, Axis, Failure, Load, Loop, Obstacle, Op, Reducer, Register, Store, Value};
use crate::passes::merge::MOST_AXES;

type Result<T> = std::result::Result<T, Obstacle>;

/// What a loop is for.
#[derive(Clone, Copy)]
pub enum Root<'a> {
    /// Computes a tensor from its operands.
    Compute {
        tensor: Tensor,
        memory: Memory,
    },
    /// Writes a tensor, which may itself be stored.
    Copy {
        source: Tensor,
        target: Target<'a>,
    },
    Fail {
        node: Tensor,
        check: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub memory: Memory,
    /// The position of each element of the source. By default they are written in their order.
    pub position: Option<&'a Affine>,
}

/// The part of the loop's space in which a value is used.
#[derive(Clone)]
struct Region {
    bounds: Vec<Range<u64>>,
    /// This is true within the bounds, unless they are the whole space.
    guard: Option<Register>,
}

struct Expression<'a, 'f> {
    lowering: &'a mut Lowering<'f>,
    code: Loop,
    computed: Vec<Tensor>,
}

impl Lowering<'_> {
    /// Returns the loop, and the graph's nodes whose work it does.
    pub(super) fn build(&mut self, root: Root) -> telegpu_graph::Result<(Loop, Vec<ValueId>)> {
        let mut axes = self.axes_of(root);
        loop {
            let code = Loop { axes: axes.clone(), ..Loop::default() };
            let mut expression = Expression { lowering: self, code, computed: Vec::new() };
            match expression.root(root) {
                Ok(()) => return Ok(expression.finish()),
                Err(Obstacle::Split { axis, inner }) => {
                    axes.insert(axis, Axis { extent: axes[axis].extent / inner, ..axes[axis] });
                    axes[axis + 1].extent = inner;
                }
                Err(Obstacle::Irregular) => refuse!(Internal, "a tensor cannot be computed in its own shape"),
            }
        }
    }

    fn axes_of(&self, root: Root) -> Vec<Axis> {
        let (Root::Compute { tensor, .. }
        | Root::Copy { source: tensor, .. }
        | Root::Fail { node: tensor, .. }) = root;
        let node = &self.flow.nodes[tensor];
        let (space, reduced) = match (root, &node.op) {
            (Root::Compute { .. }, Primitive::Reduce { axes, .. }) => (node.operands[0], *axes),
            (Root::Compute { .. }, Primitive::Scan { axis, .. }) => (tensor, 1 << axis),
            _ => (tensor, 0),
        };
        let extents =
            self.flow.nodes[space].spec.shape().iter().enumerate().filter(|&(_, &extent)| extent > 1);
        extents.map(|(axis, &extent)| Axis { extent, is_reduced: reduced >> axis & 1 == 1 }).collect()
    }
}

impl<'f> Expression<'_, 'f> {
    fn node(&self, tensor: Tensor) -> &'f Node {
        &self.lowering.flow.nodes[tensor]
    }

    fn finish(mut self) -> (Loop, Vec<ValueId>) {
        self.code.merge_axes();
        self.code.values.shrink_to_fit();
        // A view may stand in any number of loops, and is named in one, so that an inspection stays small.
        self.computed.retain(|&tensor| !std::mem::replace(&mut self.lowering.is_credited[tensor], true));
        let origins = self.computed.iter().map(|&tensor| self.node(tensor).origin).collect();
        (self.code, origins)
    }

    fn root(&mut self, root: Root) -> Result<()> {
        let extents = Vec::from_iter(self.code.axes.iter().map(|axis| axis.extent));
        let whole = Region { bounds: extents.iter().map(|&extent| 0..extent).collect(), guard: None };
        let mut at = Affine::dense(&extents);
        let (value, memory) = match root {
            Root::Compute { tensor, memory } => (self.whole_tensor(tensor, &mut at, &whole)?, memory),
            Root::Copy { source, target } => {
                let value = self.read(source, &at, &whole)?;
                if let Some(position) = target.position {
                    at = at.through(&whole.bounds, self.node(source).spec.shape(), position)?;
                }
                (value, target.memory)
            }
            Root::Fail { node, check } => {
                let operands = self.broadcast_operands(self.node(node), &at, &whole)?;
                self.code.failures.push(Failure { check, condition: operands[0], detail: operands[1] });
                return Ok(());
            }
        };
        let access = Access { place: memory.place, dtype: memory.dtype, position: at };
        self.code.stores = vec![Store { access, value }];
        Ok(())
    }

    /// Computes the tensor that the loop is for, and leaves in `at` the position at which to store it.
    fn whole_tensor(&mut self, tensor: Tensor, at: &mut Affine, whole: &Region) -> Result<Register> {
        let node = self.node(tensor);
        let dtype = node.spec.dtype();
        let (op, is_zero_without_lines) = match node.op {
            Primitive::Reduce { reducer, .. } => {
                let operand = self.read(node.operands[0], at, whole)?;
                let kept = self.code.axes.iter().map(|axis| if axis.is_reduced { 1 } else { axis.extent });
                let kept = Vec::from_iter(kept);
                at.strides = broadcast_strides(&kept, kept.len());
                (Op::Reduce(reducer, operand), matches!(reducer, Reducer::ArgMax { .. }))
            }
            Primitive::Scan { is_exclusive, is_reversed, .. } => {
                for (axis, stride) in self.code.axes.iter().zip(&mut at.strides) {
                    if axis.is_reduced && is_reversed {
                        at.offset += *stride * (axis.extent as i64 - 1);
                        *stride = -*stride;
                    }
                }
                (Op::Scan { operand: self.read(node.operands[0], at, whole)?, is_exclusive }, is_exclusive)
            }
            _ => return self.compute(tensor, at, whole),
        };
        // A line of one element is its own sum and its own maximum.
        Ok(match op.operands().next().filter(|_| !self.code.has_lines()) {
            Some(_) if is_zero_without_lines => self.code.add(Value::constant(dtype, Scalar::Int(0))),
            Some(operand) => operand,
            None => self.code.add(Value { dtype, op }),
        })
    }

    /// Returns the tensor's element at that position, by computing it if that is possible, or else by loading it.
    fn read(&mut self, tensor: Tensor, at: &Affine, region: &Region) -> Result<Register> {
        if !self.lowering.is_stored[tensor] {
            match self.compute(tensor, at, region) {
                Err(Obstacle::Irregular) => self.lowering.store_unrounded(tensor),
                outcome => return outcome,
            }
        }
        Ok(self.load(tensor, at.clone(), None, region))
    }

    fn load(
        &mut self,
        tensor: Tensor,
        position: Affine,
        row: Option<(Register, u64)>,
        region: &Region,
    ) -> Register {
        let Memory { place, dtype } = self.lowering.store(tensor);
        let load = Load { access: Access { place, dtype, position }, row, guard: region.guard };
        self.code.add(Value { dtype, op: Op::Load(Box::new(load)) })
    }

    /// Each case finds all of its operands' positions before it adds any code, so an irregular one leaves nothing behind.
    fn compute(&mut self, tensor: Tensor, at: &Affine, region: &Region) -> Result<Register> {
        let node = self.node(tensor);
        let dtype = node.spec.dtype();
        let value = match &node.op {
            Primitive::Constant(number) => return Ok(self.code.add(Value::constant(dtype, *number))),
            Primitive::Reshape => return self.read(node.operands[0], at, region),
            Primitive::Scalar(id) => self.code.add(Value { dtype, op: Op::Scalar(*id) }),
            Primitive::Position => self.code.add(Value { dtype, op: Op::Position(at.clone()) }),
            Primitive::View(view) => {
                let position = self.through(at, region, node.spec.shape(), view)?;
                self.read(node.operands[0], &position, region)?
            }
            Primitive::Window(window) => self.window(node, window, at, region)?,
            Primitive::Map(function) => {
                let operands = self.broadcast_operands(node, at, region)?;
                self.code.apply(*function, dtype, &operands)
            }
            Primitive::Convert => {
                let operand = self.read(node.operands[0], at, region)?;
                self.code.add(Value { dtype, op: Op::Convert(operand) })
            }
            Primitive::Concat { axis } => self.concat(node, *axis, at, region)?,
            Primitive::Gather { axis } => self.gather(node, *axis, at, region)?,
            _ => unreachable!("the other primitives are always stored"),
        };
        self.computed.push(tensor);
        Ok(value)
    }

    /// Asks for an axis to be split only where that is allowed. An axis that a guard narrows must stay whole.
    fn through(&self, at: &Affine, region: &Region, shape: &[u64], view: &Affine) -> Result<Affine> {
        let axes = &self.code.axes;
        at.through(&region.bounds, shape, view).map_err(|obstacle| match obstacle {
            Obstacle::Split { axis, .. }
                if axes.len() < MOST_AXES && region.bounds[axis] == (0..axes[axis].extent) =>
            {
                obstacle
            }
            _ => Obstacle::Irregular,
        })
    }

    fn broadcast_operands(&mut self, node: &Node, at: &Affine, region: &Region) -> Result<Vec<Register>> {
        let shape = node.spec.shape();
        let position_in = |&operand: &Tensor| {
            let strides = broadcast_strides(self.node(operand).spec.shape(), shape.len());
            self.through(at, region, shape, &Affine::new(0, strides))
        };
        let positions: Vec<_> = node.operands.iter().map(position_in).collect::<Result<_>>()?;
        node.operands
            .iter()
            .zip(positions)
            .map(|(&operand, position)| self.read(operand, &position, region))
            .collect()
    }

    fn gather(&mut self, node: &Node, axis: usize, at: &Affine, region: &Region) -> Result<Register> {
        let data = self.node(node.operands[0]).spec.shape();
        let extent = data[axis];
        let inner: u64 = data[axis + 1..].iter().product();
        let shape = [data[..axis].iter().product(), self.node(node.operands[1]).spec.elements(), inner];
        let in_indices = self.through(at, region, &shape, &Affine::new(0, [0, 1, 0]))?;
        let in_data = self.through(at, region, &shape, &Affine::new(0, [(extent * inner) as i64, 0, 1]))?;

        // The index is clamped here, whatever else checks it, so that no index can make the loop read outside the data.
        let index = self.read(node.operands[1], &in_indices, region)?;
        let [zero, last, end] = [0, extent - 1, extent]
            .map(|number| self.code.add(Value::constant(DType::I64, Scalar::Int(number as i64))));
        let counts_from_end = self.code.apply(Elementwise::Less, DType::Bool, &[index, zero]);
        let from_start = self.code.apply(Elementwise::Add, DType::I64, &[index, end]);
        let row = self.code.apply(Elementwise::Where, DType::I64, &[counts_from_end, from_start, index]);
        let row = self.code.apply(Elementwise::Clip, DType::I64, &[row, zero, last]);
        Ok(self.load(self.lowering.dense_base(node.operands[0]), in_data, Some((row, inner)), region))
    }

    /// The operand is read where it lies, and each coordinate that can leave its axis guards the load.
    fn window(&mut self, node: &Node, window: &Window, at: &Affine, region: &Region) -> Result<Register> {
        let operand = node.operands[0];
        let source = self.node(operand).spec.shape();
        let coordinates = window
            .coordinates
            .iter()
            .map(|coordinate| self.through(at, region, node.spec.shape(), coordinate));
        let coordinates = coordinates.collect::<Result<Vec<_>>>()?;
        let dense = (self.lowering.dense_base(operand), Affine::dense(source));
        let (base, in_base) = self.lowering.in_place(operand).unwrap_or(dense);
        let position = in_base.at(&coordinates);

        let mut guard = region.guard;
        for (mut coordinate, &extent) in coordinates.into_iter().zip(source) {
            let (lowest, highest) = coordinate.span(region.bounds.iter().cloned());
            // The test is kept within the coordinate's own span, so that it fits the loop's index type.
            let [start, end] = [0, i128::from(extent)].map(|edge| edge.clamp(lowest, highest + 1));
            if [start, end] != [lowest, highest + 1] {
                coordinate.offset -= start as i64;
                let test = self
                    .code
                    .add(Value { dtype: DType::Bool, op: Op::InRange(coordinate, (end - start) as u64) });
                guard = Some(guard.map_or(test, |earlier| {
                    self.code.apply(Elementwise::And, DType::Bool, &[earlier, test])
                }));
            }
        }
        let value = self.load(base, position, None, &Region { guard, ..region.clone() });
        let Some(guard) = guard.filter(|_| window.fill.whole() != Some(0)) else { return Ok(value) };
        let fill = self.code.add(Value::constant(node.spec.dtype(), window.fill));
        Ok(self.code.apply(Elementwise::Where, node.spec.dtype(), &[guard, value, fill]))
    }

    /// Each part is evaluated in its own range of one of the loop's axes.
    fn concat(&mut self, node: &Node, axis: usize, at: &Affine, region: &Region) -> Result<Register> {
        let shape = node.spec.shape();
        let unit = Affine::new(0, Vec::from_iter((0..shape.len()).map(|other| i64::from(other == axis))));
        let coordinate = self.through(at, region, shape, &unit)?;
        let strides = coordinate.strides.iter().enumerate();
        let deciding_axis = strides.max_by_key(|(_, stride)| stride.unsigned_abs()).map(|(axis, _)| axis);

        let mut parts = Vec::new();
        let mut start = 0;
        for &part in &node.operands {
            let part_shape = self.node(part).spec.shape();
            let range = start..start + part_shape[axis];
            start = range.end;
            let Some(bounds) = bounds_within(&coordinate, &region.bounds, deciding_axis, range.clone())?
            else {
                continue;
            };
            let strides = dense_strides(part_shape);
            let view = Affine::new(-(range.start as i64) * strides[axis], strides);
            let narrowed = Region { bounds, guard: region.guard };
            parts.push((part, self.through(at, &narrowed, shape, &view)?, narrowed));
        }

        let mut result = None;
        for (part, position, mut narrowed) in parts {
            let mut is_own = None;
            if let Some(axis) = deciding_axis.filter(|_| narrowed.bounds != region.bounds) {
                let test = self.test_for(axis, narrowed.bounds[axis].clone());
                let both =
                    region.guard.map(|outer| self.code.apply(Elementwise::And, DType::Bool, &[outer, test]));
                narrowed.guard = both.or(Some(test));
                is_own = Some(test);
            }
            let value = self.read(part, &position, &narrowed)?;
            result = Some(match is_own.zip(result) {
                Some((is_own, others)) => {
                    self.code.apply(Elementwise::Where, node.spec.dtype(), &[is_own, value, others])
                }
                None => value,
            });
        }
        result.ok_or(Obstacle::Irregular)
    }

    fn test_for(&mut self, axis: usize, range: Range<u64>) -> Register {
        let strides = Vec::from_iter((0..self.code.axes.len()).map(|other| i64::from(other == axis)));
        let op = Op::InRange(Affine::new(-(range.start as i64), strides), range.end - range.start);
        self.code.add(Value { dtype: DType::Bool, op })
    }
}

/// Narrows one axis of the bounds to where a coordinate is in that range. Returns `None` if it never is.
fn bounds_within(
    coordinate: &Affine,
    bounds: &[Range<u64>],
    axis: Option<usize>,
    range: Range<u64>,
) -> Result<Option<Vec<Range<u64>>>> {
    let range = i128::from(range.start)..i128::from(range.end);
    let (lowest, highest) = coordinate.span(bounds.iter().cloned());
    if highest < range.start || lowest >= range.end {
        return Ok(None);
    }
    let mut bounds = bounds.to_vec();
    let Some(axis) = axis.filter(|_| lowest < range.start || highest >= range.end) else {
        return Ok(Some(bounds));
    };

    // Each step along the axis covers a band of coordinates, and no band may reach across an end of the range.
    let stride = coordinate.strides[axis];
    let step = i128::from(stride.unsigned_abs());
    let steps = i128::from(bounds[axis].end - bounds[axis].start);
    let band = highest - lowest - step * (steps - 1);
    let bands_below = |edge: i128| {
        let count = (edge - lowest + step - 1).div_euclid(step).clamp(0, steps);
        let is_clean = count == 0 || lowest + step * (count - 1) + band < edge;
        if is_clean { Ok(count as u64) } else { Err(Obstacle::Irregular) }
    };
    let [first, end] = [bands_below(range.start)?, bands_below(range.end)?];
    let old = bounds[axis].clone();
    bounds[axis] =
        if stride > 0 { old.start + first..old.start + end } else { old.end - end..old.end - first };
    Ok((first < end).then_some(bounds))
}
