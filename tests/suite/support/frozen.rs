//! A process that stands still.

use rustix::process::{Pid, Signal, kill_process};

use super::process::signal;

/// Stops a process until this is dropped.
pub struct Frozen(Pid);

impl Frozen {
    pub fn new(process_id: u32) -> Self {
        signal(process_id, Signal::STOP);
        Self(Pid::from_raw(process_id as i32).unwrap())
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}
