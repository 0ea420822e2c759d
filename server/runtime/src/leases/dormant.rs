//! A lease that has no place on any worker: it has lapsed, its worker has died, or the server has restarted.
//!
//! It takes no command, so its record in the state folder stays current. Its client's next call wakes it.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use humantime::format_duration;
use parking_lot::Mutex;
use prost::Message;
use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::v1::LeaseUsage;
use tokio::sync::SetOnce;

use super::snapshot::{Contents, Snapshot, summary};
use super::terms::Terms;
use crate::clock;
use crate::parking::parked::Parked;
use crate::parking::{Source, Store};
use crate::settings::Limits;
use crate::state::key_of;
use crate::users::{Allowance, LapsedLease, Share, User};

/// How long to wait before trying again to save a lease, as when the disk was full.
const SAVE_PERIOD: Duration = Duration::from_secs(10);

pub struct Dormant {
    pub user: User,
    pub terms: Terms,
    used: SystemTime,
    lapses: SystemTime,
    limits: Limits,
    store: Arc<Store>,
    snapshot: Mutex<Snapshot>,
    /// It has a place among its user's leases, and counts against their other limits, as it did while it was awake.
    place: Mutex<Option<Share>>,
    shares: Mutex<Vec<Share>>,
    /// This is held while the lease is being saved or woken.
    pub busy: tokio::sync::Mutex<()>,
    /// Whether it may have a record, and whether that is known to be whole.
    may_have_record: AtomicBool,
    is_saved: AtomicBool,
    /// This is set to `None` once the lease is awake, or to the cause of its end.
    fate: SetOnce<Option<Error>>,
}

impl Dormant {
    pub fn new(
        user: User,
        snapshot: Snapshot,
        place: Option<Share>,
        is_saved: bool,
        limits: Limits,
        store: Arc<Store>,
    ) -> Arc<Self> {
        let dormant = Arc::new(Self {
            user,
            terms: snapshot.terms.clone(),
            used: snapshot.used,
            lapses: snapshot.lapses,
            limits,
            store,
            snapshot: snapshot.into(),
            place: place.into(),
            shares: Mutex::default(),
            busy: Default::default(),
            may_have_record: is_saved.into(),
            is_saved: is_saved.into(),
            fate: SetOnce::new(),
        });
        dormant.take_shares();
        dormant
    }

    pub fn take_shares(&self) {
        let quotas = &self.user.quotas;
        let Snapshot { contents, stream, .. } = &*self.snapshot.lock();
        *self.shares.lock() = vec![
            quotas.objects.count(contents.handles() as u64),
            quotas.nodes.count(contents.graphs.iter().map(|graph| graph.nodes).sum()),
            quotas
                .kept_reply_bytes
                .count(stream.replies.iter().map(|reply| reply.encoded_len() as u64).sum()),
        ];
    }

