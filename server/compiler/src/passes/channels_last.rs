//! Keeps the channels last in memory from one convolution to the next.
//!
//! A convolution leaves its channels last, and a view moves them to the front again. This pass does the work that follows
//! such a view on the tensor beneath it. The view is then made only for a reader that needs it, and the next convolution's
//! own view cancels it.

use telegpu_graph::{Result, TensorSpec, dense_strides};

use crate::ir::Affine;
use crate::ir::dataflow::{Dataflow, Node, Primitive, Tensor};
use crate::ops::Builder;

/// A tensor of the new dataflow that stands for one of the old, with some axes moved to the end.
#[derive(Clone)]
struct Moved {
    tensor: Tensor,
    /// Whether each of the old tensor's axes belongs to the channels.
    is_channel: Vec<bool>,
}

struct Rewrite {
    builder: Builder,
    /// For each tensor of the old dataflow: its shape, the same tensor in the new one, and its moved form.
    specs: Vec<TensorSpec>,
    plain: Vec<Option<Tensor>>,
    moved: Vec<Option<Moved>>,
}

pub fn run(mut flow: Dataflow, is_ordered: &[bool]) -> Result<Dataflow> {
    if flow.images.is_empty() {
        return Ok(flow);
    }
    let nodes = std::mem::take(&mut flow.nodes);
    let images = std::mem::take(&mut flow.images);
    let mut rewrite = Rewrite {
        specs: nodes.iter().map(|node| node.spec.clone()).collect(),
        plain: vec![None; nodes.len()],
        moved: vec![None; nodes.len()],
        builder: Builder { flow, origin: 0, finds_constants: true },
    };
    for (tensor, mut node) in nodes.into_iter().enumerate() {
        let may_move = !is_ordered[node.origin];
        if may_move && images.binary_search(&tensor).is_ok() && !node.is_boundary {
            let is_channel = (0..node.spec.shape().len()).map(|axis| axis == 1).collect();
            rewrite.moved[tensor] = Some(Moved { tensor: rewrite.plain(node.operands[0])?, is_channel });
            continue;
        }
        let is_channel = if may_move { rewrite.move_axes(&mut node)? } else { None };
        if is_channel.is_none() {
            node.operands =
                node.operands.iter().map(|&operand| rewrite.plain(operand)).collect::<Result<_>>()?;
        }
        if may_move {
            rewrite.cancel_views(&mut node, is_ordered);
        }
        let new = rewrite.push(node, is_channel.is_some());
        match is_channel.filter(|is_channel| !is_channel.is_sorted()) {
            Some(is_channel) => rewrite.moved[tensor] = Some(Moved { tensor: new, is_channel }),
            None => rewrite.plain[tensor] = Some(new),
        }
    }
    Ok(rewrite.builder.flow)
}

/// Lists the old axes in their new order.
fn order(is_channel: &[bool]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..is_channel.len());
    order.sort_by_key(|&axis| is_channel[axis]);
    order
}

/// Returns the new position of each old axis.
fn places(is_channel: &[bool]) -> Vec<usize> {
    let mut places = vec![0; is_channel.len()];
    order(is_channel).into_iter().enumerate().for_each(|(place, axis)| places[axis] = place);
    places
}

fn reordered<T: Clone>(items: &[T], is_channel: &[bool]) -> Vec<T> {
    order(is_channel).into_iter().map(|axis| items[axis].clone()).collect()
}

impl Rewrite {
    /// A view that undoes another needs no copy. That is so for weights which are stored with their channels last.
    fn cancel_views(&self, node: &mut Node, is_ordered: &[bool]) {
        let nodes = &self.builder.flow.nodes;
        let Primitive::View(outer) = &node.op else { return };
        let between = &nodes[node.operands[0]];
        let Primitive::View(inner) = &between.op else { return };
        let ranges = Vec::from_iter(node.spec.shape().iter().map(|&extent| 0..extent));
        let is_whole = nodes[between.operands[0]].spec.elements() == node.spec.elements();
        let undoes = outer
            .through(&ranges, between.spec.shape(), inner)
            .is_ok_and(|both| both.is_dense(node.spec.shape()));
        if is_whole && undoes && !(node.is_boundary || between.is_boundary || is_ordered[between.origin]) {
            node.operands[0] = between.operands[0];
            node.op = Primitive::Reshape;
        }
    }

    /// A moved view that changes nothing is left out, so that a product meets the work that it can take in.
    fn push(&mut self, mut node: Node, is_moved: bool) -> Tensor {
        let nodes = &mut self.builder.flow.nodes;
        if let (Primitive::View(position), true) = (&node.op, is_moved) {
            let operand = &nodes[node.operands[0]].spec;
            if position.is_dense(node.spec.shape())
                && operand.elements() == node.spec.elements()
                && !node.is_boundary
            {
                if *operand == node.spec {
                    return node.operands[0];
                }
                node.op = Primitive::Reshape;
            }
        }
        nodes.push(node);
        nodes.len() - 1
    }

    fn plain(&mut self, old: Tensor) -> Result<Tensor> {
        if let (None, Some(Moved { tensor, is_channel })) = (self.plain[old], &self.moved[old]) {
            self.builder.origin = self.builder.flow.nodes[*tensor].origin;
            self.plain[old] = Some(self.builder.permute(*tensor, &places(is_channel))?);
        }
        Ok(self.plain[old].expect("a node stands after its operands"))
    }

