//! A bound on commands that have been taken but not answered.

use std::sync::Arc;

use telegpu_graph::{Result, Size, refuse};
use tokio::sync::watch;

use crate::config::Limits;

/// A command's size is only known once it is checked, so the last one in may pass the bound.
pub struct Backlog {
    limit: Load,
    load: watch::Sender<Load>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    commands: usize,
    bytes: u64,
}

/// One command's share, until this is dropped.
pub struct Charge {
    backlog: Arc<Backlog>,
    bytes: u64,
}

impl Backlog {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let limit = Load { commands: limits.max_queued_commands.get(), bytes: limits.max_queued_bytes };
        Arc::new(Self { limit, load: watch::Sender::default() })
    }

    fn has_room(&self, load: &Load) -> bool {
        load.commands < self.limit.commands && load.bytes < self.limit.bytes
    }

    pub async fn room(&self) {
        drop(self.load.subscribe().wait_for(|load| self.has_room(load)).await);
    }

    pub fn refuse_if_full(&self) -> Result<()> {
        let load = *self.load.borrow();
        if !self.has_room(&load) {
            refuse!(
                QueueFull,
                "{} commands with {} are waiting, and the limits are {} and {}; try again when some have finished",
                load.commands,
                Size(load.bytes),
                self.limit.commands,
                Size(self.limit.bytes)
            );
        }
        Ok(())
    }

    pub fn charge(self: &Arc<Self>, bytes: u64) -> Arc<Charge> {
        self.load.send_if_modified(|load| {
            *load = Load { commands: load.commands + 1, bytes: load.bytes + bytes };
            false
        });
        Arc::new(Charge { backlog: self.clone(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.backlog.load.send_if_modified(|load| {
            let was_full = !self.backlog.has_room(load);
            *load = Load { commands: load.commands - 1, bytes: load.bytes - self.bytes };
            was_full
        });
    }
}
