pub mod desk;
mod frozen;
pub mod lab;
pub mod process;
pub mod proxy;
pub mod raw;
mod server;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use telegpu_client::{DType, Dim, Error, GraphDef, HostTensor, NodeDef, Reason};
use telegpu_reference::RawDefinition;

pub use frozen::Frozen;
pub use server::{Backend, Server};
pub use telegpu_reference::counting;

/// Only a test that has already failed waits this long.
pub const DEADLINE: Duration = Duration::from_secs(600);

/// Makes a test on each back end of every named `async fn(Backend)`.
macro_rules! on_both_backends {
    (#[$on_cpu:meta] $($name:ident),* $(,)?) => {
        $crate::support::on_both_backends!(@on cpu, Cpu, $on_cpu, $($name)*);
        $crate::support::on_both_backends!(@on cuda, Cuda, ignore = "needs an NVIDIA GPU", $($name)*);
    };
    ($($name:ident),* $(,)?) => {
        $crate::support::on_both_backends!(#[cfg(test)] $($name),*);
    };
    (@on $module:ident, $backend:ident, $attribute:meta, $($name:ident)*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[$attribute]
            async fn $name() {
                let test = super::$name($crate::support::Backend::$backend);
                tokio::time::timeout($crate::support::DEADLINE, test).await.expect("the test hangs");
            }
        )*}
    };
}
pub(crate) use on_both_backends;

/// Says how many of so many seeded cases to run. CI and a GPU run all of them, and a plain `cargo test` the first fifth.
pub fn sample(backend: Backend, cases: u64) -> u64 {
    let is_whole = backend == Backend::Cuda || std::env::var_os("TELEGPU_TEST_ALL").is_some();
    if is_whole { cases } else { cases / 5 }
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !is_so().await {
        assert!(start.elapsed() < DEADLINE / 5, "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T, Error>, reason: Reason, words: &str) -> Error {
    let error = outcome.expect_err(words);
    assert!(
        error.reason() == reason && error.message().contains(words),
        "wanted {reason:?} with {words:?}, got {error:?}"
    );
    error
}

pub fn tensor(dtype: DType, shape: &[u64], values: &[f64]) -> HostTensor {
    HostTensor::new(shape, values).unwrap().cast(dtype).unwrap()
}

pub fn filled(dtype: DType, shape: &[u64], value: f64) -> HostTensor {
    tensor(dtype, shape, &vec![value; shape.iter().product::<u64>() as usize])
}

/// `sum = x + step`, in f32, for a vector `x` of any length and a scalar `step`.
pub fn adder() -> GraphDef {
    GraphDef::default()
        .input("x", DType::F32, ["n"])
        .input("step", DType::F32, [] as [Dim; 0])
        .node(NodeDef::new("sum", "Add", ["x", "step"]))
        .output("sum")
}

pub fn scalar(value: f64) -> HostTensor {
    filled(DType::F32, &[], value)
}

/// An address that is bound but not listening, so that nothing else can answer there.
pub fn dead_address() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

/// A free address for a server that cannot announce its own. The server may bind it, and the system gives it to no other.
pub fn reserved_address() -> (tokio::net::TcpSocket, String) {
    let (socket, address) = dead_address();
    socket.set_reuseaddr(true).unwrap();
    (socket, address)
}

/// The whole response, with its status line.
pub fn http_get(address: &str, path: &str) -> String {
    use std::io::{Read, Write};
    let (mut socket, mut page) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut page).unwrap();
    page
}