    /// Returns an operand with these axes at the end. One of a lower rank is taken to broadcast.
    fn with_axes_moved(&mut self, old: Tensor, is_channel: &[bool], origin: usize) -> Result<Tensor> {
        if let Some(moved) = self.moved[old].as_ref().filter(|moved| moved.is_channel == is_channel) {
            return Ok(moved.tensor);
        }
        let plain = self.plain(old)?;
        self.builder.origin = origin;
        let shape = self.specs[old].shape();
        let whole =
            self.builder.reshape(plain, &[&vec![1; is_channel.len() - shape.len()], shape].concat())?;
        self.builder.permute(whole, &order(is_channel))
    }

    /// Changes a node so that it works on moved operands, if it has any and can. Returns which axes of its result are moved.
    fn move_axes(&mut self, node: &mut Node) -> Result<Option<Vec<bool>>> {
        let is_channel = match node.op {
            Primitive::Map(_) | Primitive::Convert | Primitive::Fail { .. } | Primitive::Concat { .. } => {
                self.move_all_operands(node)?
            }
            _ => self.move_first_operand(node)?,
        };
        let Some(is_channel) = is_channel else { return Ok(None) };
        node.spec = node.spec.reshaped(reordered(node.spec.shape(), &is_channel))?;
        Ok(Some(is_channel))
    }

    /// An operand that broadcasts has no say, so that a small one does not turn a large one around.
    fn move_all_operands(&mut self, node: &mut Node) -> Result<Option<Vec<bool>>> {
        let is_concat = matches!(node.op, Primitive::Concat { .. });
        let mut deciding = node
            .operands
            .iter()
            .filter(|&&operand| is_concat || self.specs[operand].shape() == node.spec.shape());
        let Some(Moved { is_channel, .. }) = deciding.find_map(|&operand| self.moved[operand].clone()) else {
            return Ok(None);
        };
        for operand in &mut node.operands {
            *operand = self.with_axes_moved(*operand, &is_channel, node.origin)?;
        }
        if let Primitive::Concat { axis } = &mut node.op {
            *axis = places(&is_channel)[*axis];
        }
        Ok(Some(is_channel))
    }

    fn move_first_operand(&mut self, node: &mut Node) -> Result<Option<Vec<bool>>> {
        let Some((source, moved)) =
            node.operands.first().and_then(|&first| Some((first, self.moved[first].clone()?)))
        else {
            return Ok(None);
        };
        let places = places(&moved.is_channel);
        let shape = node.spec.shape();
        let is_channel = match &mut node.op {
            Primitive::Reduce { axes, .. } => {
                *axes = (0..places.len())
                    .filter(|axis| *axes >> axis & 1 == 1)
                    .fold(0, |bits, axis| bits | 1 << places[axis]);
                moved.is_channel
            }
            Primitive::Scan { axis, .. } => {
                *axis = places[*axis];
                moved.is_channel
            }
            Primitive::Gather { axis } => {
                let mut is_channel = moved.is_channel.clone();
                is_channel.splice(
                    *axis..=*axis,
                    vec![is_channel[*axis]; self.specs[node.operands[1]].shape().len()],
                );
                *axis = places[*axis];
                node.operands[1] = self.plain(node.operands[1])?;
                is_channel
            }
            Primitive::Window(window) => {
                let of_channels = || {
                    window.coordinates.iter().zip(&moved.is_channel).filter(|(_, is_channel)| **is_channel)
                };
                let is_channel = Vec::from_iter(
                    (0..shape.len()).map(|axis| of_channels().any(|(own, _)| own.strides[axis] != 0)),
                );
                window.coordinates = reordered(&window.coordinates, &moved.is_channel);
                window
                    .coordinates
                    .iter_mut()
                    .for_each(|own| own.strides = reordered(&own.strides, &is_channel));
                is_channel
            }
            op @ (Primitive::Reshape | Primitive::View(_)) => {
                let view = if let Primitive::View(view) = op { view.clone() } else { Affine::dense(shape) };
                let Some((view, is_channel)) =
                    moved_view(&view, shape, self.specs[source].shape(), &moved.is_channel)
                else {
                    return Ok(None);
                };
                *op = Primitive::View(view);
                is_channel
            }
            _ => return Ok(None),
        };
        node.operands[0] = moved.tensor;
        Ok(Some(is_channel))
    }
}

/// Turns a view of a `source` into one of its moved form, and says which of the view's axes run along the channels.
fn moved_view(
    view: &Affine,
    shape: &[u64],
    source: &[u64],
    was_channel: &[bool],
) -> Option<(Affine, Vec<bool>)> {
    let dense = dense_strides(&reordered(source, was_channel));
    let in_moved = Affine::new(0, Vec::from_iter(places(was_channel).into_iter().map(|place| dense[place])));
    let mut position =
        view.through(&Vec::from_iter(shape.iter().map(|&extent| 0..extent)), source, &in_moved).ok()?;
    let channels: u64 = source
        .iter()
        .zip(was_channel)
        .filter(|(_, is_channel)| **is_channel)
        .map(|(extent, _)| extent)
        .product();
    let is_channel =
        Vec::from_iter(position.strides.iter().map(|stride| (1..channels).contains(&stride.unsigned_abs())));
    position.strides = reordered(&position.strides, &is_channel);
    Some((position, is_channel))
}
