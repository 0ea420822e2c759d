//! Follows shapes, and the arithmetic on them, through a model whose dimensions are still symbols.
//!
//! The nodes are not checked yet, so a node that makes no sense just has an unknown shape.

mod layers;

use std::collections::HashMap;

use telegpu_graph::limits::MAX_RANK;
use telegpu_graph::ops::{Op, ReductionKind};
use telegpu_graph::{Attribute, DType, Dim, HostTensor, NodeDef};

use super::extent::{Extent, Unknowns};

type Shape = Vec<Extent>;
/// The elements of a short list of integers, as far as they are known.
type List = Vec<Option<Extent>>;

#[derive(Clone, Default)]
pub struct Shapes {
    shapes: HashMap<String, Shape>,
    lists: HashMap<String, List>,
    unknowns: Unknowns,
}

impl Shapes {
    pub fn of(&self, name: &str) -> Option<&[Extent]> {
        self.shapes.get(name).map(Vec::as_slice)
    }

    /// The value of one integer, if it is the same in every launch.
    pub fn integer(&self, name: &str) -> Option<i64> {
        let [Some(only)] = &self.lists.get(name)?[..] else { return None };
        only.fixed()
    }

    /// Whether two values are known to give the same shape, when each is broadcast with `other`.
    pub fn broadcast_alike(&mut self, names: [&str; 2], other: &[Extent]) -> bool {
        let [first, second] = names.map(|name| {
            let shape = self.shapes.get(name)?.clone();
            Some(self.broadcast(other, &shape))
        });
        first.is_some() && first == second
    }

    pub fn note_input(&mut self, name: &str, dims: &[Dim]) {
        let shape = dims.iter().map(|dim| match dim {
            Dim::Fixed(extent) => (*extent as i64).into(),
            Dim::Symbol(symbol) => self.unknowns.symbol(symbol),
        });
        self.shapes.insert(name.to_owned(), shape.collect());
    }

    pub fn note_constant(&mut self, name: &str, values: &HostTensor) {
        self.shapes
            .insert(name.to_owned(), values.shape().iter().map(|&extent| (extent as i64).into()).collect());
        if values.dtype().is_integer()
            && values.shape().len() < 2
            && values.spec().elements() <= MAX_RANK as u64
        {
            self.lists
                .insert(name.to_owned(), values.scalars().map(|x| Some(x.to::<i64>().into())).collect());
        }
    }

    pub fn note_node(&mut self, node: &NodeDef, op: &Op, dtype: DType) {
        self.shapes.remove(&node.name);
        self.lists.remove(&node.name);
        if let Some(Attribute::Tensor(values)) =
            node.attributes.get("value").filter(|_| node.op == "Constant")
        {
            return self.note_constant(&node.name, values);
        }
        for (position, result) in node.outputs.iter().enumerate() {
            if let Some(shape) = self.one_of_several(node).or_else(|| self.layer(node, op, position)) {
                self.shapes.insert(result.clone(), shape);
            }
        }
        let Some(shape) = self.shape(node, op).filter(|shape| shape.len() <= MAX_RANK) else { return };
        let is_tracked = dtype == DType::I64 || node.op == "Equal";
        let list = self.elements(node).filter(|list| is_tracked && shape.len() < 2 && list.len() <= MAX_RANK);
        if let Some(list) = list {
            self.lists.insert(node.name.clone(), list);
        }
        self.shapes.insert(node.name.clone(), shape);
    }

    fn input(&self, node: &NodeDef, position: usize) -> Option<Shape> {
        self.shapes.get(node.inputs.get(position)?).cloned()
    }

    fn input_list(&self, node: &NodeDef, position: usize) -> Option<List> {
        let name = node.inputs.get(position)?;
        self.lists.get(name).cloned().or_else(|| match self.of(name)? {
            [length] => Some(vec![None; usize::try_from(length.fixed()?).ok().filter(|&n| n <= MAX_RANK)?]),
            _ => None,
        })
    }

    /// Reads a list that is given as an attribute or as an input.
    fn list(&self, node: &NodeDef, attribute: &str, position: usize) -> Option<List> {
        match node.attributes.get(attribute) {
            Some(Attribute::Ints(list)) => Some(list.iter().map(|&number| Some(number.into())).collect()),
            _ => self.input_list(node, position),
        }
    }

