//! Saves every lease when the server stops, and finds them again when it starts.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use telegpu_graph::{Error, Reason, Result, printable, refuse};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::Leases;
use super::hibernation::Occasion;
use super::registry::Entry;
use super::snapshot::Snapshot;
use crate::parking::Purpose;
use crate::state::{Found, key_of};
use crate::users::User;

/// If the time runs out, few leases are then half written, and the others whole.
const LEASES_AT_ONCE: usize = 4;
const PAUSE: Duration = Duration::from_millis(10);

impl Leases {
    /// Lists the leases in the state folder as dormant. One that cannot be used costs no other.
    pub fn load(self: &Arc<Self>, users: &[User]) -> std::io::Result<()> {
        let Some(folder) = &self.parking.store.folder else { return Ok(()) };
        let mut count = 0;
        for found in folder.find_leases()? {
            let Err(cause) = self.load_one(&found, users) else {
                count += 1;
                continue;
            };
            // A record stays for a while, since the admin may mend the cause and start again.
            let kept_for =
                found.record.as_ref().map_or(Duration::ZERO, |_| self.limits.lease_ttl + self.grace());
            found.remove_if_older_than(kept_for);
            let cause = format!("{}, so the lease is lost. Start again with a new one", cause.message());
            self.lost.lock().insert(found.key, Reason::LeaseExpired.error(cause));
        }
        if count > 0 {
            tracing::info!("the state folder has {count} leases, which wait for their clients");
        }
        Ok(())
    }

    fn load_one(self: &Arc<Self>, found: &Found, users: &[User]) -> Result<()> {
        let Some(path) = &found.record else {
            let cause =
                found.cause_of_loss().unwrap_or_else(|| "the server ended without saving it".to_owned());
            tracing::warn!("the lease {} is lost: {}", found.key, printable(&cause));
            return Err(Reason::LeaseExpired.error(cause));
        };
        let name = printable(&path.to_string_lossy());
        let logged = |cause: &Error| {
            if !cause.is_lease_lost() {
                tracing::error!("{name}: {cause}");
            }
        };
        let (record, files) = found.read(path).inspect_err(logged)?;
        self.last_number.fetch_max(record.number, SeqCst);
        let Some(user) =
            users.iter().find(|user| user.name == record.user_name && user.id() == record.user_id)
        else {
            tracing::warn!(
                "{name} is left alone, since its user {} is unknown",
                printable(&record.user_name)
            );
            refuse!(LeaseExpired, "the server no longer knows its user");
        };
        if !self.supervisor.devices().iter().any(|device| device.label == record.device) {
            let device = printable(&record.device);
            tracing::warn!(
                user = user.name,
                lease = record.number,
                "a lease waits for {device}, which is not served now"
            );
        }
        self.register_saved(user, Snapshot::from_record(record, &files, (found, path), user)?);
        Ok(())
    }

    /// Takes no more commands, lets those that it has taken run until `work_ends`, and puts every lease into the state folder.
    pub async fn save_all(self: &Arc<Self>, work_ends: Instant) {
        self.is_stopping.store(true, SeqCst);
        let turns = Semaphore::new(LEASES_AT_ONCE);
        let mut tried = foldhash::HashSet::default();
        // A lease that was being opened or woken turns up late.
        loop {
            let mut entries = self.entries();
            entries
                .retain(|entry| tried.insert((entry.user_and_number().1, matches!(entry, Entry::Awake(_)))));
            if entries.is_empty() {
                return;
            }
            let saves = entries.iter().map(async |entry| {
                if let Err(cause) = self.save(entry, work_ends, &turns).await {
                    self.give_up(entry, &cause.to_string()).await;
                }
            });
            join_all(saves).await;
        }
    }

    async fn save(self: &Arc<Self>, entry: &Entry, work_ends: Instant, turns: &Semaphore) -> Result<()> {
        let lease = match entry {
            Entry::Awake(lease) => lease,
            Entry::Dormant(dormant) => {
                let _turn = turns.acquire().await;
                return dormant.save().await;
            }
        };
        lease.finish_work(work_ends).await;
        let _turn = turns.acquire().await;
        while lease.ending().is_none() {
            if lease.has_kernel_variables() {
                refuse!(Unsupported, "its kernels have variables of their own, which cannot be saved");
            }
            lease.residence.park(lease.residence.close_gate().await, Purpose::LongStay).await?;
            if !lease.hibernate(Occasion::Stop) {
                sleep(PAUSE).await;
            }
        }
        self.retire(lease);
        match self.entry(&lease.user, &lease.terms.id) {
            Ok(Entry::Dormant(dormant)) => dormant.save().await,
            _ => Ok(()),
        }
    }

    /// Ends the leases that the state folder does not have, and says so in the log and to their clients.
    pub async fn give_up_unsaved(self: &Arc<Self>, why: &str) {
        for entry in self.entries() {
            if !matches!(&entry, Entry::Dormant(dormant) if dormant.usage().saved) {
                self.give_up(&entry, why).await;
            }
        }
    }

    /// Counts the leases that the stop could not save.
    pub fn lost_at_stop(&self) -> u64 {
        self.lost_at_stop.load(SeqCst)
    }

    async fn give_up(self: &Arc<Self>, entry: &Entry, why: &str) {
        let (user, number) = entry.user_and_number();
        let what_happened = format!("the server stopped, and could not save the lease, since {why}");
        if self.end(user, entry.id(), Reason::LeaseExpired, &what_happened).await.is_ok() {
            self.lost_at_stop.fetch_add(1, SeqCst);
            tracing::error!(user = user.name, lease = number, "a lease is lost: {what_happened}");
            if let Some(folder) = &self.parking.store.folder {
                folder.note_loss(key_of(entry.id()), &what_happened);
            }
        }
    }
}
