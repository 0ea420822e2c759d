//! Connections, spread over threads that each have a runtime of their own.
//!
//! A request then stays on one thread from socket to worker and back. Waking a second thread
//! would cost more than everything else that the front does.

mod connection;
mod same_host;
pub mod spin;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use telegpu_proto::http2;
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::{TcpListenerStream, UnboundedReceiverStream, UnixListenerStream};
use tonic::service::Routes;

use crate::config::Config;
use crate::logging;
use crate::server::Front;
use crate::tls::Tls;
use connection::Connection;
pub use same_host::Door;

/// Kept from connections, so that workers can always be started.
const SPARE_FILES: u64 = 512;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

type Handover = mpsc::UnboundedSender<(std::net::TcpStream, OwnedSemaphorePermit)>;

pub fn serve(
    listener: TcpListener,
    same_host: Option<UnixListener>,
    routes: Routes,
    front: &Front,
    config: &Config,
) -> io::Result<()> {
    let (spin, leases) = (config.tuning.spin(), front.leases.clone());
    let threads = (0..config.tuning.threads()).map(|_| start_thread(routes.clone(), front.tls.clone(), spin));
    let (handovers, runtimes): (Vec<_>, Vec<_>) = threads.collect::<io::Result<_>>()?;
    let places = Arc::new(Semaphore::new(config.limits.max_connections.get().min(room_for_sockets())));
    if let Some(listener) = same_host {
        let sockets = UnixListenerStream::new(listener).map(|socket| socket?.into_std());
        tokio::spawn(accept(sockets, places.clone(), runtimes, move |runtime, socket, place| {
            let leases = leases.clone();
            runtime.spawn(async move { drop((same_host::serve(socket, &leases, spin).await, place)) });
        }));
    }
    let sockets = TcpListenerStream::new(listener).map(|socket| {
        let socket = socket?;
        socket.set_nodelay(true).and_then(|()| socket.into_std())
    });
    tokio::spawn(accept(sockets, places, handovers, |thread, socket, place| {
        drop(thread.send((socket, place)))
    }));
    Ok(())
}

/// The usual soft limit of 1,024 open files is raised as far as it goes.
fn room_for_sockets() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(u32::MAX.into());
    (files - SPARE_FILES.min(files / 2)) as usize
}

async fn accept<S, T>(
    mut sockets: impl Stream<Item = io::Result<S>> + Unpin,
    places: Arc<Semaphore>,
    threads: Vec<T>,
    hand_over: impl Fn(&T, S, OwnedSemaphorePermit),
) {
    for thread in threads.iter().cycle() {
        let Some(accepted) = sockets.next().await else { return };
        match accepted {
            Ok(socket) => match places.clone().try_acquire_owned() {
                Ok(place) => hand_over(thread, socket, place),
                Err(_) if logging::has_room() => {
                    tracing::warn!("closing a connection: there are too many (--max-connections, ulimit -n)")
                }
                Err(_) => {}
            },
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

fn start_thread(routes: Routes, tls: Option<Arc<Tls>>, spin: Duration) -> io::Result<(Handover, Handle)> {
    let (handover, sockets) = mpsc::unbounded_channel();
    let sockets = UnboundedReceiverStream::new(sockets)
        .map(move |(socket, place)| Connection::open(socket, place, tls.clone()))
        .buffer_unordered(usize::MAX)
        .filter_map(std::future::ready);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(
        tonic::transport::Server::builder()
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::MAX_FRAME)
            .max_concurrent_streams(http2::MAX_STREAMS)
            // By default, a caller that cancels 20 calls at once loses its connection.
            .http2_max_pending_accept_reset_streams(Some(4 * http2::MAX_STREAMS as usize))
            .http2_keepalive_interval(Some(http2::KEEP_ALIVE))
            .add_routes(routes)
            .serve_with_incoming(sockets.map(io::Result::Ok)),
    );
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("grpc".to_owned()).spawn(move || runtime.block_on(spin::run(spin)))?;
    Ok((handover, handle))
}
