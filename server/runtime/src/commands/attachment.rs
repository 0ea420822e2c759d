//! Connects one call to a lease's command stream, and takes the call's commands in order.

use std::cmp::Ordering;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use parking_lot::MutexGuard;
use prost::Message;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::codec::decode_shared;
use telegpu_proto::envelope::Envelope;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::{ExecuteRequest, ExecuteResponse};
use telegpu_proto::{TraceParent, v1};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_stream::{Stream, StreamExt};

use super::admit::Repeatable;
use super::intake::{Admitted, Decoded, Deferred};
use super::job::Work;
use super::message::{Content, StreamMessage};
use super::repeat;
use crate::leases::Lease;
use crate::leases::fingerprint::Fingerprint;
use crate::leases::stream::{CommandId, CommandStream, Outbox, Running};
use crate::logging::CallLog;
use crate::scheduler::Caller;

/// A call's hold on a lease's command stream. It lasts until it is dropped, or a newer call takes over.
pub struct Attachment {
    pub lease: Arc<Lease>,
    sink: CommandSink,
    fenced: watch::Receiver<bool>,
}

/// The part of an attachment that takes commands. It can be cloned and moved to a background thread.
#[derive(Clone)]
struct CommandSink {
    lease: Arc<Lease>,
    outbox: Outbox,
}

impl Lease {
    /// Takes over the lease's command stream. Returns the attachment that takes commands, and the stream of
    /// their replies.
    pub fn attach(self: Arc<Self>) -> (Attachment, impl Stream<Item = Result<ExecuteResponse>>) {
        let mut stream = self.stream.lock();
        let (outbox, replies) = stream.attach();
        let fenced = stream.presence();
        drop(stream);
        (Attachment { sink: CommandSink { lease: self.clone(), outbox }, lease: self, fenced }, replies)
    }
}

impl Attachment {
    /// Sends a launch that the lease has prepared straight to the worker, if nothing stands in its way.
    ///
    /// If this returns `false`, no command was taken, and the message must go to [`act_on`](Self::act_on).
    pub fn try_repeat(&self, message: &[u8]) -> bool {
        Envelope::open_launch(message).is_some_and(|(envelope, launch)| {
            repeat::try_send(&self.lease, &self.sink.outbox, envelope, launch)
        })
    }

    /// Handles any message of a stream but its first, waiting until the lease has room for another command.
    ///
    /// An error here ends the call. A command's own failure goes into its reply.
    pub async fn act_on(&self, message: StreamMessage) -> Result<()> {
        self.lease.revive();
        match message.content {
            Content::Decoded(request) => self.sink.act_on(request, message.launch).await,
            Content::Encoded(bytes) => {
                self.lease.backlog.room().await;
                let sink = self.sink.clone();
                self.lease.in_background(async move { sink.act_on(decode_shared(bytes)?, None).await }).await
            }
        }
    }

    pub fn acknowledge(&self, sequence: u64) -> Result<()> {
        self.sink.acknowledge(sequence)
    }

    /// Waits until every command has been answered.
    pub async fn drained(&self) {
        self.lease.drained().await;
    }

    /// Waits until the lease ends or a newer call takes over, and returns the error to end this call with.
    /// Returns `None` if the client has gone.
    pub async fn interrupted(&self) -> Option<Error> {
        self.interrupted_or(std::future::pending()).await
    }

    /// Works like [`interrupted`](Self::interrupted), but also returns when `other` yields an error.
    pub async fn interrupted_or(&self, other: impl Future<Output = Error>) -> Option<Error> {
        let either = async {
            tokio::select! {
                cause = self.interruption() => cause,
                cause = other => Some(cause),
            }
        };
        // `FuturesUnordered` gives the future a waker of its own, so it is not polled for every message.
        FuturesUnordered::from_iter([either]).next().await.flatten()
    }

    async fn interruption(&self) -> Option<Error> {
        let mut changes = self.fenced.clone();
        loop {
            tokio::select! {
                cause = self.lease.ended() => return Some(cause),
                () = self.sink.outbox.closed() => return None,
                _ = changes.changed() => {
                    if let Err(fenced) = self.sink.current().map(drop) {
                        return Some(fenced);
                    }
                }
            }
        }
    }

    pub fn end_with(self, cause: Error) {
        // Neither a lease that its caller has closed nor one that has gone dormant is a failure to log.
        let cause = if matches!(cause.reason(), Reason::LeaseNotFound | Reason::Unreachable) {
            cause
        } else {
            CallLog::new("Execute", None).note(cause, Some(&self.lease.user))
        };
        drop(self.sink.outbox.send((Err(cause), None)));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Ok(mut stream) = self.sink.current() {
            stream.detach();
        }
    }
}

impl CommandSink {
    fn acknowledge(&self, sequence: u64) -> Result<()> {
        let mut stream = self.lease.stream.lock();
        if stream.is_behind(sequence) {
            let what_happened = "the state folder held an older state of the lease than its client has seen";
            return Err(self.lease.end(Reason::LeaseExpired, what_happened));
        }
        stream.acknowledge(sequence);
        Ok(())
    }

