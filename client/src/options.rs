//! The settings for connecting to a server.

use std::time::Duration;

use telegpu_graph::Result;

use crate::commands::Bound;
use crate::connection::Headers;
use crate::{Connection, Credentials};

/// The settings for connecting to a server.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) device: Option<u32>,
    pub(crate) own_kernels: bool,
    credentials: Option<Credentials>,
    headers: Headers,
    pub(crate) timeout: Option<Duration>,
    pub(crate) bound: Bound,
    pub(crate) spin: Option<Duration>,
    same_host: Option<bool>,
    label: Option<String>,
    program: Option<String>,
}

impl Options {
    /// Picks the device to hold. By default, or with `None`, the server picks the one with the most room for
    /// each lease.
    pub fn device(mut self, index: impl Into<Option<u32>>) -> Self {
        self.device = index.into();
        self
    }

    /// Allows graphs with your own kernels. The lease gets a worker process to itself, which takes
    /// about a second to start.
    pub fn own_kernels(mut self, are_allowed: bool) -> Self {
        self.own_kernels = are_allowed;
        self
    }

    /// Uses these credentials in place of those of the environment and the saved login.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Adds a header to every call, as [`Connection::header`] does. `connect` fails if it is not a valid one.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.0.push((name.into(), value.into()));
        self
    }

    /// Gives each call a deadline this long after its start, unless it has [one of its own](crate::Call::deadline).
    /// By default there is none. Connecting, reopening, closing and making a buffer have their own time limits.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// Bounds the commands that the server has not answered yet. The default is a million.
    ///
    /// Past a bound, an awaited call waits its turn, and a method that only queues fails with
    /// [`Reason::QueueFull`](crate::Reason::QueueFull). [`Client::room`](crate::Client::room) waits until it would not.
    pub fn max_queued_commands(mut self, count: usize) -> Self {
        self.bound.commands = count;
        self
    }

    /// Bounds the host memory of those commands in the same way. The default is 256 MiB. An upload counts only once
    /// its [`Tensor`](crate::Tensor) has been dropped or the server counts as unreachable, so weights of any
    /// size can be queued.
    pub fn max_queued_bytes(mut self, bytes: u64) -> Self {
        self.bound.bytes = bytes;
        self
    }

    /// Sets how long to poll for a reply before sleeping, as long as replies come that quickly. The default
    /// is 1 ms, and no polling with fewer than 4 cores.
    pub fn spin(mut self, limit: Duration) -> Self {
        self.spin = Some(limit);
        self
    }

    /// Sets whether to go through shared memory when the server is on this machine. By default it does,
    /// unless `TELEGPU_NO_SAME_HOST` is 1.
    pub fn same_host(mut self, is_used: bool) -> Self {
        self.same_host = Some(is_used);
        self
    }

    /// Says what the lease is for, in up to 256 bytes that `telegpu top` shows. The default is `TELEGPU_LABEL`.
    pub fn label(mut self, label: impl Into<Option<String>>) -> Self {
        self.label = label.into();
        self
    }

    /// Sets the name of the program that `telegpu top` shows. The default is the name of this executable.
    pub fn program(mut self, name: impl Into<String>) -> Self {
        self.program = Some(name.into());
        self
    }

    pub(crate) fn label_text(&self) -> String {
        self.label.clone().or_else(|| std::env::var("TELEGPU_LABEL").ok()).unwrap_or_default()
    }

    /// The arguments are left out, since they may hold secrets.
    pub(crate) fn program_name(&self) -> String {
        let executable = || Some(std::env::current_exe().ok()?.file_name()?.to_string_lossy().into_owned());
        self.program.clone().or_else(executable).unwrap_or_default()
    }

    pub(crate) fn uses_same_host(&self) -> bool {
        let is_true =
            |value: String| ["1", "true", "yes", "on", "y", "t"].contains(&value.to_lowercase().as_str());
        self.same_host.unwrap_or_else(|| !std::env::var("TELEGPU_NO_SAME_HOST").is_ok_and(is_true))
    }

    pub(crate) fn connection_to(&self, address: &str) -> Result<Connection> {
        let mut connection = match &self.credentials {
            Some(given) => Connection::with(address, given)?,
            None => Connection::new(address)?,
        };
        for (name, value) in &self.headers.0 {
            connection = connection.header(name, value)?;
        }
        Ok(connection.timeout(self.timeout))
    }
}
