//! Makes the steps of each node that has effects, or whose memory a later step reads.

use telegpu_graph::{Result, ValueId, dense_strides, refuse};

use super::expression::{Root, Target};
use super::state::{Draft, Lowering, Memory, Phase};
use crate::ir::dataflow::{Dataflow, Node, Primitive, Tensor};
use crate::ir::{Affine, Loop, Place, Step};
use crate::passes::batch::MOST_LOOPS;
use crate::passes::storage::MOST_INLINED_PARTS;

/// A part whose runs have this many elements is written in whole sectors, but for their ends.
const LONG_RUN: u64 = 256;
/// For fewer elements, a launch for each part would cost more than it saves.
const LEAST_ELEMENTS_IN_PARTS: u64 = 1 << 22;

/// A step with the graph's nodes whose work it does.
pub type Lowered = (Step, Vec<ValueId>);

/// Returns the steps in an order in which they can run, and the size of each scratch buffer.
pub fn run(
    flow: &Dataflow,
    is_stored: Vec<bool>,
    is_isolated: &dyn Fn(ValueId) -> bool,
) -> Result<(Vec<Draft>, Vec<u64>)> {
    let count = flow.nodes.len();
    let mut lowering = Lowering {
        flow,
        is_stored,
        memory: vec![None; count],
        is_credited: vec![false; count],
        scratch_bytes: Vec::new(),
    };
    let mut drafts = Vec::new();
    for (tensor, node) in flow.nodes.iter().enumerate().rev() {
        let is_needed = node.has_effects() || node.is_boundary || lowering.memory[tensor].is_some();
        let is_empty = node.spec.elements() == 0 && !matches!(node.op, Primitive::Kernel(_));
        if !is_needed || is_empty {
            continue;
        }
        let phase = match node.op {
            Primitive::Output { is_aliased: true, .. } => Phase::Overwrite,
            _ if node.is_constant => Phase::Setup,
            _ => Phase::Body,
        };
        let is_output = matches!(node.op, Primitive::Output { .. });
        let isolated_to = (is_isolated(node.origin) && !is_output).then_some(node.origin);
        for (step, mut origins) in lowering.node(tensor)?.into_iter().rev() {
            origins.push(node.origin);
            drafts.push(Draft { step, origins, isolated_to, is_boundary: node.is_boundary, phase });
        }
    }
    drafts.reverse();
    Ok((drafts, lowering.scratch_bytes))
}

impl Lowering<'_> {
    fn node(&mut self, tensor: Tensor) -> Result<Vec<Lowered>> {
        let node = &self.flow.nodes[tensor];
        let operands = &node.operands;
        Ok(match &node.op {
            Primitive::Input => Vec::new(),
            Primitive::Literal(value) => {
                vec![(Step::Literal(value.clone(), self.store(tensor).place), Vec::new())]
            }
            Primitive::Gemm(gemm) => self.gemm(tensor, gemm)?,
            Primitive::Attention(attention) => {
                vec![(self.attention(tensor, attention), attention.absorbed.clone())]
            }
            Primitive::Convolution(shape, epilogue) => {
                vec![(self.convolution(tensor, shape, epilogue), epilogue.absorbed.clone())]
            }
            Primitive::Scatter(combination) => self.scatter(tensor, *combination)?,
            Primitive::Suppression => vec![(self.suppression(tensor), Vec::new())],
            Primitive::Kernel(launch) => {
                Vec::from_iter(self.kernel(tensor, launch).map(|step| (step, Vec::new())))
            }
            Primitive::Concat { axis } if self.is_written_in_parts(node, *axis) => {
                self.parts(tensor, *axis)?
            }
            Primitive::Write { input, position } => vec![self.write(operands[0], *input, position)?],
            Primitive::Output { index, is_aliased } => self.output(operands[0], *index, *is_aliased)?,
            Primitive::Fail { check } => vec![alone(self.build(Root::Fail { node: tensor, check: *check })?)],
            _ => {
                let memory = self.store(tensor);
                vec![alone(self.build(Root::Compute { tensor, memory })?)]
            }
        })
    }

    /// Makes a loop that writes a tensor to these positions of a place.
    pub(super) fn copy(
        &mut self,
        source: Tensor,
        place: Place,
        position: Option<&Affine>,
    ) -> Result<(Loop, Vec<ValueId>)> {
        let memory = Memory { place, dtype: self.flow.nodes[source].spec.dtype() };
        self.build(Root::Copy { source, target: Target { memory, position } })
    }

    /// Rows of an odd length are moved an element at a time, and a test of its part would double the work for each.
    fn is_written_in_parts(&self, node: &Node, axis: usize) -> bool {
        let run_of = |node: &Node| node.spec.shape()[axis..].iter().product::<u64>();
        let is_long_copy =
            |&part: &Tensor| run_of(&self.flow.nodes[part]) >= LONG_RUN && self.is_only_moved(part);
        let has_odd_rows = run_of(node) % 2 == 1 && node.spec.elements() >= LEAST_ELEMENTS_IN_PARTS;
        node.operands.len() > MOST_INLINED_PARTS || (has_odd_rows && node.operands.iter().all(is_long_copy))
    }

    fn parts(&mut self, tensor: Tensor, axis: usize) -> Result<Vec<Lowered>> {
        let node = &self.flow.nodes[tensor];
        let place = self.store(tensor).place;
        let mut position = Affine::new(0, dense_strides(node.spec.shape()));
        let mut steps = Vec::new();
        for parts in node.operands.chunks(MOST_LOOPS) {
            let mut loops = Vec::with_capacity(parts.len());
            let mut all_origins = Vec::new();
            for &part in parts {
                let (code, origins) = self.copy(part, place, Some(&position))?;
                loops.push(code);
                all_origins.extend(origins);
                position.offset += self.flow.nodes[part].spec.shape()[axis] as i64 * position.strides[axis];
            }
            steps.push((Step::Loops(loops), all_origins));
        }
        Ok(steps)
    }

    /// A point may read only the element of the state that it overwrites. Otherwise the new value is stored first.
    fn write(&mut self, source: Tensor, input: usize, position: &Affine) -> Result<Lowered> {
        let place = Place::Input(input);
        let is_safe = |code: &Loop| {
            let mut loads = code.loads().filter(|load| load.access.place == place);
            loads.all(|load| load.row.is_none() && load.access == code.stores[0].access)
        };
        let (code, origins) = self.copy(source, place, Some(position))?;
        if is_safe(&code) {
            return Ok(alone((code, origins)));
        }
        self.store_unrounded(source);
        match self.copy(source, place, Some(position))? {
            (code, _) if is_safe(&code) => Ok(alone((code, origins))),
            _ => refuse!(Internal, "a write of state reads what it overwrites"),
        }
    }

    /// A tensor that is stored anyway is computed right in the output's buffer.
    fn output(&mut self, source: Tensor, index: usize, is_aliased: bool) -> Result<Vec<Lowered>> {
        let base = self.dense_base(source);
        let node = &self.flow.nodes[base];
        let place = Place::Output(index);
        let is_computed = self.is_stored[base] && !node.is_constant && !matches!(node.op, Primitive::Input);
        if is_computed && !is_aliased && self.memory[base].is_none() {
            self.memory[base] = Some(Memory { place, dtype: node.spec.dtype() });
            return Ok(Vec::new());
        }
        Ok(vec![alone(self.copy(source, place, None)?)])
    }
}

pub fn alone((code, origins): (Loop, Vec<ValueId>)) -> Lowered {
    (Step::Loops(vec![code]), origins)
}