    async fn act_on(&self, request: ExecuteRequest, launch: Option<Box<[u8]>>) -> Result<()> {
        self.acknowledge(request.acknowledged_sequence)?;
        match request.action {
            Some(Action::Command(command)) => {
                let deadline = deadline_of(&command);
                self.lease.backlog.room().await;
                if command.kind.as_ref().is_some_and(|kind| self.lease.is_heavy(kind)) {
                    let sink = self.clone();
                    return self
                        .lease
                        .in_background(async move { sink.take(command, deadline, None).await })
                        .await;
                }
                let brings_a_graph = matches!(command.kind, Some(Kind::CreateGraph(_) | Kind::EditGraph(_)));
                self.take(command, deadline, launch).await?;
                // Checking even a small graph takes a while, so the thread's other connections get to run next.
                if brings_a_graph {
                    tokio::task::yield_now().await;
                }
            }
            Some(Action::CancelSequence(sequence)) => self.lease.cancel_command(sequence),
            Some(Action::AttachLeaseId(_)) => {
                refuse!(InvalidRequest, "a command stream attaches once; open another for another lease")
            }
            None => {}
        }
        Ok(())
    }

    async fn take(
        &self,
        command: v1::Command,
        deadline: Option<Instant>,
        launch: Option<Box<[u8]>>,
    ) -> Result<()> {
        let v1::Command { sequence, kind, traceparent, .. } = command;
        let fingerprint = Fingerprint::of(kind.as_ref());
        if !self.is_new(sequence, fingerprint)? {
            return Ok(());
        }
        self.lease.outlive_lost_worker();
        // The command stays untaken, so its client sends it again to the lease that goes on from this one.
        if self.lease.stream.lock().is_frozen() {
            return Err(self.lease.ended().await);
        }
        let mut decoded = self.lease.decode(kind).await;
        decoded.repeatable = launch.map(|message| Repeatable { message, fingerprint });
        let id = CommandId { sequence, fingerprint, trace: TraceParent::parse(traceparent.as_bytes()) };
        if let Some(deferred) = self.start(id, deadline, decoded)? {
            let sink = self.clone();
            let finish = async move { sink.start(id, deadline, deferred.estimate()).map(drop) };
            self.lease.in_background(finish).await?;
        }
        Ok(())
    }

    /// Returns whether this is the next command in sequence. If the command was taken before and has
    /// finished, its reply is sent again.
    fn is_new(&self, sequence: u64, fingerprint: Fingerprint) -> Result<bool> {
        let stream = self.current()?;
        let expected = stream.taken() + 1;
        match sequence.cmp(&expected) {
            Ordering::Equal => return Ok(true),
            Ordering::Less if sequence > 0 => {}
            _ => refuse!(
                OutOfSequence,
                "a command has the sequence number {sequence}, but {expected} comes next; attach again, and go on from there"
            ),
        }
        if stream.fingerprint_of(sequence).is_some_and(|first| first != fingerprint) {
            refuse!(
                OutOfSequence,
                "the sequence number {sequence} was used for another command. Numbers run on through all of a lease's streams, and {expected} comes next; attach again, and go on from there"
            );
        }
        if let Some(response) = stream.finished_reply(sequence) {
            let charge = self.lease.backlog.charge(response.encoded_len() as u64);
            drop(self.outbox.send((Ok(response), Some(charge))));
        }
        Ok(false)
    }

    /// Admits and starts the next command. If it needs a cost estimate first, it is returned instead.
    fn start(
        &self,
        id: CommandId,
        deadline: Option<Instant>,
        decoded: Decoded,
    ) -> Result<Option<Box<Deferred>>> {
        let CommandId { sequence, fingerprint, .. } = id;
        let lease = self.lease.clone();
        let mut stream = self.current()?;
        let mut respond_at_once = |reply| {
            stream.note_taken(sequence);
            stream.respond(id, reply, lease.backlog.charge(0));
            Ok(None)
        };
        let mut job = match lease.admit(decoded) {
            Ok(Admitted::Deferred(deferred)) => return Ok(Some(deferred)),
            Ok(Admitted::Job(job)) => job,
            Ok(Admitted::Done(reply)) => return respond_at_once(Ok(reply)),
            Err(refusal) => return respond_at_once(Err(refusal)),
        };
        let charge = lease.backlog.charge(job.host_bytes);
        let parent = if let Work::Launch(..) = job.work { &lease.cancel_launches } else { &lease.cancel };
        let cancel = parent.child_token();
        let transfer =
            if let Work::Transfer(open) = &mut job.work { Some(open.numbered(sequence)) } else { None };
        stream.add_running(sequence, Running { cancel: Some(cancel.clone()), transfer, fingerprint });
        let caller = Caller::on_stream(&lease.user, stream.presence(), deadline);
        drop(stream);
        let mut running = Box::pin(async move {
            let respond = |reply| lease.stream.lock().respond(id, reply, charge.clone());
            job.run(&lease, caller, cancel, respond).await;
        });
        // The first poll usually gets the job to the worker, so the cost of spawning a task overlaps with the
        // device's work.
        if running.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            tokio::spawn(running);
        }
        Ok(None)
    }

    fn current(&self) -> Result<MutexGuard<'_, CommandStream>> {
        let stream = self.lease.stream.lock();
        if !stream.is_attached_to(&self.outbox) {
            let fenced = || {
                Reason::StreamFenced.error("a newer command stream has taken over this lease; use that one")
            };
            return Err(self.lease.ending().unwrap_or_else(fenced));
        }
        Ok(stream)
    }
}

fn deadline_of(command: &v1::Command) -> Option<Instant> {
    let timeout = Some(command.timeout_us).filter(|&microseconds| microseconds > 0)?;
    Instant::now().checked_add(Duration::from_micros(timeout))
}
