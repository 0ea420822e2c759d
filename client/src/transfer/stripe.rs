//! The part of a transfer that one thread moves.

use std::sync::Arc;

use telegpu_graph::Result;
use telegpu_proto::v1::TransferRange;

use super::context::TransferContext;
use crate::commands::Ticket;
use crate::connection::Channel;

/// Takes bytes, with their offset in the stripe.
pub(super) type StripeWriter<'a> = &'a mut (dyn FnMut(usize, &[u8]) -> Result<()> + Send);

pub(super) struct Stripe {
    pub context: Arc<TransferContext>,
    pub connection: Channel,
    pub command: Ticket,
    pub offset: usize,
}

impl Stripe {
    pub fn range(&self, start: usize, length: usize) -> TransferRange {
        self.context.range(self.command.sequence(), (self.offset + start) as u64, length as u64)
    }
}
