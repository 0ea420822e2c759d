//! Replies that may not have arrived, kept for a caller who reconnects.

use std::collections::BTreeMap;

use prost::Message;
use telegpu_graph::Reason;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_response::Outcome;

/// A caller that never acknowledges still costs only this many.
const MAX_REPLIES: usize = 4096;

pub struct Replies {
    kept: BTreeMap<u64, ExecuteResponse>,
    bytes: u64,
    max_bytes: u64,
}

impl Replies {
    pub fn new(max_bytes: u64) -> Self {
        Self { kept: BTreeMap::new(), bytes: 0, max_bytes }
    }

    pub fn keep(&mut self, reply: ExecuteResponse) {
        self.bytes += reply.encoded_len() as u64;
        self.kept.insert(reply.sequence, reply);
        while self.kept.len() > MAX_REPLIES || self.bytes > self.max_bytes {
            self.drop_oldest();
        }
    }

    pub fn acknowledge(&mut self, sequence: u64) {
        while self.kept.keys().next().is_some_and(|&oldest| oldest <= sequence) {
            self.drop_oldest();
        }
    }

    /// The reply to a command that has finished.
    pub fn repeat(&self, sequence: u64) -> ExecuteResponse {
        self.kept.get(&sequence).cloned().unwrap_or_else(|| {
            let lost = Reason::ReplyLost.error(format!(
                "command {sequence} has run, but its reply is no longer kept; read its outputs again"
            ));
            ExecuteResponse { sequence, outcome: Some(Outcome::Error(lost.into())) }
        })
    }

    fn drop_oldest(&mut self) {
        self.bytes -= self.kept.pop_first().map_or(0, |(_, reply)| reply.encoded_len() as u64);
    }
}
