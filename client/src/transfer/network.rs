//! A stripe as an `Upload` or `Download` call.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use telegpu_graph::Result;
use telegpu_proto::chunks::{DOWNLOAD_PATH, Reader, Received, UPLOAD_PATH, frame, frame_chunk};
use telegpu_proto::v1::upload_request::Part;
use telegpu_proto::v1::{Chunk, DownloadRequest, DownloadResponse, UploadRequest};

use super::context::interrupted;
use super::retry::Retry;
use super::stripe::Stripe;

pub(super) const CHUNK_BYTES: usize = 1 << 20;
/// This leaves room for whatever size a later server cuts its chunks to.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

impl Stripe {
    /// Uploads the stripe. `chunk(start, most)` gives up to `most` of its bytes from `start` on.
    pub(super) async fn send(
        &self,
        length: usize,
        chunk: impl Fn(usize, usize) -> Result<Bytes> + Send + 'static,
    ) -> Result<()> {
        let range = frame(&UploadRequest { part: Some(Part::Range(self.range(0, length))) });
        let offset = self.offset;
        let context = self.context.clone();
        let chunks = (0..length)
            .step_by(CHUNK_BYTES)
            .map_while(move |start| Some((start, chunk(start, CHUNK_BYTES).ok()?)));
        let chunks = chunks.flat_map(move |(start, data)| {
            context.moved_bytes.fetch_add(data.len() as u64, Relaxed);
            frame_chunk::<UploadRequest>(Chunk { offset_bytes: (offset + start) as u64, data })
        });
        let mut answer = self.call(UPLOAD_PATH, [range].into_iter().chain(chunks)).await?;
        while self.next(&mut answer).await?.is_some() {}
        if answer.has_succeeded() { Ok(()) } else { Err(interrupted("a call ended without an answer")) }
    }

    pub(super) async fn receive(
        &self,
        length: usize,
        mut writer: impl FnMut(usize, &Bytes) -> Result<()>,
    ) -> Result<()> {
        let request = frame(&DownloadRequest { range: Some(self.range(0, length)) });
        let mut retry = Retry::new(&self.context.commands);
        let mut answer = loop {
            match self.call(DOWNLOAD_PATH, [request.clone()].into_iter()).await {
                Ok(answer) => break answer,
                Err(failure) => retry.after(failure).await?,
            }
        };
        let mut filled = 0;
        while let Some(message) = self.next(&mut answer).await? {
            let data = match message {
                Received::Chunk { offset_bytes, data }
                    if offset_bytes == (self.offset + filled) as u64 && data.size() <= length - filled =>
                {
                    data
                }
                _ => return Err(interrupted("a chunk is out of place")),
            };
            for piece in &data.0 {
                writer(filled, piece)?;
                filled += piece.len();
            }
            self.context.moved_bytes.fetch_add(data.size() as u64, Relaxed);
        }
        if filled < length {
            return Err(interrupted(format_args!("a call ended {} bytes short", length - filled)));
        }
        Ok(())
    }

    async fn next(&self, answer: &mut Reader) -> Result<Option<Received>> {
        answer
            .next::<DownloadResponse>()
            .await
            .map_err(|status| self.context.route.connection.explain(&status))
    }

    async fn call(
        &self,
        path: &'static str,
        frames: impl Iterator<Item = Bytes> + Send + 'static,
    ) -> Result<Reader> {
        self.context.route.call(&self.connection, path, tokio_stream::iter(frames), MAX_MESSAGE_BYTES).await
    }
}