    fn ints(&self, node: &NodeDef, attribute: &str, position: usize) -> Option<Vec<i64>> {
        self.list(node, attribute, position)?.into_iter().map(|number| number?.fixed()).collect()
    }

    fn axes(&self, node: &NodeDef, position: usize, rank: usize) -> Option<Vec<usize>> {
        self.ints(node, "axes", position)?.into_iter().map(|number| index(number, rank)).collect()
    }

    fn extents(&mut self, list: List) -> Shape {
        let known = list.into_iter().map(|extent| extent.filter(|extent| !extent.is_negative()));
        known.map(|extent| extent.unwrap_or_else(|| self.unknowns.fresh())).collect()
    }

    fn broadcast(&mut self, left: &[Extent], right: &[Extent]) -> Shape {
        let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
        let (own, shared) = long.split_at(long.len() - short.len());
        let shared = shared.iter().zip(short).map(|(left, right)| self.unknowns.broadcast(left, right));
        own.iter().cloned().chain(shared).collect()
    }

    fn shape(&mut self, node: &NodeDef, op: &Op) -> Option<Shape> {
        let x = self.input(node, 0);
        Some(match node.op.as_str() {
            "Identity" | "Cast" => x?,
            "Shape" => vec![(self.elements(node)?.len() as i64).into()],
            "ConstantOfShape" => self.extents(self.input_list(node, 0)?),
            "Range" => {
                let counts = [(0, 0), (2, 1)].map(|(at, usual)| self.ints(node, "", at) == Some(vec![usual]));
                let limit = self.input_list(node, 1).and_then(|list| list.into_iter().next()?);
                self.extents(vec![limit.filter(|_| counts == [true; 2])])
            }
            "Reshape" => self.reshape(node, x)?,
            "Expand" => {
                let wanted = self.extents(self.list(node, "shape", 1)?);
                self.broadcast(&x?, &wanted)
            }
            "Transpose" if !node.attributes.contains_key("perm") => x?.into_iter().rev().collect(),
            "Transpose" => {
                let order = self.ints(node, "perm", 1)?;
                let moved = order.iter().map(|&axis| x.as_ref()?.get(index(axis, order.len())?).cloned());
                self.extents(moved.collect())
            }
            "Unsqueeze" => {
                let rank = x.as_ref()?.len() + self.list(node, "axes", 1)?.len();
                let axes = self.axes(node, 1, rank).filter(|_| rank <= MAX_RANK)?;
                let mut old = x?.into_iter();
                (0..rank)
                    .map(|axis| if axes.contains(&axis) { Some(1.into()) } else { old.next() })
                    .collect::<Option<_>>()?
            }
            "Squeeze" if node.inputs.len() == 1 && node.attributes.is_empty() => {
                let fixed = x?.iter().map(Extent::fixed).collect::<Option<Vec<_>>>()?;
                fixed.into_iter().filter(|&extent| extent != 1).map(Extent::from).collect()
            }
            "Squeeze" => reduced(&self.axes(node, 1, x.as_ref()?.len())?, x?, false),
            "Gather" => {
                let axis = axis(node, x.as_ref()?)?;
                let x = x?;
                [&x[..axis], &self.input(node, 1)?, &x[axis + 1..]].concat()
            }
            "Concat" => {
                let axis = axis(node, x.as_ref()?)?;
                let mut x = x?;
                let mut parts = node.inputs.iter().map(|part| self.of(part)?.get(axis)?.fixed());
                let total = parts.try_fold(0_i64, |total, part| total.checked_add(part?));
                x[axis] = total.map_or_else(|| self.unknowns.fresh(), Extent::from);
                x
            }
            "Slice" => self.slice(node, x?),
            "MatMul" | "Gemm" | "MatMulInteger" => self.product(node, x?)?,
            "Attention" => self.attention(node, x?)?,
            _ => match op {
                Op::Reduction(reduction) => self.reduction(node, reduction.kind(), x?)?,
                Op::Elementwise(_) => {
                    let mut given =
                        (0..node.inputs.len()).filter(|&position| !node.inputs[position].is_empty());
                    given.try_fold(Vec::new(), |shape, position| {
                        Some(self.broadcast(&shape, &self.input(node, position)?))
                    })?
                }
                _ => self.layer(node, op, 0)?,
            },
        })
    }

