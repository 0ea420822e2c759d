//! One thread's part of a transfer, through shared memory if it can be.

use std::sync::Arc;

use bytes::BytesMut;
use telegpu_graph::Result;
use telegpu_proto::v1::TransferRange;

use super::{Carrier, Sink, Source};
use crate::commands::Ticket;
use crate::connection::Channel;

/// Takes bytes, with their offset in the stripe.
pub(super) type StripeSink<'a> = &'a mut (dyn FnMut(usize, &[u8]) -> Result<()> + Send);

pub(super) struct Stripe {
    pub carrier: Arc<Carrier>,
    pub connection: Channel,
    pub command: Ticket,
    pub offset: usize,
}

impl Stripe {
    pub async fn upload(self, (length, source): (usize, Source)) -> Result<()> {
        let (carrier, command, offset) = (self.carrier.clone(), self.command.clone(), self.offset);
        // At once, so that the caller hears this cause and not the server's word on a short upload.
        let chunk = move |start: usize, most: usize| {
            source(offset + start..offset + length.min(start + most))
                .inspect_err(|cause| carrier.give_up(&command, cause.clone()))
        };
        match self.carrier.staging_region().await {
            Some(region) => self.upload_through(region, length, chunk).await,
            None => self.send(length, chunk).await,
        }
    }

    pub async fn download(self, mut part: BytesMut) -> Result<BytesMut> {
        self.deliver(part.len(), &mut |start, piece| {
            part[start..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })
        .await?;
        Ok(part)
    }

    pub async fn download_to_sink(self, (length, sink): (usize, Sink)) -> Result<()> {
        self.deliver(length, &mut |start, piece| sink((self.offset + start) as u64, piece)).await
    }

    async fn deliver(&self, length: usize, sink: StripeSink<'_>) -> Result<()> {
        match self.carrier.staging_region().await {
            Some(region) => self.download_through(region, length, sink).await,
            None => self.receive(length, sink).await,
        }
    }

    pub fn range(&self, start: usize, length: usize) -> TransferRange {
        self.carrier.range(self.command.sequence, (self.offset + start) as u64, length as u64)
    }
}
