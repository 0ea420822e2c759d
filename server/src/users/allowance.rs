//! A count that may not pass a limit, which can change while it is in use.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Allowance {
    used: AtomicU64,
    limit: AtomicU64,
    freed: Notify,
}

/// Counts as used until it is dropped.
pub struct Share {
    allowance: Arc<Allowance>,
    amount: u64,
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
        self.freed.notify_waiters();
    }

    pub fn has_room(&self, amount: u64) -> bool {
        amount == 0 || self.used().saturating_add(amount) <= self.limit()
    }

    pub async fn room(&self, amount: u64) {
        while !self.has_room(amount) {
            let freed = self.freed.notified();
            if !self.has_room(amount) {
                freed.await;
            }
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

    pub fn try_take(self: &Arc<Self>, amount: u64) -> Option<Share> {
        let added = |used: u64| used.checked_add(amount).filter(|&sum| sum <= self.limit());
        self.used.fetch_update(SeqCst, SeqCst, added).ok().map(|_| Share { allowance: self.clone(), amount })
    }

    /// For what has been let in already.
    pub fn count(self: &Arc<Self>, amount: u64) -> Share {
        self.used.fetch_add(amount, SeqCst);
        Share { allowance: self.clone(), amount }
    }
}

impl Share {
    pub fn resize(&mut self, amount: u64) {
        let (old, Allowance { used, freed, .. }) =
            (std::mem::replace(&mut self.amount, amount), &*self.allowance);
        if amount != old {
            used.fetch_add(amount.wrapping_sub(old), SeqCst);
        }
        if amount < old {
            freed.notify_waiters();
        }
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
