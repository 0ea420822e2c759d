//! Checks a command against its lease's handles, and turns it into a job.
//!
//! Nothing changes until every check has passed.

mod graphs;
mod launch;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::{Known, Result, TensorSpec, refuse};
use telegpu_proto::command::{Command, Handle, Operand, Part, Reply};

use super::checked_graph::CheckedGraph;
use super::job::{Job, Work};
use crate::leases::Lease;
use crate::leases::fingerprint::Fingerprint;
use crate::leases::handles::{Handles, Resident, discard};
use crate::leases::hazards::{Hazards, Place};
use crate::leases::transfer::{Direction, Transfer};
use crate::parking::Residence;
use crate::scheduler::{DeviceGraph, DeviceTensor, Scheduler, check_reply_size, check_time};
use crate::settings::Limits;
use crate::users::User;

/// What a job keeps in host memory for each of its inputs and outputs, whether or not its message names them.
const JOB_BYTES_PER_TENSOR: u64 = 256;

pub enum Verdict {
    Done(Reply),
    Job(Job),
    /// The command is handed back, and can be admitted once its graph has a cost estimate for these inputs.
    NeedsEstimate(Command, Arc<DeviceGraph>, Vec<Known>),
}

/// The admitted work, or the graph and inputs whose cost must be estimated before it can be admitted.
type WorkOrEstimate = ControlFlow<(Arc<DeviceGraph>, Vec<Known>), Work>;

/// The encoded message of a launch that may be repeated. Its bytes are the key of the prepared command.
pub struct Repeatable {
    pub message: Box<[u8]>,
    pub fingerprint: Fingerprint,
}

pub struct Admission<'a> {
    handles: &'a mut Handles,
    scheduler: &'a Arc<Scheduler>,
    residence: &'a Residence,
    limits: &'a Limits,
    max_reply_bytes: u64,
    user: &'a User,
    repeatable: &'a mut Option<Repeatable>,
    place: Place,
    written: Vec<(Handle, Arc<DeviceTensor>)>,
    /// Whether estimating a large graph may be left to the caller, who can do it without holding a lock.
    may_defer: bool,
    host_bytes: u64,
    allocates: bool,
    tensor_bytes: u64,
    scratch_bytes: u64,
}

impl<'a> Admission<'a> {
    pub fn new(
        handles: &'a mut Handles,
        Lease { scheduler, residence, limits, max_reply_bytes, user, .. }: &'a Lease,
        message_bytes: u64,
        may_defer: bool,
        repeatable: &'a mut Option<Repeatable>,
    ) -> Self {
        Self {
            handles,
            scheduler,
            residence,
            limits,
            max_reply_bytes: *max_reply_bytes,
            user,
            repeatable,
            place: Place::default(),
            written: Vec::new(),
            may_defer,
            host_bytes: message_bytes,
            allocates: false,
            tensor_bytes: 0,
            scratch_bytes: 0,
        }
    }

    pub fn admit(mut self, command: Command, checked: Option<CheckedGraph>) -> Result<Verdict> {
        let work = match command {
            Command::FreeTensor(handle) => {
                return self.handles.tensors.free(handle).map(|_| Verdict::Done(Reply::Done));
            }
            Command::FreeGraph(handle) => {
                discard(Vec::from_iter(self.handles.graphs.free(handle)?));
                return Ok(Verdict::Done(Reply::Done));
            }
            Command::CreateGraph { graph, bindings, .. } => {
                let Some(checked) = checked else { refuse!(Internal, "the graph was not checked") };
                return self.create_graph(graph, checked, bindings).map(|()| Verdict::Done(Reply::Done));
            }
            Command::EditGraph { graph, bindings, .. } => self.edit_graph(graph, checked, bindings)?,
            Command::InspectGraph { graph, ref inputs, ref dims, profiles } => {
                match self.inspect_graph(graph, inputs, dims, profiles)? {
                    ControlFlow::Continue(work) => work,
                    ControlFlow::Break((graph, known)) => {
                        return Ok(Verdict::NeedsEstimate(command, graph, known));
                    }
                }
            }
            Command::CreateTensor(handle, values) => {
                Work::Fill(self.create(handle, values.spec().clone())?, values)
            }
            Command::DescribeTensor(handle) => {
                return Ok(Verdict::Done(Reply::Spec(self.spec_of(&Operand::Resident(handle))?)));
            }
            Command::BeginUpload(handle, spec) => {
                let bytes = 0..spec.bytes();
                Work::Transfer(Transfer::begin(Direction::Upload, self.create(handle, spec)?, bytes))
            }
            Command::BeginDownload(handle, elements) => {
                let part = Part::of(&self.spec_of(&Operand::Resident(handle))?, elements)?;
                Work::Transfer(Transfer::begin(Direction::Download, self.read(handle)?, part.bytes))
            }
            Command::ReadTensor(handle, elements) => {
                let part = Part::of(&self.spec_of(&Operand::Resident(handle))?, elements)?;
                self.reply_with([&part.spec], "read a range of it, or use BeginDownload")?;
                Work::Read(self.read(handle)?, part)
            }
            Command::Gemm { gemm, operands, output } => self.gemm(gemm, operands, output)?,
            Command::LaunchGraph { graph, ref inputs, ref outputs, times } => {
                match self.launch_graph(graph, inputs, outputs, times)? {
                    ControlFlow::Continue(work) => work,
                    ControlFlow::Break((graph, known)) => {
                        return Ok(Verdict::NeedsEstimate(command, graph, known));
                    }
                }
            }
        };
        self.order_by_memory();
        Ok(Verdict::Job(Job {
            place: self.place,
            written: self.written,
            host_bytes: self.host_bytes,
            tensor_bytes: self.tensor_bytes,
            work,
        }))
    }

