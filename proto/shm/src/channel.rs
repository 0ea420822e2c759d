//! Sends messages both ways through shared rings. A socket wakes a side that is not polling.
//!
//! No wake-up is lost: a sender publishes and then reads the count of pollers, a poller leaves the count and
//! then looks once more, and all four steps are sequentially consistent.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, send};

use crate::Region;
use crate::descriptors::{self, send_regions};
use crate::ring::Ring;

const LENGTH_BYTES: usize = size_of::<u32>();
/// What a queue keeps allocated after a large message.
const KEPT_BYTES: usize = 512 << 10;

/// One end of a Unix stream socket, on which a byte wakes the other side.
type Doorbell = Arc<dyn AsFd + Send + Sync>;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Parent,
    Child,
}

/// One end of a channel. Sending never blocks: what does not fit waits here for a later `receive`.
pub struct Channel {
    rings: Arc<Rings>,
    doorbell: Doorbell,
    /// Regions that came with the doorbell, and have not been asked for yet.
    arrived: Vec<Region>,
    max_message_bytes: usize,
    unsent: Queue,
    unread: Queue,
}

/// Tells whether a channel has anything to do, with no need for the channel itself, and so for its lock.
pub struct RingWatcher(Arc<Rings>);

impl RingWatcher {
    /// Returns whether bytes have arrived, or this side has bytes that wait for room. It does not see
    /// messages that a `receive` has taken from the ring and left for the next.
    pub fn has_news(&self) -> bool {
        !self.0.incoming().is_empty() || self.0.outgoing().wants_room().load(SeqCst) != 0
    }

    /// Promises to look at the channel again soon, which spares the other side a system call.
    pub fn start_polling(&self) {
        self.0.incoming().pollers().fetch_add(1, SeqCst);
    }

    /// Withdraws the promise of `start_polling`. The caller must then check once more, for messages that rang
    /// no doorbell.
    pub fn stop_polling(&self) {
        self.0.incoming().pollers().fetch_sub(1, SeqCst);
    }
}

struct Rings {
    region: Region,
    side: Side,
    written: AtomicU64,
    read: AtomicU64,
}

impl Rings {
    fn outgoing(&self) -> Ring<'_> {
        Ring {
            region: &self.region,
            start: self.side as usize * self.region.size() / 2,
            position: &self.written,
        }
    }

    fn incoming(&self) -> Ring<'_> {
        Ring {
            region: &self.region,
            start: (1 - self.side as usize) * self.region.size() / 2,
            position: &self.read,
        }
    }
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    taken: usize,
}

impl Queue {
    fn waiting(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    fn compact(&mut self) {
        if self.taken > self.bytes.len() / 2 {
            self.bytes.drain(..self.taken);
            self.bytes.shrink_to(KEPT_BYTES);
            self.taken = 0;
        }
    }
}

impl Channel {
    /// Makes the region that both ends open, with room for `capacity` bytes each way.
    pub fn region(capacity: usize) -> io::Result<Region> {
        Region::create("telegpu-channel", 2 * Ring::bytes_for(capacity))
    }

