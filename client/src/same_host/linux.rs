//! The way through shared memory, to a server on this machine.

use std::io;
use std::time::Duration;

use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::codec::decode_copying;
use telegpu_proto::same_host::{
    Pipe, SOCKET_PREFIX, SameHostRequest, SameHostResponse, host_id, read_greeting, socket_path,
    write_greeting,
};
use telegpu_proto::v1::{CommandError, ExecuteResponse, SameHostOffer};
use telegpu_shm::{Exclusive, Region, RingWatcher, Side, receive_regions};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::connection::PATIENCE;

pub use telegpu_shm::prefer_huge_pages;

/// The time allowed for pinning each GiB of a region, which is many times what it takes on an idle machine.
const PINNING_A_GIB: Duration = Duration::from_secs(30);

/// The Unix socket of a server on this machine, with the ticket for one lease.
#[derive(Clone, PartialEq)]
pub struct LocalSocket(SameHostOffer);

/// The shared memory that carries a lease's commands and replies.
pub struct Ring {
    pipe: Pipe,
    watcher: RingWatcher,
}

/// A region's number, with the socket that it came through.
#[derive(Clone)]
pub struct RegionName {
    pub number: u64,
    pub socket: LocalSocket,
}

/// Pinned memory that the device reaches by itself.
pub struct SharedRegion {
    pub name: RegionName,
    pub memory: Exclusive,
    /// The server keeps the region for as long as this socket is open.
    _socket: std::os::unix::net::UnixStream,
}

impl LocalSocket {
    /// Accepts a server's offer only if it is for this machine, since on any other the socket's name could be
    /// anybody's.
    pub fn accept(offer: SameHostOffer) -> Option<Self> {
        (host_id().is_ok_and(|own| own == offer.host_id) && offer.socket_name.starts_with(SOCKET_PREFIX))
            .then_some(Self(offer))
    }

    pub async fn open_ring(&self) -> Result<Ring> {
        let (socket, _, memory) = self.ask(0).await?;
        let pipe = Pipe::open(memory, socket, Side::Child, usize::MAX).map_err(lost)?;
        Ok(Ring { watcher: pipe.watcher(), pipe })
    }

    pub async fn region(&self, bytes: u64) -> Result<SharedRegion> {
        tokio::time::timeout(
            PATIENCE + PINNING_A_GIB.mul_f64(bytes as f64 / f64::from(1 << 30)),
            self.pinned_region(bytes),
        )
        .await
        .map_err(|late| lost(late.into()))?
    }

    async fn pinned_region(&self, bytes: u64) -> Result<SharedRegion> {
        let (mut socket, number, memory) = self.ask(bytes).await?;
        if memory.size() as u64 != bytes {
            return Err(Reason::Internal.error("the server's region has another size than was asked for"));
        }
        // SAFETY: this is the only mapping in this process. The server writes to the region only during a
        // download, which owns it meanwhile, and which hands it back only after the server has finished.
        #[allow(unsafe_code)]
        let mut memory = unsafe { Exclusive::trust(memory) };
        let populate = move || {
            memory.populate();
            memory
        };
        let memory = tokio::task::spawn_blocking(populate).await.map_err(|error| lost(error.into()))?;
        socket.write_u8(0).await.map_err(lost)?;
        answer(&mut socket).await?;
        let name = RegionName { number, socket: self.clone() };
        Ok(SharedRegion { name, memory, _socket: socket.into_std().map_err(lost)? })
    }

    async fn ask(&self, region_bytes: u64) -> Result<(UnixStream, u64, Region)> {
        let mut socket = UnixStream::connect(socket_path(&self.0.socket_name)).await.map_err(lost)?;
        write_greeting(&mut socket, &SameHostRequest { ticket: self.0.ticket.clone(), region_bytes })
            .await
            .map_err(lost)?;
        let region = answer(&mut socket).await?;
        let [memory] =
            socket.async_io(Interest::READABLE, || receive_regions(&socket)).await.map_err(lost)?;
        Ok((socket, region, memory))
    }
}

impl Ring {
    /// Runs `work` each time that the doorbell rings, until it ends or the server has gone.
    pub async fn drive(&self, work: impl Future<Output = ()>) {
        self.pipe.drive(work).await;
    }

    pub fn has_news(&self) -> bool {
        self.watcher.has_news()
    }

    pub fn start_polling(&self) {
        self.watcher.start_polling();
    }

    pub fn stop_polling(&self) {
        self.watcher.stop_polling();
    }

    /// Returns whether earlier messages are still waiting for room.
    pub fn is_full(&self) -> bool {
        self.pipe.channel().lock().has_unsent()
    }

    /// Sends at least one message. `write_message` appends one, and says whether there are more.
    pub fn send_batch(&self, mut write_message: impl FnMut(&mut Vec<u8>) -> bool) -> io::Result<()> {
        let mut channel = self.pipe.channel().lock();
        let mut has_more = true;
        let mut bytes = 0;
        while has_more && bytes < Pipe::BATCH_BYTES {
            bytes = channel.queue(|message| has_more = write_message(message))?;
        }
        channel.flush().map(drop)
    }

    /// Returns the next reply, if it has come. It also sends what was waiting for room.
    pub fn receive(&self) -> io::Result<Option<ExecuteResponse>> {
        self.pipe.channel().lock().receive()?.map(decode_copying).transpose().map_err(io::Error::other)
    }
}

async fn answer(socket: &mut UnixStream) -> Result<u64> {
    let SameHostResponse { region, error_reason: reason, error_message: message } =
        read_greeting(socket).await.map_err(lost)?;
    if reason.is_empty() {
        Ok(region)
    } else {
        Err(CommandError { reason, message, ..Default::default() }.into())
    }
}

fn lost(error: io::Error) -> Error {
    Reason::Unreachable
        .error(format!("cannot reach the server's shared memory: {error}. Check that telegpud is running"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_offer_of_another_version_is_left_alone() {
        let offer =
            |host_id| SameHostOffer { host_id, socket_name: SOCKET_PREFIX.into(), ticket: String::new() };
        let own = host_id().unwrap();
        let (machine, _version) = own.rsplit_once(' ').unwrap();
        // The first release's id named the machine alone.
        for other in [machine.to_owned(), format!("{machine} 99.0.0/2")] {
            assert!(LocalSocket::accept(offer(other)).is_none());
        }
        assert!(LocalSocket::accept(offer(own)).is_some());
    }
}
