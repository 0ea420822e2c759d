//! The threads of a run. Each has a runtime of its own, so a request never moves between threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::caller::Caller;
use super::meter::{self, Strain};
use super::recorder::Recorder;
use super::{Idle, Phase, Scene, Target};
use crate::bench::workloads::Link;

/// A server that does not answer by then lets the leases expire.
const CLOSING: Duration = Duration::from_secs(2);

pub struct Crew {
    scene: Arc<Scene>,
    threads: Vec<Thread>,
    links: Vec<Arc<Link>>,
    callers: Vec<Arc<Caller>>,
}

struct Thread {
    runtime: Handle,
    /// Its drop ends the thread.
    _in_use: oneshot::Sender<()>,
}

impl Thread {
    fn start() -> std::io::Result<Self> {
        let (runtime, (in_use, unused)) =
            (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name("load".to_owned()).spawn(move || runtime.block_on(unused))?;
        Ok(Self { runtime: handle, _in_use: in_use })
    }
}

impl Crew {
    pub fn start(scene: &Arc<Scene>) -> Result<Self> {
        let threads = (0..scene.load.spread.threads).map(|_| Thread::start()).collect::<Result<_, _>>();
        let threads = threads.context("cannot start the threads; lower --threads")?;
        Ok(Self { scene: scene.clone(), threads, links: Vec::new(), callers: Vec::new() })
    }

    /// Takes the number of a client or of a connection.
    fn thread_of(&self, number: usize) -> usize {
        number % self.scene.load.spread.connections % self.threads.len()
    }

    fn runtime_of(&self, number: usize) -> &Handle {
        &self.threads[self.thread_of(number)].runtime
    }

    pub async fn set_up(&mut self, target: &Target) -> Result<Idle> {
        let (spread, script) = (self.scene.load.spread, &self.scene.script);
        let own_kernels = script.cases.iter().any(|case| case.own_kernels);
        // One by one, so that every lease that was opened is known, and gets closed.
        for connection in 0..spread.connections {
            let target = target.clone();
            let connect = async move { target.connect(connection, own_kernels).await };
            let gpu =
                self.runtime_of(connection).spawn(connect).await?.map_err(|error| match connection {
                    0 => error,
                    _ => error.context(format!(
                        "connection {} of {} (--connections)",
                        connection + 1,
                        spread.connections
                    )),
                })?;
            self.links.push(Arc::new(Link::new(gpu)));
        }
        let prepared = (0..spread.clients).map(async |client| -> Result<_> {
            let connection = client % spread.connections;
            let (link, token_line) = (self.links[connection].clone(), target.token_line(connection));
            let caller =
                self.runtime_of(client).spawn(Caller::prepare(client, token_line, link, self.scene.clone()));
            Ok(Arc::new(caller.await?.context("the first request failed")?))
        });
        self.callers = try_join_all(prepared).await?;
        Ok(self.runtime_of(0).spawn(Idle::measure(self.callers[0].clone())).await??)
    }

    pub fn devices(&self) -> BTreeSet<String> {
        if let Some(devices) = &self.scene.script.devices {
            return devices.clone();
        }
        self.links
            .iter()
            .map(|link| {
                format!("{} ({}) by {}", link.gpu.device(), link.gpu.device_name(), link.gpu.transport())
            })
            .collect()
    }

    /// One for each thread.
    pub fn recorders(&self, phase: Phase) -> Vec<Arc<Mutex<Recorder>>> {
        self.threads.iter().map(|_| Arc::new(Mutex::new(Recorder::new(phase.start)))).collect()
    }

    /// Gives the time at which the phase ended, and how hard each thread had to work.
    pub async fn play(
        &self,
        phase: Phase,
        recorders: &[Arc<Mutex<Recorder>>],
    ) -> Result<(Instant, Vec<Strain>)> {
        let connections = self.links.len().div_ceil(self.threads.len());
        let (stops, meters): (Vec<_>, Vec<_>) = Iterator::unzip(self.threads.iter().map(|thread| {
            let (stop, stopped) = oneshot::channel();
            (stop, thread.runtime.spawn(meter::watch(connections, stopped)))
        }));
        let callers = self.callers.iter().cloned().map(|caller| {
            let recorder = recorders[self.thread_of(caller.number)].clone();
            self.runtime_of(caller.number).spawn(async move { caller.play(phase, &recorder).await })
        });
        let finishes = try_join_all(callers).await?;
        drop(stops);
        let planned = phase.start + phase.duration;
        let planned = self.scene.halt.time().map_or(planned, |halted| halted.min(planned));
        Ok((finishes.into_iter().fold(planned, Instant::max), try_join_all(meters).await?))
    }

    pub async fn dismiss(self) {
        let closed = self
            .links
            .iter()
            .enumerate()
            .map(|(connection, link)| self.runtime_of(connection).spawn(link.gpu.clone().close()));
        drop(tokio::time::timeout(CLOSING, join_all(closed)).await);
    }
}
