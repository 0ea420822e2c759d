//! Chunks between a connection and the arena.

use std::collections::VecDeque;

use telegpu_graph::{Result, refuse};
use telegpu_proto::v1::upload_request::Part;
use telegpu_proto::v1::{Chunk, DownloadRequest, DownloadResponse, UploadRequest};
use telegpu_proto::{describe_foreign, error_from_status};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Streaming};

use crate::leases::{Claim, Direction};
use crate::scheduler::chunks;
use crate::server::Front;
use crate::users::User;

/// Enough to keep the bus busy while the connection moves the next chunk.
const COPIES_IN_FLIGHT: usize = 4;

pub async fn upload(front: &Front, request: Request<Streaming<UploadRequest>>) -> Result<()> {
    let (user, mut messages) = (User::of(&request)?, request.into_inner());
    let first = tokio::time::timeout(front.limits.transfer_timeout, messages.message()).await;
    let Ok(Ok(Some(UploadRequest { part: Some(Part::Range(range)) }))) = first else {
        refuse!(InvalidRequest, "an upload call must start with its range");
    };
    let claim = front.leases.find(&user, &range.lease_id)?.claim(Direction::Upload, &range).await?;
    let outcome = receive_chunks(&claim, &mut messages).await;
    claim.finish(outcome)
}

async fn receive_chunks(claim: &Claim, messages: &mut Streaming<UploadRequest>) -> Result<()> {
    let (mut position, end) = (claim.range.start, claim.range.end);
    let mut copies = VecDeque::new();
    // A cancelled call can look like a clean end, so only the count of bytes is believed.
    while let Some(Chunk { offset_bytes, data }) = next_chunk(claim, messages).await? {
        if offset_bytes != position || data.is_empty() || data.len() as u64 > end - position {
            refuse!(
                InvalidRequest,
                "a chunk has {} bytes at {offset_bytes}, but the call still owes bytes {position} to {end}",
                data.len()
            );
        }
        for (start, length) in chunks(0..data.len() as u64) {
            copies.push_back(claim.write_chunk(position + start, &data[start as usize..][..length]).await?);
            if copies.len() > COPIES_IN_FLIGHT
                && let Some(oldest) = copies.pop_front()
            {
                oldest.wait().await?;
            }
        }
        position += data.len() as u64;
    }
    if position < end {
        return Err(claim.incomplete(format_args!("a call ended at byte {position}, short of {end}")));
    }
    for copy in copies {
        copy.wait().await?;
    }
    Ok(())
}

async fn next_chunk(claim: &Claim, messages: &mut Streaming<UploadRequest>) -> Result<Option<Chunk>> {
    match claim.patiently(messages.message()).await? {
        Ok(Some(UploadRequest { part: Some(Part::Chunk(chunk)) })) => Ok(Some(chunk)),
        Ok(Some(_)) => refuse!(InvalidRequest, "after its range, an upload call carries only chunks"),
        Ok(None) => Ok(None),
        Err(status) => error_from_status(&status).or(describe_foreign(&status)).map_or(Ok(None), Err),
    }
}

pub async fn download(
    front: &Front,
    request: Request<DownloadRequest>,
) -> Result<impl Stream<Item = Result<DownloadResponse>> + use<>> {
    let Some(range) = &request.get_ref().range else {
        refuse!(InvalidRequest, "a download call needs a range")
    };
    let claim = front.lease(&request, &range.lease_id)?.claim(Direction::Download, range).await?;
    let ((connection, chunks), (conclude, outcome)) = (mpsc::channel(1), oneshot::channel());
    // A task of its own, since a stream that nobody reads is never polled, and could not time out.
    tokio::spawn(async move {
        let outcome = send_chunks(&claim, connection).await;
        drop(conclude.send(claim.finish(outcome)));
    });
    let failure = futures_util::stream::once(outcome).filter_map(|outcome| outcome.ok()?.err());
    Ok(ReceiverStream::new(chunks)
        .map(|chunk| Ok(DownloadResponse { chunk: Some(chunk) }))
        .chain(failure.map(Err)))
}

async fn send_chunks(claim: &Claim, connection: mpsc::Sender<Chunk>) -> Result<()> {
    let (mut unread, mut copies) = (chunks(claim.range.clone()), VecDeque::new());
    loop {
        for (offset, length) in unread.by_ref().take(COPIES_IN_FLIGHT - copies.len()) {
            copies.push_back((offset, claim.read_chunk(offset, length).await?));
        }
        let Some((offset_bytes, copy)) = copies.pop_front() else { return Ok(()) };
        let chunk = Chunk { offset_bytes, data: copy.await? };
        if claim.patiently(connection.send(chunk)).await?.is_err() {
            return Err(claim.incomplete(format_args!("a call was cut off at byte {offset_bytes}")));
        }
    }
}
