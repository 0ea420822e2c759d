//! A stripe through shared memory.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use telegpu_graph::Result;
use telegpu_proto::v1::tensor_service_client::TensorServiceClient;
use telegpu_proto::v1::{CopySharedRequest, TransferRange};

use super::context::TransferContext;
use super::retry::Retry;
use super::stripe::{Stripe, StripeWriter};
use super::threads::CONNECTIONS;
use crate::connection::Channel;
use crate::same_host::{RegionName, SharedRegion};

const STAGING_BYTES: usize = 4 << 20;

impl TransferContext {
    /// A stripe keeps its region to the end, so no transfer waits for another's. Without one, as when
    /// the user's quota is used up, the stripe goes over the network.
    pub(super) async fn staging_region(&self) -> Option<SharedRegion> {
        let socket = self.route.local_socket()?;
        let idle = std::iter::from_fn(|| self.idle_regions.lock().pop())
            .find(|region| self.route.shares(&region.name));
        if idle.is_some() { idle } else { socket.region(STAGING_BYTES as u64).await.ok() }
    }

    /// Call it only after success, since the device may still be at work on a region whose call failed.
    fn return_region(&self, region: SharedRegion) {
        let mut idle = self.idle_regions.lock();
        if idle.len() < CONNECTIONS {
            idle.push(region);
        }
    }

    /// Returns `false`, having copied nothing, if the server no longer shares the region.
    pub(super) async fn copy_whole_region(
        &self,
        sequence: u64,
        region: &RegionName,
        size: u64,
        from_device: bool,
    ) -> Result<bool> {
        let channel = self.route.connection.channel();
        let mut retry = Retry::new(&self.commands);
        while self.route.shares(region) {
            match self.copy(&channel, self.range(sequence, 0, size), region.number, from_device).await {
                Ok(()) => return Ok(true),
                Err(failure) => retry.after(failure).await?,
            }
        }
        Ok(false)
    }

    async fn copy(
        &self,
        connection: &Channel,
        range: TransferRange,
        region: u64,
        from_device: bool,
    ) -> Result<()> {
        let length = range.length_bytes;
        let request = self.route.request(CopySharedRequest {
            range: Some(range),
            from_device,
            region,
            region_offset_bytes: 0,
        });
        let answer = TensorServiceClient::new(connection.clone()).copy_shared(request).await;
        answer.map_err(|status| self.route.connection.explain(&status))?;
        self.moved_bytes.fetch_add(length, Relaxed);
        Ok(())
    }
}

impl Stripe {
    pub(super) async fn upload_through(
        &self,
        mut region: SharedRegion,
        length: usize,
        chunk: impl Fn(usize, usize) -> Result<Bytes>,
    ) -> Result<()> {
        for start in (0..length).step_by(STAGING_BYTES) {
            let chunk = chunk(start, STAGING_BYTES)?;
            region.memory.as_mut()[..chunk.len()].copy_from_slice(&chunk);
            self.context
                .copy(&self.connection, self.range(start, chunk.len()), region.name.number, false)
                .await?;
        }
        self.context.return_region(region);
        Ok(())
    }

    pub(super) async fn download_through(
        &self,
        region: SharedRegion,
        length: usize,
        writer: StripeWriter<'_>,
    ) -> Result<()> {
        for start in (0..length).step_by(STAGING_BYTES) {
            let count = STAGING_BYTES.min(length - start);
            self.context.copy(&self.connection, self.range(start, count), region.name.number, true).await?;
            writer(start, &region.memory.as_ref()[..count])?;
        }
        self.context.return_region(region);
        Ok(())
    }
}
