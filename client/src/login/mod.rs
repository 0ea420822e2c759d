//! Finds the server and the credentials to use. The command, the Python package and the server share this module,
//! and it is not a public API.

mod lookup;
mod saved;

pub use lookup::{default_server, find};
pub use saved::{Login, SavedLogins};

pub use crate::address::parse_address;
pub use crate::certificate::{certificate_word, read_certificate};
