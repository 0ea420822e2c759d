//! A lease's command stream, which outlives the connections that carry it.

use std::cmp::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_proto::v1::{self, ExecuteRequest, ExecuteResponse};
use tokio::sync::{Notify, mpsc, watch};

use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::Lease;
use super::backlog::Charge;
use super::job::Work;
use super::lease::Decoded;
use super::replies::Replies;
use super::transfer::Transfer;
use crate::config::Limits;
use crate::logging;
use crate::scheduler::Caller;
use crate::users::User;

/// A reply counts as backlog until the connection takes it, so a caller who stops reading is not read either.
type Outgoing = (Result<ExecuteResponse>, Option<Arc<Charge>>);
type Outbox = mpsc::UnboundedSender<Outgoing>;

pub(super) struct CommandStream {
    user: User,
    /// The sequence number of the last command that was taken.
    taken: u64,
    running: HashMap<u64, Running>,
    /// Told when a command is taken, and when the last one ends.
    progress: Arc<Notify>,
    replies: Replies,
    outbox: Option<Outbox>,
    /// The other end of the latest outbox.
    unread: Weak<Mutex<mpsc::UnboundedReceiver<Outgoing>>>,
    is_attached: watch::Sender<bool>,
}

struct Running {
    cancel: CancellationToken,
    transfer: Option<Arc<Transfer>>,
}

/// One call's hold on the stream, until a newer call fences it or it is dropped.
pub struct Attachment {
    pub lease: Arc<Lease>,
    outbox: Outbox,
    fenced: watch::Receiver<bool>,
}

impl CommandStream {
    pub fn new(limits: &Limits, user: &User) -> Self {
        Self {
            user: user.clone(),
            taken: 0,
            running: HashMap::default(),
            progress: Arc::default(),
            replies: Replies::new(
                limits.max_queued_bytes.saturating_add(2 * limits.max_message),
                user.quotas.kept_reply_bytes.count(0),
            ),
            unread: Weak::new(),
            outbox: None,
            is_attached: watch::Sender::default(),
        }
    }

    fn respond(&mut self, sequence: u64, reply: Result<Reply>, charge: Arc<Charge>) {
        match &reply {
            Ok(_) => metrics::counter!("telegpu_commands_total", "outcome" => "OK").increment(1),
            Err(error) => {
                metrics::counter!("telegpu_commands_total", "outcome" => error.reason().name()).increment(1)
            }
        }
        let noted = |error| logging::noted(error, logging::new_request_id(), Some(&self.user), "Execute");
        let outcome = reply.map_or_else(|error| Some(Outcome::Error(noted(error).into())), Reply::encode);
        let response = ExecuteResponse { sequence, outcome };
        self.replies.keep(response.clone());
        if let Some(outbox) = &self.outbox {
            drop(outbox.send((Ok(response), Some(charge))));
        }
        if self.running.remove(&sequence).is_some() && self.running.is_empty() {
            self.progress.notify_waiters();
        }
    }
}

impl Lease {
    /// Takes over the stream. Commands go in through the attachment, and replies come out of the other.
    pub fn attach(self: Arc<Self>) -> (Attachment, impl Stream<Item = Result<ExecuteResponse>>) {
        let (outbox, replies) = mpsc::unbounded_channel();
        let (replies, mut stream) = (Arc::new(Mutex::new(replies)), self.stream.lock());
        // What a dead connection never took must not fill the backlog. Those replies are kept anyway.
        if let Some(unread) = std::mem::replace(&mut stream.unread, Arc::downgrade(&replies)).upgrade() {
            while unread.lock().try_recv().is_ok() {}
        }
        stream.outbox = Some(outbox.clone());
        stream.is_attached.send_replace(true);
        let fenced = stream.is_attached.subscribe();
        drop(stream);
        let replies = futures_util::stream::poll_fn(move |context| replies.lock().poll_recv(context));
        (Attachment { lease: self, outbox, fenced }, replies.map(|(reply, _charge)| reply))
    }

    pub fn cancel_command(&self, sequence: u64) {
        if let Some(running) = self.stream.lock().running.get(&sequence) {
            running.cancel.cancel();
        }
    }

    async fn stream_reaches(&self, is_there: impl Fn(&CommandStream) -> bool) {
        let progress = self.stream.lock().progress.clone();
        loop {
            let step = progress.notified();
            if is_there(&self.stream.lock()) {
                return;
            }
            step.await;
        }
    }

    /// The transfer that a command began, once that command has come.
    pub(super) async fn transfer(&self, sequence: u64) -> Result<Arc<Transfer>> {
        loop {
            let patience = self.limits.transfer_timeout;
            tokio::select! {
                biased;
                () = self.stream_reaches(|stream| stream.taken >= sequence) => break,
                cause = self.ended() => return Err(cause),
                () = tokio::time::sleep(patience) => {
                    if self.backlog.refuse_if_full().is_ok() {
                        refuse!(TransferNotFound, "command {sequence} did not come within {patience:?}; check the sequence number");
                    }
                }
            }
        }
        let stream = self.stream.lock();
        if let Some(transfer) = stream.running.get(&sequence).and_then(|running| running.transfer.clone()) {
            return Ok(transfer);
        }
        match stream.replies.repeat(sequence).outcome {
            Some(Outcome::Error(cause)) if cause.reason != Reason::ReplyLost.name() => Err(cause.into()),
            _ => refuse!(
                TransferNotFound,
                "command {sequence} is not an open BeginUpload or BeginDownload; check the sequence number"
            ),
        }
    }
}

