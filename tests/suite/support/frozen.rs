//! A process that stands still.

use rustix::process::{Pid, Signal, kill_process};

use super::process::signal;

/// Stops a process until this is dropped.
pub struct Frozen(Pid);

impl Frozen {
    pub fn new(process_id: u32) -> Self {
        signal(process_id, Signal::STOP);
        // On a busy machine, the threads go on until one of them has had its turn to take the signal.
        while runs(process_id) {
            std::thread::yield_now();
        }
        Self(Pid::from_raw(process_id as i32).unwrap())
    }
}

fn runs(process_id: u32) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{process_id}/task")).unwrap().flatten();
    threads.any(|thread| {
        std::fs::read_to_string(thread.path().join("status"))
            .is_ok_and(|status| !status.contains("(stopped)"))
    })
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}
