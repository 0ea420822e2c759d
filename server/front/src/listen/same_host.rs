//! The Unix socket on which clients on this machine get shared memory, for their commands and their tensors.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures_util::StreamExt;
use prost::Message;
use telegpu_graph::Error;
use telegpu_proto::same_host::{
    Pipe, SOCKET_PREFIX, SameHostRequest, SameHostResponse, host_id, read_greeting, socket_path,
    write_greeting,
};
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_proto::v1::{ExecuteResponse, SameHostOffer};
use telegpu_runtime::clock::timeout;
use telegpu_runtime::commands::{Attachment, StreamMessage};
use telegpu_runtime::leases::{Lease, Leases};
use telegpu_runtime::poller;
use telegpu_runtime::poller::Polled;
use telegpu_runtime::users::Share;
use telegpu_shm::{Channel, Region, RingWatcher, Side, send_regions};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

use super::table::{Permit, Slot};
use crate::middleware::SMALL_BYTES;

/// What a client needs to know to find the socket.
pub struct LocalSocket {
    host_id: String,
    socket_name: String,
}

impl LocalSocket {
    /// The name is in the abstract namespace, so there is no file to guard or to clean up. Tickets guard it.
    pub fn open() -> io::Result<(Self, UnixListener)> {
        let socket_name = format!("{SOCKET_PREFIX}{:032x}", rand::random::<u128>());
        let listener = UnixListener::bind(socket_path(&socket_name))?;
        Ok((Self { host_id: host_id()?, socket_name }, listener))
    }

    pub fn offer(&self, lease: &Lease) -> SameHostOffer {
        SameHostOffer {
            host_id: self.host_id.clone(),
            socket_name: self.socket_name.clone(),
            ticket: lease.ticket.clone(),
        }
    }
}

/// After the greeting, a client's own errors only close the connection. The client then goes on over gRPC, and hears their cause there.
pub async fn serve(
    socket: std::os::unix::net::UnixStream,
    permit: Permit,
    leases: &Leases,
) -> io::Result<()> {
    let mut socket = UnixStream::from_std(socket)?;
    let SameHostRequest { ticket, region_bytes } = tokio::select! {
        () = poll_fn(|context| permit.slot.poll_closed(context)) => return Ok(()),
        greeting = read_greeting(&mut socket) => greeting?,
    };
    permit.slot.note_request();
    let (lease, _call) = match admit(&ticket, &permit.slot, leases) {
        Ok(admitted) => admitted,
        Err(error) => return refuse(socket, error).await,
    };
    if region_bytes == 0 {
        carry_commands(socket, lease).await
    } else {
        lend_region(socket, &permit.slot, &lease, region_bytes).await
    }
}

/// A ticket stands for the token that opened its lease, and is revoked with it.
fn admit(ticket: &str, slot: &Arc<Slot>, leases: &Leases) -> Result<(Arc<Lease>, Share), Error> {
    let lease = leases.find_by_ticket(ticket)?;
    if lease.user.revoked.is_cancelled() {
        return Err(lease.user.removal());
    }
    slot.claim(&lease.user)?;
    let call = lease.user.open_call()?;
    Ok((lease, call))
}

async fn refuse(mut socket: UnixStream, error: Error) -> io::Result<()> {
    let error_reason = error.reason().name().to_owned();
    let error_message = error.message().to_owned();
    write_greeting(&mut socket, &SameHostResponse { region: 0, error_reason, error_message }).await
}

async fn hand_over(socket: &mut UnixStream, region: u64, memory: &Region) -> io::Result<()> {
    write_greeting(socket, &SameHostResponse { region, ..Default::default() }).await?;
    send_regions(socket, [memory])
}

