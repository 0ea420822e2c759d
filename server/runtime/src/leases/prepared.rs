//! Caches a lease's checked launches, so that a repeat need not be decoded or checked again.

use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use lru::LruCache;
use telegpu_ipc::messages::{GraphId, TensorId};
use telegpu_proto::command::Handle;

use super::fingerprint::Fingerprint;
use crate::scheduler::PreparedLaunch;
use crate::users::{Share, User};

const MAX_PER_LEASE: usize = 2048;
/// The user's allowance for prepared launches is counted in tensors, and this many bytes of a message count as one.
const BYTES_PER_TENSOR: usize = 128;

/// A launch that has passed admission. It stays valid while its handles name the same tensors and graph.
pub struct PreparedCommand {
    pub launch: Arc<PreparedLaunch>,
    pub fingerprint: Fingerprint,
    /// The graph that the launch runs, or `None` for a GEMM.
    pub graph: Option<GraphVersion>,
    pub tensors: Vec<TensorUse>,
    pub times: u32,
    /// The estimated time of all the launch's runs. It is `None` if the launch cannot be sent as one slice,
    /// and so still needs a job.
    pub time: Option<Duration>,
    pub host_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct GraphVersion {
    pub handle: Handle,
    pub id: GraphId,
    /// The graph's count of edits. The id is not enough, since an edit that only binds other tensors keeps it.
    pub edits: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct TensorUse {
    pub handle: Handle,
    pub id: TensorId,
    pub is_written: bool,
}

/// A lease's prepared launches, keyed by the bytes of their messages without the sequence numbers.
pub struct PreparedCommands {
    commands: LruCache<Box<[u8]>, PreparedCommand, RandomState>,
    share: Share,
}

impl PreparedCommands {
    pub fn new(user: &User) -> Self {
        let commands = LruCache::unbounded_with_hasher(RandomState::default());
        Self { commands, share: user.quotas.prepared_tensors.count(0) }
    }

    pub fn find(&mut self, message: &[u8]) -> Option<&PreparedCommand> {
        self.commands.get(message)
    }

    /// Caches a command, and evicts the oldest to make room. If the user's other leases fill the allowance,
    /// the command is not kept.
    pub fn keep(&mut self, message: Box<[u8]>, command: PreparedCommand) {
        self.share.resize(self.share.amount() + weight(&message, &command));
        if let Some((message, replaced)) = self.commands.push(message, command) {
            self.share.resize(self.share.amount() - weight(&message, &replaced));
        }
        while (self.commands.len() > MAX_PER_LEASE || !self.share.allowance().has_room(1))
            && let Some((message, oldest)) = self.commands.pop_lru()
        {
            self.share.resize(self.share.amount() - weight(&message, &oldest));
        }
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        self.share.resize(0);
    }
}

fn weight(message: &[u8], command: &PreparedCommand) -> u64 {
    (command.tensors.len() + message.len().div_ceil(BYTES_PER_TENSOR)) as u64
}