    /// When memory is short, allocations are ordered, so that what fits does not depend on which job reaches the worker first.
    fn order_by_memory(&mut self) {
        let Handles { memory, largest_scratch, .. } = &mut *self.handles;
        let scratch_bytes = self.scratch_bytes.saturating_add(*largest_scratch);
        if (self.allocates || self.scratch_bytes > 0)
            && self.scheduler.is_memory_tight(self.user, scratch_bytes)
        {
            // Once the worker has all earlier launches, it can wait for their scratch by itself.
            if memory.are_clear(true) {
                *largest_scratch = 0;
            }
            self.place.write(memory);
        } else {
            self.place.join(memory);
        }
        *largest_scratch = self.scratch_bytes.max(*largest_scratch);
    }

    fn create(&mut self, handle: Handle, spec: TensorSpec) -> Result<Arc<DeviceTensor>> {
        self.handles.tensors.check_vacant(handle)?;
        self.handles.check_room(self.handles.tensors.count_new([handle]))?;
        let tensor = self.new_tensor(spec)?;
        self.write(handle, &tensor);
        Ok(tensor)
    }

    fn check_time(&self, estimate: Duration) -> Result<()> {
        check_time(estimate, self.scheduler, self.limits)
    }

    fn reply_with<'s>(
        &mut self,
        tensors: impl IntoIterator<Item = &'s TensorSpec>,
        remedy: &str,
    ) -> Result<()> {
        self.host_bytes += check_reply_size(tensors, self.max_reply_bytes, remedy)?;
        Ok(())
    }

    fn specs_of(&mut self, operands: &[Operand]) -> Result<Vec<TensorSpec>> {
        operands.iter().map(|operand| self.spec_of(operand)).collect()
    }

    fn spec_of(&mut self, operand: &Operand) -> Result<TensorSpec> {
        match operand {
            Operand::Inline(values) => Ok(values.spec().clone()),
            Operand::Resident(handle) => Ok(self.handles.tensors.get(*handle)?.tensor.spec.clone()),
        }
    }

    fn new_tensor(&mut self, spec: TensorSpec) -> Result<Arc<DeviceTensor>> {
        self.allocates = true;
        self.tensor_bytes = self.tensor_bytes.saturating_add(spec.bytes());
        self.residence.tensor(spec)
    }

    fn read(&mut self, handle: Handle) -> Result<Arc<DeviceTensor>> {
        let resident = self.handles.tensors.get(handle)?;
        self.place.read(&mut resident.hazards);
        Ok(resident.tensor.clone())
    }

    fn write(&mut self, handle: Handle, tensor: &Arc<DeviceTensor>) {
        match self.handles.tensors.find_mut(handle) {
            Some(resident) if Arc::ptr_eq(&resident.tensor, tensor) => {
                self.place.write(&mut resident.hazards)
            }
            _ => {
                let mut hazards = Hazards::default();
                self.place.write(&mut hazards);
                self.handles.tensors.insert(handle, Resident { tensor: tensor.clone(), hazards });
            }
        }
        self.written.push((handle, tensor.clone()));
    }
}
