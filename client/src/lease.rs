//! The client's side of a lease.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use telegpu_graph::{Error, Reason, Result, TensorSpec, refuse};
use telegpu_proto::http2;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::{OpenLeaseRequest, OpenLeaseResponse};
use tokio::sync::{OnceCell, SetOnce, mpsc, oneshot};
use tracing::Instrument;

use crate::call::within;
use crate::commands::{Commands, Settings};
use crate::connection::PATIENCE;
use crate::route::Route;
use crate::same_host::LocalSocket;
use crate::spin::{self, Waits};
use crate::transfer::Transfers;
use crate::upkeep::{Upkeep, close};
use crate::{Connection, Options, stream};

/// Tensors above this size travel in chunks on other connections, where they hold up no small command.
const INLINE_BYTES: u64 = 4 << 20;
/// The server's limit on the names of the host and the program.
const MAX_NAME_BYTES: usize = 256;
const WORKER_START: Duration = Duration::from_secs(120);
/// Opening a lease is retried only if the server asks for a pause up to this. Whether to wait longer, as for
/// a new worker, is for the caller to say.
const SHORT_PAUSE: Duration = Duration::from_millis(250);
/// A server that takes longer to answer a check is left for another, if there is one.
const CHECK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Lease {
    pub terms: OpenLeaseResponse,
    pub route: Route,
    pub commands: Arc<Commands>,
    pub transfers: Transfers,
    next_handle: AtomicU64,
    has_failed_check: AtomicBool,
    /// The server would count a second close as a failure.
    closed: OnceCell<()>,
    /// This is set once the background task has gone, which it does soon after the lease has ended.
    ended: Arc<SetOnce<Error>>,
    /// Dropping this sender tells the background task to close the lease.
    _in_use: oneshot::Sender<()>,
}

/// What is left of one message for inline tensors.
pub struct InlineRoom(u64);

impl InlineRoom {
    /// Takes room for the tensor, if there is enough.
    pub fn take(&mut self, spec: &TensorSpec) -> bool {
        let needed = spec.bytes() + telegpu_proto::TENSOR_ENVELOPE_BYTES;
        let fits = needed <= self.0;
        if fits {
            self.0 -= needed;
        }
        fits
    }
}

impl Lease {
    #[tracing::instrument(name = "open_lease", skip_all, fields(server = connection.address()))]
    pub async fn open(connection: Connection, options: &Options) -> Result<Arc<Self>> {
        let connection = if options.own_kernels { connection.as_owner()? } else { connection };
        let request = OpenLeaseRequest {
            device_index: options.device,
            own_kernels: options.own_kernels,
            max_reply_bytes: 0,
            host: shortened(gethostname::gethostname().to_string_lossy().into_owned()),
            program: shortened(options.program_name()),
            label: options.label_text(),
        };
        let mut terms = ask_for_lease(&connection, request).await?;
        let connection = connection.for_server(&terms.server_id)?;
        let local_socket =
            terms.same_host.take().filter(|_| options.uses_same_host()).and_then(LocalSocket::accept);
        let route = Route::new(connection, terms.lease_id.clone());
        let (cancel, cancellations) = mpsc::unbounded_channel();
        let settings = Settings {
            max_message_bytes: terms.max_message_bytes,
            bound: options.bound,
            timeout: options.timeout,
            trace: route.connection.trace(),
        };
        let waits = Waits::new(options.spin.unwrap_or_else(spin::default_limit));
        let commands = Commands::new(settings, cancel, waits, route.connection.tasks.clone());
        if let Some(socket) = local_socket {
            route.enter_shared_memory(socket, &commands).await;
        }
        let (in_use, unused) = oneshot::channel();
        let time_to_live = Duration::from_millis(terms.time_to_live_ms);
        // The span has no parent, since a lease outlives the request that happens to open it.
        let span =
            tracing::info_span!(parent: None, "lease", server = terms.server_id, device = terms.device);
        tracing::info!(parent: &span, "a lease is open");
        let carrying = tokio::spawn(stream::carry(route.clone(), commands.clone()).instrument(span.clone()));
        let ended = Arc::new(SetOnce::new());
        let upkeep = Upkeep { route: route.clone(), commands: commands.clone(), ended: ended.clone() };
        tokio::spawn(upkeep.run(time_to_live, carrying, cancellations, unused).instrument(span));
        let transfers = Transfers::new(route.clone(), commands.clone());
        Ok(Arc::new(Self {
            terms,
            route,
            commands,
            transfers,
            next_handle: 1.into(),
            has_failed_check: false.into(),
            closed: OnceCell::new(),
            ended,
            _in_use: in_use,
        }))
    }

