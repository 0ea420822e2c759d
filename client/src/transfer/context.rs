//! The state that all transfers of one lease share.

use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use telegpu_graph::{Error, Reason};
use telegpu_proto::v1::TransferRange;

use super::recycler::Recycler;
use super::threads::CONNECTIONS;
use crate::commands::{Commands, Ticket};
use crate::connection::Channel;
use crate::route::Route;
use crate::same_host::SharedRegion;

pub(super) struct TransferContext {
    pub route: Route,
    pub commands: Arc<Commands>,
    /// Each transfer thread has a connection, which is opened when it is first needed.
    pub connections: [OnceLock<Channel>; CONNECTIONS],
    pub recycler: Arc<Recycler>,
    pub idle_regions: Mutex<Vec<SharedRegion>>,
    /// This counts the stripes so far, which take the threads in turn.
    pub stripes: AtomicUsize,
    pub moved_bytes: AtomicU64,
    pub total_bytes: AtomicU64,
}

impl TransferContext {
    pub fn new(route: Route, commands: Arc<Commands>) -> Self {
        Self {
            route,
            commands,
            connections: Default::default(),
            recycler: Arc::default(),
            idle_regions: Mutex::default(),
            stripes: 0.into(),
            moved_bytes: 0.into(),
            total_bytes: 0.into(),
        }
    }

    pub fn give_up(&self, command: &Ticket, cause: Error) {
        command.settle(Err(cause));
        self.commands.cancel(command);
    }

    pub fn range(&self, sequence: u64, offset: u64, length: u64) -> TransferRange {
        TransferRange {
            lease_id: self.route.lease_id.clone(),
            sequence,
            offset_bytes: offset,
            length_bytes: length,
        }
    }
}

pub(super) fn interrupted(cause: impl std::fmt::Display) -> Error {
    Reason::TransferIncomplete.error(format!("the transfer was interrupted ({cause}); start it again"))
}