async fn lend_region(mut socket: UnixStream, slot: &Slot, lease: &Lease, bytes: u64) -> io::Result<()> {
    // The region's file stays open until it is pinned, which the client can put off.
    let file_permit = match slot.permit_for_file(&lease.user).await {
        Ok(permit) => permit,
        Err(error) => return refuse(socket, error).await,
    };
    let (region, memory) = match lease.scheduler.share_region(&lease.user, bytes) {
        Ok((region, memory)) => (Arc::new(region), memory),
        Err(error) => return refuse(socket, error).await,
    };
    hand_over(&mut socket, region.number(), &memory).await?;
    let pinned = async {
        timeout(lease.limits.transfer_timeout, socket.read_u8()).await??;
        io::Result::Ok(region.pin(&lease.user, &memory).await)
    };
    let pinned = tokio::select! {
        pinned = pinned => pinned,
        cause = lease.ended() => Ok(Err(cause)),
    };
    // If the client has gone, this frees every page, which takes long.
    tokio::task::spawn_blocking(|| drop((memory, file_permit)));
    if let Err(error) = pinned? {
        return refuse(socket, error).await;
    }
    lease.add_region(&region);
    write_greeting(&mut socket, &SameHostResponse { region: region.number(), ..Default::default() }).await?;
    tokio::select! {
        _ = lease.ended() => {}
        () = lease.user.revoked.cancelled() => {}
        _ = socket.read_u8() => {}
    }
    Ok(())
}

/// Lets the thread's poller watch a client's ring, and wake the task that reads it.
struct ClientRing {
    watcher: RingWatcher,
    reader: Waker,
}

impl Polled for ClientRing {
    fn watcher(&self) -> &RingWatcher {
        &self.watcher
    }

    fn is_awaited(&self) -> bool {
        false
    }

    fn take_news(&self) {
        self.reader.wake_by_ref();
    }
}

async fn carry_commands(mut socket: UnixStream, lease: Arc<Lease>) -> io::Result<()> {
    let memory = Channel::region(Pipe::RING_BYTES)?;
    hand_over(&mut socket, 0, &memory).await?;
    let pipe = Pipe::open(memory, socket, Side::Parent, lease.limits.max_message as usize)?;
    let reader = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let ring = Arc::new(ClientRing { watcher: pipe.watcher(), reader });
    let (attachment, replies) = lease.clone().attach();
    let sent = metrics::counter!("telegpu_sent_bytes_total");
    let ending = |cause: Error| ExecuteResponse { sequence: 0, outcome: Some(Outcome::Error(cause.into())) };
    let replies = replies.map(|reply| reply.unwrap_or_else(ending)).inspect(|reply| {
        sent.increment(reply.encoded_len() as u64);
        poller::watch(&ring);
    });
    let revocation = async {
        lease.user.revoked.cancelled().await;
        lease.user.removal()
    };
    // The replies end once the attachment is gone.
    let reading = async {
        let cause = tokio::select! {
            biased;
            refusal = read_commands(&pipe, &ring, &attachment) => refusal.ok(),
            cause = attachment.interrupted_or(revocation) => cause,
        };
        match cause {
            Some(cause) => attachment.end_with(cause),
            None => drop(attachment),
        }
        Ok(())
    };
    let exchange = async { tokio::try_join!(biased; pipe.send_all(replies), reading).map(drop) };
    pipe.drive(exchange).await.unwrap_or(Ok(()))
}

/// Returns the refusal that ends the stream, unless the channel breaks first.
async fn read_commands(pipe: &Pipe, ring: &Arc<ClientRing>, attachment: &Attachment) -> io::Result<Error> {
    let lease = &attachment.lease;
    let received = metrics::counter!("telegpu_received_bytes_total");
    loop {
        let length = pipe.next_length().await? as u64;
        let receiving = pipe.receive_with(|bytes| {
            (!attachment.try_repeat(bytes))
                .then(|| StreamMessage::copied_from(bytes, &lease.user))
                .transpose()
        });
        let message = if length > SMALL_BYTES {
            let _room = lease.user.quotas.incoming_bytes.take(length).await;
            timeout(lease.limits.transfer_timeout, receiving).await??
        } else {
            receiving.await?
        };
        received.increment(length);
        poller::watch(ring);
        if let Some(message) = message
            && let Err(refusal) = attachment.act_on(message).await
        {
            return Ok(refusal);
        }
    }
}
