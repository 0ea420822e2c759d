//! The clients of a run, and their threads. Each thread has a runtime of its own, so a request never moves between threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use telegpu_client::Client;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::caller::Caller;
use super::context::{Phase, RunContext};
use super::idle::Idle;
use super::recorder::Recorder;
use super::thread_usage::{self, ThreadUsage};
use crate::target::Target;
use crate::workloads::{Route, Session};

/// Closing the leases may take this long. If the server has not answered by then, they are left to expire.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ClientPool {
    context: Arc<RunContext>,
    threads: Vec<Thread>,
    sessions: Vec<Arc<Session>>,
    callers: Vec<Arc<Caller>>,
}

struct Thread {
    runtime: Handle,
    /// Dropping this ends the thread.
    _in_use: oneshot::Sender<()>,
}

impl Thread {
    fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (in_use, unused) = oneshot::channel();
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name("load".to_owned()).spawn(move || runtime.block_on(unused))?;
        Ok(Self { runtime: handle, _in_use: in_use })
    }
}

impl ClientPool {
    pub fn start(context: &Arc<RunContext>) -> Result<Self> {
        let threads = (0..context.load.topology.threads).map(|_| Thread::start()).collect::<Result<_, _>>();
        let threads = threads.context("cannot start the threads; lower --threads")?;
        Ok(Self { context: context.clone(), threads, sessions: Vec::new(), callers: Vec::new() })
    }

    /// Gives the thread that serves the client or the connection with this number.
    fn thread_of(&self, number: usize) -> usize {
        number % self.context.load.topology.connections % self.threads.len()
    }

    fn runtime_of(&self, number: usize) -> &Handle {
        &self.threads[self.thread_of(number)].runtime
    }

    pub async fn set_up(&mut self, target: &Target) -> Result<Idle> {
        let topology = self.context.load.topology;
        let script = &self.context.script;
        // The leases are opened one by one, so that each is known and gets closed if a later one fails.
        for connection in 0..topology.connections {
            let gpu = match script.route() {
                Route::Http => None,
                route => {
                    Some(self.open_lease(target, connection, route == Route::LeaseWithOwnKernels).await?)
                }
            };
            self.sessions.push(Arc::new(Session::new(gpu, target.http(connection)?, target.spin)));
        }
        let prepared = (0..topology.clients).map(async |client| -> Result<_> {
            let connection = client % topology.connections;
            let session = self.sessions[connection].clone();
            let token_line = target.token_line(connection);
            let caller = self.runtime_of(client).spawn(Caller::prepare(
                client,
                token_line,
                session,
                self.context.clone(),
            ));
            Ok(Arc::new(caller.await?.context("the first request failed")?))
        });
        self.callers = try_join_all(prepared).await?;
        Ok(self.runtime_of(0).spawn(Idle::measure(self.callers[0].clone())).await??)
    }

    async fn open_lease(&self, target: &Target, connection: usize, own_kernels: bool) -> Result<Client> {
        let target = target.clone();
        let connect = async move { target.connect(connection, own_kernels).await };
        let connections = self.context.load.topology.connections;
        self.runtime_of(connection).spawn(connect).await?.map_err(|error| match connection {
            0 => error,
            _ => error.context(format!("connection {} of {connections} (--connections)", connection + 1)),
        })
    }

    fn leases(&self) -> impl Iterator<Item = &Client> {
        self.sessions.iter().filter_map(|session| session.gpu().ok())
    }

    pub fn devices(&self) -> BTreeSet<String> {
        if let Some(devices) = &self.context.script.devices {
            return devices.clone();
        }
        self.leases()
            .map(|gpu| format!("{} ({}) by {}", gpu.device(), gpu.device_name(), gpu.transport()))
            .collect()
    }

    /// Makes a recorder for each thread.
    pub fn recorders(&self, phase: Phase) -> Vec<Arc<Mutex<Recorder>>> {
        self.threads.iter().map(|_| Arc::new(Mutex::new(Recorder::new(phase.start)))).collect()
    }

    /// Gives the time at which the phase ended, and how hard each thread had to work.
    pub async fn run_phase(
        &self,
        phase: Phase,
        recorders: &[Arc<Mutex<Recorder>>],
    ) -> Result<(Instant, Vec<ThreadUsage>)> {
        let connections = self.sessions.len().div_ceil(self.threads.len());
        let (stops, watchers): (Vec<_>, Vec<_>) = Iterator::unzip(self.threads.iter().map(|thread| {
            let (stop, stopped) = oneshot::channel();
            (stop, thread.runtime.spawn(thread_usage::watch(connections, stopped)))
        }));
        let callers = self.callers.iter().cloned().map(|caller| {
            let recorder = recorders[self.thread_of(caller.number)].clone();
            self.runtime_of(caller.number).spawn(async move { caller.run_phase(phase, &recorder).await })
        });
        let finishes = try_join_all(callers).await?;
        drop(stops);
        let planned = if phase.requests.is_some() { phase.start } else { phase.start + phase.duration };
        let planned = self.context.stop.time().map_or(planned, |stopped| stopped.min(planned));
        Ok((finishes.into_iter().fold(planned, Instant::max), try_join_all(watchers).await?))
    }

    pub async fn close(self) {
        let closed = self
            .leases()
            .enumerate()
            .map(|(connection, gpu)| self.runtime_of(connection).spawn(gpu.clone().close()));
        drop(tokio::time::timeout(CLOSE_TIMEOUT, join_all(closed)).await);
    }
}
