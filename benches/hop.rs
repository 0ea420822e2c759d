//! The round trip of a 64-byte message to another process, by each way that it could travel.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use telegpu_shm::{Channel, Side, receive_regions, send_regions};

const ROUND_TRIPS: usize = 20_000;
const WAYS: [&str; 4] =
    ["socket pair, sleeping", "socket pair, spinning", "shared ring, sleeping", "shared ring, spinning"];
type Message = [u8; 64];

enum End {
    Socket(UnixStream),
    Ring { channel: Channel, spins: bool },
}

impl End {
    fn open(way: &str, socket: UnixStream, side: Side) -> Result<Self> {
        let spins = way.ends_with("spinning");
        if way.starts_with("socket") {
            socket.set_nonblocking(spins)?;
            return Ok(End::Socket(socket));
        }
        let [region] = match side {
            Side::Parent => {
                let region = Channel::region(64 << 10)?;
                send_regions(&socket, [&region])?;
                [region]
            }
            Side::Child => receive_regions(&socket)?,
        };
        let channel = Channel::open(region, std::sync::Arc::new(socket), side, size_of::<Message>())?;
        channel.watcher().start_polling();
        Ok(End::Ring { channel, spins })
    }

    fn send(&mut self) -> Result<()> {
        match self {
            End::Socket(socket) => Ok(socket.write_all(&[7; size_of::<Message>()])?),
            End::Ring { channel, .. } => Ok(channel.send(&[7; size_of::<Message>()])?),
        }
    }

    fn receive(&mut self) -> Result<()> {
        loop {
            match self {
                End::Socket(socket) => match socket.read_exact(&mut [0; size_of::<Message>()]) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    outcome => return Ok(outcome?),
                },
                End::Ring { channel, spins } => {
                    if channel.receive()?.is_some() {
                        return Ok(());
                    } else if !*spins {
                        channel.sleep(Duration::from_secs(1))?;
                    }
                }
            }
        }
    }
}

fn echo(way: &str) -> Result<()> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut end = End::open(way, socket, Side::Child)?;
    (0..ROUND_TRIPS).try_for_each(|_| end.receive().and_then(|()| end.send()))
}

fn measure(way: &str) -> Result<Vec<Duration>> {
    let (near, far) = UnixStream::pair()?;
    let mut child =
        Command::new(std::env::current_exe()?).env("HOP_ECHO", way).stdin(OwnedFd::from(far)).spawn()?;
    let mut end = End::open(way, near, Side::Parent)?;
    let mut times = Vec::with_capacity(ROUND_TRIPS);
    for _ in 0..ROUND_TRIPS {
        let start = Instant::now();
        end.send()?;
        end.receive()?;
        times.push(start.elapsed());
    }
    child.wait()?;
    times.sort();
    Ok(times)
}

fn main() -> Result<()> {
    if let Ok(way) = std::env::var("HOP_ECHO") {
        return echo(&way);
    }
    println!("# hop");
    for way in WAYS {
        let times = measure(way)?;
        println!(
            "     {way}: median {:.1?}, p99 {:.1?}",
            times[ROUND_TRIPS / 2],
            times[ROUND_TRIPS * 99 / 100]
        );
    }
    Ok(())
}
