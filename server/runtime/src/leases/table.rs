//! Maps a lease's handles of one kind, tensors or graphs, to what they name.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::fast::RandomState;
use lru::LruCache;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::command::Handle;

/// How many handles that were refused by a full lease each remember their own error.
const REMEMBERED_REFUSALS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// An entry with a weight, of which its table keeps a running total so that no command has to visit all entries.
pub trait Weighed {
    fn weight(&self) -> u64;
}

/// A map from handles to values. A handle whose last writer failed holds that error, until it is freed or
/// written again.
pub struct Table<T> {
    kind: &'static str,
    entries: foldhash::HashMap<Handle, Result<T, Arc<Error>>>,
    total: u64,
    /// The handles of commands that were refused while the lease was full. They count against no limit.
    refused: LruCache<Handle, Arc<Error>, RandomState>,
    /// The range of the handles that were evicted from `refused`, with the first one's error. One range is
    /// enough, since clients number their handles in order.
    refused_earlier: Option<(RangeInclusive<Handle>, Arc<Error>)>,
}

impl<T: Weighed> Table<T> {
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            entries: Default::default(),
            total: 0,
            refused: LruCache::unbounded_with_hasher(RandomState::default()),
            refused_earlier: None,
        }
    }

    /// Returns how many handles are in use, those that hold a failure included.
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns what a handle names, or the error that it holds. The caller must not change the value's
    /// weight, which only [`update`](Self::update) may do.
    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        match self.entries.get_mut(&handle) {
            Some(entry) => entry.as_mut().map_err(|cause| cause.inherited()),
            None => {
                let earlier = self.refused_earlier.as_ref().filter(|(span, _)| span.contains(&handle));
                let cause = self.refused.peek(&handle).or(earlier.map(|(_, cause)| cause));
                Err(cause.map_or_else(|| not_found(self.kind, handle), |cause| cause.inherited()))
            }
        }
    }

    /// Returns what a handle names, or `None` if it is unknown or holds an error.
    pub fn find(&self, handle: Handle) -> Option<&T> {
        self.entries.get(&handle)?.as_ref().ok()
    }

    pub fn find_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.entries.get_mut(&handle)?.as_mut().ok()
    }

    pub fn update<R>(&mut self, handle: Handle, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        let value = self.get(handle)?;
        let old_weight = value.weight();
        let outcome = change(value);
        let new_weight = value.weight();
        self.total = self.total - old_weight + new_weight;
        Ok(outcome)
    }

    pub fn check_vacant(&self, handle: Handle) -> Result<()> {
        if self.find(handle).is_some() {
            refuse!(
                HandleInUse,
                "the handle {handle} already names a {}; free it, or pick another",
                self.kind
            );
        }
        Ok(())
    }

    pub fn insert(&mut self, handle: Handle, value: T) {
        self.total += value.weight();
        self.put(handle, Ok(value));
    }

    /// Frees a handle. Returns what it named, or `None` if it held an error.
    pub fn free(&mut self, handle: Handle) -> Result<Option<T>> {
        let Some(entry) = self.entries.remove(&handle) else {
            let was_refused = self.refused.pop(&handle).is_some()
                || self.refused_earlier.as_ref().is_some_and(|(span, _)| span.contains(&handle));
            return if was_refused { Ok(None) } else { Err(not_found(self.kind, handle)) };
        };
        self.total -= entry.as_ref().map_or(0, T::weight);
        Ok(entry.ok())
    }

    /// Stores an error in a handle. A new handle gets an entry only if `has_room`, and goes into `refused` otherwise.
    pub fn fail(&mut self, handle: Handle, cause: &Arc<Error>, has_room: bool) {
        if has_room || self.entries.contains_key(&handle) {
            return self.put(handle, Err(cause.clone()));
        }
        self.refused.put(handle, cause.clone());
        if self.refused.len() > REMEMBERED_REFUSALS.get()
            && let Some((oldest, cause)) = self.refused.pop_lru()
        {
            let (span, _) = self.refused_earlier.get_or_insert((oldest..=oldest, cause));
            *span = oldest.min(*span.start())..=oldest.max(*span.end());
        }
    }

    fn put(&mut self, handle: Handle, entry: Result<T, Arc<Error>>) {
        if !self.refused.is_empty() {
            self.refused.pop(&handle);
        }
        if let Some(Ok(replaced)) = self.entries.insert(handle, entry) {
            self.total -= replaced.weight();
        }
    }

    pub fn count_new(&self, handles: impl IntoIterator<Item = Handle>) -> usize {
        handles.into_iter().filter(|handle| !self.entries.contains_key(handle)).count()
    }

    /// Lists each handle with what it names, or the error that it holds.
    pub fn iter(&self) -> impl Iterator<Item = (Handle, &Result<T, Arc<Error>>)> {
        self.entries.iter().map(|(&handle, entry)| (handle, entry))
    }

    /// Empties the table, and returns its values.
    pub fn take_all(&mut self) -> Vec<T> {
        std::mem::replace(self, Self::new(self.kind)).entries.into_values().flatten().collect()
    }
}

fn not_found(kind: &str, handle: Handle) -> Error {
    Reason::HandleNotFound
        .error(format!("this lease has no {kind} with the handle {handle}; it was freed, or never created"))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Counted<'a> {
        weight: u64,
        looks: &'a Cell<u64>,
    }

    impl Weighed for Counted<'_> {
        fn weight(&self) -> u64 {
            self.looks.set(self.looks.get() + 1);
            self.weight
        }
    }

    #[test]
    fn the_total_follows_every_change_and_looks_only_at_what_changed() {
        const ENTRIES: u64 = 1000;
        let looks = Cell::new(0);
        let handle = |number| Handle::new(number).unwrap();
        let mut table = Table::new("graph");
        for number in 1..=ENTRIES {
            table.insert(handle(number), Counted { weight: 3, looks: &looks });
            assert_eq!(table.total(), 3 * number);
        }
        assert_eq!(looks.get(), ENTRIES);

        table.insert(handle(1), Counted { weight: 10, looks: &looks });
        table.update(handle(2), |value| value.weight = 100).unwrap();
        table.fail(handle(3), &Arc::new(Reason::Cancelled.error("withdrawn")), false);
        table.free(handle(3)).unwrap();
        table.free(handle(4)).unwrap();
        assert_eq!(table.total(), 3 * (ENTRIES - 4) + 110);
        assert!(looks.get() < ENTRIES + 10);
    }
}
