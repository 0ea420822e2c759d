//! Files that are loaded again when they change.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use telegpu_graph::printable;

/// A changed file is loaded once it has been left alone for this long, since a half-written one can be valid too.
const SETTLE_TIME: Duration = Duration::from_millis(500);
/// A load can fail for a cause outside the file, such as a lack of file descriptors, so it is tried again.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// A file's inode, size and change time, which differ whenever it is written or replaced. A missing file has none.
type Stamp = Option<[i64; 4]>;

/// Says when files are to be loaded again. If that fails, what was loaded before stays.
pub struct Watched {
    /// The name for the files' contents in the log, such as "users".
    what: &'static str,
    paths: Vec<PathBuf>,
    stamps: Vec<Stamp>,
    state: State,
    problem: Option<String>,
}

#[derive(Clone, Copy)]
enum State {
    Loaded,
    Settling { until: Instant },
    Failed { retry_at: Instant },
}

impl Watched {
    /// Starts to watch the files. Call it before the first load, so that no change is missed.
    pub fn new(what: &'static str, paths: Vec<PathBuf>) -> Self {
        Self { what, stamps: stamps(&paths), paths, state: State::Loaded, problem: None }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Returns why the latest load failed, if it did.
    pub fn problem(&self) -> Option<&String> {
        self.problem.as_ref()
    }

    /// Looks at the files, and says whether they have changed since the last look.
    pub fn notice_change(&mut self) -> bool {
        let stamps = stamps(&self.paths);
        if stamps == self.stamps {
            return false;
        }
        self.stamps = stamps;
        self.state = State::Settling { until: Instant::now() + SETTLE_TIME };
        true
    }

    /// Returns the time at which a recent change will count as complete, if there is one.
    pub fn settles_at(&self) -> Option<Instant> {
        match self.state {
            State::Settling { until } => Some(until),
            State::Loaded | State::Failed { .. } => None,
        }
    }

    pub fn is_due(&self, when: Reload) -> bool {
        match self.state {
            State::Loaded | State::Failed { .. } if when == Reload::Now => true,
            State::Loaded => false,
            State::Settling { until: time } | State::Failed { retry_at: time } => time <= Instant::now(),
        }
    }

    /// Passes the result of `read` to `adopt`, unless the files have changed since they were last looked at.
    pub fn reload<T>(
        &mut self,
        read: impl FnOnce(&[PathBuf]) -> Result<T>,
        adopt: impl FnOnce(T) -> Result<()>,
    ) {
        let contents = read(&self.paths);
        if self.notice_change() {
            return;
        }
        match contents.and_then(adopt) {
            Ok(()) => {
                tracing::info!("reloaded the {}", self.what);
                self.state = State::Loaded;
                self.problem = None;
            }
            Err(error) => {
                let problem = printable(&format!("{error:#}"));
                if self.problem.as_ref() != Some(&problem) {
                    tracing::error!("keeping the old {}: {problem}", self.what);
                }
                self.state = State::Failed { retry_at: Instant::now() + RETRY_PERIOD };
                self.problem = Some(problem);
            }
        }
    }
}

/// When a reload takes place.
#[derive(Clone, Copy, PartialEq)]
pub enum Reload {
    /// Reloads once a change has settled, or a failed load is due to be tried again.
    WhenDue,
    /// Reloads at once, changed or not, as an admin asks with SIGHUP. A change that may be half written still
    /// settles first.
    Now,
}

fn stamps(paths: &[PathBuf]) -> Vec<Stamp> {
    let stamp = |file: Metadata| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()];
    paths.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}
