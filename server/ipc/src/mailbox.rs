//! Sends and receives typed messages over a shared-memory channel.

use std::io;
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use telegpu_graph::{Reason, Result, Size};
use telegpu_shm::{Channel, Region, Side};

use crate::messages::{FromWorker, Outcome, ToWorker};

/// The front kills a worker that sends a larger message, so a worker answers with an error instead.
const MAX_BYTES_FROM_WORKER: usize = 128 << 20;
/// The channel limits the size of its messages, and an inspection may be larger. So a message travels in parts
/// of this size, and ends with a shorter part, which may be empty.
const PART_BYTES: usize = 1 << 20;
/// What the buffer for encoding keeps allocated after a large message.
const KEPT_BYTES: usize = 4096;

pub struct Mailbox<Out, In> {
    pub channel: Channel,
    encoded: Vec<u8>,
    /// The parts of a message whose last part has yet to come.
    parts: Vec<u8>,
    max_incoming_bytes: usize,
    _messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Mailbox<Out, In> {
    pub fn open(region: Region, doorbell: UnixStream, side: Side) -> io::Result<Self> {
        Ok(Self {
            channel: Channel::open(region, Arc::new(doorbell), side, PART_BYTES)?,
            encoded: Vec::new(),
            parts: Vec::new(),
            max_incoming_bytes: match side {
                Side::Parent => MAX_BYTES_FROM_WORKER,
                Side::Child => usize::MAX,
            },
            _messages: PhantomData,
        })
    }

    pub fn send(&mut self, message: &Out) -> io::Result<()> {
        self.queue(message)?;
        self.channel.flush().map(drop)
    }

    /// Queues a message, which goes out with the next `send`, or when this side next looks for messages.
    pub fn queue(&mut self, message: &Out) -> io::Result<()> {
        self.encode(message)?;
        self.queue_encoded()
    }

    fn encode(&mut self, message: &Out) -> io::Result<()> {
        self.encoded.clear();
        self.encoded =
            postcard::to_extend(message, std::mem::take(&mut self.encoded)).map_err(io::Error::other)?;
        Ok(())
    }

    fn queue_encoded(&mut self) -> io::Result<()> {
        let (full_parts, last_part) = self.encoded.as_chunks::<PART_BYTES>();
        for part in full_parts {
            self.channel.send(part)?;
        }
        self.channel.queue(|bytes| bytes.extend_from_slice(last_part))?;
        self.encoded.clear();
        self.encoded.shrink_to(KEPT_BYTES);
        Ok(())
    }

    pub fn receive(&mut self) -> io::Result<Option<In>> {
        while let Some(part) = self.channel.receive()? {
            let is_last = part.len() < PART_BYTES;
            if is_last && self.parts.is_empty() {
                return decode(part);
            }
            if self.parts.len() + part.len() > self.max_incoming_bytes {
                let problem = format!("a message has over {}", Size(self.max_incoming_bytes as u64));
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
            self.parts.extend_from_slice(part);
            if is_last {
                return decode(&std::mem::take(&mut self.parts));
            }
        }
        Ok(None)
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<Option<T>> {
    postcard::from_bytes(bytes).map(Some).map_err(io::Error::other)
}

impl Mailbox<FromWorker, ToWorker> {
    /// Queues the answer to a request. An answer that the front would not take fails that request alone.
    pub fn answer(&mut self, request: u64, outcome: Result<Outcome>) -> io::Result<()> {
        let bill = outcome.as_ref().map(|outcome| outcome.bill).unwrap_or_default();
        self.encode(&FromWorker::Done(request, outcome))?;
        if self.encoded.len() > MAX_BYTES_FROM_WORKER {
            let error = Reason::LimitExceeded.error(format!(
                "the answer has {}, and the limit is {}; use a smaller graph, or shorter names",
                Size(self.encoded.len() as u64),
                Size(MAX_BYTES_FROM_WORKER as u64)
            ));
            self.encode(&FromWorker::Refused(request, error, bill))?;
        }
        self.queue_encoded()
    }
}

#[cfg(test)]
mod tests {
    use telegpu_graph::inspection::{RunningGraph, RunningNode};
    use telegpu_shm::{receive_regions, send_regions};

    use super::*;
    use crate::messages::Detail;

    fn pair<Down, Up>() -> (Mailbox<Down, Up>, Mailbox<Up, Down>)
    where
        Down: Serialize + DeserializeOwned,
        Up: Serialize + DeserializeOwned,
    {
        let (near, far) = UnixStream::pair().unwrap();
        let region = Channel::region(64 << 10).unwrap();
        send_regions(&near, [&region]).unwrap();
        let [same_region] = receive_regions(&far).unwrap();
        let front = Mailbox::open(region, near, Side::Parent).unwrap();
        let worker = Mailbox::open(same_region, far, Side::Child).unwrap();
        (front, worker)
    }

    #[test]
    fn messages_around_the_size_of_a_part_arrive_whole_and_in_order() {
        let (mut front, mut worker) = pair::<String, ()>();
        let lengths = [PART_BYTES, 2 * PART_BYTES].into_iter().flat_map(|bytes| bytes - 5..bytes).chain([0]);
        let messages = Vec::from_iter(lengths.map(|length| "x".repeat(length)));
        messages.iter().for_each(|message| front.send(message).unwrap());
        let mut received = Vec::new();
        while received.len() < messages.len() {
            front.channel.flush().unwrap();
            received.extend(worker.receive().unwrap());
        }
        assert!(received == messages);
    }

    #[test]
    fn an_answer_that_is_too_large_fails_its_request_alone() {
        let (mut front, mut worker) = pair::<ToWorker, FromWorker>();
        let node = RunningNode { kernel: "k".repeat(MAX_BYTES_FROM_WORKER), ..RunningNode::default() };
        let detail = Detail::Running(RunningGraph { nodes: vec![node], ..RunningGraph::default() });
        worker.answer(7, Ok(Outcome { detail, ..Outcome::default() })).unwrap();
        worker.answer(8, Ok(Outcome::default())).unwrap();
        worker.channel.flush().unwrap();
        let Some(FromWorker::Refused(7, error, _)) = front.receive().unwrap() else {
            panic!("it was not refused")
        };
        assert_eq!(error.reason(), Reason::LimitExceeded);
        assert!(matches!(front.receive().unwrap(), Some(FromWorker::Done(8, Ok(_)))));
    }
}
