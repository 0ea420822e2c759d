//! Spawns a worker's process, delivers its replies, and kills it if it gets stuck.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::limits::MAX_ERROR_BYTES;
use telegpu_graph::printable;
use telegpu_ipc::messages::{FromWorker, ToWorker};
use telegpu_ipc::{Countdown, HEARTBEAT, own_command, step_for};
use telegpu_shm::{Channel, Region, Side, send_regions};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::link::{Link, WorkerMailbox};
use crate::users::Row;

const RING_BYTES: usize = 64 << 10;
/// A worker counts as unresponsive once it has missed this many heartbeats. It is not killed for that, since its
/// tensors are whole if it comes back.
const MISSED_HEARTBEATS: u32 = 10;
const TIME_TO_LEAVE: Duration = Duration::from_secs(3);

pub struct Process {
    pub id: u32,
    child: Child,
    /// This socket becomes readable when the worker has sent something or its heart beats, and closes when the worker ends.
    doorbell: tokio::net::UnixStream,
    /// The worker's row in the memory tally. It is declared after `child`, so that a drop kills the process
    /// before it clears the row.
    pub row: Row,
}

impl Process {
    /// Starts a worker, and waits for its answer to the first message.
    pub async fn start(
        arena_bytes: u64,
        row: Row,
        first: &ToWorker,
        limit: Duration,
    ) -> Result<(Self, WorkerMailbox, Region, FromWorker), String> {
        let (mut process, mut mailbox, arena) =
            Self::spawn(arena_bytes, row).map_err(|error| error.to_string())?;
        match Countdown::new(limit).run(process.ask(&mut mailbox, first)).await {
            Some(Ok(Some(answer))) => Ok((process, mailbox, arena, answer)),
            Some(Ok(None)) => Err(format!("it {}", process.end().await)),
            Some(Err(error)) => Err(error.to_string()),
            None => Err(format!("it gave no answer in {limit:?}")),
        }
    }

    fn spawn(arena_bytes: u64, row: Row) -> io::Result<(Self, WorkerMailbox, Region)> {
        let (near, far) = UnixStream::pair()?;
        let channel = Channel::region(RING_BYTES)?;
        let arena = Region::create("telegpu-arena", arena_bytes as usize)?;
        send_regions(&near, [&channel, &arena, &row.book.tally.share()?])?;
        let mut command = own_command("worker");
        command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        if let Some(stderr) = child.stderr.take() {
            tokio::spawn(log_lines(stderr));
        }
        near.set_nonblocking(true)?;
        let doorbell = tokio::net::UnixStream::from_std(near.try_clone()?)?;
        let process = Self { id: child.id().unwrap_or_default(), child, doorbell, row };
        Ok((process, WorkerMailbox::open(channel, near, Side::Parent)?, arena))
    }

    async fn ask(
        &mut self,
        mailbox: &mut WorkerMailbox,
        message: &ToWorker,
    ) -> io::Result<Option<FromWorker>> {
        mailbox.send(message)?;
        loop {
            let is_alive = self.rings().await;
            match mailbox.receive()? {
                None if is_alive => {}
                answer => return Ok(answer),
            }
        }
    }

    async fn rings(&mut self) -> bool {
        matches!(self.doorbell.read(&mut [0; 256]).await, Ok(1..))
    }

    /// Delivers the worker's replies until it is lost, and then makes sure that its process ends.
    pub async fn monitor(mut self, link: Arc<Link>, patience: watch::Receiver<Duration>) {
        let mut watchdog = pin!(watchdog(&link, patience));
        let mut beats = interval(HEARTBEAT);
        // A pause of the whole server then counts as one beat.
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut missed_beats = 0_u32;
        // Messages that arrived together with the first answer have no doorbell ring of their own.
        link.deliver();
        loop {
            tokio::select! {
                _ = beats.tick() => {
                    link.note_responsive(missed_beats < MISSED_HEARTBEATS);
                    missed_beats = missed_beats.saturating_add(1);
                }
                is_alive = self.rings() => {
                    missed_beats = 0;
                    link.deliver();
                    if !is_alive {
                        return link.lose(self.end().await);
                    }
                }
                stuck_after = &mut watchdog => {
                    link.lose(format_args!("left a request unanswered for {stuck_after:?}"));
                    let _ = self.child.start_kill();
                    return drop(self.end().await);
                }
                _ = link.lost() => return drop(self.end().await),
            }
        }
    }

    /// Makes sure that the process is gone, and describes how it ended.
    async fn end(&mut self) -> String {
        let _ = self.doorbell.shutdown().await;
        for _ in 0..2 {
            if let Some(Ok(status)) = Countdown::new(TIME_TO_LEAVE).run(self.child.wait()).await {
                return format!("ended ({status})");
            }
            let _ = self.child.start_kill();
        }
        "is stuck in the kernel".to_owned()
    }
}

/// Logs what a worker prints. On the server's own stderr, a reader who falls behind would stall the device.
async fn log_lines(stderr: ChildStderr) {
    let mut reader = BufReader::new(stderr);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut reader).take(MAX_ERROR_BYTES as u64).read_until(b'\n', &mut line).await {
        tracing::warn!("a worker says: {}", printable(String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}

/// Returns the limit once one request has been the oldest unanswered one for that long. It adds up its own
/// sleeps and does not read the clock, so that a pause of the whole server counts as one sleep.
async fn watchdog(link: &Arc<Link>, patience: watch::Receiver<Duration>) -> Duration {
    let mut waited = Duration::ZERO;
    loop {
        let limit = *patience.borrow();
        link.probe_if_in_doubt();
        let oldest = link.oldest_request();
        let step = step_for(limit);
        sleep(step).await;
        // An answer may have come while the server was paused, and its doorbell may not have been heard yet.
        link.deliver();
        waited =
            if oldest.is_some() && link.oldest_request() == oldest { waited + step } else { Duration::ZERO };
        if waited >= limit {
            return limit;
        }
    }
}
