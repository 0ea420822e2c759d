//! Cuts a graph into stages where a shape depends on data.
//!
//! A value that decides a shape is usually computed on the host. One that only the device can compute, such as the count
//! of the boxes that a detector has found, is *read back*. Whatever needs it belongs to a later stage, which is planned then.

use std::collections::{BTreeSet, HashMap};

use super::{Graph, Node};
use crate::limits::{MAX_FOLDED_ELEMENTS, MAX_STAGES};
use crate::ops::Role;
use crate::{DType, InputDef, Quoted, Result, ValueId, refuse};

/// A graph of its own, whose inputs take any shape.
pub struct Stage {
    pub graph: Graph,
    /// The values of the whole graph that the stage's inputs and outputs stand for.
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

/// What the check for stages finds out about each value.
struct Survey {
    dtypes: Vec<DType>,
    needs_the_device: Vec<bool>,
    stages: Vec<u8>,
    read_back: BTreeSet<ValueId>,
}

impl Graph {
    /// Whether a launch takes several stages.
    pub fn has_stages(&self) -> bool {
        !self.read_back.is_empty()
    }

    /// Whether the value's shape is known only once an earlier stage has run.
    pub fn is_shaped_by_data(&self, value: ValueId) -> bool {
        self.stages.get(value).is_some_and(|&stage| stage > 0)
    }

    pub fn is_read_back(&self, value: ValueId) -> bool {
        self.read_back.binary_search(&value).is_ok()
    }

    /// Refuses to leave an output on the device, if nobody could know the shape of its tensor.
    pub fn check_can_stay(&self, output: usize) -> Result<()> {
        if self.is_shaped_by_data(self.outputs[output]) {
            refuse!(
                InvalidRequest,
                "the shape of output {} depends on data, so it cannot stay on the device; let it come back with the reply",
                Quoted(self.name(self.outputs[output]))
            );
        }
        Ok(())
    }

    pub(super) fn find_stages(&mut self) -> Result<()> {
        let Survey { stages, read_back, .. } = self.survey();
        let Some(&first) = read_back.first() else { return Ok(()) };
        let cause = Quoted(self.name(first));
        if !self.states.is_empty() || !self.donated.is_empty() {
            refuse!(
                InvalidGraph,
                "{cause} decides a shape and is computed on the device, so the graph can neither have state nor donate inputs; split it"
            );
        }
        if stages.iter().any(|&stage| usize::from(stage) >= MAX_STAGES) {
            refuse!(
                LimitExceeded,
                "shapes depend on data more than {} times in a row; split the graph",
                MAX_STAGES - 1
            );
        }
        self.stages = stages;
        self.read_back = read_back.into_iter().collect();
        Ok(())
    }

    fn survey(&self) -> Survey {
        let is_large =
            |input: &InputDef| input.spec(|_| 1).is_ok_and(|spec| spec.elements() > MAX_FOLDED_ELEMENTS);
        let mut survey = Survey {
            dtypes: self.inputs.iter().map(|input| input.dtype).collect(),
            needs_the_device: self.inputs.iter().map(is_large).collect(),
            stages: vec![0; self.inputs.len()],
            read_back: BTreeSet::new(),
        };
        for node in &self.nodes {
            let mut stage = node.predecessors().map(|earlier| survey.stages[earlier]).max().unwrap_or(0);
            for input in node.inputs_in_role(Role::Value) {
                if survey.needs_the_device[input] && input >= self.inputs.len() {
                    survey.read_back.insert(input);
                    stage = stage.max(survey.stages[input].saturating_add(1));
                }
            }
            let dtypes = Vec::from_iter(node.inputs.iter().flatten().map(|&input| survey.dtypes[input]));
            let dtype = node.op.dtype(&dtypes, node.part.index.into());
            let has_device_operand = node.operands().any(|operand| survey.needs_the_device[operand]);
            survey.needs_the_device.push(has_device_operand || !node.op.can_be_folded(dtype));
            survey.dtypes.push(dtype);
            survey.stages.push(stage);
        }
        survey
    }

    /// Returns the stages in their order, or none if one launch is enough.
    pub fn stages(&self) -> Vec<Stage> {
        let Some(&last) = self.stages.iter().max() else { return Vec::new() };
        let survey = self.survey();
        let mut wanted = BTreeSet::from_iter(self.outputs.iter().copied());
        let mut stages = Vec::new();
        for number in (0..=last).rev() {
            let outputs =
                Vec::from_iter(wanted.iter().copied().filter(|&value| self.stages[value] == number));
            if !outputs.is_empty() {
                let stage = self.stage(number, outputs, &survey);
                wanted.extend(stage.inputs.iter().filter(|&&input| input >= self.inputs.len()));
                stages.insert(0, stage);
            }
        }
        stages
    }

    /// A stage repeats the earlier nodes that the host may be able to compute, since its own shapes can depend on them.
    fn stage(&self, number: u8, outputs: Vec<ValueId>, survey: &Survey) -> Stage {
        let own_node = |value: ValueId| {
            self.node(value).filter(|_| self.stages[value] == number || !survey.needs_the_device[value])
        };
        let mut needed = BTreeSet::new();
        let mut pending = outputs.clone();
        while let Some(value) = pending.pop() {
            if let (true, Some(node)) = (needed.insert(value), own_node(value)) {
                pending.extend(node.inputs.iter().flatten());
                pending.extend(node.after.iter().filter(|&&earlier| self.stages[earlier] == number));
            }
        }
        let (computed, inputs): (Vec<_>, Vec<_>) =
            needed.into_iter().partition(|&value| own_node(value).is_some());
        let moved: HashMap<ValueId, ValueId> = inputs.iter().chain(&computed).copied().zip(0..).collect();
        let node = |node: &Node| Node {
            inputs: node.inputs.iter().map(|input| input.map(|input| moved[&input])).collect(),
            after: node
                .after
                .iter()
                .filter(|&&earlier| self.stages[earlier] == number)
                .filter_map(|earlier| moved.get(earlier))
                .copied()
                .collect(),
            ..node.clone()
        };
        let mut graph = Graph {
            inputs: inputs
                .iter()
                .map(|&value| InputDef::new(self.name(value), survey.dtypes[value], [0_u64; 0]))
                .collect(),
            nodes: computed.iter().filter_map(|&value| self.node(value)).map(node).collect(),
            outputs: outputs.iter().map(|output| moved[output]).collect(),
            no_fuse: self.no_fuse,
            takes_any_shapes: true,
            ..Graph::default()
        };
        graph.decides_shape = graph.shape_values();
        Stage { graph, inputs, outputs }
    }
}
