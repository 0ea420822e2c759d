//! New leases for lost ones.

use std::future::ready;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use rustix::process::Signal;
use telegpu_client::{Client, Healing, Options, Reason, Tensor};

use super::row;
use crate::support::process::signal;
use crate::support::proxy::Proxy;
use crate::support::{Backend, Frozen, Server, assert_refused, counting, eventually, on_both_backends};

on_both_backends!(the_set_up_runs_once_for_each_loss_and_every_call_goes_on);

/// Its weight is a row of twos. The count says how often it has been set up.
async fn healing(gpu: &Client) -> (Healing<Tensor>, Arc<AtomicU32>) {
    let set_ups = Arc::new(AtomicU32::new(0));
    let counted = set_ups.clone();
    let set_up = move |gpu: Client| {
        counted.fetch_add(1, SeqCst);
        ready(gpu.upload(&row(2.0)))
    };
    (gpu.healing(set_up).await.unwrap(), set_ups)
}

async fn assert_64_tasks_compute(weight: &Healing<Tensor>) {
    let tasks = (0..64).map(|value| {
        let weight = weight.clone();
        tokio::spawn(async move {
            let x = row(value.into());
            let product = weight.run(|resident| weight.client().gemm(&x, &*resident).trans_b(true)).await;
            assert_eq!(product.unwrap().to_f64_vec(), [f64::from(2 * 65_536 * value)]);
        })
    });
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
}

async fn the_set_up_runs_once_for_each_loss_and_every_call_goes_on(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (weight, set_ups) = healing(&gpu).await;
    let connection = gpu.connection();
    connection.end_lease(connection.usage().await.unwrap().leases[0].number).await.unwrap();
    assert_64_tasks_compute(&weight).await;
    signal(server.device().await.worker_pid, Signal::KILL);
    assert_64_tasks_compute(&weight).await;
    assert_eq!((set_ups.load(SeqCst), server.device().await.leases, weight.is_ready()), (3, 1, true));

    gpu.close().await.unwrap();
    assert_refused(weight.run(|_| ready(Ok(()))).await, Reason::LeaseNotFound, "heals no more");
    assert_eq!(server.device().await.leases, 0);
}

#[tokio::test]
async fn it_moves_away_from_a_worker_that_stands_still() {
    let server = Server::start(Backend::Cpu, "--devices 0,1");
    let (weight, set_ups) = healing(&server.client().await).await;
    let _frozen = Frozen::new(server.device().await.worker_pid);
    assert_64_tasks_compute(&weight).await;
    assert_eq!((set_ups.load(SeqCst), weight.client().device()), (2, "cpu:1".to_owned()));
}

#[tokio::test]
async fn it_also_moves_away_from_one_that_stops_during_a_set_up() {
    let server = Server::start(Backend::Cpu, "--devices 0,1");
    let gpu = server.client().await;
    let devices = gpu.connection().devices().await.unwrap();
    let frozen = Arc::new(Mutex::new(Vec::new()));
    let set_ups = AtomicU32::new(0);
    let set_up = move |gpu: Client| {
        if set_ups.fetch_add(1, SeqCst) == 1 {
            let device = devices.iter().find(|device| device.label == gpu.device()).unwrap();
            frozen.lock().unwrap().push(Frozen::new(device.worker_pid));
        }
        ready(gpu.upload(&row(2.0)))
    };
    let weight = gpu.healing(set_up).await.unwrap();
    let connection = gpu.connection();
    connection.end_lease(connection.usage().await.unwrap().leases[0].number).await.unwrap();
    assert_64_tasks_compute(&weight).await;
    weight.close().await.unwrap();
}

#[tokio::test]
async fn a_lease_that_outlives_an_outage_is_not_set_up_again() {
    let server = Server::start(Backend::Cpu, "");
    let proxy = Proxy::to(server.address()).await;
    let (weight, set_ups) = healing(&proxy.client().await).await;
    proxy.go_down();
    eventually("it is not ready", async || !weight.is_ready()).await;
    proxy.restart();
    eventually("it is back", async || {
        weight.is_ready() && weight.run(async |x| x.download().await).await.is_ok()
    })
    .await;
    assert_eq!(set_ups.load(SeqCst), 1);
}

#[tokio::test]
async fn a_set_up_whose_tensor_fails_is_reported_and_tried_again() {
    let server = Server::start(Backend::Cpu, "--device-memory 6MiB");
    let gpu = server.client().await;
    let too_large = gpu.healing(|gpu| ready(gpu.upload(&counting(2 << 20, 0)))).await;
    assert_refused(too_large, Reason::OutOfMemory, "");

    let length = Arc::new(AtomicU32::new(4));
    let wanted = length.clone();
    let weight =
        gpu.healing(move |gpu| ready(gpu.upload(&counting(wanted.load(SeqCst).into(), 0)))).await.unwrap();
    length.store(2 << 20, SeqCst);
    signal(server.device().await.worker_pid, Signal::KILL);
    let download = || weight.run(async |x| x.download().await);
    assert_refused(download().await, Reason::OutOfMemory, "the set-up failed");
    length.store(5, SeqCst);
    eventually("it heals", async || download().await == Ok(counting(5, 0))).await;
}

#[tokio::test]
async fn many_tasks_that_reopen_after_a_restart_share_one_new_lease() {
    let mut server = Server::start(Backend::Cpu, "");
    let proxy = Proxy::to(server.address()).await;
    let gpu = Options::default().connect(&proxy.address).await.unwrap();
    let old = gpu.upload(&counting(4, 0)).unwrap();
    old.ready().await.unwrap();
    server.daemon.child.kill().unwrap();
    let server = Server::start(Backend::Cpu, "");
    proxy.lead_to(server.address());
    assert!(assert_refused(old.download().await, Reason::LeaseNotFound, "restarted").is_lease_lost());

    let recover = async |start| {
        tokio::time::sleep(std::time::Duration::from_millis(start)).await;
        gpu.reopen().await.unwrap();
        gpu.upload(&counting(4, start)).unwrap()
    };
    let tensors = join_all((0..64).map(recover)).await;
    for tensor in &tensors {
        gpu.gemm(tensor, &tensors[0]).await.unwrap();
    }
    assert_eq!(server.device().await.leases, 1);
    assert!(
        assert_refused(gpu.gemm(&old, &old).await, Reason::HandleNotFound, "another lease").is_lease_lost()
    );
}
