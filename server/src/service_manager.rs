//! Tells systemd the server's state. Without `NOTIFY_SOCKET`, nothing is sent.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use sd_notify::NotifyState::{self, Ready, Reloading, Status, Stopping};

use crate::server::Server;

pub fn ready(server: &Server) {
    let problems = server.front.reload_problems().map(|problem| format!("; not reloaded: {problem}"));
    send(&[Ready, Status(&format!("listening on {}{}", server.address, String::from_iter(problems)))]);
}

pub fn reloading() {
    send(&Vec::from_iter([Reloading].into_iter().chain(NotifyState::monotonic_usec_now())));
}

pub fn stopping(status: &str) {
    send(&[Stopping, Status(status)]);
}

fn send(states: &[NotifyState]) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    if let Err(error) = send_to(&socket, states) {
        tracing::warn!("cannot notify the service manager at NOTIFY_SOCKET: {error}");
    }
}

/// Sends states to the service manager's socket. A leading `@` marks a name in the abstract namespace, which
/// the library's own `notify` would take for a path.
fn send_to(socket: &OsStr, states: &[NotifyState]) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let message = String::from_iter(states.iter().map(|state| format!("{state}\n")));
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}
