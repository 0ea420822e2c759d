//! Keeps a thread polling its sockets and its workers for a moment after activity.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use telegpu_worker::SPIN_WHILE_BUSY;
use tokio::sync::Notify;

use crate::supervisor::Link;

thread_local! {
    static SPINNER: OnceCell<Rc<Spinner>> = const { OnceCell::new() };
}

#[derive(Default)]
struct Spinner {
    last_activity: Cell<Option<Instant>>,
    links: RefCell<Vec<Arc<Link>>>,
    wake: Notify,
}

/// Says that this thread will soon have more to do, and which worker it may come from.
pub fn stay_awake(link: Option<&Arc<Link>>) {
    SPINNER.with(|spinner| {
        let Some(spinner) = spinner.get() else { return };
        if spinner.last_activity.replace(Some(Instant::now())).is_none() {
            spinner.wake.notify_one();
        }
        let mut links = spinner.links.borrow_mut();
        if let Some(link) = link.filter(|link| !links.iter().any(|known| Arc::ptr_eq(known, link))) {
            link.start_polling();
            links.push(link.clone());
        }
    });
}

/// Never returns.
pub async fn run(spin: Duration) {
    if spin.is_zero() {
        return std::future::pending().await;
    }
    let spinner = SPINNER.with(|spinner| spinner.get_or_init(Rc::default).clone());
    loop {
        spinner.wake.notified().await;
        let is_busy = || spinner.links.borrow().iter().any(|link| link.is_awaited());
        let is_recent = |idle: Duration| idle < spin || (idle < spin * SPIN_WHILE_BUSY && is_busy());
        while spinner.last_activity.get().is_some_and(|last| is_recent(last.elapsed())) {
            spinner.links.borrow().iter().for_each(|link| link.deliver_unless_busy());
            // The runtime looks at its sockets, without sleeping, before it comes back here.
            tokio::task::yield_now().await;
        }
        spinner.last_activity.set(None);
        spinner.links.take().iter().for_each(|link| link.stop_polling());
    }
}
