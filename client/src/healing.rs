//! A client that makes its tensors and graphs again after their lease is lost.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use telegpu_graph::{Error, Reason, Result};
use tokio::sync::watch;

use crate::call::within;
use crate::commands::WeakTicket;
use crate::connection::PATIENCE;
use crate::lease::Lease;
use crate::{Call, Client};

/// A call runs at most this often, since it may be what ends each lease.
const ATTEMPTS: u32 = 3;
const CHECK_PERIOD: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// The longest pause while no lease can be had.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The longest pause after a set-up has failed, which may have uploaded gigabytes.
const LONGEST_SET_UP_PAUSE: Duration = Duration::from_secs(10);

/// What a set-up function has made on the device, kept there through lost leases and restarts. Clones share it.
///
/// ```no_run
/// # use telegpu_client::{Client, HostTensor};
/// # async fn example(weight: HostTensor, x: HostTensor) -> telegpu_client::Result<()> {
/// let gpu = Client::connect("127.0.0.1:7171").await?;
/// let resident = gpu.healing(move |gpu| std::future::ready(gpu.upload(&weight))).await?;
/// let y = resident.run(|weight| gpu.gemm(&x, &*weight)).await?;
/// # Ok(()) }
/// ```
pub struct Healing<T> {
    client: Client,
    status: watch::Receiver<Status<T>>,
}

struct Status<T> {
    /// What the latest set-up that succeeded has made, and the lease that it lives in.
    made: Arc<T>,
    lease: Arc<Lease>,
    /// Why callers should not wait for the next set-up.
    failure: Option<Error>,
}

impl Client {
    /// Runs `set_up`, which uploads weights and builds graphs. After each lost lease, a background task takes a
    /// [new one](Self::reopen) and runs `set_up` again, once for all callers, until that succeeds.
    ///
    /// A set-up has succeeded when every tensor and graph that it keeps is on the device. It has no deadline. If the
    /// first one fails, its error is returned. Healing ends when the client is closed, or if `set_up` panics.
    pub async fn healing<T, F>(
        &self,
        set_up: impl Fn(Client) -> F + Send + Sync + 'static,
    ) -> Result<Healing<T>>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let healer = Healer { client: self.clone(), set_up };
        let mut closings = self.closings();
        let (sender, status) = watch::channel(healer.set_up().await?);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = closings.changed() => {}
                () = sender.closed() => {}
                () = healer.keep_healing(&sender) => {}
            }
        });
        Ok(Healing { client: self.clone(), status })
    }
}

impl<T> Healing<T> {
    /// Runs `work` on what the set-up has made. If the lease is lost, it waits for the next set-up and runs `work`
    /// again, up to three times in all, under one deadline.
    ///
    /// Without a deadline, it waits until no server has been found for 10 s, or until a set-up has failed.
    pub async fn run<R, F>(&self, mut work: impl FnMut(Arc<T>) -> F) -> Result<R>
    where
        F: IntoFuture<Output = Result<R>>,
    {
        let attempts = async {
            let mut attempt = 1;
            loop {
                let (made, lease) = self.current().await?;
                let error = match work(made).await {
                    Ok(result) => return Ok(result),
                    Err(error) => error,
                };
                // The error may be about another client's lease, and this one then goes on.
                if !error.is_lease_lost() || attempt == ATTEMPTS || lease.check().await.is_ok() {
                    return Err(error);
                }
                attempt += 1;
            }
        };
        within(self.client.lease().commands.settings.timeout, attempts).await
    }

    async fn current(&self) -> Result<(Arc<T>, Arc<Lease>)> {
        let mut status = self.status.clone();
        let is_decided =
            |status: &Status<T>| status.failure.is_some() || status.lease.commands.ending().is_none();
        let status = status.wait_for(is_decided).await.map_err(|_| {
            Reason::LeaseNotFound.error(
                "the client heals no more: it was closed, its runtime has ended, or its set-up panicked; connect again",
            )
        })?;
        match &status.failure {
            Some(failure) if status.lease.commands.ending().is_some() => Err(failure.clone()),
            _ => Ok((status.made.clone(), status.lease.clone())),
        }
    }

