//! The short way for a launch that its lease has prepared.
//!
//! The launch was checked in full when it first came. A repeat is held only to what can have changed since: the order
//! of the stream, its handles, the backlog, memory, and its user's turn. If any of these would make it wait or fail,
//! it takes the general way instead, so this file never refuses anything. It needs no task, and the thread that reads
//! the worker's answer makes the reply.

use std::collections::HashMap;
use std::sync::Arc;

use telegpu_graph::Result;
use telegpu_ipc::messages::{Outcome, Request, Run};
use telegpu_proto::command::Reply;
use telegpu_proto::envelope::Envelope;

use crate::leases::handles::Handles;
use crate::leases::prepared::{GraphVersion, TensorUse};
use crate::leases::stream::{CommandId, Outbox, Running};
use crate::leases::{Charge, Lease};
use crate::parking::Need;
use crate::scheduler::Turn;
use crate::supervisor::{Held, Listener};
use crate::users::LapsedLease;

/// Says whether the launch was taken.
pub fn try_send(lease: &Arc<Lease>, outbox: &Outbox, envelope: Envelope, launch: &[u8]) -> bool {
    // The launch reaches the device at once or not by this way, so its deadline cannot pass here.
    let Envelope { sequence, acknowledged_sequence, trace, timeout_us: _ } = envelope;
    // Both locks are held until the worker has the launch, so that no other command can come in between.
    let mut stream = lease.stream.lock();
    let is_next = stream.is_attached_to(outbox) && stream.flows_as_usual() && sequence == stream.taken() + 1;
    if !is_next || lease.backlog.is_full() {
        return false;
    }
    let mut handles = lease.handles.lock();
    let Handles { prepared, tensors, graphs, .. } = &mut *handles;
    let Some(command) = prepared.find(launch) else { return false };
    let Some((launch, estimate)) = command.launch.id().zip(command.time) else { return false };
    let Some(plan) = command.launch.plan().filter(|plan| plan.summary.segments.len() == 1) else {
        return false;
    };
    let scratch_bytes = plan.summary.scratch_bytes;

    let Some(_not_being_parked) = lease.residence.try_hold() else { return false };
    let may_be_absent = lease.residence.holdings.has_absent_tensors();

    let is_graph_ready = |version: GraphVersion| {
        let kept = graphs.find(version.handle);
        kept.is_some_and(|kept| kept.version(version.handle) == version && kept.hazards.are_clear(false))
    };
    let is_tensor_ready = |used: &TensorUse| {
        let resident = tensors.find(used.handle);
        resident.is_some_and(|resident| {
            resident.tensor.id == used.id
                && resident.hazards.are_clear(used.is_written)
                && (!may_be_absent || resident.tensor.is_on_device())
        })
    };
    let scheduler = &lease.scheduler;
    let lacks_memory = scratch_bytes > 0
        && (scheduler.is_memory_tight(&lease.user, scratch_bytes)
            || lease.room.may_be_short(scheduler, Need { scratch: scratch_bytes, ..Need::default() }, 1));
    let is_ready = command.graph.is_none_or(is_graph_ready) && command.tensors.iter().all(is_tensor_ready);
    if !is_ready || lacks_memory || lease.is_lapsed() {
        return false;
    }
    let Some(turn) = scheduler.try_turn(&lease.user, estimate) else { return false };

    let fingerprint = command.fingerprint;
    let charge = lease.backlog.charge(command.host_bytes);
    let repeat = Repeat {
        lease: lease.clone(),
        id: CommandId { sequence, fingerprint, trace },
        is_gemm: command.graph.is_none(),
        charge,
        turn,
    };
    let run = Run { launch, segment: 0, times: command.times, estimate };
    scheduler.link.request_for(lease.user.payer(), Request::Run(run), Box::new(repeat));

    // The rest happens while the device works.
    for written in command.tensors.iter().filter(|used| used.is_written) {
        if let Some(resident) = tensors.find_mut(written.handle) {
            resident.hazards.note_sent_write();
        }
    }
    stream.acknowledge(acknowledged_sequence);
    stream.add_running(sequence, Running { cancel: None, transfer: None, fingerprint });
    lease.residence.note_use();
    true
}

/// A repeat that the worker has not answered yet.
struct Repeat {
    lease: Arc<Lease>,
    id: CommandId,
    is_gemm: bool,
    charge: Arc<Charge>,
    turn: Turn,
}

impl Held for Repeat {
    fn settle(&mut self, outcome: &Outcome) {
        self.turn.settle(outcome);
    }
}

impl Listener for Repeat {
    fn finish(self: Box<Self>, outcome: Result<Outcome>) {
        match outcome {
            Ok(outcome) => {
                let run = self.lease.scheduler.report_run(outcome.device_time);
                let reply = match self.is_gemm {
                    true => Reply::Gemm { result: None, run },
                    false => Reply::Launch { outputs: HashMap::new(), run },
                };
                self.respond(Ok(reply));
            }
            // The lease's locks may be held here. The worker has poisoned what the launch would have written.
            Err(cause) => drop(tokio::spawn(async move {
                self.lease.scheduler.doubt_memory_after(&cause);
                self.lease.notice_lost_worker();
                let cause = self.lease.ending().unwrap_or(cause);
                self.respond(Err(cause));
            })),
        }
    }
}

impl Repeat {
    fn respond(self, reply: Result<Reply>) {
        self.lease.stream.lock().respond(self.id, reply, self.charge);
    }
}
