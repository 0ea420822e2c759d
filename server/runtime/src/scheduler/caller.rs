//! On whose behalf work is sent to a device.

use std::future::pending;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use telegpu_graph::{Error, Result, refuse};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Scheduler, make_room_in_quota};
use crate::parking::{Need, Used, Visit};
use crate::users::User;

pub struct Caller {
    pub user: User,
    /// Whether a client is attached to the command stream to hear the reply. It is `None` for a unary call.
    presence: Option<watch::Receiver<bool>>,
    /// The deadline of a command on a stream. A unary call is dropped at its own.
    deadline: Option<Instant>,
    /// Each user's fraction of the bill, if the work is a batch. The fractions add up to 1.
    pub shares: Vec<(User, f64)>,
    /// This is held while a run must not be broken off.
    pub(super) unbroken: Mutex<()>,
    is_committed: AtomicBool,
    /// A lease's command has this, since its tensors may be parked.
    visit: Option<Visit>,
}

impl Caller {
    /// Makes a caller that has no command stream, and so always counts as present.
    pub fn of(user: &User) -> Self {
        Self {
            user: user.clone(),
            presence: None,
            deadline: None,
            shares: Vec::new(),
            unbroken: Mutex::default(),
            is_committed: false.into(),
            visit: None,
        }
    }

    pub fn on_stream(user: &User, presence: watch::Receiver<bool>, deadline: Option<Instant>) -> Self {
        Self { presence: Some(presence), deadline, ..Self::of(user) }
    }

    /// Runs work that sends for this caller. Once that is cancelled or late, it ends at a point where it may stop.
    pub async fn until_cancelled<T>(
        &self,
        cancel: &CancellationToken,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let is_late = || self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let stop = async {
            match self.deadline {
                Some(deadline) => drop(cancel.run_until_cancelled(Box::pin(sleep_until(deadline))).await),
                None => cancel.cancelled().await,
            }
            drop(self.unbroken.lock().await);
            if self.is_committed.load(Relaxed) {
                pending().await
            }
        };
        if !cancel.is_cancelled() && !is_late() {
            tokio::select! {
                biased;
                outcome = work => return outcome,
                _ = stop => {}
            }
        }
        if is_late() {
            refuse!(
                DeadlineExceeded,
                "the command's deadline passed, and what had not reached the device was dropped; allow more time"
            );
        }
        refuse!(Cancelled, "the command was cancelled")
    }

    /// Says that the work has taken effect, so that neither a cancellation nor the deadline can withdraw it any more.
    pub(super) fn commit(&self) {
        self.is_committed.store(true, Relaxed);
    }

    /// Lifts the deadline, for work that must not be withdrawn.
    pub fn without_deadline(self) -> Self {
        Self { deadline: None, ..self }
    }

    pub(super) fn is_present(&self) -> bool {
        self.presence.as_ref().is_none_or(|presence| *presence.borrow())
    }

    /// Waits for a client that is away. Its lease can be parked meanwhile, so `used` may have to be brought back.
    pub(super) async fn until_present(&self, used: &Used<'_>) -> Result<()> {
        let Some(presence) = self.presence.as_ref().filter(|presence| !*presence.borrow()) else {
            return Ok(());
        };
        Box::pin(async {
            self.leave();
            drop(presence.clone().wait_for(|&is_present| is_present).await);
            match &self.visit {
                Some(visit) => visit.come_back(used, &self.unbroken).await,
                None => Ok(()),
            }
        })
        .await
    }

    pub(crate) fn visiting(self, visit: Visit) -> Self {
        Self { visit: Some(visit), ..self }
    }

    /// Makes room in the user's quota and on the device, and brings back those of the tensors that are parked.
    pub(crate) async fn enter(&self, scheduler: &Scheduler, used: &Used<'_>, need: Need) -> Result<()> {
        if need.total() > 0 {
            Box::pin(make_room_in_quota(&self.user, need.total(), Some(&scheduler.link))).await;
        }
        match &self.visit {
            Some(visit) => visit.enter(used, need, &self.unbroken).await,
            None => Ok(()),
        }
    }

    pub(crate) fn note_sent(&self) {
        self.visit.iter().for_each(Visit::note_sent);
    }

    pub(crate) fn leave(&self) {
        self.visit.iter().for_each(Visit::leave);
    }

    pub(crate) fn explain(&self, error: Error) -> Error {
        match &self.visit {
            Some(visit) => visit.explain(error),
            None => error,
        }
    }
}
