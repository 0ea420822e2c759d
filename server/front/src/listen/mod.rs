//! Connections, spread over threads that each have a runtime of their own.
//!
//! A request then stays on one thread from socket to worker and back. Waking a second thread
//! would cost more than everything else that the front does.

mod accept;
mod connection;
mod http;
mod same_host;
mod services;
mod table;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use telegpu_proto::http2;
use telegpu_runtime::poller;
use telegpu_runtime::settings::Limits;
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use accept::bind;
pub use http::serve_http;
pub use same_host::LocalSocket;
pub use services::Services;
pub use table::{ConnectionLimits, ConnectionTable, Slot};

use crate::{Front, tls::Tls};
use accept::{FileBudget, accept, accept_tcp};
use connection::Connection;
use table::Permit;

/// A peer that makes the server reset this many malformed streams loses its connection, since such streams
/// escape the limit on concurrent ones. The number is hyper's default, which tonic turns off.
const MAX_LOCAL_ERROR_RESETS: usize = 1024;

type Handover = mpsc::UnboundedSender<(std::net::TcpStream, Permit)>;

/// The sockets to serve, and the threads that serve them.
pub struct Listeners {
    pub tcp: TcpListener,
    /// The Unix socket at which clients on this machine get shared memory.
    pub local: Option<UnixListener>,
    pub threads: usize,
    /// How long a thread polls after activity before it sleeps.
    pub spin: Duration,
}

/// The gRPC port, while it is served.
#[derive(Default)]
pub struct Port {
    closing: CancellationToken,
    threads: TaskTracker,
}

impl Port {
    /// Takes no more connections, and sends GOAWAY on the open ones. Returns once their calls have ended.
    pub async fn close(&self) {
        self.closing.cancel();
        self.threads.close();
        self.threads.wait().await;
    }
}

pub fn serve(listeners: Listeners, services: Services, front: &Front) -> io::Result<Port> {
    let port = Port::default();
    let Listeners { tcp: listener, local, threads, spin } = listeners;
    let threads = (0..threads).map(|_| start_thread(services.clone(), front.tls.clone(), spin, &port));
    let (handovers, runtimes): (Vec<_>, Vec<_>) = threads.collect::<io::Result<_>>()?;
    let table = ConnectionTable::new(connection_limits(&front.limits, front.users.has_file()));
    if let Some(listener) = local {
        let table = table.clone();
        let leases = front.leases.clone();
        tokio::spawn(async move {
            for runtime in runtimes.iter().cycle() {
                let next = || async { Ok((listener.accept().await?.0.into_std()?, None)) };
                let (socket, permit) = accept(&table, next).await;
                let leases = leases.clone();
                runtime.spawn(async move { same_host::serve(socket, permit, &leases).await });
            }
        });
    }
    tokio::spawn(port.closing.clone().run_until_cancelled_owned(async move {
        for thread in handovers.iter().cycle() {
            let (socket, permit) = accept(&table, || accept_tcp(&listener)).await;
            if let Ok(socket) = socket.into_std() {
                drop(thread.send((socket, permit)));
            }
        }
    }));
    Ok(port)
}

fn connection_limits(limits: &Limits, has_users: bool) -> ConnectionLimits {
    let total = limits.max_connections.get().min(FileBudget::of_process().grpc);
    ConnectionLimits {
        total,
        anonymous: limits.max_anonymous_connections.get(),
        // Without a users file all callers are one user, who must be allowed every connection.
        per_user: if has_users {
            limits.max_user_connections.map_or(total.div_ceil(2), usize::from)
        } else {
            total
        },
        first_request: limits.first_request_timeout,
    }
}

fn start_thread(
    services: Services,
    tls: Option<Arc<Tls>>,
    spin: Duration,
    port: &Port,
) -> io::Result<(Handover, Handle)> {
    let (handover, sockets) = mpsc::unbounded_channel();
    let sockets = UnboundedReceiverStream::new(sockets)
        .map(move |(socket, permit)| Connection::open(socket, permit, tls.clone()))
        .buffer_unordered(usize::MAX)
        .filter_map(std::future::ready);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(
        port.threads.track_future(
            tonic::transport::Server::builder()
                .initial_stream_window_size(http2::STREAM_WINDOW)
                .initial_connection_window_size(http2::CONNECTION_WINDOW)
                .max_frame_size(http2::MAX_FRAME)
                .max_concurrent_streams(http2::MAX_STREAMS)
                // By default, a caller that cancels 20 calls at once loses its connection.
                .http2_max_pending_accept_reset_streams(Some(4 * http2::MAX_STREAMS as usize))
                .http2_max_local_error_reset_streams(Some(MAX_LOCAL_ERROR_RESETS))
                .http2_keepalive_interval(Some(http2::KEEP_ALIVE))
                .accept_http1(true)
                .serve_with_incoming_shutdown(
                    services,
                    sockets.map(io::Result::Ok),
                    port.closing.clone().cancelled_owned(),
                ),
        ),
    );
    runtime.spawn(poller::run(spin));
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("grpc".to_owned())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok((handover, handle))
}
