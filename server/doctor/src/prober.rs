//! Runs a probe in a child process, so that a crash or a hang can be reported and does not end the doctor.

use std::io;
use std::process::Stdio;
use std::time::{Duration, Instant};

use telegpu_ipc::{Countdown, cores, own_command};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Semaphore;

use crate::facts::{ProbeFailure, Probed, Trial};
use crate::probe::{Event, Probe};

const MAX_OUTPUT_BYTES: u64 = 16 << 20;
const TIME_TO_LEAVE: Duration = Duration::from_secs(15);

pub struct Prober {
    /// The time limit for each step of a probe.
    limit: Duration,
    slots: Semaphore,
}

impl Prober {
    pub fn new(limit: Duration) -> Self {
        Self { limit, slots: Semaphore::new(cores().max(4)) }
    }

    /// Runs a probe, and returns the first of its events that `pick` accepts.
    pub async fn ask<T>(&self, probe: Probe, pick: fn(Event) -> Option<T>) -> Probed<T> {
        let mut answer = None;
        let probe_failure = self.run(&probe, |event| answer = answer.take().or(pick(event))).await;
        answer.ok_or_else(|| {
            probe_failure.unwrap_or(ProbeFailure {
                step: "load".to_owned(),
                time: Duration::ZERO,
                exit: Some("no answer".to_owned()),
            })
        })
    }

    pub async fn trial(&self, probe: Probe) -> Trial {
        let mut trial = Trial::default();
        let record = |event| match event {
            Event::Ended(stage) => trial.stages.push(stage),
            Event::Memory(free, total) => trial.memory = Some((free, total)),
            _ => {}
        };
        trial.probe_failure = self.run(&probe, record).await;
        trial
    }

    async fn run(&self, probe: &Probe, record: impl FnMut(Event)) -> Option<ProbeFailure> {
        let _slot = self.slots.acquire().await;
        let mut step = ("load".to_owned(), Instant::now());
        let exit = match self.follow(probe, &mut step, record).await {
            Ok(Ending::Done) => return None,
            Ok(Ending::Hung) => None,
            Ok(Ending::Exited(how)) => Some(how),
            Err(error) => Some(format!("its process could not be run: {error}")),
        };
        Some(ProbeFailure { step: step.0, time: step.1.elapsed(), exit })
    }

    async fn follow(
        &self,
        probe: &Probe,
        step: &mut (String, Instant),
        mut record: impl FnMut(Event),
    ) -> io::Result<Ending> {
        let mut child = own_command("probe")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let (mut stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        stdin.write_all(format!("{}\n", serde_json::to_string(probe)?).as_bytes()).await?;
        let mut lines = BufReader::new(stdout.take(MAX_OUTPUT_BYTES)).split(b'\n');
        let mut countdown = Countdown::new(self.limit);
        loop {
            let Some(line) = countdown.run(lines.next_segment()).await else {
                return Ok(Ending::Hung);
            };
            match line?.map(|line| serde_json::from_slice(&line)) {
                Some(Ok(Event::Began(name))) => {
                    *step = (name, Instant::now());
                    countdown = Countdown::new(self.limit);
                }
                // This waits for the process to exit, since a card in exclusive mode is free only then.
                Some(Ok(Event::Done)) => {
                    let _ = Countdown::new(TIME_TO_LEAVE).run(child.wait()).await;
                    return Ok(Ending::Done);
                }
                Some(Ok(event)) => record(event),
                // A line that is not an event is something that a library printed, and is ignored.
                Some(Err(_)) => {}
                None => {
                    let Some(status) = Countdown::new(TIME_TO_LEAVE).run(child.wait()).await else {
                        return Ok(Ending::Hung);
                    };
                    return Ok(Ending::Exited(status?.to_string()));
                }
            }
        }
    }
}

enum Ending {
    Done,
    Hung,
    Exited(String),
}