    pub fn server_name(&self) -> Option<&str> {
        self.terms.server_id.split('/').next()
    }

    pub fn new_handle(&self) -> u64 {
        self.next_handle.fetch_add(1, Relaxed)
    }

    /// Whether a tensor would wait for the window of the commands' stream, and keep later commands waiting. On a long link,
    /// that window is the limit, and a transfer brings one of its own.
    pub fn would_hold_up(&self, spec: &TensorSpec) -> bool {
        const WINDOW: u64 = http2::STREAM_WINDOW as u64;
        spec.bytes() >= WINDOW / 8 && self.commands.bytes_under_way() >= WINDOW / 2
    }

    pub fn inline_room(&self) -> InlineRoom {
        InlineRoom(INLINE_BYTES.min(self.terms.max_message_bytes / 2))
    }

    /// Runs a call under the default timeout, unless its caller has set a deadline.
    pub async fn within<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.commands.settings.timeout, call).await
    }

    /// Waits until the queue has room for an operation with this much host memory, starts it, and awaits its outcome.
    pub async fn call<T, F>(&self, host_bytes: u64, start: impl FnOnce() -> Result<F>) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.commands.has_room(host_bytes) {
            return start()?.await;
        }
        let queued = async {
            let turn = self.commands.room(host_bytes).await?;
            let started = start()?;
            drop(turn);
            started.await
        };
        Box::pin(self.within(queued)).await
    }

    pub async fn ended(&self) -> Error {
        self.ended.wait().await.clone()
    }

    /// Asks the server whether the lease lives, and its worker responds.
    pub async fn check(&self) -> Result<()> {
        let ask = async {
            let mut renewal = self.route.renew().await;
            // A connection that has just been retired fails one call, and says nothing of the server.
            if renewal.is_err() {
                renewal = self.route.renew().await;
            }
            match renewal {
                Ok(renewal) if renewal.worker_unresponsive => {
                    refuse!(DeviceUnavailable, "the worker of {} does not respond", self.terms.device)
                }
                Err(cause) if self.commands.may_reconnect_after(&cause) => Err(cause.with_lease_lost(false)),
                Err(cause) if cause.is_lease_lost() => Err(self.commands.end(cause)),
                // Any other refusal, as for too many open calls, shows that the server is there.
                _ => Ok(()),
            }
        };
        self.commands.ending().map_or(Ok(()), Err)?;
        let answer = tokio::time::timeout(CHECK_PATIENCE, ask).await;
        let outcome = answer.unwrap_or_else(|_| Err(self.route.connection.no_answer_in(CHECK_PATIENCE)));
        self.has_failed_check.store(outcome.is_err(), Relaxed);
        outcome
    }

    /// Says whether the lease has neither ended nor failed its latest check.
    pub fn seems_to_work(&self) -> bool {
        self.commands.ending().is_none() && !self.has_failed_check.load(Relaxed)
    }

    pub async fn close(&self) -> Result<()> {
        self.closed.get_or_try_init(|| close(&self.route, &self.commands)).await.copied()
    }
}

fn shortened(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

/// Opens a lease, and retries after a short pause if the server asks for one. A server that drains behind a
/// proxy does so, and the proxy then picks another.
async fn ask_for_lease(connection: &Connection, request: OpenLeaseRequest) -> Result<OpenLeaseResponse> {
    let mut service = LeaseServiceClient::new(connection.channel());
    let start = Instant::now();
    let patience = if request.own_kernels { WORKER_START } else { PATIENCE };
    loop {
        let answer = connection.patiently(patience, service.open_lease(request.clone())).await;
        let refusal = answer.as_ref().err().filter(|error| error.reason() == Reason::DeviceUnavailable);
        match refusal.and_then(|error| error.retry_after()) {
            Some(pause) if pause <= SHORT_PAUSE && start.elapsed() < PATIENCE => {
                tokio::time::sleep(pause).await
            }
            _ => return answer,
        }
    }
}
