//! Both sides of the way through shared memory, for a client on the server's own machine.

mod pipe;

use std::io;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub use pipe::Pipe;

pub const SOCKET_PREFIX: &str = "telegpu-";
const MAX_GREETING_BYTES: u32 = 4096;

/// Equal for two processes only if a socket's name means the same to both.
pub fn host_id() -> io::Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net")?.display()))
}

/// A name in the abstract namespace, as tokio takes it.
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
