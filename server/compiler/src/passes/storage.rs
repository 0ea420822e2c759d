//! Chooses the tensors that get a loop or a call of their own. Every other is computed inside the loops that read it.
//!
//! Storing a tensor here does not yet cost memory: fusion drops the buffer if its writer and its readers end up in one loop.

use telegpu_graph::ops::Elementwise;

use crate::ir::dataflow::{Dataflow, Node, Primitive, Tensor};

/// A concatenation of more parts is written part by part, since an inlined one computes every part at every point.
pub const MOST_INLINED_PARTS: usize = 4;
/// These limits on an inlined expression also bound the recursion that lowers it.
const MOST_VALUES: u32 = 64;
const MOST_LOADS: u32 = 16;
/// An expression that is computed more than once may be this large, and may stand in this many places.
const MOST_REPEATED_VALUES: u32 = 12;
const MOST_REPEATS: u32 = 4;
/// It may read this many times the bytes that reading its stored result would.
const MOST_REPEATED_TRAFFIC: f64 = 1.25;
/// A lookup needs this many values to bring its index into range.
const VALUES_OF_A_LOOKUP: u32 = 8;

/// What the readers of a tensor need of its memory.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Demand {
    #[default]
    None,
    Strided,
    Dense,
}

/// How a tensor is read, looking through the views of it.
#[derive(Clone, Copy, Default)]
struct Usage {
    readers: u32,
    elements_read: f64,
    demand: Demand,
    is_read_in_every_launch: bool,
    /// The last node that has the tensor as an operand.
    last_reader: Tensor,
}

/// What it takes to compute a tensor inside a reader's loop.
#[derive(Clone, Copy)]
struct Cost {
    values: u32,
    loads: u32,
    bytes: f64,
    is_slow: bool,
    /// The first node that overwrites something that the expression loads.
    valid_until: Tensor,
}

/// Returns, for each tensor, whether it is stored.
pub fn choose(flow: &Dataflow) -> Vec<bool> {
    let usages = usages(flow);
    let mut writes = upcoming_writes(flow);
    let mut is_stored = vec![false; flow.nodes.len()];
    let mut costs: Vec<Cost> = Vec::with_capacity(flow.nodes.len());
    for (tensor, node) in flow.nodes.iter().enumerate() {
        let cost = loop {
            let of_operand = |&operand: &Tensor| match writes.get(operand) {
                Some(writes) => Cost::of_load(flow, operand, writes.last().copied()),
                None if is_stored[operand] => Cost::of_load(flow, operand, None),
                None => costs[operand],
            };
            let cost = Cost::of(flow, node, node.operands.iter().map(of_operand));
            let inlined = node.operands.iter().filter(|&&operand| !is_stored[operand]);
            let is_too_large = cost.values > MOST_VALUES || cost.loads > MOST_LOADS;
            if !is_too_large || !can_be_one_expression(node) {
                break cost;
            }
            match inlined.max_by_key(|&&operand| costs[operand].values) {
                Some(&largest) => is_stored[largest] = true,
                None => break cost,
            }
        };
        costs.push(cost);
        is_stored[tensor] = must_store(flow, node, &usages[tensor], &cost);
        for input in node.written_inputs() {
            writes[input].pop_if(|write| *write == tensor);
        }
    }
    is_stored
}

/// Lists, for each input, the nodes that overwrite it, with the last one first.
fn upcoming_writes(flow: &Dataflow) -> Vec<Vec<Tensor>> {
    let inputs = flow.nodes.iter().take_while(|node| matches!(node.op, Primitive::Input)).count();
    let mut writes = vec![Vec::new(); inputs];
    for (tensor, node) in flow.nodes.iter().enumerate().rev() {
        node.written_inputs().into_iter().for_each(|input| writes[input].push(tensor));
    }
    writes
}

fn usages(flow: &Dataflow) -> Vec<Usage> {
    let mut usages = vec![Usage::default(); flow.nodes.len()];
    for (tensor, node) in flow.nodes.iter().enumerate().rev() {
        let own = usages[tensor];
        if own.readers == 0 && !node.has_effects() && !node.is_boundary {
            continue;
        }
        let is_copied =
            node.is_boundary || (own.demand == Demand::Dense && matches!(node.op, Primitive::View(_)));
        for (position, &operand) in node.operands.iter().enumerate() {
            let read = if node.is_view() && !is_copied { own } else { usage_by(flow, node, position) };
            let usage = &mut usages[operand];
            usage.readers = usage.readers.saturating_add(read.readers);
            usage.elements_read += read.elements_read;
            usage.is_read_in_every_launch |= read.is_read_in_every_launch;
            usage.last_reader = usage.last_reader.max(tensor);
            if read.demand > usage.demand {
                usage.demand = read.demand;
            }
        }
    }
    usages
}

