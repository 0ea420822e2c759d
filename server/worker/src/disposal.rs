//! Frees what belongs to a long plan a little at a time, between the worker's other work.
//!
//! Destroying a segment's program or its capture needs the device, so no other thread can do it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

const TIME_PER_ROUND: Duration = Duration::from_micros(500);

thread_local! {
    /// A plan may lose its last owner anywhere, such as in the cache or at the end of a job, and none of them knows the worker.
    static DISCARDED: RefCell<VecDeque<Box<dyn Any>>> = const { RefCell::new(VecDeque::new()) };
}

/// One item for each segment of a plan. If there are several, dropping this leaves them to [`free_some`].
///
/// An item must hold no device memory that is charged to a user, since that would come back late.
pub struct BySegment<T: 'static>(pub Vec<T>);

impl<T> Deref for BySegment<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for BySegment<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> Drop for BySegment<T> {
    fn drop(&mut self) {
        if self.len() > 1 {
            let items = self.drain(..).map(|item| Box::new(item) as Box<dyn Any>);
            DISCARDED.with_borrow_mut(|discarded| discarded.extend(items));
        }
    }
}

/// Frees discarded items for a short while, and says whether there were any.
pub fn free_some() -> bool {
    if DISCARDED.with_borrow(VecDeque::is_empty) {
        return false;
    }
    let start = Instant::now();
    while DISCARDED.with_borrow_mut(VecDeque::pop_front).is_some() && start.elapsed() < TIME_PER_ROUND {}
    true
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    /// Dropping this takes a whole round.
    struct Slow(#[expect(dead_code, reason = "its owners are counted")] Rc<()>);

    impl Drop for Slow {
        fn drop(&mut self) {
            std::thread::sleep(TIME_PER_ROUND);
        }
    }

    #[test]
    fn several_segments_are_freed_over_several_rounds_and_one_at_once() {
        let witness = Rc::new(());
        let discard = |count| drop(BySegment(Vec::from_iter((0..count).map(|_| Slow(witness.clone())))));
        let alive = || Rc::strong_count(&witness) - 1;
        discard(1);
        assert_eq!((alive(), free_some()), (0, false));
        discard(3);
        assert_eq!(alive(), 3);
        assert_eq!([(); 4].map(|()| (free_some(), alive())), [(true, 2), (true, 1), (true, 0), (false, 0)]);
    }
}
