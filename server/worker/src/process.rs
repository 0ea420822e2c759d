//! Starts the worker process, and ends it when the front has gone.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};
use rustix::process::{Signal, getpid, kill_process};
use telegpu_compiler::Backend;
use telegpu_cpu::Cpu;
use telegpu_cuda::{Cuda, Options};
use telegpu_graph::Result;
use telegpu_ipc::HEARTBEAT;
use telegpu_ipc::messages::{BackendKind, FromWorker, Settings, ToWorker};
use telegpu_shm::{Region, Side, Tally, receive_regions};

use crate::host::HostMemory;
use crate::worker::{Front, Worker};

/// Runs a worker whose standard input is its socket to the front, until the front closes that.
pub fn main() -> io::Result<()> {
    abort_on_panic();
    ignore_stop_signals();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let [channel, arena, tally] = receive_regions(&socket)?;
    keep_in_touch(socket.try_clone()?);
    let mut front = Front::open(channel, socket, Side::Child)?;
    front.channel.watcher().start_polling();

    let outcome = match first_message(&mut front)? {
        ToWorker::Start(settings) => match settings.backend {
            BackendKind::Cuda => {
                let libraries = serde_json::from_str(&settings.libraries)?;
                let options =
                    Options { kernel_cache: settings.kernel_cache.as_deref(), autotunes: settings.autotunes };
                let cuda = Cuda::open(&libraries, settings.device, options);
                let cuda = cuda.and_then(Cuda::with_measured_rates);
                serve(cuda, arena, front, Tally::open(tally), &settings)
            }
            BackendKind::Cpu => {
                serve(Ok(Cpu::new(settings.devices)), arena, front, Tally::open(tally), &settings)
            }
        },
        _ => Err(io::Error::other("the front's first message was not a start")),
    };
    match outcome {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

fn first_message(front: &mut Front) -> io::Result<ToWorker> {
    loop {
        match front.receive()? {
            Some(message) => return Ok(message),
            None => front.channel.sleep(Duration::from_secs(1))?,
        }
    }
}

fn serve<B: Backend>(
    backend: Result<B>,
    arena: Region,
    mut front: Front,
    tally: Tally,
    settings: &Settings,
) -> io::Result<()> {
    match backend.and_then(|backend| Ok((HostMemory::new(&backend, arena)?, backend.memory()?, backend))) {
        Ok((host, memory, backend)) => {
            Worker::new(backend, host, memory.total, front, tally, settings).serve()
        }
        Err(error) => front.send(&FromWorker::Started(Err(error))),
    }
}

/// Makes any panic end the process, which the front then replaces. A thread that unwound alone would leave
/// its callers waiting.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// `pkill telegpud` and many service managers signal every process at once. The front then still needs this one, to save the leases.
#[allow(unsafe_code)]
fn ignore_stop_signals() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: This installs no handler, so no code runs in a signal's context.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Shows the front that this process runs, and kills it soon after the front's socket closes. The main thread
/// normally exits first, but it may be stuck in the driver.
fn keep_in_touch(socket: UnixStream) {
    const TIME_TO_LEAVE: Duration = Duration::from_secs(2);
    let period = Timespec::try_from(HEARTBEAT).ok();
    std::thread::spawn(move || {
        while !matches!(poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], period.as_ref()), Ok(1..)) {
            let _ = send(&socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        std::thread::sleep(TIME_TO_LEAVE);
        kill_process(getpid(), Signal::KILL)
    });
}
