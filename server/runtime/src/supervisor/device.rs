//! Keeps one device supplied with a working worker, and starts private workers on it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use telegpu_graph::device::DeviceInfo;
use telegpu_graph::{DType, Error, Reason, Result, Size, refuse};
use telegpu_ipc::Countdown;
use telegpu_ipc::messages::{FromWorker, Settings, ToWorker};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::process::Process;
use super::{Link, self_check};
use crate::scheduler::{Scheduler, make_room_in_quota};
use crate::users::{Allowance, Row, User};

const PRIVATE_ARENA_BYTES: u64 = 16 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause before a worker that had been working is replaced. One user's crashes must not keep
/// everybody out for long.
const LONGEST_FIRST_PAUSE: Duration = Duration::from_millis(800);
/// The longest pause between attempts, while workers keep failing to start.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// All that it takes to start this device's worker.
#[derive(Clone)]
pub struct Recipe {
    pub settings: Settings,
    /// The server's own account, under which a new worker's self-check runs.
    pub server: User,
    pub arena_bytes: u64,
    pub start_limit: Duration,
    pub stuck_after: Duration,
}

pub struct Device {
    pub index: u32,
    pub label: String,
    pub info: DeviceInfo,
    /// Counts the open leases, those with a private worker too.
    pub leases: Arc<Allowance>,
    recipe: Recipe,
    restarts: AtomicU64,
    /// The current worker's scheduler, or the reason why the device has no worker.
    current: watch::Sender<Result<Arc<Scheduler>>>,
}

/// A worker that has passed its self-check. It is stopped on drop.
pub struct Worker {
    pub scheduler: Arc<Scheduler>,
    /// The task that watches the worker's process. It ends when the process has gone.
    monitor: JoinHandle<()>,
}

impl Device {
    /// Starts the device's first worker. Also returns the task that replaces lost workers until `stopping` is
    /// cancelled.
    pub(super) async fn start(
        recipe: Recipe,
        stopping: CancellationToken,
    ) -> Result<(Arc<Self>, impl Future<Output = ()>)> {
        // Each type's kernels take a tenth of a second to load, so only the first worker is checked in all three.
        let worker = Worker::start(&recipe, None, &[DType::F32, DType::F64, DType::F16]).await?;
        let device = Arc::new(Self {
            index: recipe.settings.device,
            label: recipe.label(),
            info: worker.scheduler.info.clone(),
            leases: Arc::default(),
            recipe,
            restarts: AtomicU64::new(0),
            current: watch::Sender::new(Ok(worker.scheduler.clone())),
        });
        tracing::info!("serving {}: {}", device.label, device.info.name);
        Ok((device.clone(), device.watch(worker, stopping)))
    }

    pub fn scheduler(&self) -> Result<Arc<Scheduler>> {
        let scheduler = self.current.borrow().clone();
        let cause = match &scheduler {
            Ok(scheduler) => scheduler.link.trouble(),
            Err(cause) => Some(cause.clone()),
        };
        match cause {
            Some(cause) => Err(Reason::DeviceUnavailable
                .error(format!("{} is not working ({cause}); try again shortly", self.label))
                .with_retry_after(Duration::from_secs(1))),
            None => scheduler,
        }
    }

    /// Starts a worker for one lease. It is killed if any request takes longer than `patience`.
    pub async fn private_worker(&self, user: &User, patience: Duration) -> Result<Worker> {
        let row = self.recipe.row()?;
        let context = self.info.context_bytes;
        make_room_in_quota(user, context, None).await;
        if !user.book.tally.take(row.index, user.payer(), context) {
            let needed = Size(context);
            let held = Size(user.memory());
            let quota = Size(user.memory_quota().unwrap_or_default());
            refuse!(
                QuotaExceeded,
                "a private worker needs {needed}, and you hold {held} of your quota of {quota}; close a lease, or ask the admin for more"
            );
        }
        let arena_bytes = self.recipe.arena_bytes.min(PRIVATE_ARENA_BYTES);
        Worker::start(
            &Recipe { arena_bytes, stuck_after: patience, ..self.recipe.clone() },
            Some(row),
            &[DType::F32],
        )
        .await
    }

    /// The id of the shared worker's process, even if that does not respond.
    pub fn worker_pid(&self) -> Option<u32> {
        let current = self.current.borrow();
        let link = &current.as_ref().ok()?.link;
        link.loss().is_none().then_some(link.process_id)
    }

