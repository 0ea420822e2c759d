//! A socket, with or without TLS, that counts against the limits on connections.

use std::io;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use telegpu_proto::socket::{PolledSocket, SocketWatcher};
use telegpu_runtime::{logging, poller};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Sleep;
use tonic::transport::server::Connected;

use super::table::{Permit, Slot};
use crate::tls::Tls;

/// How long a connection that has sent its last byte waits for the peer to close its side.
const LINGER: Duration = Duration::from_secs(5);

trait Socket: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Socket for T {}

/// A socket whose reads and writes fail once the connection table has closed its slot.
pub struct Connection {
    socket: Pin<Box<dyn Socket>>,
    watcher: SocketWatcher,
    permit: Permit,
    /// This is set once the sending side is shut down, and ends the wait for the peer.
    linger: Option<Pin<Box<Sleep>>>,
}

impl Connection {
    pub fn plain(socket: TcpStream, permit: Permit) -> Self {
        let socket = PolledSocket::new(socket);
        Self { watcher: socket.watcher(), socket: Box::pin(socket), permit, linger: None }
    }

    /// Takes over a socket that another thread has accepted.
    pub async fn open(socket: std::net::TcpStream, permit: Permit, tls: Option<Arc<Tls>>) -> Option<Self> {
        let peer = socket.peer_addr().ok()?;
        let socket = TcpStream::from_std(socket).ok()?;
        let Some(tls) = tls else { return Some(Self::plain(socket, permit)) };
        let socket = PolledSocket::new(socket);
        let watcher = socket.watcher();
        let handshake = async { tls.acceptor().await.accept(socket).await };
        let secured = tokio::select! {
            () = std::future::poll_fn(|context| permit.slot.poll_closed(context)) => return None,
            secured = handshake => secured.inspect_err(|error| log_failed_handshake(peer, error)).ok()?,
        };
        Some(Self { socket: Box::pin(secured), watcher, permit, linger: None })
    }

    fn unless_closed<T>(
        &mut self,
        context: &mut Context,
        poll: impl FnOnce(Pin<&mut (dyn Socket + 'static)>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match self.permit.slot.poll_closed(context) {
            Poll::Ready(()) => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
            Poll::Pending => poll(self.socket.as_mut(), context),
        }
    }
}

fn log_failed_handshake(peer: SocketAddr, error: &io::Error) {
    if error.kind() != io::ErrorKind::UnexpectedEof && logging::has_room() {
        tracing::info!(%peer, "a TLS handshake failed: {error}");
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Slot>;

    fn connect_info(&self) -> Arc<Slot> {
        self.permit.slot.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.unless_closed(context, |socket, context| socket.poll_read(context, buffer)))?;
        poller::note_read(&self.watcher, buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.unless_closed(context, |socket, context| socket.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.unless_closed(context, |socket, context| socket.poll_write_vectored(context, parts))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.unless_closed(context, |socket, context| socket.poll_flush(context))
    }

    /// Also reads until the peer closes. A closed socket answers any byte with a reset, even a mere update of
    /// HTTP/2's window, and that destroys the end of a reply which is still on its way.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.linger.is_none() {
            ready!(self.unless_closed(context, |socket, context| socket.poll_shutdown(context)))?;
        }
        let linger = self.linger.get_or_insert_with(|| Box::pin(tokio::time::sleep(LINGER)));
        if linger.as_mut().poll(context).is_ready() {
            return Poll::Ready(Ok(()));
        }
        let mut discarded = [0; 16 << 10];
        loop {
            let mut buffer = ReadBuf::new(&mut discarded);
            let read = self.unless_closed(context, |socket, context| socket.poll_read(context, &mut buffer));
            if ready!(read).is_err() || buffer.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
