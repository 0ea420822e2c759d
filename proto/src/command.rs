//! Commands and replies as checked types.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::inspection::{Edited, Inspection};
use telegpu_graph::ops::Gemm;
use telegpu_graph::{Edit, GraphDef, HostTensor, Result, TensorSpec, refuse};

use crate::v1::ElementRange;

/// A caller's name for a tensor or a graph in its lease.
pub type Handle = NonZeroU64;

#[derive(Clone, Debug)]
pub enum Operand {
    Inline(HostTensor),
    Resident(Handle),
}

impl Operand {
    pub fn inline(&self) -> Option<&HostTensor> {
        if let Operand::Inline(values) = self { Some(values) } else { None }
    }
}

#[derive(Debug)]
pub enum Command {
    CreateTensor(Handle, HostTensor),
    DescribeTensor(Handle),
    ReadTensor(Handle, Option<ElementRange>),
    FreeTensor(Handle),
    BeginUpload(Handle, TensorSpec),
    BeginDownload(Handle, Option<ElementRange>),
    Gemm {
        gemm: Gemm,
        operands: Vec<Operand>,
        output: Option<Handle>,
    },
    CreateGraph {
        graph: Handle,
        definition: Arc<GraphDef>,
        bindings: HashMap<String, Handle>,
    },
    /// Edits a graph and its bindings. A binding of `None` unbinds that input.
    EditGraph {
        graph: Handle,
        edits: Arc<[Edit]>,
        bindings: HashMap<String, Option<Handle>>,
    },
    InspectGraph {
        graph: Handle,
        inputs: HashMap<String, Operand>,
        dims: HashMap<String, u64>,
        profiles: bool,
    },
    LaunchGraph {
        graph: Handle,
        inputs: Vec<(String, Operand)>,
        outputs: Vec<(String, Handle)>,
        times: u32,
    },
    FreeGraph(Handle),
}

/// What a download takes from a tensor.
pub struct Part {
    /// The type and shape in which it arrives.
    pub spec: TensorSpec,
    /// Where it lies in the tensor.
    pub bytes: Range<u64>,
}

impl Part {
    pub fn whole(tensor: &TensorSpec) -> Self {
        Self { spec: tensor.clone(), bytes: 0..tensor.bytes() }
    }

    /// Checks a range of elements against its tensor. Without one, the part is the whole tensor.
    pub fn of(tensor: &TensorSpec, elements: Option<ElementRange>) -> Result<Self> {
        let Some(ElementRange { start, count }) = elements else { return Ok(Self::whole(tensor)) };
        if start.checked_add(count).is_none_or(|end| end > tensor.elements()) {
            refuse!(
                InvalidRequest,
                "{count} elements from position {start} on do not lie in a {tensor} tensor, which has {}; correct the range",
                tensor.elements()
            );
        }
        let size = tensor.dtype().size() as u64;
        Ok(Self { spec: tensor.reshaped([count])?, bytes: start * size..(start + count) * size })
    }
}

/// The handles that a command makes or overwrites, known even when the rest of it is malformed.
#[derive(Debug, Default)]
pub enum Targets {
    #[default]
    None,
    NewTensor(Handle),
    NewGraph(Handle),
    Output(Handle),
    /// Only the graph can say which of the resident inputs the launch overwrites.
    Launch {
        graph: Option<Handle>,
        inputs: Vec<(String, Handle)>,
        outputs: Vec<Handle>,
    },
}

#[derive(Clone, Debug)]
pub enum Reply {
    Done,
    Tensor(HostTensor),
    Spec(TensorSpec),
    Edited(Edited),
    Inspection(Box<Inspection>),
    Gemm { result: Option<HostTensor>, run: RunReport },
    Launch { outputs: HashMap<String, HostTensor>, run: RunReport },
}

/// Where some work ran, and for how long.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunReport {
    /// The device's label, such as `cuda:0` or `cpu:0`.
    pub device: String,
    /// The time from the start of the work to its end, over all repeats, as events on the device measure it.
    pub device_time: Duration,
}

impl RunReport {
    /// Makes the report of a run on the device with this label.
    pub fn new(device: String, device_time: Duration) -> Self {
        Self { device, device_time }
    }
}
