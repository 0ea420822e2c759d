//! A thread for each stripe, whatever runtime the caller has, and none of the copying on the caller's.
//! With a runtime each, a stripe stays with its connection and its bytes stay in one core's cache.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};

/// Each thread has a connection of its own, since one connection is limited by one core on each side.
pub(super) const CONNECTIONS: usize = 4;

/// The transfer threads of one process. A forked child inherits the handles without the threads, so it starts its own.
struct Threads {
    process: u32,
    handles: OnceLock<[Option<Handle>; CONNECTIONS]>,
    of_child: OnceLock<Box<Threads>>,
}

/// Gives a thread's runtime, or `None` if the system would not start the thread.
pub(super) fn get(index: usize) -> Option<&'static Handle> {
    static FIRST: OnceLock<Box<Threads>> = OnceLock::new();
    let process = std::process::id();
    let unstarted = || Box::new(Threads { process, handles: OnceLock::new(), of_child: OnceLock::new() });
    let mut threads = FIRST.get_or_init(unstarted);
    while threads.process != process {
        threads = threads.of_child.get_or_init(unstarted);
    }
    threads.handles.get_or_init(|| std::array::from_fn(|_| start().ok()))[index].as_ref()
}

fn start() -> std::io::Result<Handle> {
    let (started, handle) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("telegpu-copy".to_owned()).spawn(move || {
        let runtime: Runtime = Builder::new_current_thread().enable_all().build().ok()?;
        started.send(runtime.handle().clone()).ok()?;
        runtime.block_on(std::future::pending::<Option<()>>())
    })?;
    handle.recv().map_err(std::io::Error::other)
}
