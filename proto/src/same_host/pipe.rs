//! A command stream's messages over a shared channel.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use prost::{Message, Name};
use telegpu_shm::{Channel, Region, RingWatcher, Side};
use tokio::net::UnixStream;
use tokio::task::coop;

use crate::codec::decode_copying;

/// One end of a command stream over shared memory. Its async methods are woken by [`drive`](Self::drive), so
/// they can only be awaited within that.
///
/// The doorbell wakes the task that drives it. A side that polls instead must wake that task itself.
pub struct Pipe {
    channel: Mutex<Channel>,
    doorbell: Arc<UnixStream>,
}

impl Pipe {
    /// The capacity of the ring in each direction.
    pub const RING_BYTES: usize = 256 << 10;
    /// Messages that are ready together are sent together, up to this size.
    pub const BATCH_BYTES: usize = 4096;

    pub fn open(
        region: Region,
        socket: UnixStream,
        side: Side,
        max_message_bytes: usize,
    ) -> io::Result<Self> {
        let doorbell = Arc::new(socket);
        let channel = Channel::open(region, doorbell.clone(), side, max_message_bytes)?;
        Ok(Self { channel: Mutex::new(channel), doorbell })
    }

    pub fn watcher(&self) -> RingWatcher {
        self.channel.lock().watcher()
    }

    /// Returns the channel itself, for a side that sends and receives without waiting.
    pub fn channel(&self) -> &Mutex<Channel> {
        &self.channel
    }

    /// Runs `work` until it ends, or until the other side has gone.
    pub async fn drive<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| {
            // The doorbell is heard first, so that `work` sees all that was sent before it rang.
            let is_open = self.hear_doorbell(context);
            if let Poll::Ready(outcome) = work.as_mut().poll(context) {
                return Poll::Ready(Some(outcome));
            }
            // Work that has used up tokio's cooperative budget may have messages left to read, so it is polled again.
            if !is_open && coop::has_budget_remaining() { Poll::Ready(None) } else { Poll::Pending }
        })
        .await
    }

    fn hear_doorbell(&self, context: &mut Context) -> bool {
        match self.doorbell.poll_read_ready(context) {
            Poll::Pending => true,
            Poll::Ready(Err(_)) => false,
            Poll::Ready(Ok(())) => {
                // There is one read at a time, so that a side which rings without end cannot hold this thread.
                context.waker().wake_by_ref();
                self.doorbell
                    .try_read(&mut [0; 256])
                    .map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
            }
        }
    }

    /// Returns the length of the next message, before any memory is spent on it.
    ///
    /// The ring can hold thousands of messages, so this lets the thread's other tasks run now and then.
    pub async fn next_length(&self) -> io::Result<usize> {
        let length = self.until(Channel::next_length).await;
        coop::consume_budget().await;
        length
    }

    pub async fn receive<M: Message + Name + Default>(&self) -> io::Result<M> {
        self.receive_with(decode_copying).await
    }

    /// Waits for the next message, and passes its bytes to `read` without copying them again.
    pub async fn receive_with<T>(&self, read: impl Fn(&[u8]) -> telegpu_graph::Result<T>) -> io::Result<T> {
        self.until(|channel| channel.receive()?.map(&read).transpose().map_err(io::Error::other)).await
    }

    /// Sends all the messages. It takes each only once those before it have gone, so a side that stops
    /// reading holds the stream back.
    pub async fn send_all(&self, messages: impl Stream<Item = impl Message>) -> io::Result<()> {
        let mut messages = pin!(messages.fuse());
        while let Some(mut message) = messages.next().await {
            while self.channel.lock().queue(|bytes| message.encode_raw(bytes))? < Self::BATCH_BYTES
                && let Some(Some(next)) = messages.next().now_or_never()
            {
                message = next;
            }
            drop(message);
            if !self.channel.lock().flush()? {
                self.until(|channel| Ok(channel.flush()?.then_some(()))).await?;
            }
        }
        Ok(())
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut Channel) -> io::Result<Option<T>>) -> io::Result<T> {
        poll_fn(|context| {
            let mut channel = self.channel.lock();
            let had_unsent = channel.has_unsent();
            let outcome = look(&mut channel).transpose();
            // Receiving also sends, so it may have finished what another part of the work waits for.
            if had_unsent && !channel.has_unsent() {
                context.waker().wake_by_ref();
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
