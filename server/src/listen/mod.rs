//! Connections, spread over threads that each have a runtime of their own.
//!
//! A request then stays on one thread from socket to worker and back. Waking a second thread
//! would cost more than everything else that the front does.

pub mod spin;

use std::io;
use std::time::Duration;

use telegpu_proto::http2;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::Routes;

use crate::config::cores;

const MAX_THREADS: usize = 8;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

type Handover = mpsc::UnboundedSender<std::net::TcpStream>;

pub fn serve(listener: TcpListener, routes: Routes, spin: Duration) -> io::Result<()> {
    let threads = (0..cores().min(MAX_THREADS)).map(|_| start_thread(routes.clone(), spin));
    tokio::spawn(accept(listener, threads.collect::<io::Result<_>>()?));
    Ok(())
}

async fn accept(listener: TcpListener, threads: Vec<Handover>) {
    for thread in threads.iter().cycle() {
        let accepted = listener.accept().await.and_then(|(socket, _)| {
            socket.set_nodelay(true)?;
            socket.into_std()
        });
        match accepted {
            Ok(socket) => drop(thread.send(socket)),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

fn start_thread(routes: Routes, spin: Duration) -> io::Result<Handover> {
    let (handover, sockets) = mpsc::unbounded_channel();
    let sockets = UnboundedReceiverStream::new(sockets).filter_map(|socket| TcpStream::from_std(socket).ok());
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
    std::thread::Builder::new().name("grpc".to_owned()).spawn(move || runtime.block_on(spin::run(spin)))?;
    Ok(handover)
}
