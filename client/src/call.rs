//! The deadline and the trace context of a call.
//!
//! They belong to the future that is being polled, so one deadline covers all that a request awaits, and no method
//! needs a parameter for them.

use std::time::Duration;

use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::TraceParent;
use tokio::time::{Instant, timeout_at};

/// A longer timeout counts as this long, so that adding it to the clock cannot overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

tokio::task_local! {
    static SCOPE: Scope;
}

/// Gives a deadline or a trace context to anything of this crate that can be awaited, or to an `async` block of
/// such calls. Neither passes to a task that the block spawns.
///
/// ```no_run
/// # use std::time::Duration;
/// use telegpu_client::Call;
///
/// # async fn example(gpu: telegpu_client::Client, x: telegpu_client::Tensor) -> telegpu_client::Result<()> {
/// let square = gpu.gemm(&x, &x).timeout(Duration::from_millis(100)).await?;
/// # Ok(()) }
/// ```
pub trait Call<T>: IntoFuture<Output = Result<T>> + Sized {
    /// Sets a [`deadline`](Self::deadline) this long from now.
    fn timeout(self, timeout: Duration) -> impl Future<Output = Result<T>> {
        self.deadline(after(timeout).into_std())
    }

    /// Fails with [`Reason::DeadlineExceeded`] at this time. It takes the place of
    /// [`Options::timeout`](crate::Options::timeout), and of two nested deadlines the earlier counts.
    ///
    /// The client and the server then drop the work, as far as it has not reached the device. Work that writes over
    /// a tensor goes on, since dropping it would cost that tensor.
    fn deadline(self, deadline: std::time::Instant) -> impl Future<Output = Result<T>> {
        async move {
            let outer = Scope::current();
            let own = Instant::from_std(deadline);
            let deadline = Some(outer.deadline.map_or(own, |outer| outer.min(own)));
            SCOPE.scope(Scope { deadline, ..outer }, until(deadline, self.into_future())).await
        }
    }

    /// Sends a W3C trace context along, for the server's log. A missing or malformed one is ignored, as the standard
    /// asks, so the header of an incoming request can be passed on as it is.
    fn traceparent<'a>(self, traceparent: impl Into<Option<&'a str>>) -> impl Future<Output = Result<T>> {
        let trace = traceparent.into().and_then(|text| TraceParent::parse(text.as_bytes()));
        async move {
            let outer = Scope::current();
            SCOPE.scope(Scope { trace: trace.or(outer.trace), ..outer }, self.into_future()).await
        }
    }
}

impl<T, F: IntoFuture<Output = Result<T>>> Call<T> for F {}

/// Only what a caller has asked for may read this. A connection's own tasks also run on callers' threads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    pub deadline: Option<Instant>,
    pub trace: Option<TraceParent>,
}

impl Scope {
    pub fn current() -> Self {
        SCOPE.try_get().unwrap_or_default()
    }

    pub fn deadline_or(&self, timeout: Option<Duration>) -> Option<Instant> {
        self.deadline.or_else(|| timeout.map(after))
    }
}

fn after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(LONGEST_TIMEOUT)
}

/// Runs work under a default timeout, unless its caller has set a deadline.
pub(crate) async fn within<T>(timeout: Option<Duration>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outer = Scope::current();
    let deadline = outer.deadline_or(timeout);
    let own = deadline.filter(|_| outer.deadline.is_none());
    SCOPE.scope(Scope { deadline, ..outer }, until(own, work)).await
}

pub(crate) async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let work = std::pin::pin!(work);
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.unwrap_or_else(|_| Err(late())),
        None => work.await,
    }
}

pub(crate) fn late() -> Error {
    Reason::DeadlineExceeded
        .error("the call's deadline passed before its answer came; allow more time, or check the server")
}