    fn reduction(&self, node: &NodeDef, kind: ReductionKind, x: Shape) -> Option<Shape> {
        let axes = match kind {
            _ if !kind.collapses_axes() => return Some(x),
            _ if kind.gives_a_position() => vec![axis(node, &x)?],
            _ => self.axes(node, 1, x.len()).filter(|axes| !axes.is_empty())?,
        };
        Some(reduced(&axes, x, int(node, "keepdims", 1) != 0))
    }

    fn attention(&mut self, node: &NodeDef, q: Shape) -> Option<Shape> {
        // These are the mask's extents for the batch, the heads and the queries.
        let mut masked = vec![Extent::from(1); 3];
        if node.inputs.len() > 3 && int(node, "broadcast", 0) != 0 {
            let mask = self.input(node, 3).unwrap_or_else(|| self.extents(vec![None; 4]));
            masked = self.broadcast(&masked, &mask[..mask.len().saturating_sub(1)]);
        }
        match (&q[..], &self.input(node, 2)?[..], &masked[..]) {
            ([rows @ .., _], [_, _, _, width], _) => {
                let mut shape = self.broadcast(rows, &masked);
                shape.push(width.clone());
                Some(shape)
            }
            ([rows @ .., _], [_, _, width], [batch, _, queries]) => {
                let width = width.over(&int(node, "kv_num_heads", 0).into());
                let width = width.and_then(|width| width.times(&int(node, "q_num_heads", 0).into()));
                let mut shape = self.broadcast(rows, &[batch.clone(), queries.clone()]);
                shape.extend(self.extents(vec![width]));
                Some(shape)
            }
            _ => None,
        }
    }

    /// The results of a `Split` and of a `TopK` differ from the input along one axis.
    fn one_of_several(&mut self, node: &NodeDef) -> Option<Shape> {
        let mut shape = self.input(node, 0)?;
        let axis = match node.op.as_str() {
            "Split" => axis(node, &shape)?,
            "TopK" => index(int(node, "axis", -1), shape.len())?,
            _ => return None,
        };
        shape[axis] = self.unknowns.fresh();
        Some(shape)
    }

    fn reshape(&mut self, node: &NodeDef, x: Option<Shape>) -> Option<Shape> {
        let mut wanted = self.list(node, "shape", 1)?;
        for (axis, extent) in wanted.iter_mut().enumerate() {
            if *extent == Some(0.into()) && int(node, "allowzero", 0) == 0 {
                *extent = x.as_ref().and_then(|x| x.get(axis).cloned());
            }
        }
        let open = wanted.iter().position(|extent| *extent == Some((-1).into()));
        let mut shape = self.extents(wanted);
        if let Some(open) = open {
            let others = Extent::product(shape[..open].iter().chain(&shape[open + 1..]));
            if let Some((total, others)) = x.as_ref().and_then(Extent::product).zip(others) {
                shape[open] = self.unknowns.quotient(total, others);
            }
        }
        Some(shape)
    }

    /// The axis, start and end of a slice along one axis in steps of 1.
    fn plain_slice(&self, node: &NodeDef, rank: usize) -> Option<(usize, i64, Option<Extent>)> {
        let is_given = |name, position| node.attributes.contains_key(name) || node.inputs.len() > position;
        let axes = if is_given("axes", 3) { self.axes(node, 3, rank)? } else { vec![index(0, rank)?] };
        let steps = if is_given("steps", 4) { self.ints(node, "steps", 4)? } else { vec![1] };
        match (&axes[..], &self.ints(node, "starts", 1)?[..], &self.list(node, "ends", 2)?[..], &steps[..]) {
            (&[axis], &[start], [end], [1]) => Some((axis, start, end.clone())),
            _ => None,
        }
    }

    fn slice(&mut self, node: &NodeDef, mut shape: Shape) -> Shape {
        let Some((axis, start, end)) = self.plain_slice(node, shape.len()) else {
            return self.extents(vec![None; shape.len()]);
        };
        shape[axis] = match (shape[axis].fixed(), end.as_ref().and_then(Extent::fixed), end) {
            (Some(length), Some(end), _) => (span(start, end, length as usize).len() as i64).into(),
            (None, Some(i64::MAX), _) if start == 0 => shape[axis].clone(),
            (Some(2..), None, Some(end)) if start == 0 && !end.is_negative() => self.unknowns.capped(end),
            _ => self.unknowns.fresh(),
        };
        shape
    }

