//! A result that is on its way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::command::Reply;

use crate::call::{Scope, until};
use crate::commands::Ticket;
use crate::lease::Lease;

/// The outcome of a command that is already queued. Await it, or drop it if it is of no interest.
///
/// Dropping it cancels the command only if all of its results were coming back here. Its deadline counts from when
/// the command was queued.
pub struct Pending<T> {
    outcome: BoxFuture<'static, Result<T>>,
    lease: Arc<Lease>,
    ticket: Ticket,
    cancels_on_drop: bool,
}

impl<T> Pending<T> {
    pub(crate) fn new<F>(
        lease: Arc<Lease>,
        ticket: Ticket,
        finish: impl FnOnce(Reply) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<T>> + Send,
        T: 'static,
    {
        let commands = lease.commands.clone();
        let deadline = Scope::current().deadline_or(commands.settings.timeout);
        let awaited = ticket.clone();
        let outcome = async move { finish(commands.wait(&awaited).await?).await };
        let outcome: BoxFuture<_> = match deadline {
            Some(_) => Box::pin(until(deadline, outcome)),
            None => Box::pin(outcome),
        };
        Self { outcome, lease, ticket, cancels_on_drop: true }
    }

    /// Lets the command go on after a drop, since what it writes stays on the device.
    pub(crate) fn outliving_drop(mut self, outlives: bool) -> Self {
        self.cancels_on_drop = !outlives;
        self
    }

    /// Withdraws the command, as far as it has not reached the device. If that is in time, it fails
    /// with [`Reason::Cancelled`], and so does whatever reads the tensors that it would have written.
    pub fn cancel(&self) {
        self.lease.commands.cancel(&self.ticket);
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        let outcome = self.outcome.as_mut().poll(context);
        // A command that has succeeded leaves nothing to cancel.
        self.cancels_on_drop &= !matches!(outcome, Poll::Ready(Ok(_)));
        outcome
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_answered", &self.ticket.is_settled()).finish_non_exhaustive()
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.cancel();
        }
    }
}

pub(crate) fn unexpected_reply() -> Error {
    Reason::Internal.error("the server's reply does not fit the command")
}