impl Attachment {
    /// Any message but a stream's first. It waits until the lease has room for a command.
    pub async fn act_on(&self, message: ExecuteRequest) -> Result<()> {
        self.acknowledge(message.acknowledged_sequence);
        match message.action {
            Some(Action::Command(command)) => {
                self.lease.backlog.room().await;
                self.take(command).await?;
            }
            Some(Action::CancelSequence(sequence)) => self.lease.cancel_command(sequence),
            Some(Action::AttachLeaseId(_)) => {
                refuse!(InvalidRequest, "a command stream attaches once; open another for another lease")
            }
            None => {}
        }
        Ok(())
    }

    pub fn acknowledge(&self, sequence: u64) {
        let mut stream = self.lease.stream.lock();
        let taken = stream.taken;
        stream.replies.acknowledge(sequence.min(taken));
    }

    /// An error here ends the call. A command's own failure goes into its reply.
    async fn take(&self, v1::Command { sequence, kind }: v1::Command) -> Result<()> {
        let decoded = self.lease.decode(kind).await;
        // It goes as far as it can at once, usually to the worker. A task for the rest is made while the device works.
        if let Some(mut job) = self.place(sequence, decoded)?
            && job.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        {
            tokio::spawn(job);
        }
        Ok(())
    }

    fn place(&self, sequence: u64, decoded: Decoded) -> Result<Option<BoxFuture<'static, ()>>> {
        let mut stream = self.current()?;
        let expected = stream.taken + 1;
        match sequence.cmp(&expected) {
            Ordering::Equal => return Ok(self.start(&mut stream, sequence, decoded)),
            Ordering::Less if stream.running.contains_key(&sequence) => {}
            Ordering::Less if sequence > 0 => {
                let response = stream.replies.repeat(sequence);
                let charge = self.lease.backlog.charge(response.encoded_len() as u64);
                drop(self.outbox.send((Ok(response), Some(charge))));
            }
            _ => refuse!(
                OutOfSequence,
                "a command has the sequence number {sequence}, but {expected} comes next; attach again, and go on from there"
            ),
        }
        Ok(None)
    }

    fn start(
        &self,
        stream: &mut CommandStream,
        sequence: u64,
        Decoded { command, targets, bytes }: Decoded,
    ) -> Option<BoxFuture<'static, ()>> {
        let lease = self.lease.clone();
        stream.taken = sequence;
        stream.progress.notify_waiters();
        match lease.admit(command, targets) {
            Ok(Some(mut job)) => {
                let (charge, cancel) =
                    (lease.backlog.charge(bytes + job.reply_bytes), lease.cancel.child_token());
                let transfer = if let Work::Transfer(open) = &mut job.work {
                    Some(open.numbered(sequence))
                } else {
                    None
                };
                stream.running.insert(sequence, Running { cancel: cancel.clone(), transfer });
                let caller =
                    Caller { user: lease.user.clone(), presence: Some(stream.is_attached.subscribe()) };
                Some(Box::pin(async move {
                    job.run(&lease, caller, cancel, |reply| {
                        lease.stream.lock().respond(sequence, reply, charge.clone())
                    })
                    .await;
                }))
            }
            done => {
                stream.respond(sequence, done.map(|_| Reply::Done), lease.backlog.charge(0));
                None
            }
        }
    }

    /// Waits until every command has been answered.
    pub async fn drained(&self) {
        self.lease.stream_reaches(|stream| stream.running.is_empty()).await;
    }

    /// Waits until this call has no further use, and says why, unless its caller has gone.
    pub async fn interrupted(&self) -> Option<Error> {
        // In a set it has a waker of its own, and is not polled for every message.
        FuturesUnordered::from_iter([self.interruption()]).next().await.flatten()
    }

    async fn interruption(&self) -> Option<Error> {
        let mut changes = self.fenced.clone();
        loop {
            tokio::select! {
                cause = self.lease.ended() => return Some(cause),
                () = self.outbox.closed() => return None,
                _ = changes.changed() => {
                    if let Err(fenced) = self.current().map(drop) {
                        return Some(fenced);
                    }
                }
            }
        }
    }

    pub fn end_with(self, cause: Error) {
        let cause = logging::noted(cause, logging::new_request_id(), Some(&self.lease.user), "Execute");
        drop(self.outbox.send((Err(cause), None)));
    }

    fn current(&self) -> Result<MutexGuard<'_, CommandStream>> {
        let stream = self.lease.stream.lock();
        if !stream.outbox.as_ref().is_some_and(|current| current.same_channel(&self.outbox)) {
            refuse!(StreamFenced, "a newer command stream has taken over this lease; use that one");
        }
        Ok(stream)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Ok(mut stream) = self.current() {
            stream.outbox = None;
            stream.is_attached.send_replace(false);
        }
    }
}
