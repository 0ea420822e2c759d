//! Keeps a thread polling its sockets and shared rings for a moment after activity.
//!
//! Waking a sleeping thread takes longer than all the rest that the front does for a launch.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use telegpu_ipc::SPIN_WHILE_BUSY;
use telegpu_proto::socket::{LOOK_BYTES, SocketWatcher};
use telegpu_shm::RingWatcher;
use tokio::sync::Notify;

/// While calls come by the network, the rings are watched for about as long as a look at the sockets takes.
const WATCH_BESIDE_SOCKETS: Duration = Duration::from_nanos(1500);
/// While none do, the sockets are looked at only this often, so that news in a ring is nearly always seen at once.
const WATCH_ALONE: Duration = Duration::from_micros(40);
/// While they all come by one socket, that is watched like a ring, and the others are looked at this often.
const WATCH_ONE_SOCKET: Duration = Duration::from_micros(20);
/// That begins after this many short reads in a row from the same socket.
const READS_BEFORE_WATCHING: u32 = 16;

/// Any thread may hand out a worker's answer, and so wake a task of another thread, which must then stop watching.
static ANSWERS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static POLLER: OnceCell<Poller> = const { OnceCell::new() };
}

/// A shared ring that a thread can watch, so that the other process need not ring the doorbell.
pub trait Polled {
    fn watcher(&self) -> &RingWatcher;

    /// Whether it owes an answer, which is worth polling longer for.
    fn is_awaited(&self) -> bool;

    /// Acts on what has come, or wakes the task that will.
    fn take_news(&self);

    /// The same, once the thread has stopped watching. Nobody is told again about what is in the ring by then.
    fn take_last_news(&self) {
        self.take_news();
    }
}

#[derive(Default)]
struct Poller {
    rings: RefCell<Vec<Watched>>,
    /// Activity only raises flags, and the polling loop reads the clock for them.
    has_socket_activity: Cell<bool>,
    is_awake: Cell<bool>,
    latest_socket_activity: Cell<Option<Instant>>,
    latest_socket: RefCell<SocketWatcher>,
    short_reads_in_a_row: Cell<u32>,
    /// This thread has handed out or noticed this many of the answers.
    known_answers: Cell<u64>,
    wake: Arc<Notify>,
}

struct Watched {
    ring: Arc<dyn Polled>,
    has_activity: bool,
    latest_activity: Instant,
}

/// Says that this thread's sockets will soon have more for it to do.
pub fn stay_awake() {
    with_poller(|poller| poller.has_socket_activity.set(true));
}

/// Says that this thread has read that many bytes from a socket.
pub fn note_read(socket: &SocketWatcher, bytes: usize) {
    POLLER.with(|poller| {
        let Some(poller) = poller.get() else { return };
        let mut latest = poller.latest_socket.borrow_mut();
        if latest.is_of_same_socket(socket) && bytes <= LOOK_BYTES {
            poller.short_reads_in_a_row.update(|reads| reads.saturating_add(1));
        } else {
            latest.clone_from(socket);
            poller.short_reads_in_a_row.set(0);
        }
    });
}

/// Says that this ring will soon have more for this thread to do.
pub fn watch<T: Polled + 'static>(ring: &Arc<T>) {
    with_poller(|poller| {
        let mut rings = poller.rings.borrow_mut();
        match rings.iter_mut().find(|known| std::ptr::addr_eq(&*known.ring, &**ring)) {
            Some(known) => known.has_activity = true,
            None => {
                ring.watcher().start_polling();
                rings.push(Watched {
                    ring: ring.clone(),
                    has_activity: true,
                    latest_activity: Instant::now(),
                });
            }
        }
    });
}

/// Says that this thread has handed out an answer.
pub fn note_answer() {
    ANSWERS.fetch_add(1, Ordering::Release);
    POLLER.with(|poller| {
        if let Some(poller) = poller.get() {
            poller.known_answers.update(|known| known + 1);
        }
    });
}

fn with_poller(note: impl FnOnce(&Poller)) {
    POLLER.with(|poller| {
        if let Some(poller) = poller.get() {
            note(poller);
            if !poller.is_awake.replace(true) {
                poller.wake.notify_one();
            }
        }
    });
}