fn usage_by(flow: &Dataflow, node: &Node, position: usize) -> Usage {
    let operand = &flow.nodes[node.operands[position]];
    let demand = match &node.op {
        Primitive::Gemm(gemm) if gemm.epilogue.c == Some(position) => Demand::None,
        Primitive::Gemm(gemm) if gemm.epilogue.bias == Some(position) => Demand::Dense,
        Primitive::Gemm(_) | Primitive::Attention(_) | Primitive::Window(_) => Demand::Strided,
        Primitive::Scatter(_) if position == 0 => Demand::None,
        Primitive::Convolution(..) | Primitive::Scatter(_) | Primitive::Suppression => Demand::Dense,
        Primitive::Gather { .. } if position == 0 => Demand::Dense,
        Primitive::Kernel(_) => Demand::Dense,
        // A constant is copied to the output by every launch, and may be simple enough to need no buffer.
        Primitive::Output { .. } if !operand.is_constant => Demand::Dense,
        _ => Demand::None,
    };
    let reads_for_each_result = node.is_view()
        || matches!(
            node.op,
            Primitive::Map(_) | Primitive::Window(_) | Primitive::Gather { .. } | Primitive::Fail { .. }
        );
    let read = if reads_for_each_result { node } else { operand };
    Usage {
        readers: 1,
        elements_read: read.spec.elements() as f64,
        demand,
        is_read_in_every_launch: !node.is_constant,
        last_reader: 0,
    }
}

fn can_be_one_expression(node: &Node) -> bool {
    match node.op {
        Primitive::Concat { .. } => node.operands.len() <= MOST_INLINED_PARTS,
        Primitive::Gemm(_) | Primitive::Attention(_) | Primitive::Kernel(_) => false,
        Primitive::Convolution(..) | Primitive::Scatter(_) | Primitive::Suppression => false,
        _ => true,
    }
}

fn must_store(flow: &Dataflow, node: &Node, usage: &Usage, cost: &Cost) -> bool {
    // A write may read what it overwrites, and lowering sees to it that it does so safely.
    let is_read_by_the_write = matches!(flow.nodes[usage.last_reader].op, Primitive::Write { .. });
    let is_stale = usage.last_reader > cost.valid_until
        || (usage.last_reader == cost.valid_until && !is_read_by_the_write);
    if node.is_boundary || is_stale || !can_be_one_expression(node) {
        return true;
    }
    let is_small = cost.values <= MOST_REPEATED_VALUES && !cost.is_slow;
    match node.op {
        Primitive::Input | Primitive::Literal(_) | Primitive::Reduce { .. } | Primitive::Scan { .. } => true,
        Primitive::Reshape => false,
        Primitive::View(_) => usage.demand == Demand::Dense,
        _ if usage.demand != Demand::None => true,
        _ if node.is_constant && usage.is_read_in_every_launch => !is_small || cost.loads > 0,
        _ if is_small && cost.loads == 0 => false,
        _ if usage.readers > MOST_REPEATS => true,
        _ if usage.elements_read <= node.spec.elements() as f64 => false,
        _ => !is_small || cost.bytes > MOST_REPEATED_TRAFFIC * node.spec.bytes() as f64,
    }
}

impl Cost {
    fn of_load(flow: &Dataflow, tensor: Tensor, next_write: Option<Tensor>) -> Self {
        let bytes = flow.nodes[tensor].spec.bytes() as f64;
        Self { values: 1, loads: 1, bytes, is_slow: false, valid_until: next_write.unwrap_or(Tensor::MAX) }
    }

    fn of(flow: &Dataflow, node: &Node, operands: impl Iterator<Item = Self>) -> Self {
        let values = match node.op {
            Primitive::Gather { .. } => VALUES_OF_A_LOOKUP,
            Primitive::Concat { .. } => 2 * node.operands.len().min(MOST_INLINED_PARTS) as u32,
            _ => 1,
        };
        let is_slow = matches!(node.op, Primitive::Map(function) if is_slow(function));
        let mut cost = Self { values, loads: 0, bytes: 0.0, is_slow, valid_until: Tensor::MAX };
        for (position, operand) in operands.enumerate() {
            // A square loads its operand once.
            if position == 1 && node.operands[0] == node.operands[1] && matches!(node.op, Primitive::Map(_)) {
                cost.values = cost.values.saturating_add(operand.values);
                continue;
            }
            cost.values = cost.values.saturating_add(operand.values);
            cost.loads = cost.loads.saturating_add(operand.loads);
            cost.bytes += operand.bytes;
            cost.is_slow |= operand.is_slow;
            cost.valid_until = cost.valid_until.min(operand.valid_until);
        }
        if matches!(node.op, Primitive::View(_) | Primitive::Window(_) | Primitive::Gather { .. }) {
            let share = node.spec.elements() as f64 / flow.nodes[node.operands[0]].spec.elements() as f64;
            cost.bytes *= share.min(1.0);
        }
        cost
    }
}

fn is_slow(function: Elementwise) -> bool {
    function.is_transcendental()
        || matches!(function, Elementwise::Div | Elementwise::Reciprocal | Elementwise::Sqrt)
}
