//! What the `stream` module does with a lease's commands, over a gRPC call or through a shared ring.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use telegpu_proto::chunks::append_frame;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_request::Action;

use super::Commands;
use super::payload::ENVELOPE_BYTES;
use crate::same_host::Ring;

/// Messages that are ready together go into one HTTP/2 frame, up to this size.
const BATCH_BYTES: usize = 16 << 10;

/// These are for a gRPC call.
impl Commands {
    /// Starts over for a new call, with the lease's id and then every unanswered command. Returns the call's number.
    pub fn rewind(&self, lease_id: String) -> u64 {
        let mut state = self.state.lock();
        state.leave_ring();
        state.queue.rewind(Some(Action::AttachLeaseId(lease_id)));
        state.call += 1;
        state.call
    }

    /// Gives the next messages for a call. They are made only when the connection can take them.
    pub fn poll_frames(&self, call: u64, context: &Context) -> Poll<Option<Bytes>> {
        let mut state = self.state.lock();
        if state.call != call || state.ending.is_some() {
            return Poll::Ready(None);
        }
        if !state.queue.has_message() {
            state.sender = Some(context.waker().clone());
            return Poll::Pending;
        }
        let mut frames = Vec::with_capacity(2 * ENVELOPE_BYTES);
        while state.queue.has_message() && frames.len() < BATCH_BYTES {
            append_frame(&mut frames, |message| state.queue.write_message(message));
        }
        Poll::Ready(Some(frames.into()))
    }

    pub fn answer(&self, response: ExecuteResponse) {
        let mut state = self.state.lock();
        state.answer(response, &self.waits);
        if state.queue.has_message() {
            state.wake_sender();
        }
    }
}

/// These are for a shared ring.
impl Commands {
    /// Starts over with every unanswered command. The ring is used until it breaks, or until a [`rewind`](Self::rewind).
    pub fn use_ring(&self, ring: Arc<Ring>) {
        let mut state = self.state.lock();
        state.queue.rewind(None);
        state.call += 1;
        state.ring = Some(ring).filter(|_| state.ending.is_none());
    }

    pub fn ring(&self) -> Option<Arc<Ring>> {
        self.state.lock().ring.clone()
    }

    /// Sends what is ready and takes the replies that have come. Says whether the ring is still in use.
    pub fn exchange(&self) -> bool {
        self.state.lock().exchange(&self.waits)
    }

    /// The same for the task that the doorbell wakes. It is ready once the ring is no longer in use.
    pub fn poll_ring(&self, context: &Context) -> Poll<()> {
        let mut state = self.state.lock();
        state.sender = Some(context.waker().clone());
        if state.exchange(&self.waits) { Poll::Pending } else { Poll::Ready(()) }
    }
}
