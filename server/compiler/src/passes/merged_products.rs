//! Merges small products that share their left operand, as those for Q, K and V do, into one wider product.
//!
//! Their right operands are copied side by side in every launch. That copy waits for nothing, so it runs beside earlier
//! work, and it pays only while it is small.

use foldhash::HashMap;
use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Result, TensorSpec};

use crate::ir::Affine;
use crate::ir::dataflow::{Dataflow, Gemm, Node, Primitive, Tensor};
use crate::ops::Builder;

/// A product of its own takes about as long as copying this many bytes.
const MOST_BYTES_PER_PRODUCT: u64 = 2 << 20;
/// The copies of a plan all hold their memory at once.
const MOST_BYTES_IN_A_PLAN: u64 = 8 << 20;
/// A concatenation of more parts takes a loop for each.
const MOST_PRODUCTS: usize = super::storage::MOST_INLINED_PARTS;
/// Each part of the merged result starts at a multiple of this many bytes, so that its readers can take it where it lies.
const ALIGNMENT: u64 = 16;

/// Products can be merged if they agree in all of this.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    left: Tensor,
    left_spec: TensorSpec,
    /// No write of state stands between products that agree in this.
    latest_write: Tensor,
    result_dtype: DType,
    flags: [bool; 4],
    activation: Option<Elementwise>,
    alpha: u64,
}

pub fn run(flow: Dataflow, is_ordered: &[bool]) -> Result<Dataflow> {
    let groups = groups(&flow, is_ordered);
    if groups.is_empty() {
        return Ok(flow);
    }
    let firsts = HashMap::from_iter(groups.iter().map(|group| (group[0], group)));
    let mut rewrite = Rewrite {
        moved: vec![None; flow.nodes.len()],
        old: flow.nodes.into_iter().map(Some).collect(),
        builder: Builder { flow: Dataflow { nodes: Vec::new(), ..flow }, origin: 0, finds_constants: true },
    };
    for tensor in 0..rewrite.old.len() {
        match firsts.get(&tensor) {
            Some(group) => rewrite.merge(group)?,
            None => _ = rewrite.carry_over(tensor),
        }
    }
    Ok(rewrite.builder.flow)
}

fn groups(flow: &Dataflow, is_ordered: &[bool]) -> Vec<Vec<Tensor>> {
    let needs_own_memory = need_own_memory(flow);
    let mut groups: Vec<Vec<Tensor>> = Vec::new();
    let mut open: HashMap<Kind, usize> = HashMap::default();
    let mut latest_write = 0;
    for (tensor, node) in flow.nodes.iter().enumerate() {
        if !node.written_inputs().is_empty() {
            latest_write = tensor;
        }
        let Primitive::Gemm(gemm) = &node.op else { continue };
        let is_isolated = node.is_boundary || is_ordered[node.origin] || needs_own_memory[tensor];
        if is_isolated || node.is_constant || !has_small_weights(flow, node, gemm) {
            continue;
        }
        let kind = Kind {
            left: without_reshapes(flow, node.operands[0]),
            left_spec: flow.nodes[node.operands[0]].spec.clone(),
            latest_write,
            result_dtype: node.spec.dtype(),
            flags: [gemm.trans_a, gemm.trans_b, gemm.tf32, gemm.epilogue.bias.is_some()],
            activation: gemm.epilogue.activation,
            alpha: flow.scalars[gemm.alpha].to_bits(),
        };
        let group = open.entry(kind).or_insert(groups.len());
        if groups.get(*group).is_none_or(|members| members.len() == MOST_PRODUCTS) {
            *group = groups.len();
            groups.push(Vec::new());
        }
        groups[*group].push(tensor);
    }

    let mut room = MOST_BYTES_IN_A_PLAN;
    groups.retain(|group| {
        let bytes =
            group.iter().map(|&product| flow.nodes[flow.nodes[product].operands[1]].spec.bytes()).sum();
        let pays = bytes <= (MOST_BYTES_PER_PRODUCT * (group.len() as u64 - 1)).min(room);
        room -= if pays { bytes } else { 0 };
        pays
    });
    groups
}

/// Marks the tensors that would have to be copied out of a merged result.
fn need_own_memory(flow: &Dataflow) -> Vec<bool> {
    let mut needs_own_memory = vec![false; flow.nodes.len()];
    for (tensor, node) in flow.nodes.iter().enumerate().rev() {
        let is_dense_reader = match &node.op {
            Primitive::Reshape => needs_own_memory[tensor] || node.is_boundary,
            Primitive::Output { .. } | Primitive::Kernel(_) | Primitive::Gather { .. } => true,
            Primitive::Convolution(..) => true,
            Primitive::Gemm(gemm) => {
                gemm.epilogue
                    .c
                    .iter()
                    .chain(&gemm.epilogue.bias)
                    .for_each(|&addend| needs_own_memory[node.operands[addend]] = true);
                false
            }
            _ => false,
        };
        node.operands.iter().for_each(|&operand| needs_own_memory[operand] |= is_dense_reader);
    }
    needs_own_memory
}

