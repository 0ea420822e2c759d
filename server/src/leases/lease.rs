//! One caller's hold on one device.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_graph::{Error, GraphDef, Reason, Result};
use telegpu_proto::command::{Command, Handle, Reply, Targets};
use telegpu_proto::v1::LeaseUsage;
use telegpu_proto::v1::command::Kind;
use tokio::sync::{Notify, SetOnce, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::admit::Admission;
use super::backlog::Backlog;
use super::blueprint::{Blueprint, off_thread};
use super::handles::Handles;
use super::job::Job;
use super::order::Place;
use super::stream::CommandStream;
use crate::config::Limits;
use crate::kernels::Kernels;
use crate::scheduler::{Caller, Scheduler, SharedRegion};
use crate::users::User;

/// Converting a graph of more bytes than this would hold up the thread's other connections.
const LARGE_GRAPH_BYTES: usize = 16 << 10;

pub struct Lease {
    /// Names it to an admin. 0 for one that serves a single call.
    pub(super) number: u64,
    /// Opens it on the same-host socket, where no token is sent.
    pub ticket: String,
    opened: Instant,
    /// Milliseconds from `opened` until a command last came or ended.
    latest_use: AtomicU64,
    pub user: User,
    pub scheduler: Arc<Scheduler>,
    pub limits: Limits,
    /// For a lease on a private worker.
    pub(super) kernels: Option<Kernels>,
    pub(super) backlog: Arc<Backlog>,
    /// Locked before `handles`, where both are.
    pub(super) stream: Mutex<CommandStream>,
    handles: Mutex<Handles>,
    /// Each lives as long as its client's connection.
    regions: Mutex<Vec<Weak<SharedRegion>>>,
    /// For each upload or download call: its command's sequence number while it waits, then 0.
    pub(super) transfer_calls: watch::Sender<Vec<u64>>,
    /// The parent of every command's token.
    pub(super) cancel: CancellationToken,
    renewed: Notify,
    ending: SetOnce<Error>,
}

/// A command that has had every check that can be made before it takes its place.
pub(super) struct Decoded {
    pub command: Result<(Command, Option<Blueprint>)>,
    pub targets: Targets,
    pub bytes: u64,
}

impl Lease {
    pub(super) fn new(
        number: u64,
        user: User,
        scheduler: Arc<Scheduler>,
        limits: Limits,
        backlog: Arc<Backlog>,
        kernels: Option<Kernels>,
    ) -> Arc<Self> {
        Arc::new(Self {
            number,
            ticket: format!("{:032x}", rand::random::<u128>()),
            regions: Mutex::default(),
            opened: Instant::now(),
            latest_use: 0.into(),
            scheduler,
            kernels,
            backlog,
            stream: Mutex::new(CommandStream::new(&limits, &user)),
            handles: Mutex::new(Handles::new(limits.max_handles.get(), &user)),
            transfer_calls: watch::Sender::default(),
            cancel: CancellationToken::new(),
            renewed: Notify::new(),
            ending: SetOnce::new(),
            limits,
            user,
        })
    }

    /// Runs a command that came as a call of its own. Dropping the future cancels it.
    ///
    /// The caller hears of a refusal before it sends anything that depends on it, so unlike on the
    /// stream, a refusal leaves the command's handles as they were.
    pub async fn call(self: Arc<Self>, kind: Kind) -> Result<Reply> {
        let Decoded { command, bytes, .. } = self.decode(Some(kind)).await;
        let command = command?;
        // Freeing is how a caller gets out of a full queue.
        if !matches!(command.0, Command::FreeTensor(_) | Command::FreeGraph(_)) {
            self.backlog.refuse_if_full()?;
        }
        let Some(job) = self.admit(Ok(command), Targets::None)? else { return Ok(Reply::Done) };
        let (charge, cancel) = (self.backlog.charge(bytes + job.reply_bytes), self.cancel.child_token());
        let _cancel_on_drop = cancel.clone().drop_guard();
        let (respond, reply) = oneshot::channel();
        tokio::spawn(async move {
            let caller = Caller { user: self.user.clone(), presence: None };
            job.run(&self, caller, cancel, |reply| drop(respond.send(reply))).await;
            drop(charge);
        });
        reply.await.unwrap_or_else(|_| Err(Reason::Internal.error("the command was dropped unanswered")))
    }

    pub(super) async fn decode(&self, kind: Option<Kind>) -> Decoded {
        let (targets, bytes) = (Targets::of(kind.as_ref()), kind.as_ref().map_or(0, Kind::encoded_len));
        let is_large =
            bytes > LARGE_GRAPH_BYTES && matches!(kind, Some(Kind::CreateGraph(_) | Kind::EditGraph(_)));
        let command = async {
            let command =
                if is_large { off_thread(|| Command::decode(kind)).await } else { Command::decode(kind) }?;
            let brings_a_graph = matches!(command, Command::CreateGraph { .. } | Command::EditGraph { .. });
            let blueprint = if brings_a_graph { Box::pin(self.blueprint(&command)).await? } else { None };
            Ok((command, blueprint))
        };
        Decoded { command: command.await, targets, bytes: bytes as u64 }
    }

    /// Gives a command its place. If it is refused, `targets` hold the cause from then on.
    pub(super) fn admit(
        &self,
        command: Result<(Command, Option<Blueprint>)>,
        targets: Targets,
    ) -> Result<Option<Job>> {
        self.notice_lost_worker();
        let mut handles = self.handles.lock();
        if let Some(cause) = self.ending() {
            return Err(cause);
        }
        self.note_use();
        let changes_graphs = matches!(
            command,
            Ok((Command::CreateGraph { .. } | Command::EditGraph { .. } | Command::FreeGraph(_), _))
        );
        let admitted = command
            .and_then(|(command, blueprint)| Admission::new(&mut handles, self).admit(command, blueprint));
        let admitted = admitted.inspect_err(|cause| handles.record_refusal(targets, cause));
        handles.settle(changes_graphs);
        admitted
    }

    pub(super) fn note_use(&self) {
        self.latest_use.store(self.opened.elapsed().as_millis() as u64, Relaxed);
    }

    pub(super) fn idle_time(&self) -> Duration {
        let since =
            self.opened.elapsed().saturating_sub(Duration::from_millis(self.latest_use.load(Relaxed)));
        if self.backlog.commands() > 0 { Duration::ZERO } else { since }
    }

    pub fn usage(&self) -> LeaseUsage {
        LeaseUsage {
            number: self.number,
            user: self.user.name.clone(),
            device: self.scheduler.link.label.clone(),
            own_kernels: self.kernels.is_some(),
            tensor_bytes: self.handles.lock().tensor_sizes().sum(),
            queued_commands: self.backlog.commands(),
            age_ms: self.opened.elapsed().as_millis() as u64,
            idle_ms: self.idle_time().as_millis() as u64,
        }
    }

    pub fn add_region(&self, region: &Arc<SharedRegion>) {
        let mut regions = self.regions.lock();
        regions.retain(|region| region.strong_count() > 0);
        regions.push(Arc::downgrade(region));
    }

    pub fn region(&self, number: u64) -> Result<Arc<SharedRegion>> {
        let found =
            self.regions.lock().iter().filter_map(Weak::upgrade).find(|region| region.number() == number);
        let problem = || {
            format!(
                "this lease has no shared region {number}; its connection was closed, or it was never made"
            )
        };
        found.ok_or_else(|| Reason::HandleNotFound.error(problem()))
    }

    pub(super) fn definition_of(&self, graph: Handle) -> Result<Arc<GraphDef>> {
        Ok(self.handles.lock().graphs.get(graph)?.definition.clone())
    }

    /// Notes that a job failed, and gives the cause to report.
    pub(super) fn fail(&self, place: &Place, written: &[Handle], cause: Error) -> Error {
        self.notice_lost_worker();
        self.handles.lock().record_failure(place, written, &cause);
        self.ending().unwrap_or(cause)
    }

    pub fn renew(&self) {
        self.renewed.notify_one();
    }

    /// Waits until the lease has ended, by whatever cause.
    pub(super) async fn live(&self) -> Error {
        let time_to_live = self.limits.lease_ttl;
        loop {
            tokio::select! {
                biased;
                cause = self.ended() => return cause,
                _ = self.scheduler.link.lost() => self.notice_lost_worker(),
                () = self.user.removed.cancelled() => drop(self.end(Reason::Unauthenticated, self.user.removal())),
                limit = self.idled() => {
                    self.end(Reason::LeaseExpired, format_args!("the lease had no command for {limit:?}, and expired"));
                }
                () = self.renewed.notified() => {}
                () = tokio::time::sleep(time_to_live) => {
                    self.end(Reason::LeaseExpired, format_args!("the lease was not renewed for {time_to_live:?}, and expired"));
                }
            }
        }
    }

    async fn idled(&self) -> Duration {
        let Some(limit) = self.limits.lease_idle else { return std::future::pending().await };
        while let Some(left) = limit.checked_sub(self.idle_time()) {
            tokio::time::sleep(left).await;
        }
        limit
    }

    fn notice_lost_worker(&self) {
        if let Some(loss) = self.scheduler.link.loss() {
            self.end(Reason::WorkerLost, loss);
        }
    }

    /// Frees what the lease owns and cancels its commands. The first cause stands.
    pub(super) fn end(&self, reason: Reason, what_happened: impl Display) -> Error {
        let mut handles = self.handles.lock();
        self.ending().unwrap_or_else(|| {
            let cause = reason.error(format!(
                "{what_happened}; {} were lost. Start again with a new lease",
                handles.clear()
            ));
            drop(self.ending.set(cause.clone()));
            self.cancel.cancel();
            cause
        })
    }

    pub(super) fn ending(&self) -> Option<Error> {
        self.ending.get().cloned()
    }

    pub async fn ended(&self) -> Error {
        self.ending.wait().await.clone()
    }
}
