//! The calls that carry a transfer's bytes: as chunks through the arena, or straight from a shared region.

use std::collections::VecDeque;

use telegpu_graph::{Error, Result, refuse};
use telegpu_proto::chunks::{Pieces, Reader, Received, download_body};
use telegpu_proto::v1::{Chunk, CopySharedRequest, DownloadRequest, UploadRequest};
use telegpu_proto::{refusal_in, status_from_error};
use telegpu_runtime::clock;
use telegpu_runtime::leases::{Claim, Direction};
use telegpu_runtime::scheduler::{SharedRegion, chunks};
use telegpu_runtime::supervisor::Completion;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Streaming};

use crate::Front;
use crate::auth::user_of;

/// This many copies in flight keep the bus busy while the connection moves the next chunk.
const COPIES_IN_FLIGHT: usize = 4;

pub async fn upload(front: &Front, request: Request<Streaming<UploadRequest>>) -> Result<()> {
    let user = user_of(&request)?;
    let mut messages = front.messages(&request)?;
    let first = clock::timeout(front.limits.transfer_timeout, messages.next::<UploadRequest>()).await;
    let Ok(Ok(Some(Received::Range(range)))) = first else {
        refuse!(InvalidRequest, "an upload call must start with its range");
    };
    let claim = front.leases.find(&user, &range.lease_id).await?.claim(Direction::Upload, &range).await?;
    let outcome = receive_chunks(&claim, &mut messages).await;
    claim.finish(outcome)
}

/// The copies that have been sent to the worker and not yet waited for, oldest first.
#[derive(Default)]
struct Copies(VecDeque<Completion>);

impl Copies {
    async fn add(&mut self, copy: Completion) -> Result<()> {
        self.0.push_back(copy);
        self.wait_until(COPIES_IN_FLIGHT).await
    }

    async fn wait_until(&mut self, left: usize) -> Result<()> {
        while self.0.len() > left
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.wait().await?;
        }
        Ok(())
    }
}

async fn receive_chunks(claim: &Claim, messages: &mut Reader) -> Result<()> {
    let mut position = claim.range.start;
    let end = claim.range.end;
    let mut copies = Copies::default();
    // A cancelled call can look like a clean end, so only the count of bytes is believed.
    while let Some((offset_bytes, mut data)) = next_chunk(claim, messages).await? {
        let size = data.size() as u64;
        if offset_bytes != position || size == 0 || size > end - position {
            refuse!(
                InvalidRequest,
                "a chunk has {size} bytes at {offset_bytes}, but the call still owes bytes {position} to {end}"
            );
        }
        for (offset, length) in chunks(position..position + size) {
            copies.add(claim.write_chunk(offset, &data.split_to(length)).await?).await?;
        }
        position += size;
    }
    if position < end {
        return Err(claim.incomplete(format_args!("a call ended at byte {position}, short of {end}")));
    }
    copies.wait_until(0).await
}

async fn next_chunk(claim: &Claim, messages: &mut Reader) -> Result<Option<(u64, Pieces)>> {
    match claim.patiently(messages.next::<UploadRequest>()).await? {
        Ok(Some(Received::Chunk { offset_bytes, data })) => Ok(Some((offset_bytes, data))),
        Ok(Some(_)) => refuse!(InvalidRequest, "after its range, an upload call carries only chunks"),
        Ok(None) => Ok(None),
        Err(status) => refusal_in(&status).map_or(Ok(None), Err),
    }
}

pub async fn download(front: &Front, request: Request<DownloadRequest>) -> Result<tonic::body::Body> {
    let Some(range) = &request.get_ref().range else {
        refuse!(InvalidRequest, "a download call needs a range")
    };
    let claim = front.lease(&request, &range.lease_id).await?.claim(Direction::Download, range).await?;
    let (connection, chunks) = mpsc::channel(1);
    let (conclude, outcome) = oneshot::channel();
    // A separate task sends the chunks, since a stream that nobody reads is never polled, and could not time out.
    tokio::spawn(async move {
        let outcome = send_chunks(&claim, connection).await;
        drop(conclude.send(claim.finish(outcome)));
    });
    let outcome = async {
        outcome
            .await
            .unwrap_or_else(|_| Err(Error::internal("the download was dropped unanswered")))
            .map_err(status_from_error)
    };
    Ok(download_body(ReceiverStream::new(chunks), outcome))
}

async fn send_chunks(claim: &Claim, connection: mpsc::Sender<Chunk>) -> Result<()> {
    let mut unread = chunks(claim.range.clone());
    let mut copies = VecDeque::new();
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

pub async fn copy_shared(front: &Front, request: Request<CopySharedRequest>) -> Result<()> {
    let CopySharedRequest { range: Some(range), from_device, region, region_offset_bytes } =
        request.get_ref()
    else {
        refuse!(InvalidRequest, "the call needs a range");
    };
    let lease = front.lease(&request, &range.lease_id).await?;
    let region = lease.region(*region)?;
    let start = region.check_range(*region_offset_bytes, range.length_bytes)?;
    let claim =
        lease.claim(if *from_device { Direction::Download } else { Direction::Upload }, range).await?;
    let outcome = copy_pieces(&claim, &region, start).await;
    claim.finish(outcome)
}

async fn copy_pieces(claim: &Claim, region: &SharedRegion, start: usize) -> Result<()> {
    let mut copies = Copies::default();
    for piece in SharedRegion::pieces(start..start + (claim.range.end - claim.range.start) as usize) {
        let offset = claim.range.start + (piece.start - start) as u64;
        copies.add(claim.copy_shared(offset, region, piece).await?).await?;
    }
    copies.wait_until(0).await
}
