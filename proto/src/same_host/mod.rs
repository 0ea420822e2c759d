//! Both sides of the way through shared memory, for a client on the server's own machine.
//!
//! This is internal. Only a client of the server's own version takes the offer, and any other uses gRPC.

mod pipe;

use std::io;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub use pipe::Pipe;

pub const SOCKET_PREFIX: &str = "telegpu-";
const MAX_GREETING_BYTES: u32 = 4096;

/// This version must be raised when the ring or the greetings change between two releases.
const RING_VERSION: u32 = 2;

/// The first bytes on a connection to the socket.
#[derive(Clone, PartialEq, Message)]
pub struct SameHostRequest {
    #[prost(string, tag = "1")]
    pub ticket: String,
    /// The size of a region for tensors. With 0, the region is a channel that takes over the command stream.
    #[prost(uint64, tag = "2")]
    pub region_bytes: u64,
}

/// The server's answer on the socket. Unless it is an error, one more byte follows with the region's file descriptor.
///
/// A region for tensors is not pinned yet. The client writes to each of its pages, so that the memory is its
/// own, and sends one byte. A second answer, without a descriptor, then says that the region is ready.
#[derive(Clone, PartialEq, Message)]
pub struct SameHostResponse {
    /// The number by which `CopyShared` names a region for tensors.
    #[prost(uint64, tag = "1")]
    pub region: u64,
    /// The name of the error's reason, which is empty on success.
    #[prost(string, tag = "2")]
    pub error_reason: String,
    #[prost(string, tag = "3")]
    pub error_message: String,
}

/// Returns an id that two processes share only if they have the same kernel, network namespace and version.
/// Only then does a socket's name mean the same to both.
pub fn host_id() -> io::Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let network = std::fs::read_link("/proc/self/ns/net")?;
    Ok(format!("{} {} {}/{RING_VERSION}", boot.trim(), network.display(), env!("CARGO_PKG_VERSION")))
}

/// Returns the path by which tokio names a socket in the abstract namespace.
pub fn socket_path(name: &str) -> String {
    format!("\0{name}")
}

pub async fn write_greeting(socket: &mut UnixStream, message: &impl Message) -> io::Result<()> {
    let length = (message.encoded_len() as u32).to_le_bytes();
    socket.write_all(&[&length, &message.encode_to_vec()[..]].concat()).await
}

pub async fn read_greeting<M: Message + Default>(socket: &mut UnixStream) -> io::Result<M> {
    let length = socket.read_u32_le().await?;
    if length > MAX_GREETING_BYTES {
        return Err(io::Error::other(format!("a greeting has {length} bytes")));
    }
    let mut bytes = vec![0; length as usize];
    socket.read_exact(&mut bytes).await?;
    M::decode(&bytes[..]).map_err(io::Error::other)
}
