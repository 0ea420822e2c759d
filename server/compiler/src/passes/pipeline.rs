//! Makes a plan by running the passes in order.

use std::sync::Arc;

use telegpu_graph::{Graph, Known, Result};

use super::donation::Sizes;
use super::{
    batch, channels_last, donation, epilogues, fuse, lower, memory, merged_heads, merged_products,
    nested_reductions, ordering, schedule, storage,
};
use crate::ir::{Plan, STATUS_BYTES};
use crate::ops::{self, Library};

impl Plan {
    /// Makes a plan of one segment. `aliased` marks the outputs that share their buffer with an input.
    pub fn new(graph: &Graph, inputs: &[Known], aliased: &[bool], library: Library) -> Result<Self> {
        let concrete = graph.concretize(inputs)?;
        let edges = ordering::Edges::of(graph);
        let mut flow = ops::decompose(graph, &concrete, aliased, &edges.is_ordered, library)?;
        let outputs = concrete.output_specs(graph);
        drop(concrete);

        if !graph.no_fuse {
            flow = channels_last::run(flow, &edges.is_ordered)?;
            epilogues::run(&mut flow, &edges.is_ordered);
            merged_heads::run(&mut flow);
            flow = merged_products::run(flow, &edges.is_ordered)?;
            nested_reductions::run(&mut flow);
        }
        let is_stored = storage::choose(&flow);
        let is_isolated = |origin| graph.no_fuse || edges.is_ordered[origin];
        let (drafts, value_bytes) = lower::run(&flow, is_stored, &is_isolated)?;
        drop(flow.nodes);

        let drafts = batch::run(fuse::run(drafts, value_bytes.len()));
        let mut whole = edges.arrange(graph, drafts);
        let clocks = schedule::run(&mut whole);
        let sizes = Sizes { inputs, outputs: &outputs, aliased, values: &value_bytes };
        let donors = donation::run(&mut whole, &sizes, graph.donated(), &clocks);
        let mut scratch_bytes = memory::reuse_scratch(&mut whole, &value_bytes, &clocks);
        scratch_bytes.extend((!flow.checks.is_empty()).then_some(STATUS_BYTES));
        Ok(Plan {
            segments: vec![Arc::new(whole)],
            outputs,
            donors,
            scratch_bytes,
            scalars: flow.scalars,
            checks: flow.checks,
            lacks_a_library: flow.lacks_a_library,
        })
    }
}
