//! The client's side of a lease.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use telegpu_graph::{Reason, Result, TensorSpec};
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::{CancelCommandRequest, CloseLeaseRequest, OpenLeaseRequest, OpenLeaseResponse};
use tokio::sync::{OnceCell, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::commands::Commands;
use crate::connection::PATIENCE;
use crate::route::Route;
use crate::same_host::LocalSocket;
use crate::spin::Waits;
use crate::transfer::Transfers;
use crate::{Connection, stream};

/// Tensors above this size travel in chunks on other connections, where they hold up no small command.
const INLINE_BYTES: u64 = 4 << 20;
const WORKER_START: Duration = Duration::from_secs(120);
/// Opening a lease is retried only if the server asks for a pause up to this. Whether to wait longer, as for
/// a new worker, is for the caller to say.
const SHORT_PAUSE: Duration = Duration::from_millis(250);
const RENEWALS_PER_LIFETIME: u32 = 5;

pub struct Lease {
    pub terms: OpenLeaseResponse,
    pub route: Route,
    pub commands: Arc<Commands>,
    pub transfers: Transfers,
    next_handle: AtomicU64,
    /// The server would count a second close as a failure.
    closed: OnceCell<()>,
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
    pub async fn open(
        connection: Connection,
        request: OpenLeaseRequest,
        spin: Duration,
        same_host: bool,
    ) -> Result<Arc<Self>> {
        let mut terms = ask_for_lease(&connection, request).await?;
        let connection = connection.for_server(&terms.server_id)?;
        let local_socket = terms.same_host.take().filter(|_| same_host).and_then(LocalSocket::accept);
        let ring = match &local_socket {
            Some(socket) => {
                tokio::time::timeout(PATIENCE, socket.open_ring()).await.ok().and_then(Result::ok)
            }
            None => None,
        };
        let route = Route::new(connection, terms.lease_id.clone(), local_socket.filter(|_| ring.is_some()));
        let (cancel, cancellations) = mpsc::unbounded_channel();
        let commands =
            Commands::new(terms.max_message_bytes, cancel, Waits::new(spin), route.connection.tasks.clone());
        if let Some(ring) = ring {
            commands.use_ring(Arc::new(ring));
        }
        let (in_use, unused) = oneshot::channel();
        let time_to_live = Duration::from_millis(terms.time_to_live_ms);
        let carrying = stream::carry(route.clone(), commands.clone());
        tokio::spawn(maintain(
            route.clone(),
            commands.clone(),
            time_to_live,
            tokio::spawn(carrying),
            cancellations,
            unused,
        ));
        let transfers = Transfers::new(route.clone(), commands.clone());
        Ok(Arc::new(Self {
            terms,
            route,
            commands,
            transfers,
            next_handle: 1.into(),
            closed: OnceCell::new(),
            _in_use: in_use,
        }))
    }

    pub fn new_handle(&self) -> u64 {
        self.next_handle.fetch_add(1, Relaxed)
    }

    pub fn inline_room(&self) -> InlineRoom {
        InlineRoom(INLINE_BYTES.min(self.terms.max_message_bytes / 2))
    }

    pub async fn close(&self) -> Result<()> {
        self.closed.get_or_try_init(|| close(&self.route, &self.commands)).await.copied()
    }
}

/// Opens a lease, and retries after a short pause if the server asks for one. A server that drains behind a
/// proxy does so, and the proxy then picks another.
async fn ask_for_lease(connection: &Connection, request: OpenLeaseRequest) -> Result<OpenLeaseResponse> {
    let mut service = LeaseServiceClient::new(connection.channel.clone());
    let start = Instant::now();
    let patience = if request.own_kernels { WORKER_START } else { PATIENCE };
    loop {
        let answer = connection.within(patience, service.open_lease(request)).await;
        let refusal = answer.as_ref().err().filter(|error| error.reason() == Reason::DeviceUnavailable);
        match refusal.and_then(|error| error.retry_after()) {
            Some(pause) if pause <= SHORT_PAUSE && start.elapsed() < PATIENCE => {
                tokio::time::sleep(pause).await
            }
            _ => return answer,
        }
    }
}

async fn maintain(
    route: Route,
    commands: Arc<Commands>,
    time_to_live: Duration,
    mut carrying: JoinHandle<()>,
    cancellations: mpsc::UnboundedReceiver<u64>,
    unused: oneshot::Receiver<()>,
) {
    tokio::select! {
        biased;
        _ = &mut carrying => {}
        _ = unused => {
            // Closing a lease that has ended would only make the server log a failure.
            if commands.ending().is_none_or(|cause| cause.reason() != Reason::LeaseNotFound) {
                drop(close(&route, &commands).await);
            }
        }
        () = keep_renewing(&route, time_to_live) => {}
        () = send_cancellations(&route, cancellations) => {}
    }
    carrying.abort();
}

/// Renews the lease for ever. Failures are ignored, since the command stream hears of the same causes.
async fn keep_renewing(route: &Route, time_to_live: Duration) {
    loop {
        tokio::time::sleep(time_to_live / RENEWALS_PER_LIFETIME).await;
        drop(route.renew().await);
    }
}

async fn send_cancellations(route: &Route, mut sequences: mpsc::UnboundedReceiver<u64>) {
    while let Some(sequence) = sequences.recv().await {
        let request = route.request(CancelCommandRequest { lease_id: route.lease_id.clone(), sequence });
        drop(route.connection.promptly(route.service().cancel_command(request)).await);
    }
}

async fn close(route: &Route, commands: &Commands) -> Result<()> {
    commands.end(
        Reason::LeaseNotFound
            .error("the lease was closed; connect again, and make its tensors and graphs anew"),
    );
    let request = route.request(CloseLeaseRequest { lease_id: route.lease_id.clone() });
    match route.connection.promptly(route.service().close_lease(request)).await {
        Err(error) if error.reason() == Reason::Unreachable => Err(error),
        // Any other answer says that the lease is gone.
        _ => Ok(()),
    }
}
