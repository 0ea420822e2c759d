//! Tracks data hazards, which decide the order in which commands must reach the worker.
//!
//! The worker runs what it is sent as if in that order, so a command need not wait for another to finish,
//! only for it to have been sent.

use std::sync::Arc;

use tokio::sync::SetOnce;

/// A flag that is set once a command, and every command that it follows, will send the worker nothing more.
#[derive(Clone, Default)]
struct Sent(Arc<SetOnce<()>>);

impl Sent {
    fn is_pending(&self) -> bool {
        !self.0.initialized()
    }
}

/// A command's place in the order: the commands that it must follow, and the flag that later ones wait for.
#[derive(Default)]
pub struct Place {
    after: Vec<Sent>,
    sent: Sent,
}

/// The unsent commands that use one tensor.
#[derive(Default)]
pub struct Hazards {
    writer: Option<Sent>,
    readers: Vec<Sent>,
}

impl Hazards {
    /// Returns whether a command that reads the tensor, or with `is_written` writes it, could be sent now.
    pub fn are_clear(&self, is_written: bool) -> bool {
        let readers = if is_written { &self.readers[..] } else { &[] };
        !self.writer.iter().chain(readers).any(Sent::is_pending)
    }

    /// Notes a writer that was sent at once, and so needs no place. No earlier command is the last writer any more.
    pub fn note_sent_write(&mut self) {
        self.writer = None;
        self.readers.clear();
    }
}

impl Place {
    pub fn read(&mut self, hazards: &mut Hazards) {
        self.follow(hazards.writer.clone());
        self.join(hazards);
    }

    pub fn write(&mut self, hazards: &mut Hazards) {
        self.follow(hazards.writer.replace(self.sent.clone()));
        self.follow(hazards.readers.drain(..));
    }

    /// Adds this command to the readers that later writers must follow, without making it wait for anything.
    pub fn join(&self, hazards: &mut Hazards) {
        // Sent readers are pruned only when the list is full. Otherwise each command would scan the whole queue.
        if hazards.readers.len() == hazards.readers.capacity() {
            hazards.readers.retain(Sent::is_pending);
            hazards.readers.reserve(hazards.readers.len());
        }
        hazards.readers.push(self.sent.clone());
    }

    pub fn is_last_writer(&self, hazards: &Hazards) -> bool {
        hazards.writer.as_ref().is_some_and(|writer| Arc::ptr_eq(&writer.0, &self.sent.0))
    }

    pub async fn reached(&self) {
        for earlier in &self.after {
            earlier.0.wait().await;
        }
    }

    /// Marks this command as sent, which releases the commands that follow it.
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