    fn product(&mut self, node: &NodeDef, a: Shape) -> Option<Shape> {
        let b = self.input(node, 1)?;
        let (a_batch, a) = a.split_last_chunk::<2>()?;
        let (b_batch, b) = b.split_last_chunk::<2>()?;
        let is_set = |flag| int(node, flag, 0) != 0;
        let matrix = [a[usize::from(is_set("transA"))].clone(), b[usize::from(!is_set("transB"))].clone()];
        Some(self.broadcast(a_batch, b_batch).into_iter().chain(matrix).collect())
    }

    fn elements(&self, node: &NodeDef) -> Option<List> {
        let x = self.input_list(node, 0);
        Some(match node.op.as_str() {
            "Shape" => {
                let shape = self.input(node, 0)?;
                let picked = span(int(node, "start", 0), int(node, "end", i64::MAX), shape.len());
                shape[picked].iter().cloned().map(Some).collect()
            }
            "Identity" | "Cast" | "Reshape" | "Squeeze" | "Unsqueeze" => x?,
            "Concat" => (0..node.inputs.len())
                .map(|part| self.input_list(node, part))
                .collect::<Option<Vec<_>>>()?
                .concat(),
            "Gather" => {
                let x = x?;
                let picks = self.ints(node, "", 1)?;
                picks.into_iter().map(|pick| x[index(pick, x.len())?].clone()).collect()
            }
            "Slice" => {
                let x = x?;
                let (_, start, end) = self.plain_slice(node, 1)?;
                x[span(start, end?.fixed()?, x.len())].to_vec()
            }
            "Mul" => self.elementwise(node, |[x, y]| x?.times(&y?))?,
            "Div" => self.elementwise(node, |[x, y]| x?.over(&y?))?,
            // TorchScript uses `ConstantOfShape`, `Equal` and `Where` to turn each -1 in the shape of an `expand`
            // into 1.
            "ConstantOfShape" => {
                let [length] = self.ints(node, "", 0)?[..] else { return None };
                let Some(Attribute::Tensor(value)) = node.attributes.get("value") else { return None };
                let length = usize::try_from(length).ok().filter(|&length| length <= MAX_RANK)?;
                vec![Some(value.scalars().next()?.to::<i64>().into()); length]
            }
            "Equal" => self.elementwise(node, |[x, y]| Some(i64::from(x?.equals(&y?)?).into()))?,
            "Where" => self.elementwise(node, |[is_so, x, y]| if is_so?.fixed()? != 0 { x } else { y })?,
            _ => return None,
        })
    }

    /// Applies a function to the elements of a node's inputs. A list of one element is broadcast.
    fn elementwise<const N: usize>(
        &self,
        node: &NodeDef,
        function: impl Fn([Option<Extent>; N]) -> Option<Extent>,
    ) -> Option<List> {
        let lists = (0..N).map(|position| self.input_list(node, position)).collect::<Option<Vec<_>>>()?;
        let length = lists.iter().map(Vec::len).find(|&length| length != 1).unwrap_or(1);
        let element = |list: &List, at: usize| list.get(if list.len() == 1 { 0 } else { at })?.clone();
        Some(
            (0..length).map(|at| function(std::array::from_fn(|input| element(&lists[input], at)))).collect(),
        )
    }
}

fn int(node: &NodeDef, attribute: &str, default: i64) -> i64 {
    if let Some(&Attribute::Int(number)) = node.attributes.get(attribute) { number } else { default }
}

pub fn index(number: i64, length: usize) -> Option<usize> {
    let index = if number < 0 { number + length as i64 } else { number };
    usize::try_from(index).ok().filter(|&index| index < length)
}

fn axis(node: &NodeDef, shape: &[Extent]) -> Option<usize> {
    index(int(node, "axis", 0), shape.len())
}

fn span(start: i64, end: i64, length: usize) -> std::ops::Range<usize> {
    let clamped =
        |at: i64| if at < 0 { length.saturating_add_signed(at as isize) } else { length.min(at as usize) };
    clamped(start)..clamped(end).max(clamped(start))
}

fn reduced(axes: &[usize], shape: Shape, keeps_axes: bool) -> Shape {
    let kept =
        |(axis, extent)| if axes.contains(&axis) { keeps_axes.then(|| 1.into()) } else { Some(extent) };
    shape.into_iter().enumerate().filter_map(kept).collect()
}
