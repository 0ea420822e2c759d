//! Binds a port, and accepts as many connections as there are files for.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use telegpu_runtime::logging;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::table::{ConnectionTable, Permit};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Room for a whole class that connects at once.
const LISTEN_BACKLOG: u32 = 4096;

pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(address))?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address} (choose another address with {flag})"))
}

/// How many open files each port's connections may take. The rest are reserved, so that workers can always be started.
pub struct FileBudget {
    /// The files for gRPC connections, including those on the same-host socket.
    pub grpc: usize,
    pub http: usize,
}

impl FileBudget {
    /// Raises the process's soft limit on open files, usually 1,024, as far as it goes, and divides it among the ports.
    pub fn of_process() -> Self {
        const SPARE_FILES: usize = 512;
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(u32::MAX.into()) as usize;
        let spare = SPARE_FILES.min(files / 2);
        Self { grpc: files - spare, http: spare / 4 }
    }
}

/// Accepts the next socket for which the connection table has room, and closes those for which it has none.
pub async fn accept<S, F>(table: &Arc<ConnectionTable>, next: impl Fn() -> F) -> (S, Permit)
where
    F: Future<Output = io::Result<(S, Option<IpAddr>)>>,
{
    loop {
        match next().await {
            Ok((socket, peer)) => match table.admit(peer).await {
                Some(permit) => return (socket, permit),
                None if logging::has_room() => {
                    tracing::warn!("closing a connection: there are too many (--max-connections, ulimit -n)")
                }
                None => {}
            },
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

pub async fn accept_tcp(listener: &TcpListener) -> io::Result<(TcpStream, Option<IpAddr>)> {
    let (socket, peer) = listener.accept().await?;
    socket.set_nodelay(true)?;
    Ok((socket, Some(peer.ip())))
}
