//! A count that may not pass a limit, which can change while it is in use.

use std::cmp::Ordering;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

/// Frees at least the given amount of an allowance and returns `true`, or frees nothing and returns `false`.
type Reclaimer = Box<dyn Fn(&Allowance, u64) -> bool + Send + Sync>;

#[derive(Default)]
pub struct Allowance {
    used: AtomicU64,
    limit: AtomicU64,
    freed: Notify,
    /// How many tasks wait for room. While none does, releasing a share takes no lock.
    waiters: AtomicU64,
    reclaimer: OnceLock<Reclaimer>,
}

/// An amount that counts against an allowance until it is dropped.
pub struct Share {
    allowance: Arc<Allowance>,
    amount: AtomicU64,
}

impl Allowance {
    pub fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(SeqCst)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, SeqCst);
        self.wake_waiters();
    }

    /// Wakes the tasks that wait for room, so that they check again.
    pub fn wake_waiters(&self) {
        self.freed.notify_waiters();
    }

    /// Sets the function that frees room when the limit is reached. Only the first call has any effect.
    pub fn reclaim_with(&self, reclaimer: impl Fn(&Self, u64) -> bool + Send + Sync + 'static) {
        drop(self.reclaimer.set(Box::new(reclaimer)));
    }

    pub fn has_room(&self, amount: u64) -> bool {
        amount == 0 || self.used().saturating_add(amount) <= self.limit()
    }

    /// Returns whether there is room for `amount`, or will be in a moment because the reclaimer has freed some.
    pub fn make_room(&self, amount: u64) -> bool {
        self.has_room(amount) || self.reclaim(amount)
    }

    fn reclaim(&self, amount: u64) -> bool {
        let shortfall = self.used().saturating_add(amount).saturating_sub(self.limit());
        shortfall == 0 || self.reclaimer.get().is_some_and(|reclaim| reclaim(self, shortfall))
    }

    pub async fn room(&self, amount: u64) {
        while !self.has_room(amount) {
            let _waiting = Waiting::on(self);
            let freed = self.freed.notified();
            if self.make_room(amount) {
                return;
            }
            freed.await;
        }
    }

    pub async fn take(self: &Arc<Self>, amount: u64) -> Share {
        loop {
            match self.try_take(amount) {
                Some(share) => return share,
                None => self.room(amount).await,
            }
        }
    }

    /// Takes an amount if there is room, or will be in a moment. So the count may pass the limit for that moment.
    pub fn try_take(self: &Arc<Self>, amount: u64) -> Option<Share> {
        self.take_if_free(amount).or_else(|| self.reclaim(amount).then(|| self.count(amount)))
    }

    /// Takes an amount without ever passing the limit. It suits only shares that the reclaimer frees at once.
    pub fn try_take_strictly(self: &Arc<Self>, amount: u64) -> Option<Share> {
        // Another caller may take what has been reclaimed for this one.
        while self.make_room(amount) {
            if let Some(share) = self.take_if_free(amount) {
                return Some(share);
            }
        }
        None
    }

    fn take_if_free(self: &Arc<Self>, amount: u64) -> Option<Share> {
        let added = |used: u64| used.checked_add(amount).filter(|&sum| sum <= self.limit());
        self.used.fetch_update(SeqCst, SeqCst, added).ok()?;
        Some(Share { allowance: self.clone(), amount: amount.into() })
    }

    /// Counts an amount without checking the limit, for something that has been admitted already.
    pub fn count(self: &Arc<Self>, amount: u64) -> Share {
        self.add(amount);
        Share { allowance: self.clone(), amount: amount.into() }
    }

    /// Counts an amount for a holder that calls [`remove`](Self::remove) itself.
    pub(crate) fn add(&self, amount: u64) {
        self.used.fetch_add(amount, SeqCst);
    }

    pub(crate) fn remove(&self, amount: u64) {
        self.used.fetch_sub(amount, SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            self.wake_waiters();
        }
    }
}

/// Counts among an allowance's waiters until it is dropped.
struct Waiting<'a>(&'a Allowance);

impl<'a> Waiting<'a> {
    fn on(allowance: &'a Allowance) -> Self {
        allowance.waiters.fetch_add(1, SeqCst);
        Self(allowance)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, SeqCst);
    }
}

impl Share {
    pub fn resize(&mut self, amount: u64) {
        let old = std::mem::replace(self.amount.get_mut(), amount);
        match amount.cmp(&old) {
            Ordering::Greater => self.allowance.add(amount - old),
            Ordering::Less => self.allowance.remove(old - amount),
            Ordering::Equal => {}
        }
    }

    /// Moves an amount to a share of its own, if this one has that much.
    pub fn split_off(&mut self, amount: u64) -> Option<Share> {
        self.amount = self.amount().checked_sub(amount)?.into();
        Some(Share { allowance: self.allowance.clone(), amount: amount.into() })
    }

    /// Gives the amount back before the share is dropped.
    pub fn release(&self) {
        self.allowance.remove(self.amount.swap(0, SeqCst));
    }

    pub fn amount(&self) -> u64 {
        self.amount.load(SeqCst)
    }

    pub fn allowance(&self) -> &Allowance {
        &self.allowance
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}
