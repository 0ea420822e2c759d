//! Time limits on callers, which do not count the time for which this process was paused.
//!
//! A migration or a debugger can stop the server for minutes, and no caller is to blame for that silence.

use std::io;
use std::time::Duration;

/// A wait is cut into this many steps, so that a pause of any length uses up at most one of them.
const STEPS: u32 = 8;

pub async fn sleep(duration: Duration) {
    for _ in 0..STEPS {
        tokio::time::sleep(duration / STEPS).await;
    }
}

pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> io::Result<T> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = sleep(limit) => Err(io::ErrorKind::TimedOut.into()),
    }
}
