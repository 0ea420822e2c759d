//! The kinds of connection.

use std::fmt;

/// How a lease's commands and tensors travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// gRPC in plain text.
    Tcp,
    /// gRPC over TLS.
    Tls,
    /// Memory that is shared with a server on this machine.
    SharedMemory,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Transport::Tcp => "TCP",
            Transport::Tls => "TLS",
            Transport::SharedMemory => "shared memory",
        })
    }
}
