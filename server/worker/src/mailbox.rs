//! Typed messages over the shared channel.

use std::io;
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use telegpu_shm::{Channel, Region, Side};

/// Enough to describe the largest graph. The front does not trust a worker to keep to that.
const MAX_BYTES_FROM_WORKER: usize = 128 << 20;

pub struct Mailbox<Out, In> {
    pub channel: Channel,
    encoded: Vec<u8>,
    _messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Mailbox<Out, In> {
    pub fn open(region: Region, bell: UnixStream, side: Side) -> io::Result<Self> {
        let limit = match side {
            Side::Parent => MAX_BYTES_FROM_WORKER,
            Side::Child => usize::MAX,
        };
        Ok(Self {
            channel: Channel::open(region, Arc::new(bell), side, limit)?,
            encoded: Vec::new(),
            _messages: PhantomData,
        })
    }

    pub fn send(&mut self, message: &Out) -> io::Result<()> {
        self.encoded =
            postcard::to_extend(message, std::mem::take(&mut self.encoded)).map_err(io::Error::other)?;
        let sent = self.channel.send(&self.encoded);
        self.encoded.clear();
        self.encoded.shrink_to(4096);
        sent
    }

    pub fn receive(&mut self) -> io::Result<Option<In>> {
        self.channel.receive()?.map(|bytes| postcard::from_bytes(bytes).map_err(io::Error::other)).transpose()
    }
}
