//! Turns a command's message into a job, whether it came as a unary call or on the command stream.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use telegpu_graph::{Error, Known, Reason, Result};
use telegpu_proto::command::{Command, Handle, Reply, Targets};
use telegpu_proto::v1::command::Kind;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::admit::{Admission, Repeatable, Verdict};
use super::checked_graph::CheckedGraph;
use super::job::Job;
use crate::leases::Lease;
use crate::leases::handles::KeptGraph;
use crate::leases::hibernation::restart_notice;
use crate::scheduler::{Caller, DeviceGraph};

/// Checking a graph or its edits from more bytes than this would hold up the thread's other connections.
const LARGE_GRAPH_BYTES: usize = 8 << 10;
/// Arranging more inputs and outputs than this for a launch would hold up the thread's other connections.
const MANY_TENSORS: usize = 2048;
/// About the most that a command can take in memory, beyond its bytes, if it was decoded on a connection's thread.
const DECODED_OVERHEAD_BYTES: u64 = 1 << 20;

/// A command that has passed, or failed, every check that can be made before admission.
pub(crate) struct Decoded {
    command: Result<(Command, Option<CheckedGraph>)>,
    /// The handles that the command writes. If it is refused, they hold its error from then on.
    targets: Targets,
    bytes: u64,
    may_defer: bool,
    pub repeatable: Option<Repeatable>,
}

pub(crate) enum Admitted {
    Done(Reply),
    Job(Job),
    Deferred(Box<Deferred>),
}

/// A command that must wait for a large graph to be estimated with new shapes. It has changed nothing yet.
pub(crate) struct Deferred {
    decoded: Decoded,
    graph: Arc<DeviceGraph>,
    inputs: Vec<Known>,
}

impl Deferred {
    /// Estimates the graph's cost without holding the lease's locks, and returns the command to be admitted again.
    pub fn estimate(self) -> Decoded {
        let command = self.graph.estimate(&self.inputs).and(self.decoded.command);
        Decoded { command, may_defer: false, ..self.decoded }
    }
}

impl Lease {
    /// Runs a command that came as a call of its own. Dropping the future cancels it.
    ///
    /// The caller hears of a refusal before it sends anything that depends on it, so unlike on the
    /// stream, a refusal leaves the command's handles as they were.
    pub async fn call(self: Arc<Self>, kind: Kind) -> Result<Reply> {
        self.outlive_lost_worker();
        if self.stream.lock().is_frozen() {
            return Err(self.ending().unwrap_or_else(restart_notice));
        }
        // Frees are never refused for a full queue, since they are how a caller makes room.
        if !matches!(kind, Kind::FreeTensor(_) | Kind::FreeGraph(_)) {
            self.backlog.refuse_if_full()?;
        }
        let cancel = self.cancel.child_token();
        let _cancel_on_drop = cancel.clone().drop_guard();
        let (respond, reply) = oneshot::channel();
        if self.is_heavy(&kind) {
            let _waiting = self.backlog.charge(kind.encoded_len() as u64 + DECODED_OVERHEAD_BYTES);
            self.in_background(self.clone().start_call(kind, cancel, respond)).await?;
        } else {
            self.start_call(kind, cancel, respond).await?;
        }
        reply.await.unwrap_or_else(|_| Err(Reason::Internal.error("the command was dropped unanswered")))
    }

    async fn start_call(
        self: Arc<Self>,
        kind: Kind,
        cancel: CancellationToken,
        respond: oneshot::Sender<Result<Reply>>,
    ) -> Result<()> {
        let decoded = Decoded { targets: Targets::None, ..self.decode(Some(kind)).await };
        match self.admit(decoded)? {
            Admitted::Deferred(deferred) => {
                let _waiting = self.backlog.charge(deferred.decoded.bytes + DECODED_OVERHEAD_BYTES);
                let lease = self.clone();
                self.in_background(async move {
                    let admitted = lease.admit(deferred.estimate())?;
                    lease.spawn_call(admitted, cancel, respond);
                    Ok(())
                })
                .await?;
            }
            admitted => self.spawn_call(admitted, cancel, respond),
        }
        Ok(())
    }

