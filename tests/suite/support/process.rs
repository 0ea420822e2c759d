//! Starting the real binaries. The benchmarks use this too.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;

/// `TELEGPU_BIN_DIR` says where the binaries are, for tests that were built on another machine.
pub fn command(name: &str) -> Command {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_telegpud")).with_file_name("");
    let mut command =
        Command::new(std::env::var_os("TELEGPU_BIN_DIR").map_or(built, PathBuf::from).join(name));
    for variable in ["TELEGPU_SERVER", "TELEGPU_TOKEN", "TELEGPU_CA"] {
        command.env_remove(variable);
    }
    // A folder that does not exist, so that no saved login is found.
    command.env("XDG_CONFIG_HOME", Path::new(command.get_program()).join("none"));
    // The tests share their compiled kernels with each other, but not with the user's own server.
    let user = rustix::process::geteuid().as_raw();
    command.env("XDG_CACHE_HOME", std::env::temp_dir().join(format!("telegpu-tests-{user}")));
    command
}

pub fn signal(process_id: u32, signal: Signal) {
    kill_process(Pid::from_raw(process_id as i32).unwrap(), signal).unwrap();
}

pub type Channel = InterceptedService<tonic::transport::Channel, Token>;

#[derive(Clone)]
pub struct Token(Option<String>);

impl Interceptor for Token {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        Ok(request)
    }
}

/// A new connection with gRPC's default settings.
pub fn channel(address: &str, token: Option<&str>) -> Channel {
    InterceptedService::new(
        Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy(),
        Token(token.map(str::to_owned)),
    )
}

/// A telegpud on a free loopback port, stopped on drop.
pub struct Daemon {
    pub address: String,
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        Self::start_at(command, "127.0.0.1:0")
    }

    pub fn start_at(command: &mut Command, address: &str) -> Self {
        let mut child = command.args(["--listen", address]).stdout(Stdio::piped()).spawn().unwrap();
        let mut daemon =
            Self { address: String::new(), stdout: BufReader::new(child.stdout.take().unwrap()), child };
        daemon.address = daemon.announcement("listening on ");
        daemon
    }

    pub fn announcement(&mut self, prefix: &str) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end()
            .strip_prefix(prefix)
            .unwrap_or_else(|| panic!("the server said {line:?}, not {prefix:?}"))
            .to_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            signal(self.child.id(), Signal::INT);
            let _ = self.child.wait();
        }
    }
}