    /// Says whether the set-up stands, and its server passed the latest check. A readiness probe can report this.
    pub fn is_ready(&self) -> bool {
        let status = self.status.borrow();
        status.failure.is_none() && status.lease.seems_to_work()
    }

    /// Returns the client, whose clones all follow it to each new lease.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Stops healing, and closes the lease, for every clone.
    pub async fn close(self) -> Result<()> {
        self.client.close().await
    }
}

impl<T> Clone for Healing<T> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), status: self.status.clone() }
    }
}

impl<T> fmt::Debug for Healing<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Healing").field("client", &self.client).field("is_ready", &self.is_ready()).finish()
    }
}

struct Healer<S> {
    client: Client,
    set_up: S,
}

impl<T, F, S> Healer<S>
where
    S: Fn(Client) -> F,
    F: Future<Output = Result<T>>,
{
    #[tracing::instrument(skip_all)]
    async fn set_up(&self) -> Result<Status<T>> {
        let lease = self.client.lease();
        tokio::select! {
            biased;
            outcome = self.set_up_in(lease.clone()) => outcome,
            cause = self.watch_over(&lease) => Err(cause),
        }
    }

    /// Returns when the lease has ended, or has been given up. A set-up would wait for ever on a frozen worker.
    async fn watch_over(&self, lease: &Lease) -> Error {
        loop {
            tokio::time::sleep(CHECK_PERIOD).await;
            drop(self.client.reopen().await);
            if let Some(cause) = lease.commands.ending() {
                return cause;
            }
        }
    }

    async fn set_up_in(&self, lease: Arc<Lease>) -> Result<Status<T>> {
        lease.commands.record(true);
        let made = (self.set_up)(self.client.clone()).timeout(Duration::MAX).await;
        let recorded = lease.commands.record(false);
        let made = Arc::new(made?);
        // A weight whose upload was cut off would fail every call, in a lease that never ends.
        lease.commands.drain(0).await?;
        for kept in recorded.iter().filter_map(WeakTicket::upgrade) {
            kept.wait().await?;
        }
        Ok(Status { made, lease, failure: None })
    }

    async fn keep_healing(&self, status: &watch::Sender<Status<T>>) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let lease = status.borrow().lease.clone();
            drop(tokio::time::timeout(CHECK_PERIOD, lease.ended()).await);
            self.find_a_lease(status).await;
            if Arc::ptr_eq(&lease, &self.client.lease()) {
                continue;
            }
            match self.set_up().await {
                Ok(new) => {
                    tracing::info!(device = new.lease.terms.device, "the client has healed");
                    drop(status.send_replace(new));
                    pause = SHORTEST_PAUSE;
                }
                Err(error) => {
                    tracing::warn!(%error, "the set-up failed, and will be run again");
                    // Callers wait on through a second loss, but not through a set-up that keeps losing its lease.
                    if !error.is_lease_lost() || pause >= LONGEST_PAUSE {
                        let failure = error.within("the set-up failed after a lost lease");
                        status.send_modify(|status| status.failure = Some(failure));
                    }
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_SET_UP_PAUSE.min(2 * pause);
                }
            }
        }
    }

    /// Returns once the client has a lease that works, which may be the one that it had.
    async fn find_a_lease(&self, status: &watch::Sender<Status<T>>) {
        let start = Instant::now();
        let mut pause = SHORTEST_PAUSE;
        let mut has_given_up = false;
        while let Err(error) = self.client.reopen().await {
            tracing::debug!(%error, "no lease can be had yet");
            if !error.is_retryable() || start.elapsed() >= PATIENCE {
                has_given_up = true;
                status.send_modify(|status| status.failure = Some(error));
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        if has_given_up {
            status.send_modify(|status| status.failure = None);
        }
    }
}