    /// Runs an admitted call in a task of its own. Later commands may wait for its job, so it must run even
    /// if the caller has gone.
    fn spawn_call(
        self: Arc<Self>,
        admitted: Admitted,
        cancel: CancellationToken,
        respond: oneshot::Sender<Result<Reply>>,
    ) {
        let job = match admitted {
            Admitted::Job(job) => job,
            Admitted::Done(reply) => return drop(respond.send(Ok(reply))),
            Admitted::Deferred(_) => {
                return drop(respond.send(Err(Error::internal("a call was deferred twice"))));
            }
        };
        let charge = self.backlog.charge(job.host_bytes);
        tokio::spawn(async move {
            let caller = Caller::of(&self.user);
            job.run(&self, caller, cancel, |reply| drop(respond.send(reply))).await;
            drop(charge);
        });
    }

    /// Returns whether taking the command is too much work for a connection's thread.
    pub(crate) fn is_heavy(&self, kind: &Kind) -> bool {
        let graph_is = |number, test: fn(&KeptGraph) -> bool| {
            Handle::new(number)
                .is_some_and(|handle| self.handles.lock().graphs.find(handle).is_some_and(test))
        };
        match kind {
            Kind::CreateGraph(_) => kind.encoded_len() > LARGE_GRAPH_BYTES,
            Kind::EditGraph(edit) => {
                kind.encoded_len() > LARGE_GRAPH_BYTES || graph_is(edit.handle, KeptGraph::is_large)
            }
            Kind::InspectGraph(inspect) => graph_is(inspect.handle, KeptGraph::is_large),
            Kind::LaunchGraph(launch) => graph_is(launch.handle, |graph| graph.tensor_count() > MANY_TENSORS),
            _ => false,
        }
    }

    /// Runs `work` on the user's background threads. The future is boxed, so that commands which never come
    /// here do not pay for its size.
    pub(crate) fn in_background<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> BoxFuture<'static, Result<T>> {
        let running = self.background.clone().run(work);
        Box::pin(async { running.await? })
    }

    pub(crate) async fn decode(&self, kind: Option<Kind>) -> Decoded {
        let targets = Targets::of(kind.as_ref());
        let bytes = kind.as_ref().map_or(0, Kind::encoded_len) as u64;
        let command = async {
            let command = Command::decode(kind)?;
            let brings_a_graph = matches!(command, Command::CreateGraph { .. } | Command::EditGraph { .. });
            let checked = if brings_a_graph { Box::pin(self.check_graph(&command)).await? } else { None };
            Ok((command, checked))
        };
        Decoded { command: command.await, targets, bytes, may_defer: true, repeatable: None }
    }

    /// Checks a command against the lease's handles and quotas, and gives it its place in the order of commands.
    pub(crate) fn admit(&self, decoded: Decoded) -> Result<Admitted> {
        let Decoded { command, targets, bytes, may_defer, mut repeatable } = decoded;
        self.notice_lost_worker();
        let mut handles = self.handles_for_command();
        if let Some(cause) = self.ending() {
            return Err(cause);
        }
        self.residence.note_use();
        let verdict = command.and_then(|(command, checked)| {
            Admission::new(&mut handles, self, bytes, may_defer, &mut repeatable).admit(command, checked)
        });
        let admitted = match verdict {
            Ok(Verdict::Done(reply)) => Ok(Admitted::Done(reply)),
            Ok(Verdict::Job(job)) => Ok(Admitted::Job(job)),
            Ok(Verdict::NeedsEstimate(command, graph, inputs)) => {
                let decoded = Decoded { command: Ok((command, None)), targets, bytes, may_defer, repeatable };
                Ok(Admitted::Deferred(Box::new(Deferred { decoded, graph, inputs })))
            }
            Err(cause) => {
                handles.record_refusal(targets, &cause);
                Err(cause)
            }
        };
        handles.settle();
        admitted
    }
}
