//! How leases and workers end.

use rustix::process::Signal;
use telegpu_client::{Options, Reason};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::support::process::signal;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, on_both_backends, scalar,
};

on_both_backends!(
    handles_and_leases_free_themselves,
    another_leases_handle_is_not_found,
    an_unrenewed_lease_expires_and_says_what_was_lost,
    a_killed_worker_is_replaced_and_its_leases_say_so,
    a_killed_worker_that_was_stuck_is_replaced,
    a_killed_front_takes_its_worker_with_it,
);

async fn handles_and_leases_free_themselves(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (graph, kept, dropped) = (
        gpu.build_graph(&adder()).unwrap(),
        gpu.upload(&counting(4, 0)).unwrap(),
        gpu.upload(&counting(4, 0)).unwrap(),
    );
    let holds = async |counts| {
        server
            .wait_until("the counts match", |device| (device.leases, device.tensors, device.graphs) == counts)
            .await
    };
    holds((1, 2, 1)).await;
    drop((graph, dropped, gpu));
    holds((1, 1, 0)).await;
    assert_eq!(kept.download().await.unwrap(), counting(4, 0));
    drop(kept);
    holds((0, 0, 0)).await;
}

async fn another_leases_handle_is_not_found(backend: Backend) {
    let server = Server::start(backend, "");
    let (mine, theirs) = (RawLease::open(&server).await, RawLease::open(&server).await);
    theirs.create(7, &counting(4, 0)).await.unwrap();
    assert_refused(mine.read(7).await, Reason::HandleNotFound, "handle 7");

    let (mine, theirs) = (server.client().await, server.client().await);
    let (_same_handle, foreign) =
        (mine.upload(&counting(4, 0)).unwrap(), theirs.upload(&counting(4, 9)).unwrap());
    assert_refused(mine.gemm(&foreign, &foreign).await, Reason::HandleNotFound, "another lease");
}

async fn an_unrenewed_lease_expires_and_says_what_was_lost(backend: Backend) {
    let server = Server::start(backend, "--lease-ttl 1s --lease-grace 4s");
    let renewed = server.client().await.upload(&counting(4, 0)).unwrap();
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    for command in
        [raw::create_graph(ADDER, &adder()), raw::create(1, &counting(256, 0)), raw::add_one(1, 1, u32::MAX)]
    {
        stream.send(command);
    }
    let cause = assert_refused(
        stream.ending().await,
        Reason::LeaseExpired,
        "not renewed for 5s, and expired; 1 tensor (1.0 KiB) and 1 graph were lost",
    );
    assert_eq!(lease.read(1).await, Err(cause));

    assert_eq!(renewed.download().await.unwrap(), counting(4, 0));
    drop(renewed);
    server.assert_unharmed().await;
}

async fn a_killed_worker_is_replaced_and_its_leases_say_so(backend: Backend) {
    let server = Server::start(backend, "");
    let mut health =
        HealthClient::new(server.channel()).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut next_health = async || health.message().await.unwrap().unwrap().status();
    assert_eq!(next_health().await, ServingStatus::Serving);
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(256, 0)).unwrap();
    let endless = graph.launch().input("x", &x).input("step", scalar(1.0)).repeat(u32::MAX).submit().unwrap();
    server.wait_until("the launch runs", |device| device.cache.unwrap().replays > 10).await;

    signal(server.device().await.worker_pid, Signal::KILL);
    let cause = assert_refused(endless.await, Reason::WorkerLost, "SIGKILL");
    assert!(cause.message().contains("1 tensor (1.0 KiB) and 1 graph were lost"), "{cause}");
    assert_eq!(x.download().await, Err(cause));
    assert_eq!(
        [next_health().await, next_health().await],
        [ServingStatus::NotServing, ServingStatus::Serving]
    );

    gpu.reopen().await.unwrap();
    assert_eq!(gpu.gemm(counting(3, 0), counting(3, 0)).await.unwrap(), scalar(5.0));
    assert_refused(gpu.gemm(&x, &x).await, Reason::HandleNotFound, "SIGKILL");
    assert_eq!(server.device().await.restarts, 1);
}

async fn a_killed_worker_that_was_stuck_is_replaced(backend: Backend) {
    let server = Server::start(backend, "--max-operation-time 2s");
    let gpu = server.client().await;
    signal(server.device().await.worker_pid, Signal::STOP);
    assert_refused(gpu.gemm(counting(3, 0), counting(3, 0)).await, Reason::WorkerLost, "unanswered for 10s");
    server.wait_until("there is a new worker", |device| device.healthy && device.restarts == 1).await;
    server.assert_computes().await;
}

async fn a_killed_front_takes_its_worker_with_it(backend: Backend) {
    let mut server = Server::start(backend, "");
    let status = format!("/proc/{}/stat", server.device().await.worker_pid);
    let is_running = || std::fs::read_to_string(&status).is_ok_and(|status| !status.contains(") Z "));
    assert!(is_running());
    server.daemon.child.kill().unwrap();
    eventually("the worker has gone", async || !is_running()).await;
}

#[tokio::test]
async fn leases_go_to_the_named_device_or_the_one_with_most_room() {
    let server = Server::start(Backend::Cpu, "--devices 0-1,5 --device-memory 8MiB --max-leases 4");
    let connect =
        async |device: Option<u32>| Options::default().device(device).connect(server.address()).await;
    let (first, last) = (connect(None).await.unwrap(), connect(Some(5)).await.unwrap());
    let held = [first.upload(&counting(2000, 0)).unwrap(), last.upload(&counting(1000, 0)).unwrap()];
    for tensor in &held {
        tensor.ready().await.unwrap();
    }
    let roomiest = connect(None).await.unwrap();
    assert_eq!([first.device(), last.device(), roomiest.device()], ["cpu:0", "cpu:5", "cpu:1"]);
    assert_refused(connect(Some(2)).await.map(drop), Reason::DeviceNotFound, "it serves 0, 1, 5");

    let _fourth = connect(Some(0)).await.unwrap();
    assert_refused(connect(None).await.map(drop), Reason::QueueFull, "--max-leases");

    signal(server.devices().await[2].worker_pid, Signal::KILL);
    assert_refused(held[1].download().await, Reason::WorkerLost, "cpu:5");
    assert_eq!(held[0].download().await.unwrap(), counting(2000, 0));
}