    pub fn release_shares(&self) {
        self.shares.lock().clear();
    }

    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.lock().clone()
    }

    pub fn usage(&self) -> LeaseUsage {
        let tensor_bytes = self.snapshot.lock().contents.tensor_bytes();
        LeaseUsage {
            tensor_bytes,
            parked_bytes: tensor_bytes,
            idle_ms: self.used.elapsed().unwrap_or_default().as_millis() as u64,
            lapsed: self.lapses <= SystemTime::now(),
            saved: self.is_saved.load(SeqCst),
            ..self.terms.usage(&self.user)
        }
    }

    /// Waits until the lease is awake, or returns the cause of its end. It has no files and no memory after an end.
    pub async fn live(self: &Arc<Self>, grace: Duration, least_life: Duration) -> Option<Error> {
        let until =
            |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default().max(least_life);
        let idle_limit = self.limits.lease_idle;
        let idle = async {
            let Some(limit) = idle_limit else { return std::future::pending().await };
            clock::sleep(until(self.used + limit)).await;
            limit
        };
        tokio::select! {
            biased;
            _ = self.fate.wait() => {}
            () = self.user.removed.cancelled() => {
                self.end(Reason::Unauthenticated, self.user.removal());
            }
            limit = idle => {
                self.end(Reason::LeaseExpired, format_args!("the lease had no command for {limit:?}, and expired"));
            }
            () = clock::sleep(until(self.lapses + grace)) => {
                let silence = format_duration(self.limits.lease_ttl + grace);
                self.end(Reason::LeaseExpired, format_args!("the lease was not renewed for {silence}, and expired"));
            }
            never = self.keep_saving() => never,
        }
        let cause = self.ending()?;
        self.discard().await;
        Some(cause)
    }

    async fn keep_saving(self: &Arc<Self>) -> ! {
        // A client whose worker has died is back in a moment, and writing its lease would only keep it waiting.
        tokio::time::sleep(self.lapses.duration_since(SystemTime::now()).unwrap_or_default()).await;
        let mut has_warned = false;
        while self.store.folder.is_some()
            && let Err(cause) = self.save().await
        {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    user = self.user.name,
                    lease = self.terms.number,
                    "a lease is only in host memory: {cause}"
                );
            }
            tokio::time::sleep(SAVE_PERIOD).await;
        }
        std::future::pending().await
    }

    /// Puts all of the lease into the state folder. It goes on if the future is dropped.
    pub async fn save(self: &Arc<Self>) -> Result<()> {
        let dormant = self.clone();
        let saving = tokio::spawn(async move {
            let _busy = dormant.busy.lock().await;
            if dormant.fate.initialized() || dormant.is_saved.load(SeqCst) {
                return Ok(());
            }
            dormant.move_to_disk().await?;
            dormant.write_record().await
        });
        saving.await.map_err(Error::internal)?
    }

    async fn move_to_disk(&self) -> Result<()> {
        let mut positions = Vec::new();
        let mut sources = Vec::new();
        for (position, tensor) in self.snapshot.lock().contents.tensors.iter().enumerate() {
            if let Parked::Memory(_) = *tensor.values {
                positions.push(position);
                sources.push(Source::Parked(tensor.values.clone(), tensor.spec.bytes()));
            }
        }
        if sources.is_empty() {
            return Ok(());
        }
        let stored = self.store.to_disk(&self.user, key_of(&self.terms.id), &sources).await?;
        let tensors = &mut self.snapshot.lock().contents.tensors;
        for (position, values) in positions.into_iter().zip(stored) {
            tensors[position].values = values?;
        }
        Ok(())
    }

    async fn write_record(&self) -> Result<()> {
        let folder = self.store.folder.clone().ok_or_else(|| Error::internal("there is no state folder"))?;
        let snapshot = self.snapshot();
        let user = self.user.clone();
        // A write that fails may still have put the record in place.
        snapshot.contents.set_recorded(true);
        self.may_have_record.store(true, SeqCst);
        self.store.on_disk(move || folder.write_record(&snapshot.to_record(&user)?)).await?;
        self.is_saved.store(true, SeqCst);
        tracing::debug!(user = self.user.name, lease = self.terms.number, "a lease is saved");
        Ok(())
    }

    /// Makes sure that no later start finds this state of the lease. The caller must hold `busy`.
    pub async fn remove_record(&self) -> Result<()> {
        let Some(folder) = self.store.folder.clone().filter(|_| self.may_have_record.load(SeqCst)) else {
            return Ok(());
        };
        let key = key_of(&self.terms.id).to_owned();
        self.is_saved.store(false, SeqCst);
        self.store.on_disk(move || folder.remove_record(&key)).await?;
        self.may_have_record.store(false, SeqCst);
        self.snapshot.lock().contents.set_recorded(false);
        Ok(())
    }

    /// Removes an ended lease's files, and frees its memory.
    pub async fn discard(&self) {
        let _busy = self.busy.lock().await;
        if let Err(cause) = self.remove_record().await {
            tracing::error!(
                user = self.user.name,
                lease = self.terms.number,
                "an ended lease keeps its files: {cause}"
            );
        }
        let contents = std::mem::take(&mut self.snapshot.lock().contents);
        tokio::task::spawn_blocking(|| drop(contents));
    }

    /// Hands the contents and the place over to the lease that has woken. It fails if this one has ended meanwhile.
    pub fn note_awake(&self) -> Result<Option<Share>> {
        drop(self.fate.set(None));
        self.ending().map_or(Ok(()), Err)?;
        self.snapshot.lock().contents = Contents::default();
        Ok(self.place.lock().take())
    }

    pub fn is_awake(&self) -> bool {
        matches!(self.fate.get(), Some(None))
    }

    /// Returns `false` if the lease has ended or woken before.
    pub fn end(&self, reason: Reason, what_happened: impl Display) -> bool {
        let contents = &self.snapshot.lock().contents;
        let lost = summary(contents.tensors.len(), contents.tensor_bytes(), contents.graphs.len());
        let cause = reason.error(format!("{what_happened}; {lost} were lost. Start again with a new lease"));
        if self.fate.set(Some(cause)).is_err() {
            return false;
        }
        self.place.lock().take();
        self.release_shares();
        // Its files and memory go a moment later. If they counted until then, another lease might end for the same room.
        contents.tensors.iter().flat_map(|tensor| tensor.values.shares()).for_each(Share::release);
        true
    }

    pub fn ending(&self) -> Option<Error> {
        self.fate.get().cloned().flatten()
    }
}

impl LapsedLease for Dormant {
    /// A lease that is being saved may be the very one that asks for room on the disk.
    fn is_lapsed(&self) -> bool {
        self.lapses <= SystemTime::now() && !self.fate.initialized() && self.busy.try_lock().is_ok()
    }

    fn share_of(&self, allowance: &Allowance) -> u64 {
        let amount =
            |share: &Share| if std::ptr::eq(share.allowance(), allowance) { share.amount() } else { 0 };
        let tensors = &self.snapshot.lock().contents.tensors;
        let parked: u64 = tensors.iter().flat_map(|tensor| tensor.values.shares()).map(amount).sum();
        parked + self.place.lock().iter().chain(&*self.shares.lock()).map(amount).sum::<u64>()
    }

    fn give_way(&self, to_what: &str) -> bool {
        let has_ended = self.is_lapsed() && self.end(Reason::LeaseExpired, giving_way(&self.limits, to_what));
        if has_ended {
            log_giving_way(&self.user, self.terms.number, to_what);
        }
        has_ended
    }
}

/// Returns the words for the client of a lapsed lease that ends early.
pub fn giving_way(limits: &Limits, to_what: &str) -> String {
    format!(
        "the lease was not renewed for {}, and then gave way to {to_what}",
        format_duration(limits.lease_ttl)
    )
}

pub fn log_giving_way(user: &User, lease: u64, to_what: &str) {
    tracing::info!(user = user.name, lease, "a lapsed lease gave way to {to_what}");
}
