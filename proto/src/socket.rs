//! A TCP socket that a polling thread can read by itself.
//!
//! Hearing of bytes from the runtime costs a system call and a round of its scheduler before the read.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// A look takes at most this much. The runtime still hears of the rest.
pub const LOOK_BYTES: usize = 2048;

pub struct PolledSocket(Arc<Mutex<State>>);

/// Lets a thread look at a socket, without keeping that open.
#[derive(Clone, Default)]
pub struct SocketWatcher(Weak<Mutex<State>>);

struct State {
    stream: TcpStream,
    /// What a look has found, and the reader has yet to get.
    ahead: Option<io::Result<Vec<u8>>>,
    /// This is there while the reader waits for bytes.
    reader: Option<Waker>,
}

impl PolledSocket {
    pub fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Mutex::new(State { stream, ahead: None, reader: None })))
    }

    pub fn watcher(&self) -> SocketWatcher {
        SocketWatcher(Arc::downgrade(&self.0))
    }
}

impl SocketWatcher {
    /// Wakes the socket's reader if it waits for bytes that have come, and says whether it did.
    pub fn look(&self) -> bool {
        let reader = self.0.upgrade().and_then(|state| state.try_lock()?.read_ahead());
        reader.map(Waker::wake).is_some()
    }

    pub fn is_of_same_socket(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl State {
    /// Returns the reader if there is news for it.
    fn read_ahead(&mut self) -> Option<Waker> {
        self.reader.as_ref()?;
        let mut bytes = [0; LOOK_BYTES];
        match (&*SockRef::from(&self.stream)).read(&mut bytes) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => None,
            count => {
                self.ahead = Some(count.map(|count| bytes[..count].to_vec()));
                self.reader.take()
            }
        }
    }
}

impl AsyncRead for PolledSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        if let Some(bytes) = state.ahead.take().transpose()? {
            let (now, later) = bytes.split_at(bytes.len().min(buffer.remaining()));
            buffer.put_slice(now);
            state.ahead = (!later.is_empty()).then(|| Ok(later.to_vec()));
            return Poll::Ready(Ok(()));
        }
        let read = Pin::new(&mut state.stream).poll_read(context, buffer);
        state.reader = read.is_pending().then(|| context.waker().clone());
        read
    }
}

impl AsyncWrite for PolledSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures_util::FutureExt;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (PolledSocket, std::net::TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let far = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (PolledSocket::new(listener.accept().await.unwrap().0), far)
    }

    #[tokio::test]
    async fn bytes_keep_their_order_whoever_reads_them() {
        let (mut near, mut far) = pair().await;
        let watcher = near.watcher();
        assert!(near.read_u8().now_or_never().is_none());
        assert!(!watcher.look());
        let sent = Vec::from_iter((0..3 * LOOK_BYTES).map(|position| (position % 251) as u8));
        far.write_all(&sent).unwrap();
        drop(far);
        while !watcher.look() {}
        assert!(!watcher.look(), "the reader has not asked for more");

        let mut received = vec![near.read_u8().now_or_never().expect("the runtime need not know").unwrap()];
        near.read_to_end(&mut received).await.unwrap();
        assert_eq!(received, sent);
    }

    #[tokio::test]
    async fn a_look_passes_on_the_error_that_it_finds() {
        let (mut near, far) = pair().await;
        assert!(near.read_u8().now_or_never().is_none());
        SockRef::from(&far).set_linger(Some(std::time::Duration::ZERO)).unwrap();
        drop(far);
        while !near.watcher().look() {}
        assert_eq!(near.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}
