//! Callers that run their connection themselves, and a front that reads a socket itself. Neither happens by default
//! on a machine with few cores.

use std::time::Duration;

use futures_util::future::join_all;
use telegpu_client::{Client, DType, Options, Reason};

use crate::support::proxy::Proxy;
use crate::support::{Backend, Server, adder, filled, scalar};

const LAUNCHES: u32 = 100;

async fn polling_client(address: &str) -> Client {
    Options::default().spin(Duration::from_millis(5)).same_host(false).connect(address).await.unwrap()
}

fn polling_server() -> Server {
    Server::start(Backend::Cpu, "--spin 2ms --threads 1")
}

/// Awaits launches that each add 1 to a tensor, and calls `between` with the number of each.
async fn count_up(gpu: &Client, between: impl Fn(u32)) {
    let graph = gpu.build_graph(&adder()).unwrap();
    let count = gpu.upload(&filled(DType::F32, &[3], 0.0)).unwrap();
    let one = gpu.upload(&scalar(1.0)).unwrap();
    for number in 0..LAUNCHES {
        graph.launch().input("x", &count).input("step", &one).output("sum", &count).await.unwrap();
        between(number);
    }
    assert_eq!(count.download().await.unwrap(), filled(DType::F32, &[3], LAUNCHES.into()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn callers_on_many_threads_share_their_connections() {
    let server = polling_server();
    let first = polling_client(server.address()).await;
    count_up(&first, |_| ()).await;
    let second = polling_client(server.address()).await;
    let tasks = [&first, &first, &first, &second].map(Client::clone);
    for outcome in join_all(tasks.map(|gpu| tokio::spawn(async move { count_up(&gpu, |_| ()).await }))).await
    {
        outcome.unwrap();
    }
}

#[tokio::test]
async fn a_caller_goes_on_with_the_socket_of_a_new_connection() {
    let server = polling_server();
    let proxy = Proxy::to(server.address()).await;
    let cut = |number| {
        if number % 30 == 20 {
            proxy.restart();
        }
    };
    count_up(&polling_client(&proxy.address).await, cut).await;
}

#[test]
fn a_caller_on_another_runtime_runs_the_connection_until_its_own_has_gone() {
    let own = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let other = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let server = other.block_on(async { polling_server() });
    let gpu = own.block_on(polling_client(server.address()));
    other.block_on(count_up(&gpu, |_| ()));
    drop(own);
    let error = other.block_on(gpu.connection().server_info()).unwrap_err();
    assert_eq!(error.reason(), Reason::Unreachable);
}
