//! The tasks of one HTTP/2 connection, which a caller can run on its own thread.
//!
//! A command and its reply each pass through several of them. On the runtime, every hand-over costs a round of its
//! scheduler, and often the waking of another thread. One task of the runtime runs them whenever no caller does.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use telegpu_proto::socket::SocketWatcher;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// The tasks are polled at most this often in a row, so that a busy connection does not hold a caller's thread.
const MOST_ROUNDS: usize = 8;

type Task = BoxFuture<'static, ()>;

/// The runtime owns the tasks, so they end with it, as its own do.
#[derive(Clone, Debug)]
pub struct Tasks(Weak<Shared>);

struct Shared {
    running: Mutex<FuturesUnordered<Task>>,
    /// A running task can start another, so new ones wait here.
    new: Mutex<Vec<Task>>,
    alarm: Arc<Alarm>,
    socket: Mutex<SocketWatcher>,
    /// Their sockets and timers belong to this runtime, whichever thread runs them.
    runtime: Handle,
}

/// The runtime's hold on the tasks. A caller must not be running them once the runtime's timers have been shut down.
struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.running.lock().clear();
        drop(std::mem::take(&mut *self.0.new.lock()));
    }
}

/// The waker of all the tasks. It spares the runtime while a thread is running them.
#[derive(Default)]
struct Alarm {
    is_due: AtomicBool,
    is_attended: AtomicBool,
    background: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_due.store(true, SeqCst);
        if !self.is_attended.load(SeqCst) {
            self.background.wake();
        }
    }
}

impl Tasks {
    /// `begin` starts the first task. The set ends once it has none left.
    pub fn start<T>(begin: impl FnOnce(&Self) -> T) -> (Self, T) {
        let shared = Arc::new(Shared {
            running: Mutex::default(),
            new: Mutex::default(),
            alarm: Arc::default(),
            socket: Mutex::default(),
            runtime: Handle::current(),
        });
        let tasks = Self(Arc::downgrade(&shared));
        let begun = begin(&tasks);
        let owner = Owner(shared);
        tokio::spawn(poll_fn(move |context| {
            let Owner(shared) = &owner;
            shared.alarm.background.register(context.waker());
            if shared.run(|| ()) { Poll::Pending } else { Poll::Ready(()) }
        }));
        (tasks, begun)
    }

    /// While a connection is in use, they end only with their runtime.
    pub fn have_ended(&self) -> bool {
        self.0.strong_count() == 0
    }

    pub fn watch(&self, socket: SocketWatcher) {
        if let Some(shared) = self.0.upgrade() {
            *shared.socket.lock() = socket;
        }
    }

    /// Runs `work` as one of the tasks, until it ends or this future is dropped. Gives `None` if the runtime ends first.
    pub async fn adopt<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (mut answer, answered) = oneshot::channel();
        hyper::rt::Executor::execute(
            self,
            Box::pin(async move {
                tokio::select! {
                    biased;
                    outcome = work => drop(answer.send(outcome)),
                    () = answer.closed() => {}
                }
            }),
        );
        answered.await.ok()
    }

    /// Wakes one of the tasks, and runs them.
    pub fn run_for(&self, task: Waker) {
        if let Some(shared) = self.0.upgrade() {
            shared.run(|| task.wake());
        }
    }

    /// Runs the tasks if the socket has anything for them.
    pub fn look(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.run(|| _ = shared.socket.lock().look());
        }
    }
}

impl hyper::rt::Executor<Task> for Tasks {
    fn execute(&self, task: Task) {
        if let Some(shared) = self.0.upgrade() {
            shared.new.lock().push(task);
            shared.alarm.wake_by_ref();
        }
    }
}

impl Shared {
    /// Calls `wake`, and then runs the tasks that are due, unless another thread is at it. Says whether any are left.
    fn run(&self, wake: impl FnOnce()) -> bool {
        let Self { new, alarm, runtime, .. } = self;
        let Some(mut running) = self.running.try_lock() else {
            wake();
            return true;
        };
        alarm.is_attended.store(true, SeqCst);
        wake();
        for _ in (0..MOST_ROUNDS).take_while(|_| alarm.is_due.swap(false, SeqCst)) {
            let _runtime = runtime.enter();
            let waker = Waker::from(alarm.clone());
            running.extend(new.lock().drain(..));
            while let Poll::Ready(Some(())) = running.poll_next_unpin(&mut Context::from_waker(&waker)) {}
        }
        alarm.is_attended.store(false, SeqCst);
        let has_tasks = !running.is_empty() || !new.lock().is_empty();
        drop(running);
        // The runtime's task may have come meanwhile and found the lock taken.
        if alarm.is_due.load(SeqCst) || !has_tasks {
            alarm.background.wake();
        }
        has_tasks
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;

    use super::*;

    #[tokio::test]
    async fn a_caller_runs_a_task_without_the_runtime() {
        let (tell_waker, waker) = std::sync::mpsc::channel();
        let task = poll_fn(move |context| {
            tell_waker.send(context.waker().clone()).unwrap();
            Poll::Pending
        });
        let (tasks, ()) = Tasks::start(|tasks| tasks.execute(Box::pin(task)));
        tasks.look();
        tasks.run_for(waker.try_recv().expect("it was polled"));
        assert!(waker.try_recv().is_ok(), "it was polled again");
        tasks.look();
        assert!(waker.try_recv().is_err(), "it was not due");
    }

    #[tokio::test]
    async fn the_set_ends_with_its_last_task() {
        let (keep, kept) = oneshot::channel::<()>();
        let (tasks, ()) = Tasks::start(|tasks| tasks.execute(Box::pin(async { drop(kept.await) })));
        assert_eq!(tasks.adopt(async { 7 }).await, Some(7));
        let abandoned =
            tokio::time::timeout(std::time::Duration::ZERO, tasks.adopt(std::future::pending::<()>()));
        assert!(abandoned.await.is_err());
        drop(keep);
        while tasks.0.strong_count() > 0 {
            tokio::task::yield_now().await;
        }
        assert_eq!(tasks.adopt(async { 7 }).await, None);
    }
}
