//! A stripe as an `Upload` or `Download` call.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use telegpu_graph::Result;
use telegpu_proto::chunks::{
    DOWNLOAD_PATH, Reader, Received, UPLOAD_PATH, frame, frame_chunk, request_body, status_in,
};
use telegpu_proto::v1::upload_request::Part;
use telegpu_proto::v1::{Chunk, DownloadRequest, DownloadResponse, UploadRequest};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::header::{CONTENT_TYPE, TE};
use tonic::codegen::http::{HeaderValue, Method, Request, Uri, Version};
use tower::ServiceExt;

use super::{Stripe, StripeSink, interrupted};

pub(super) const CHUNK_BYTES: usize = 1 << 20;
/// Whatever size a later server cuts its chunks to.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

impl Stripe {
    /// `chunk` gives the bytes from a start on, up to a count.
    pub(super) async fn send(
        &self,
        length: usize,
        chunk: impl Fn(usize, usize) -> Result<Bytes> + Send + 'static,
    ) -> Result<()> {
        let range = frame(&UploadRequest { part: Some(Part::Range(self.range(0, length))) });
        let (offset, carrier) = (self.offset, self.carrier.clone());
        let chunks = (0..length)
            .step_by(CHUNK_BYTES)
            .map_while(move |start| Some((start, chunk(start, CHUNK_BYTES).ok()?)));
        let chunks = chunks.flat_map(move |(start, data)| {
            carrier.moved_bytes.fetch_add(data.len() as u64, Relaxed);
            frame_chunk::<UploadRequest>(Chunk { offset_bytes: (offset + start) as u64, data })
        });
        let mut answer = self.call(UPLOAD_PATH, [range].into_iter().chain(chunks)).await?;
        while self.next(&mut answer).await?.is_some() {}
        if answer.has_succeeded() { Ok(()) } else { Err(interrupted("a call ended without an answer")) }
    }

    pub(super) async fn receive(&self, length: usize, sink: StripeSink<'_>) -> Result<()> {
        let request = frame(&DownloadRequest { range: Some(self.range(0, length)) });
        let (mut answer, mut filled) = (self.call(DOWNLOAD_PATH, [request].into_iter()).await?, 0);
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
                sink(filled, piece)?;
                filled += piece.len();
            }
            self.carrier.moved_bytes.fetch_add(data.size() as u64, Relaxed);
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
            .map_err(|status| self.carrier.route.connection.explain(&status))
    }

    async fn call(
        &self,
        path: &'static str,
        frames: impl Iterator<Item = Bytes> + Send + 'static,
    ) -> Result<Reader> {
        let route = &self.carrier.route;
        let mut request = Request::new(request_body(tokio_stream::iter(frames)));
        *request.headers_mut() = route.request(()).into_parts().0.into_headers();
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(path));
        *request.version_mut() = Version::HTTP_2;
        let explain = |status| route.connection.explain(&status);
        let response = self
            .connection
            .clone()
            .oneshot(request)
            .await
            .map_err(|error| explain(Status::from_error(error.into())))?;
        status_in(response.headers()).transpose().map_err(explain)?;
        if !response.status().is_success() {
            return Err(route.connection.unreachable(&format!("it answers with HTTP {}", response.status())));
        }
        Ok(Reader::new(Body::new(response.into_body()), MAX_MESSAGE_BYTES))
    }
}
