//! Keeps replies until they are acknowledged, so that a caller who reconnects can get them again.

use foldhash::fast::RandomState;
use lru::LruCache;
use prost::Message;
use telegpu_graph::Reason;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_response::Outcome;

use super::fingerprint::Fingerprint;
use crate::users::Share;

/// At most this many replies are kept, even for a caller that never acknowledges any.
const MAX_REPLIES: usize = 16_384;

pub struct Replies {
    /// The replies by sequence number. The oldest is evicted first, since it is the likeliest to have arrived.
    kept: LruCache<u64, Kept, RandomState>,
    acknowledged: u64,
    bytes: u64,
    max_bytes: u64,
    /// This lease's share of the limit on the reply bytes that all of its user's leases keep.
    share: Share,
}

struct Kept {
    reply: ExecuteResponse,
    /// A reply from a snapshot has none, since another release may hash in another way.
    command: Option<Fingerprint>,
    bytes: u64,
}

impl Replies {
    pub fn new(max_bytes: u64, share: Share) -> Self {
        Self {
            kept: LruCache::unbounded_with_hasher(RandomState::default()),
            acknowledged: 0,
            bytes: 0,
            max_bytes,
            share,
        }
    }

    pub fn keep(&mut self, reply: ExecuteResponse, command: Option<Fingerprint>) {
        let bytes = reply.encoded_len() as u64;
        self.bytes += bytes;
        self.kept.put(reply.sequence, Kept { reply, command, bytes });
        self.share.resize(self.bytes);
        while self.kept.len() > MAX_REPLIES
            || self.bytes > self.max_bytes
            || (self.kept.len() > 1 && !self.share.allowance().has_room(1))
        {
            self.bytes -= self.kept.pop_lru().map_or(0, |(_, kept)| kept.bytes);
            self.share.resize(self.bytes);
        }
    }

    /// Drops the replies up to `sequence`, which must not be past the last command that was taken.
    pub fn acknowledge(&mut self, sequence: u64) {
        while self.acknowledged < sequence {
            self.acknowledged += 1;
            self.bytes -= self.kept.pop(&self.acknowledged).map_or(0, |kept| kept.bytes);
        }
        self.share.resize(self.bytes);
    }

    /// Returns the acknowledged sequence number, and the replies from the oldest on.
    pub fn all(&self) -> (u64, Vec<ExecuteResponse>) {
        (self.acknowledged, self.kept.iter().rev().map(|(_, kept)| kept.reply.clone()).collect())
    }

    pub fn resume(&mut self, acknowledged: u64, replies: Vec<ExecuteResponse>) {
        self.acknowledged = acknowledged;
        replies.into_iter().for_each(|reply| self.keep(reply, None));
    }

    pub fn fingerprint_of(&self, sequence: u64) -> Option<Fingerprint> {
        self.kept.peek(&sequence).and_then(|kept| kept.command)
    }

    /// Returns the reply to a finished command again, or a `ReplyLost` error if it is no longer kept.
    pub fn repeat(&self, sequence: u64) -> ExecuteResponse {
        self.kept.peek(&sequence).map(|kept| kept.reply.clone()).unwrap_or_else(|| {
            let lost = Reason::ReplyLost.error(format!(
                "command {sequence} has run, but its reply is no longer kept; read its outputs again. A new command needs a number that the lease has not used"
            ));
            ExecuteResponse { sequence, outcome: Some(Outcome::Error(lost.into())) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_reply_to_an_early_command_is_kept() {
        let allowance = std::sync::Arc::<crate::users::Allowance>::default();
        allowance.set_limit(u64::MAX);
        let mut replies = Replies::new(u64::MAX, allowance.count(0));
        for sequence in (2..2 * MAX_REPLIES as u64).chain([1]) {
            replies.keep(ExecuteResponse { sequence, outcome: None }, None);
        }
        assert_eq!([1, 2].map(|sequence| replies.repeat(sequence).outcome.is_none()), [true, false]);
    }
}
