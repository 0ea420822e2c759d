//! Defines a lease, which is one caller's hold on one device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::command::Handle;
use telegpu_proto::v1::LeaseUsage;
use tokio::sync::{Notify, SetOnce, watch};
use tokio_util::sync::CancellationToken;

use super::background::Background;
use super::backlog::Backlog;
use super::handles::Handles;
use super::hazards::Place;
use super::snapshot::Snapshot;
use super::stream::CommandStream;
use super::terms::Terms;
use super::transfer::TransferCalls;
use crate::kernels::Kernels;
use crate::parking::{Parking, Residence, Room};
use crate::scheduler::{Scheduler, SharedRegion};
use crate::settings::Limits;
use crate::state::key_of;
use crate::users::{Share, User};

const CUT_SHORT: &str = "the command was cancelled, since the server stopped and it did not end in time (--drain-time, --save-time)";

pub struct Lease {
    pub(crate) terms: Terms,
    /// The secret that identifies the lease on the same-host socket, where no token is sent.
    pub ticket: String,
    pub user: User,
    pub scheduler: Arc<Scheduler>,
    pub(crate) residence: Arc<Residence>,
    pub(crate) room: Arc<Room>,
    pub limits: Limits,
    /// The largest reply that both the server sends and the caller takes.
    pub(crate) max_reply_bytes: u64,
    /// The caller's own kernels. Only a lease on a private worker has any.
    pub(crate) kernels: Option<Kernels>,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) background: Background,
    /// Code that needs both locks takes this one before `handles`.
    pub(crate) stream: Mutex<CommandStream>,
    pub(crate) handles: Mutex<Handles>,
    /// The client's shared memory regions. Each lives as long as the connection that asked for it.
    regions: Mutex<Vec<Weak<SharedRegion>>>,
    pub(crate) transfer_calls: watch::Sender<TransferCalls>,
    /// The parent of every command's cancellation token, so that ending the lease cancels them all.
    pub(crate) cancel: CancellationToken,
    /// The parent of the tokens of the stream's launches, which a stop cancels first.
    pub(crate) cancel_launches: CancellationToken,
    pub(crate) life: Life,
}

#[derive(Default)]
pub(crate) struct Life {
    pub renewed: Notify,
    /// This flag is set only under the lock of the lease's handles, and a command clears it under that lock.
    /// So a lease that is admitting a command is never reclaimed, and two leases cannot wait for each other's
    /// locks.
    pub is_lapsed: AtomicBool,
    pub ending: SetOnce<Error>,
    /// Its place among its user's leases. A lease that goes dormant or wakes hands this on, so that nobody can take it meanwhile.
    pub place: Mutex<Option<Share>>,
    /// Its places among its device's leases and its user's private workers, which it has only while it is awake.
    pub worker_places: Mutex<Vec<Share>>,
    /// Whether the lease has lapsed, and the limits on parking leave no place for it. Only then may it end for its memory.
    pub is_unparkable: AtomicBool,
    /// What it has left behind if it ended by going dormant, until the registry takes that.
    pub snapshot: Mutex<Option<Snapshot>>,
}

impl Lease {
    pub(crate) fn new(
        terms: Terms,
        user: User,
        scheduler: Arc<Scheduler>,
        parking: &Parking,
        limits: Limits,
        backlog: Arc<Backlog>,
        background: Background,
    ) -> Self {
        let key = key_of(&terms.id).to_owned();
        let stated_reply_bytes = Some(terms.request.max_reply_bytes).filter(|&bytes| bytes > 0);
        let cancel = CancellationToken::new();
        Self {
            ticket: format!("{:032x}", rand::random::<u128>()),
            regions: Mutex::default(),
            residence: Residence::new(
                user.clone(),
                scheduler.clone(),
                parking.store.clone(),
                parking.siblings(&user),
                terms.number,
                key,
            ),
            room: parking.room(&scheduler).clone(),
            terms,
            scheduler,
            kernels: None,
            backlog,
            background,
            stream: Mutex::new(CommandStream::new(&limits, &user)),
            handles: Mutex::new(Handles::new(limits.max_handles.get(), &user)),
            transfer_calls: watch::Sender::default(),
            cancel_launches: cancel.child_token(),
            cancel,
            life: Life::default(),
            max_reply_bytes: stated_reply_bytes.unwrap_or(u64::MAX).min(limits.max_message),
            limits,
            user,
        }
    }

    /// Locks the handles, and revives the lease. It cannot lapse while the lock is held, so a command never
    /// ends its own lease to make room.
    pub(crate) fn handles_for_command(&self) -> MutexGuard<'_, Handles> {
        let handles = self.handles.lock();
        self.revive();
        handles
    }

    pub fn id(&self) -> &str {
        &self.terms.id
    }

    pub(crate) fn idle_time(&self) -> Duration {
        if self.backlog.commands() > 0 { Duration::ZERO } else { self.residence.unused_for() }
    }

    pub(crate) fn usage(&self) -> LeaseUsage {
        LeaseUsage {
            tensor_bytes: self.handles.lock().tensors.total(),
            parked_bytes: self.residence.holdings.parked_bytes(),
            queued_commands: self.backlog.commands(),
            idle_ms: self.idle_time().as_millis() as u64,
            lapsed: self.life.is_lapsed.load(SeqCst),
            waits_for_memory: self.residence.is_waiting(),
            ..self.terms.usage(&self.user)
        }
    }

    pub fn add_region(&self, region: &Arc<SharedRegion>) {
        let mut regions = self.regions.lock();
        regions.retain(|region| region.strong_count() > 0);
        regions.push(Arc::downgrade(region));
    }

    pub(crate) fn regions(&self) -> Vec<Arc<SharedRegion>> {
        self.regions.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn region(&self, number: u64) -> Result<Arc<SharedRegion>> {
        let found = self.regions().into_iter().find(|region| region.number() == number);
        let problem = || {
            format!(
                "this lease has no shared region {number}; its connection was closed, or it was never made"
            )
        };
        found.ok_or_else(|| Reason::HandleNotFound.error(problem()))
    }

    pub fn cancel_command(&self, sequence: u64) {
        self.stream.lock().cancel(sequence);
    }

    /// Waits until every command of the stream has been answered.
    pub(crate) async fn drained(&self) {
        self.stream_reaches(|stream| stream.running.is_empty()).await;
    }

    pub(super) async fn stream_reaches(&self, is_there: impl Fn(&CommandStream) -> bool) {
        let progress = self.stream.lock().progress.clone();
        loop {
            let step = progress.notified();
            if is_there(&self.stream.lock()) {
                return;
            }
            step.await;
        }
    }

    /// Ends the lease if a job has found one of its files damaged, which is the only way for a job to meet that reason.
    pub(crate) fn end_if_damaged(&self, cause: Error) -> Error {
        if cause.reason() == Reason::LeaseExpired {
            self.end(Reason::LeaseExpired, cause.message())
        } else {
            cause
        }
    }

    /// Records that a job failed, and returns the error to report. If the lease has ended, that cause takes precedence.
    pub(crate) fn fail(&self, place: &Place, written: &[Handle], cause: Error) -> Error {
        self.notice_lost_worker();
        let cause = self.end_if_damaged(cause);
        let is_cut_short = cause.reason() == Reason::Cancelled && self.cancel_launches.is_cancelled();
        let cause = if is_cut_short { Reason::Cancelled.error(CUT_SHORT) } else { cause };
        self.handles.lock().record_failure(place, written, &cause);
        self.ending().unwrap_or(cause)
    }
}
