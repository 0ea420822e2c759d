//! A socket, with or without TLS, that counts against the limit on connections.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tonic::transport::server::Connected;

use crate::logging;
use crate::tls::Tls;

pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

trait Socket: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Socket for T {}

pub struct Connection {
    socket: Pin<Box<dyn Socket>>,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    pub async fn open(
        socket: std::net::TcpStream,
        place: OwnedSemaphorePermit,
        tls: Option<Arc<Tls>>,
    ) -> Option<Self> {
        let (peer, socket) = (socket.peer_addr().ok()?, TcpStream::from_std(socket).ok()?);
        let Some(tls) = tls else { return Some(Self { socket: Box::pin(socket), _place: place }) };
        match tokio::time::timeout(HANDSHAKE_LIMIT, tls.acceptor().accept(socket)).await.ok()? {
            Ok(socket) => Some(Self { socket: Box::pin(socket), _place: place }),
            Err(error) => {
                if error.kind() != io::ErrorKind::UnexpectedEof && logging::has_room() {
                    tracing::info!(%peer, "a TLS handshake failed: {error}");
                }
                None
            }
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.socket.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.socket.as_mut().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.socket.as_mut().poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.as_mut().poll_shutdown(context)
    }
}