    /// Opens one end of a channel. `max_message_bytes` bounds what the other side can make this one hold.
    pub fn open(
        mut region: Region,
        doorbell: Doorbell,
        side: Side,
        max_message_bytes: usize,
    ) -> io::Result<Self> {
        if region.size() <= 2 * Ring::bytes_for(0) || !region.size().is_multiple_of(2 * size_of::<u64>()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the region does not have a channel's size",
            ));
        }
        region.close_file();
        Ok(Self {
            rings: Arc::new(Rings { region, side, written: 0.into(), read: 0.into() }),
            doorbell,
            arrived: Vec::new(),
            max_message_bytes,
            unsent: Queue::default(),
            unread: Queue::default(),
        })
    }

    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.queue(|bytes| bytes.extend_from_slice(message))?;
        self.flush().map(drop)
    }

    /// Adds a message to those that the next [`flush`](Self::flush) sends. Says how many bytes are waiting.
    pub fn queue(&mut self, append: impl FnOnce(&mut Vec<u8>)) -> io::Result<usize> {
        let bytes = &mut self.unsent.bytes;
        let start = bytes.len();
        bytes.extend_from_slice(&[0; LENGTH_BYTES]);
        append(bytes);
        let length = u32::try_from(bytes.len() - start - LENGTH_BYTES).map_err(io::Error::other)?;
        bytes[start..][..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        Ok(self.unsent.waiting().len())
    }

    /// Returns the next whole message, if there is one. Never blocks.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        self.flush()?;
        if self.whole_message()?.is_none() {
            self.read_ring()?;
        }
        let Some(length) = self.whole_message()? else { return Ok(None) };
        self.unread.taken += LENGTH_BYTES + length;
        Ok(Some(&self.unread.bytes[self.unread.taken - length..self.unread.taken]))
    }

    /// Returns the length of the next message, once its header has arrived. At most one ring's worth of it is
    /// buffered for that.
    pub fn next_length(&mut self) -> io::Result<Option<usize>> {
        if self.announced()?.is_none() {
            self.read_ring()?;
        }
        self.announced()
    }

    /// Returns whether bytes have come that no `receive` has given out yet.
    pub fn has_unread(&self) -> bool {
        !self.unread.waiting().is_empty() || !self.rings.incoming().is_empty()
    }

    /// Returns whether bytes are waiting for room in the ring.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.waiting().is_empty()
    }

    /// Passes a region to the other side. The caller must then send a message that names its
    /// [identity](Region::identity).
    pub fn send_region(&self, region: &Region) -> io::Result<()> {
        send_regions(&self.doorbell, [region])
    }

    pub fn take_region(&mut self, identity: u64) -> io::Result<Region> {
        loop {
            if let Some(position) = self.arrived.iter().position(|region| region.identity() == identity) {
                return Ok(self.arrived.swap_remove(position));
            }
            self.hear_doorbell()?;
        }
    }

    pub fn watcher(&self) -> RingWatcher {
        RingWatcher(self.rings.clone())
    }

    /// Sleeps until there may be a message, or for `timeout`. The caller must be registered as polling.
    pub fn sleep(&mut self, timeout: Duration) -> io::Result<()> {
        let watcher = self.watcher();
        watcher.stop_polling();
        let slept = self.sleep_on_doorbell(timeout);
        watcher.start_polling();
        slept
    }

    fn sleep_on_doorbell(&mut self, timeout: Duration) -> io::Result<()> {
        self.flush()?;
        if !self.rings.incoming().is_empty() || self.whole_message()?.is_some() {
            return Ok(());
        }
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.doorbell, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => Ok(()),
            Ok(_) => match self.hear_doorbell() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
                heard => heard,
            },
            Err(error) => Err(error.into()),
        }
    }

    fn hear_doorbell(&mut self) -> io::Result<()> {
        let regions = descriptors::receive(&self.doorbell, &mut [0; 256], RecvFlags::DONTWAIT)?;
        // A region that cannot be mapped is dropped here, which fails the request that names it.
        self.arrived.extend(regions.into_iter().flatten());
        Ok(())
    }

    fn read_ring(&mut self) -> io::Result<()> {
        self.unread.compact();
        let incoming = self.rings.incoming();
        let has_made_room = incoming.read(&mut self.unread.bytes)?;
        if has_made_room && incoming.wants_room().load(SeqCst) != 0 {
            self.wake_other_side();
        }
        Ok(())
    }

    fn whole_message(&self) -> io::Result<Option<usize>> {
        Ok(self.announced()?.filter(|length| self.unread.waiting().len() - LENGTH_BYTES >= *length))
    }

    fn announced(&self) -> io::Result<Option<usize>> {
        let Some(length) = self.unread.waiting().first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > self.max_message_bytes {
            let problem = format!("the other process announced a message of {length} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok(Some(length))
    }

    /// Writes as many queued bytes as fit in the ring, and returns whether all of them did.
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.unsent.waiting().is_empty() {
            return Ok(true);
        }
        let outgoing = self.rings.outgoing();
        let mut written = outgoing.write(self.unsent.waiting())?;
        if written < self.unsent.waiting().len() {
            // The reader may have made room just before the flag went up, so try once more.
            outgoing.wants_room().store(1, SeqCst);
            written += outgoing.write(&self.unsent.waiting()[written..])?;
        }
        self.unsent.taken += written;
        if self.unsent.waiting().is_empty() && outgoing.wants_room().load(SeqCst) != 0 {
            outgoing.wants_room().store(0, SeqCst);
        }
        self.unsent.compact();
        if written > 0 {
            self.wake_other_side();
        }
        Ok(self.unsent.waiting().is_empty())
    }

    fn wake_other_side(&self) {
        if self.rings.outgoing().pollers().load(SeqCst) == 0 {
            // A full socket already holds a wake-up, and a closed one is noticed by its reader.
            let _ = send(&self.doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::receive_regions;

    const CAPACITY: usize = 64 << 10;

    fn pair(max_message_bytes: usize) -> (Channel, Channel) {
        let (near, far) = UnixStream::pair().unwrap();
        let region = Channel::region(CAPACITY).unwrap();
        send_regions(&near, [&region]).unwrap();
        let [same_region] = receive_regions(&far).unwrap();
        let open = |region, doorbell, side| {
            Channel::open(region, Arc::new(doorbell), side, max_message_bytes).unwrap()
        };
        (open(region, near, Side::Parent), open(same_region, far, Side::Child))
    }

    /// Waits for the next message. It sleeps for longer than any test runs, so a lost wake-up hangs the test.
    fn next(channel: &mut Channel) -> io::Result<Vec<u8>> {
        loop {
            if let Some(message) = channel.receive()? {
                return Ok(message.to_vec());
            }
            channel.sleep(Duration::from_secs(3600))?;
        }
    }

    #[test]
    fn messages_of_any_size_come_back_whole_and_in_order() {
        let (mut parent, mut child) = pair(1 << 20);
        let echo = std::thread::spawn(move || {
            child.watcher().start_polling();
            while let Ok(message) = next(&mut child) {
                child.send(&message).unwrap();
            }
        });
        parent.watcher().start_polling();
        let message = |seed: usize| (0..seed * 7919 % 200_003).map(|i| (i ^ seed) as u8).collect::<Vec<_>>();
        for burst in (0..300).step_by(10) {
            (burst..burst + 10).for_each(|seed| parent.send(&message(seed)).unwrap());
            (burst..burst + 10).for_each(|seed| assert_eq!(next(&mut parent).unwrap(), message(seed)));
        }
        drop(parent);
        echo.join().unwrap();
    }

    #[test]
    fn regions_arrive_among_wake_ups_and_are_told_apart() {
        let (mut parent, mut child) = pair(16);
        let regions = [4096, 8192].map(|size| Region::create("test", size).unwrap());
        for region in &regions {
            parent.send(b"ring").unwrap();
            parent.send_region(region).unwrap();
        }
        let sizes = [1, 0].map(|index| child.take_region(regions[index].identity()).unwrap().size());
        assert_eq!(sizes, [8192, 4096]);
        assert!(child.take_region(regions[0].identity()).is_err());
    }

    #[test]
    fn an_oversized_message_is_an_error() {
        let (mut parent, mut child) = pair(16);
        child.send(&[0; 17]).unwrap();
        assert_eq!(parent.receive().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_corrupted_position_is_an_error() {
        let (mut parent, child) = pair(16);
        child.rings.region.word(Ring::bytes_for(CAPACITY)).store(1 << 40, SeqCst);
        assert_eq!(parent.receive().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
