//! Nodes of a captured graph. The runtime API cannot read a library's kernel node, but the driver's can.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUgraphNode, CUgraphNodeType, CUresult, CUstreamCaptureStatus,
};
use telegpu_graph::Result;
use telegpu_graph::inspection::RunningNode;

use super::module::static_shared_bytes;
use super::{Graph, GraphExec, Kernel, Stream};
use crate::api::{Status, cu, fetch, required};

/// A node is valid only while its graph lives, so every method takes the graph as proof.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Node(CUgraphNode);

impl Stream {
    /// Makes the next captured work wait for exactly these nodes of the same capture.
    pub fn continue_from(&self, nodes: &[Node]) -> Result<()> {
        const REPLACE: u32 = 1;
        let nodes_or_null = if nodes.is_empty() { null() } else { nodes.as_ptr().cast() };
        // SAFETY: the stream is live, and the length is the slice's.
        unsafe { required(&cu::UPDATE_CAPTURE_DEPENDENCIES)?(self.0, nodes_or_null, nodes.len(), REPLACE) }
            .or_fail("order a graph's nodes")
    }

    /// The nodes that the next captured work would wait for.
    pub fn last_nodes(&self) -> Result<Vec<Node>> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut nodes = null();
        let mut edges = null();
        let mut count = 0;
        // SAFETY: null is allowed for what is not wanted, and the list lasts until the next call on the stream.
        unsafe {
            // The older call refuses edges that carry data, as a library's may.
            match *cu::CAPTURE_INFO_WITH_EDGES {
                Some(call) => {
                    call(self.0, &mut status, null_mut(), null_mut(), &mut nodes, &mut edges, &mut count)
                }
                None => required(&cu::CAPTURE_INFO)?(
                    self.0,
                    &mut status,
                    null_mut(),
                    null_mut(),
                    &mut nodes,
                    &mut count,
                ),
            }
            .or_fail("follow a capture")?;
            Ok(if count == 0 { Vec::new() } else { std::slice::from_raw_parts(nodes.cast(), count).to_vec() })
        }
    }
}

impl GraphExec {
    /// Copies the kernel and arguments of another graph's node to a node of the graph that this instance was made
    /// from. Returns `false` if either is not a kernel node, or if the driver refuses.
    pub fn copy_kernel(&self, target: Node, graph: &Graph, source: Node) -> Result<bool> {
        let Some(parameters) = source.parameters(graph)? else { return Ok(false) };
        // SAFETY: the driver checks that the node is this instance's, and copies what the parameters point at.
        Ok(unsafe { cu::cuGraphExecKernelNodeSetParams_v2(self.0, target.0, &parameters) }
            == CUresult::CUDA_SUCCESS)
    }
}

impl Node {
    /// Returns the nodes that this one waits for, or `None` if an edge carries data that this driver cannot report.
    pub fn dependencies(self, _: &Graph) -> Result<Option<Vec<Node>>> {
        let ask = |nodes: *mut Node, edges: *mut u64, count: &mut usize| {
            // SAFETY: the node is live, and the lists are null or have room for `count` entries of 8 bytes.
            let status = unsafe {
                match *cu::DEPENDENCIES_WITH_EDGES {
                    Some(call) => call(self.0, nodes.cast(), edges.cast(), count),
                    None => required(&cu::DEPENDENCIES)?(self.0, nodes.cast(), count),
                }
            };
            if status == CUresult::CUDA_ERROR_LOSSY_QUERY {
                Ok(false)
            } else {
                status.or_fail("read a graph's edges").map(|()| true)
            }
        };
        let mut count = 0;
        let is_counted = ask(null_mut(), null_mut(), &mut count)?;
        let mut nodes = vec![Node(null_mut()); count];
        let mut edges = vec![0; count];
        Ok((is_counted && (count == 0 || ask(nodes.as_mut_ptr(), edges.as_mut_ptr(), &mut count)?))
            .then_some(nodes))
    }

    fn kind(self, _: &Graph) -> Result<CUgraphNodeType> {
        // SAFETY: the node is live, and the call writes the type.
        unsafe { fetch("read a graph's node", |kind| cu::cuGraphNodeGetType(self.0, kind)) }
    }

    /// Returns a kernel node's parameters, or `None` for another kind of node. What they point at lives in the
    /// graph.
    fn parameters(self, graph: &Graph) -> Result<Option<CUDA_KERNEL_NODE_PARAMS>> {
        let is_kernel = self.kind(graph)? == CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
        // SAFETY: it is a live kernel node, and the call writes the parameters.
        is_kernel
            .then(|| unsafe {
                fetch("read a kernel node", |parameters| {
                    cu::cuGraphKernelNodeGetParams_v2(self.0, parameters)
                })
            })
            .transpose()
    }

    /// Describes the node, except for its edges and origins. `known` names the kernels for a driver that cannot.
    pub fn describe<'a>(
        self,
        graph: &Graph,
        mut known: impl Iterator<Item = &'a Kernel>,
    ) -> Result<RunningNode> {
        let kind =
            format!("{:?}", self.kind(graph)?).trim_start_matches("CU_GRAPH_NODE_TYPE_").to_ascii_lowercase();
        let Some(launch) = self.parameters(graph)? else {
            return Ok(RunningNode { kind, ..RunningNode::default() });
        };
        let symbol = known
            .find(|kernel| kernel.raw == launch.func)
            .map(|kernel| kernel.name.clone())
            .or_else(|| symbol_of(&launch));
        let fixed_bytes = if launch.func.is_null() { 0 } else { static_shared_bytes(launch.func)? as u32 };
        Ok(RunningNode {
            kind,
            kernel: crate::compiler::demangle(&symbol.unwrap_or_default()),
            grid: [launch.gridDimX, launch.gridDimY, launch.gridDimZ],
            block: [launch.blockDimX, launch.blockDimY, launch.blockDimZ],
            shared_bytes: fixed_bytes + launch.sharedMemBytes,
            ..RunningNode::default()
        })
    }
}

fn symbol_of(launch: &CUDA_KERNEL_NODE_PARAMS) -> Option<String> {
    let mut name = null();
    // SAFETY: the handle came from a live node, and on success the driver points at a string that it keeps.
    unsafe {
        let status = if launch.func.is_null() {
            (*cu::KERNEL_NAME)?(&mut name, launch.kern)
        } else {
            (*cu::FUNCTION_NAME)?(&mut name, launch.func)
        };
        (status == CUresult::CUDA_SUCCESS).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}
