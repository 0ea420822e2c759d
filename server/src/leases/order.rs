//! Which commands must reach the worker before which.
//!
//! The worker runs what it is sent as if in that order, so a command need not wait for another to
//! finish, only for it to have been sent.

use std::sync::Arc;

use tokio::sync::SetOnce;

/// Set when a command, and all that it had to follow, will send the worker nothing more.
#[derive(Clone, Default)]
struct Sent(Arc<SetOnce<()>>);

impl Sent {
    fn is_pending(&self) -> bool {
        !self.0.initialized()
    }
}

/// A command's place in the order.
#[derive(Default)]
pub struct Place {
    after: Vec<Sent>,
    sent: Sent,
}

/// The unsent commands that use one tensor.
#[derive(Default)]
pub struct Users {
    writer: Option<Sent>,
    readers: Vec<Sent>,
}

impl Place {
    pub fn read(&mut self, users: &mut Users) {
        self.follow(users.writer.clone());
        self.join(users);
    }

    pub fn write(&mut self, users: &mut Users) {
        self.follow(users.writer.replace(self.sent.clone()));
        self.follow(users.readers.drain(..));
    }

    /// Counts among the users, for later writers to follow, without waiting for anyone itself.
    pub fn join(&self, users: &mut Users) {
        // Only when the list is full, or each command would cost as much as the queue is long.
        if users.readers.len() == users.readers.capacity() {
            users.readers.retain(Sent::is_pending);
            users.readers.reserve(users.readers.len());
        }
        users.readers.push(self.sent.clone());
    }

    pub fn is_last_writer(&self, users: &Users) -> bool {
        users.writer.as_ref().is_some_and(|writer| Arc::ptr_eq(&writer.0, &self.sent.0))
    }

    pub async fn reached(&self) {
        for earlier in &self.after {
            earlier.0.wait().await;
        }
    }

    /// Lets later commands go.
    pub fn pass(&self) {
        let _ = self.sent.0.set(());
    }

    fn follow(&mut self, earlier: impl IntoIterator<Item = Sent>) {
        let is_another = |sent: &Sent| sent.is_pending() && !Arc::ptr_eq(&sent.0, &self.sent.0);
        self.after.extend(earlier.into_iter().filter(is_another));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.pass();
    }
}
