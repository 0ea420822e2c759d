//! What a graph is, as written and as it really runs.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Concrete, Graph, GraphDef, TensorSpec};

/// A graph as it was written, and as it runs for one set of shapes.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspection {
    /// The device that the graph runs on, such as `cuda:0`.
    pub device: String,
    /// The inputs come first, and the nodes follow.
    pub written: Vec<WrittenNode>,
    /// The names of the graph's outputs.
    pub outputs: Vec<String>,
    /// What the device runs.
    pub running: RunningGraph,
}

/// An input or a node as it was written, with the type and shape of its result.
#[derive(Clone, Debug, PartialEq)]
pub struct WrittenNode {
    /// Its name in the graph.
    pub name: String,
    /// The operation, or `Input` or `State`.
    pub op: String,
    /// The names of the values that it reads.
    pub inputs: Vec<String>,
    /// The names of the nodes that it waits for without reading them.
    pub after: Vec<String>,
    /// The type and shape of its result.
    pub result: TensorSpec,
}

/// Lists a graph as it was written. A node with several results is listed as those, of which the first has its `after` list.
pub fn written_nodes(definition: &GraphDef, graph: &Graph, concrete: &Concrete) -> Vec<WrittenNode> {
    let specs: HashMap<_, _> =
        concrete.values.iter().enumerate().map(|(value, known)| (graph.name(value), &known.spec)).collect();
    let node = |name: &String, op: &str, inputs: &[String], after: &[String]| WrittenNode {
        name: name.clone(),
        op: op.to_owned(),
        inputs: inputs.to_vec(),
        after: after.to_vec(),
        result: specs[name.as_str()].clone(),
    };
    let inputs = definition.inputs.iter().enumerate().map(|(value, input)| {
        node(&input.name, if graph.is_state(value) { "State" } else { "Input" }, &[], &[])
    });
    let nodes = definition.nodes.iter().flat_map(|written| {
        let names =
            if written.outputs.is_empty() { std::slice::from_ref(&written.name) } else { &written.outputs };
        names.iter().enumerate().map(|(part, name)| {
            node(name, &written.op, &written.inputs, if part == 0 { &written.after } else { &[] })
        })
    });
    inputs.chain(nodes).collect()
}

/// Estimates the size of the reply to an inspection, without making it. The reply can be far larger than the
/// definition, since every step repeats the name of the node that it comes from.
pub fn reply_bytes(definition: &GraphDef, graph: &Graph) -> u64 {
    /// A row takes this many bytes beside its names.
    const ROW_BYTES: usize = 32;
    /// A name takes this many bytes beside its text.
    const NAME_BYTES: usize = 3;
    let names = |names: &[String]| names.iter().map(|name| NAME_BYTES + name.len()).sum::<usize>();
    let inputs = definition.inputs.iter().map(|input| ROW_BYTES + input.name.len());
    let written = definition.nodes.iter().map(|node| {
        let rows = node.outputs.len().max(1);
        rows * (ROW_BYTES + names(&node.inputs)) + node.name.len() + names(&node.outputs) + names(&node.after)
    });
    let running = graph.nodes().iter().map(|node| node.steps() * (ROW_BYTES + node.name.len()));
    (inputs.chain(written).chain(running).sum::<usize>() + names(&definition.outputs)) as u64
}

/// The CUDA graph. On the CPU back end, each step of the plan stands as a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunningGraph {
    /// Each node comes after those that it waits for.
    pub nodes: Vec<RunningNode>,
    /// The memory for intermediate values, folded constants and library workspace.
    pub scratch_bytes: u64,
    /// The source of telegpu's own kernels among the nodes. A graph with very many has only the first ones here.
    pub sources: Vec<KernelSource>,
    /// Each is a sentence on where the graph takes a slower way than it could.
    pub notes: Vec<String>,
}

/// The source of one generated kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelSource {
    /// The name of the kernel.
    pub kernel: String,
    /// CUDA C++, without the headers that all kernels share.
    pub text: String,
}

/// One node of the CUDA graph, or one step on the CPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunningNode {
    /// CUDA's type of node, such as `kernel` or `memset`.
    pub kind: String,
    /// The kernel's demangled name. It is empty for other nodes, and if the driver is too old to name a library's
    /// kernel.
    pub kernel: String,
    /// A kernel's count of blocks along each axis.
    pub grid: [u32; 3],
    /// A kernel's count of threads in a block, along each axis.
    pub block: [u32; 3],
    /// The kernel's static and dynamic shared memory together.
    pub shared_bytes: u32,
    /// The positions of the nodes that this one waits for.
    pub after: Vec<u32>,
    /// The names of the written nodes whose work this one does.
    pub origins: Vec<String>,
    /// Only a profile measures this. Where one library call makes several nodes, the last has the time of all.
    pub time: Option<Duration>,
    /// The bytes that the work must move in that time, as a share of what the card's memory can.
    pub bandwidth_share: Option<f64>,
}

/// What an edit did to the graph's instance on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum EditEffect {
    /// The instance was kept, and given new parameters.
    UpdatedInPlace,
    /// The instance had to be made anew.
    InstantiatedAgain,
    /// There was no instance, or its shapes no longer fit. The next launch makes one.
    NotInstantiated,
}

/// The outcome of an edit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edited {
    /// What became of the graph's instance on the device.
    pub effect: EditEffect,
    /// How long the device's worker took for the edit, including planning.
    pub time: Duration,
}
