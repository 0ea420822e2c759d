//! Ctrl-C, and the other signals that ask the command to stop.

const INTERRUPTED: i32 = 130;

/// Completes at the next signal. If signals cannot be watched, it never does.
pub async fn stop_signal() {
    if next_signal().await.is_err() {
        std::future::pending().await
    }
}

/// A signal's handler cannot be removed, so once there is one, signals must be answered for the rest of the program.
pub fn exit_on_next_signal() {
    tokio::spawn(async {
        stop_signal().await;
        exit_interrupted();
    });
}

/// Makes a write past `ulimit -f` fail with an error. The signal would end the program, and leave a part of the file.
pub fn survive_file_size_limit() {
    #[cfg(unix)]
    drop(signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default()));
}

pub fn exit_interrupted() -> ! {
    let _no_half_written_file = telegpu_files::WRITING.lock();
    std::process::exit(INTERRUPTED)
}

#[cfg(unix)]
async fn next_signal() -> std::io::Result<()> {
    use std::io::IsTerminal;
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    // Under nohup, stderr is no terminal, and a hang-up must stay ignored.
    let mut hang_up =
        signal(if std::io::stderr().is_terminal() { SignalKind::hangup() } else { SignalKind::terminate() })?;
    tokio::select! {
        _ = hang_up.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}

#[cfg(not(unix))]
async fn next_signal() -> std::io::Result<()> {
    tokio::signal::ctrl_c().await
}