    pub fn is_healthy(&self) -> bool {
        self.scheduler().is_ok()
    }

    pub fn restarts(&self) -> u64 {
        self.restarts.load(Relaxed)
    }

    pub fn changes(&self) -> watch::Receiver<Result<Arc<Scheduler>>> {
        self.current.subscribe()
    }

    async fn watch(self: Arc<Self>, mut worker: Worker, stopping: CancellationToken) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let born = Instant::now();
            let link = worker.scheduler.link.clone();
            match stopping.run_until_cancelled(self.follow(&link)).await {
                Some(cause) => self.fail(cause),
                None => link.lose("was stopped with the server"),
            }
            // The old process must be gone, or its memory would be missing from the new one's.
            let _ = (&mut worker.monitor).await;
            pause =
                if born.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { pause.min(LONGEST_FIRST_PAUSE) };
            let Some(next) = stopping.run_until_cancelled(self.replace_worker(&mut pause)).await else {
                return;
            };
            worker = next;
        }
    }

    /// Announces whether the worker responds, until it is lost.
    async fn follow(&self, link: &Link) -> Error {
        loop {
            let is_responsive = link.is_responsive();
            tokio::select! {
                biased;
                cause = link.lost() => return cause,
                () = link.until_responsive_is(!is_responsive) => self.current.send_modify(|_| ()),
            }
            match link.trouble() {
                Some(cause) => tracing::error!("{} is not working: {cause}", self.label),
                None => tracing::info!("the worker of {} responds again", self.label),
            }
        }
    }

    async fn replace_worker(&self, pause: &mut Duration) -> Worker {
        loop {
            tokio::time::sleep(*pause).await;
            *pause = LONGEST_PAUSE.min(*pause * 2);
            match Worker::start(&self.recipe, None, &[DType::F32]).await {
                Ok(worker) => {
                    tracing::info!("{} has a new worker", self.label);
                    self.restarts.fetch_add(1, Relaxed);
                    drop(self.current.send_replace(Ok(worker.scheduler.clone())));
                    return worker;
                }
                Err(cause) => self.fail(cause),
            }
        }
    }

    fn fail(&self, cause: Error) {
        tracing::error!("{} is not working: {cause}", self.label);
        drop(self.current.send_replace(Err(cause)));
    }
}

impl Recipe {
    fn row(&self) -> Result<Row> {
        self.server.book.row().ok_or_else(|| {
            Reason::QueueFull.error("the server has as many workers as it can; try again later")
        })
    }

    fn label(&self) -> String {
        format!("{}:{}", self.settings.backend.name(), self.settings.device)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.scheduler.link.lose("was no longer needed");
    }
}

impl Worker {
    async fn start(recipe: &Recipe, row: Option<Row>, types: &[DType]) -> Result<Self> {
        let failed =
            |problem: String| Reason::DeviceFault.error(format!("its worker did not start: {problem}"));
        let row = row.map_or_else(|| recipe.row(), Ok)?;
        let first = ToWorker::Start(Settings { row: row.index, ..recipe.settings.clone() }.into());
        let (process, mailbox, arena, answer) =
            Process::start(recipe.arena_bytes, row, &first, recipe.start_limit).await.map_err(failed)?;
        let FromWorker::Started(started) = answer else {
            return Err(failed(format!("it answered {answer:?}")));
        };
        let (info, memory) = started?;
        let link = Link::new(recipe.label(), process.id, mailbox);
        process.row.belongs_to(&link);
        // The self-check loads kernels, which may take longer than any later operation is allowed.
        let (patience, watched) = watch::channel(recipe.start_limit);
        let mut worker = Self {
            monitor: tokio::spawn(process.monitor(link.clone(), watched)),
            scheduler: Scheduler::new(link, arena, info, memory),
        };
        let check = self_check::run(&worker.scheduler, &recipe.server, types);
        let checked = Countdown::new(recipe.start_limit).run(check).await;
        match checked.unwrap_or_else(|| Err(failed("its first GEMM never finished".to_owned()))) {
            Ok(()) => {
                patience.send_replace(recipe.stuck_after);
                Ok(worker)
            }
            Err(cause) => {
                worker.scheduler.link.lose("failed its first work");
                let _ = (&mut worker.monitor).await;
                Err(cause)
            }
        }
    }
}