/// Polls for `spin` after each activity, and never returns. Run it as a task of a current-thread runtime.
pub async fn run(spin: Duration) {
    if spin.is_zero() {
        return std::future::pending().await;
    }
    let wake = POLLER.with(|poller| poller.get_or_init(Poller::default).wake.clone());
    loop {
        match POLLER.with(|poller| poller.get_or_init(Poller::default).poll(spin)) {
            Next::RunTasks => let_woken_tasks_run().await,
            // The runtime looks at its sockets, without sleeping, before it comes back here.
            Next::LookAtSockets => tokio::task::yield_now().await,
            Next::Sleep => wake.notified().await,
        }
    }
}

enum Next {
    RunTasks,
    LookAtSockets,
    Sleep,
}

impl Poller {
    fn poll(&self, spin: Duration) -> Next {
        let now = Instant::now();
        self.drop_quiet_rings(now, spin);
        if self.has_socket_activity.take() {
            self.latest_socket_activity.set(Some(now));
        }
        let has_busy_sockets = self.latest_socket_activity.get().is_some_and(|latest| now - latest < spin);
        if !has_busy_sockets && self.rings.borrow().is_empty() {
            self.is_awake.set(false);
            return Next::Sleep;
        }
        let watches_a_socket = has_busy_sockets && self.short_reads_in_a_row.get() >= READS_BEFORE_WATCHING;
        let watch_time = match has_busy_sockets {
            true if watches_a_socket => WATCH_ONE_SOCKET,
            true if self.is_any_ring_awaited() => WATCH_BESIDE_SOCKETS,
            true => Duration::ZERO,
            false => WATCH_ALONE,
        };
        self.watch(now + watch_time, watches_a_socket)
    }

    fn is_any_ring_awaited(&self) -> bool {
        self.rings.borrow().iter().any(|watched| watched.ring.is_awaited())
    }

    /// Returns as soon as there has been news, or once the time is up.
    fn watch(&self, until: Instant, watches_a_socket: bool) -> Next {
        loop {
            let mut has_news = false;
            let mut position = 0;
            // The list is not borrowed while a ring's news is taken, since that may add to it.
            while let Some((found, ring)) = self.next_with_news(position) {
                ring.take_news();
                has_news = true;
                position = found + 1;
            }
            // A task that another thread has woken runs only once this thread's own queue is empty.
            let answers = ANSWERS.load(Ordering::Acquire);
            if self.known_answers.replace(answers) != answers {
                return Next::LookAtSockets;
            }
            // A message by the network passes through several tasks, all of which run before the sockets are looked at.
            if watches_a_socket && (has_news || self.latest_socket.borrow().look()) {
                return Next::LookAtSockets;
            }
            if has_news {
                return Next::RunTasks;
            }
            if Instant::now() >= until {
                return Next::LookAtSockets;
            }
            std::hint::spin_loop();
        }
    }

    fn next_with_news(&self, start: usize) -> Option<(usize, Arc<dyn Polled>)> {
        let rings = self.rings.borrow();
        let (position, watched) =
            rings.iter().enumerate().skip(start).find(|(_, each)| each.ring.watcher().has_news())?;
        Some((position, watched.ring.clone()))
    }

    fn drop_quiet_rings(&self, now: Instant, spin: Duration) {
        let is_quiet = |watched: &mut Watched| {
            if std::mem::take(&mut watched.has_activity) {
                watched.latest_activity = now;
            }
            let idle = now.saturating_duration_since(watched.latest_activity);
            idle >= spin && (idle >= spin * SPIN_WHILE_BUSY || !watched.ring.is_awaited())
        };
        let quiet = Vec::from_iter(self.rings.borrow_mut().extract_if(.., is_quiet));
        for watched in quiet {
            watched.ring.watcher().stop_polling();
            watched.ring.take_last_news();
        }
    }
}

/// Unlike `yield_now`, this comes back without a look at the sockets, which would cost a system call.
async fn let_woken_tasks_run() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
