//! Messages both ways through shared rings. A socket wakes a side that is not polling.
//!
//! No wake-up is lost: a sender publishes and then reads the count of pollers, a poller leaves the
//! count and then looks once more, and all four steps are sequentially consistent.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::Region;
use crate::ring::Ring;

const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Parent,
    Child,
}

/// One end of a channel. Sending never blocks: what does not fit waits here for a later `receive`.
pub struct Channel {
    rings: Rings,
    bell: UnixStream,
    max_message_bytes: usize,
    unsent: Queue,
    unread: Queue,
}

struct Rings {
    region: Region,
    side: Side,
}

impl Rings {
    fn outgoing(&self) -> Ring<'_> {
        Ring { region: &self.region, start: self.side as usize * Ring::BYTES }
    }

    fn incoming(&self) -> Ring<'_> {
        Ring { region: &self.region, start: (1 - self.side as usize) * Ring::BYTES }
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
            self.bytes.shrink_to(2 * Ring::BYTES);
            self.taken = 0;
        }
    }
}

impl Channel {
    /// The region that both ends open.
    pub fn region() -> io::Result<Region> {
        Region::create("telegpu-channel", 2 * Ring::BYTES)
    }

    /// `max_message_bytes` bounds what the other side can make this one hold.
    pub fn open(region: Region, bell: UnixStream, side: Side, max_message_bytes: usize) -> io::Result<Self> {
        region.address(0, 2 * Ring::BYTES)?;
        let rings = Rings { region, side };
        Ok(Self { rings, bell, max_message_bytes, unsent: Queue::default(), unread: Queue::default() })
    }

    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let length = u32::try_from(message.len()).map_err(io::Error::other)?;
        self.unsent.bytes.extend(length.to_le_bytes());
        self.unsent.bytes.extend(message);
        self.flush()
    }

    /// The next whole message, if there is one. Never blocks.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        self.flush()?;
        if self.whole_message()?.is_none() {
            self.unread.compact();
            let incoming = self.rings.incoming();
            if incoming.read(&mut self.unread.bytes)? > 0 && incoming.wants_room().load(SeqCst) != 0 {
                self.wake_other_side();
            }
        }
        let Some(length) = self.whole_message()? else { return Ok(None) };
        self.unread.taken += LENGTH_BYTES + length;
        Ok(Some(&self.unread.bytes[self.unread.taken - length..self.unread.taken]))
    }

    /// Promises to call `receive` again soon, which spares the other side a system call.
    pub fn start_polling(&self) {
        self.rings.incoming().pollers().fetch_add(1, SeqCst);
    }

    /// Takes the promise back. Call `receive` afterwards, for what came in between.
    pub fn stop_polling(&self) {
        self.rings.incoming().pollers().fetch_sub(1, SeqCst);
    }

    /// For a side that is polling: sleeps until there may be a message, or for `timeout`.
    pub fn sleep(&mut self, timeout: Duration) -> io::Result<()> {
        self.stop_polling();
        let slept = self.sleep_on_bell(timeout);
        self.start_polling();
        slept
    }

    fn sleep_on_bell(&mut self, timeout: Duration) -> io::Result<()> {
        self.flush()?;
        if !self.rings.incoming().is_empty() || self.whole_message()?.is_some() {
            return Ok(());
        }
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.bell, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => Ok(()),
            Ok(_) => match recv(&self.bell, &mut [0; 256], RecvFlags::DONTWAIT) {
                Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::AGAIN) => Ok(()),
                Err(error) => Err(error.into()),
            },
            Err(error) => Err(error.into()),
        }
    }

    fn whole_message(&self) -> io::Result<Option<usize>> {
        let Some((length, rest)) = self.unread.waiting().split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > self.max_message_bytes {
            let problem = format!("the other process announced a message of {length} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok((rest.len() >= length).then_some(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unsent.waiting().is_empty() {
            return Ok(());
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
        Ok(())
    }

    fn wake_other_side(&self) {
        if self.rings.outgoing().pollers().load(SeqCst) == 0 {
            // A full socket already holds a wake-up, and a closed one is noticed by its reader.
            let _ = send(&self.bell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{receive_regions, send_regions};

    fn pair(max_message_bytes: usize) -> (Channel, Channel) {
        let (near, far) = UnixStream::pair().unwrap();
        let region = Channel::region().unwrap();
        send_regions(&near, [&region]).unwrap();
        let [same_region] = receive_regions(&far).unwrap();
        let open = |region, bell, side| Channel::open(region, bell, side, max_message_bytes).unwrap();
        (open(region, near, Side::Parent), open(same_region, far, Side::Child))
    }

    /// Sleeps for longer than any test runs, so a lost wake-up hangs it.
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
            child.start_polling();
            while let Ok(message) = next(&mut child) {
                child.send(&message).unwrap();
            }
        });
        parent.start_polling();
        let message = |seed: usize| (0..seed * 7919 % 200_003).map(|i| (i ^ seed) as u8).collect::<Vec<_>>();
        for burst in (0..300).step_by(10) {
            (burst..burst + 10).for_each(|seed| parent.send(&message(seed)).unwrap());
            (burst..burst + 10).for_each(|seed| assert_eq!(next(&mut parent).unwrap(), message(seed)));
        }
        drop(parent);
        echo.join().unwrap();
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
        child.rings.region.word(Ring::BYTES).store(1 << 40, SeqCst);
        assert_eq!(parent.receive().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