/// Whether the right operand is one matrix, which with the bias is known from the start of the launch.
fn has_small_weights(flow: &Dataflow, node: &Node, gemm: &Gemm) -> bool {
    let b = &flow.nodes[node.operands[1]].spec;
    let columns = b.shape()[if gemm.trans_b { 1 } else { 2 }];
    gemm.epilogue.c.is_none()
        && b.shape()[0] == 1
        && b.dtype().size() > 1
        && b.bytes() <= 2 * MOST_BYTES_PER_PRODUCT
        && (columns * b.dtype().size() as u64).is_multiple_of(ALIGNMENT)
        && node.operands[1..].iter().all(|&operand| is_view_of_a_source(flow, operand))
}

fn is_view_of_a_source(flow: &Dataflow, tensor: Tensor) -> bool {
    const MOST_VIEWS: usize = 4;
    let beneath = |&tensor: &Tensor| {
        let node = &flow.nodes[tensor];
        (node.is_view() && !node.is_boundary).then(|| node.operands[0])
    };
    let mut chain = std::iter::successors(Some(tensor), beneath).take(MOST_VIEWS + 1);
    chain.any(|tensor| matches!(flow.nodes[tensor].op, Primitive::Input | Primitive::Literal(_)))
}

/// A product reshapes its operand itself, so two of them differ in at most that one node.
fn without_reshapes(flow: &Dataflow, tensor: Tensor) -> Tensor {
    let node = &flow.nodes[tensor];
    if matches!(node.op, Primitive::Reshape) && !node.is_boundary { node.operands[0] } else { tensor }
}

/// Moves the nodes to a new dataflow, in which a merged product stands where its first part stood.
struct Rewrite {
    old: Vec<Option<Node>>,
    moved: Vec<Option<Tensor>>,
    builder: Builder,
}

impl Rewrite {
    /// Operands that have not been moved yet come along, which only the views of a later product's weights do.
    fn carry_over(&mut self, tensor: Tensor) -> Tensor {
        if let Some(mut node) = self.old[tensor].take() {
            node.operands.iter_mut().for_each(|operand| *operand = self.carry_over(*operand));
            self.moved[tensor] = Some(self.builder.flow.nodes.len());
            self.builder.flow.nodes.push(node);
        }
        self.moved[tensor].expect("a node that has been taken has been moved")
    }

    fn merge(&mut self, group: &[Tensor]) -> Result<()> {
        let parts = Vec::from_iter(group.iter().filter_map(|&product| self.old[product].take()));
        let first = &parts[0];
        let gemm_of =
            |part: &Node| if let Primitive::Gemm(gemm) = &part.op { Some(gemm.clone()) } else { None };
        let mut gemm = gemm_of(first).expect("a group holds products");
        for part in &parts[1..] {
            gemm.epilogue.absorbed.push(part.origin);
            gemm.epilogue.absorbed.extend(gemm_of(part).into_iter().flat_map(|gemm| gemm.epilogue.absorbed));
        }
        self.builder.origin = first.origin;

        let column_axis = if gemm.trans_b { 1 } else { 2 };
        let weights = Vec::from_iter(parts.iter().map(|part| self.carry_over(part.operands[1])));
        let widths = Vec::from_iter(weights.iter().map(|&weight| self.builder.shape(weight)[column_axis]));
        let mut operands =
            vec![self.carry_over(first.operands[0]), self.builder.concat(&weights, column_axis)?];
        if let Some(bias) = gemm.epilogue.bias {
            let mut biases = Vec::new();
            for (part, &width) in parts.iter().zip(&widths) {
                let own = self.carry_over(part.operands[bias]);
                biases.push(self.builder.reshape(own, &[width])?);
            }
            operands.push(self.builder.concat(&biases, 0)?);
        }

        let rows = first.spec.elements() / widths[0];
        let whole_width: u64 = widths.iter().sum();
        let merged =
            self.builder.add(Primitive::Gemm(gemm), &operands, first.spec.reshaped([rows, whole_width])?);
        let mut start = 0;
        for ((&product, part), width) in group.iter().zip(&parts).zip(widths) {
            self.builder.origin = part.origin;
            let columns =
                self.builder.view(merged, &[rows, width], Affine::new(start, [whole_width as i64, 1]))?;
            self.moved[product] = Some(self.builder.reshape(columns, part.spec.shape())?);
            start += width as i64;
        }
        Ok(())
    }
}
