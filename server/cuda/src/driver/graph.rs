//! CUDA graphs: capturing, instantiating, updating and launching them.

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphExecUpdateResultInfo, CUresult, CUstreamCaptureMode};
use telegpu_graph::Result;

use super::Stream;
use crate::api::{Status, cu, fetch};

pub struct Graph(CUgraph);

impl Graph {
    /// Records what `work` puts on `stream`, instead of running it.
    pub fn capture(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { cu::cuStreamBeginCapture_v2(stream.0, mode) }.or_fail("begin a capture")?;
        // The capture is ended even if the work fails, or the stream would be of no further use.
        let recorded = work();
        // SAFETY: the stream is capturing, and the call writes the handle.
        let graph =
            unsafe { fetch("end a capture", |graph| cu::cuStreamEndCapture(stream.0, graph)) }.map(Self);
        recorded.and(graph)
    }

    pub fn instantiate(&self) -> Result<GraphExec> {
        // SAFETY: the graph is live, and the call writes the handle.
        unsafe { fetch("instantiate a graph", |exec| cu::cuGraphInstantiateWithFlags(exec, self.0, 0)) }
            .map(GraphExec)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again. Instances do not refer to it.
        unsafe { cu::cuGraphDestroy(self.0) };
    }
}

pub struct GraphExec(pub(super) CUgraphExec);

impl GraphExec {
    /// Takes over a graph's arguments for later launches. Returns `false` if the graph's topology differs.
    pub fn update(&self, graph: &Graph) -> Result<bool> {
        let mut details = std::mem::MaybeUninit::<CUgraphExecUpdateResultInfo>::zeroed();
        // SAFETY: both handles are live, and `details` has room for the answer.
        match unsafe { cu::cuGraphExecUpdate_v2(self.0, graph.0, details.as_mut_ptr()) } {
            CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE => Ok(false),
            status => status.or_fail("update a graph").map(|()| true),
        }
    }

    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live. The graph touches device memory only.
        unsafe { cu::cuGraphLaunch(self.0, stream.0) }.or_fail("launch a graph")
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { cu::cuGraphExecDestroy(self.0) };
    }
}
