//! What systemd hears of the server. Without `NOTIFY_SOCKET`, nothing is sent.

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
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager at NOTIFY_SOCKET: {error}");
    }
}
