//! A lease outlives its connections, and no command runs twice.

use telegpu_client::Reason;
use telegpu_proto::v1::ExecuteRequest;

use crate::support::proxy::Proxy;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, on_both_backends, scalar,
};

on_both_backends!(
    every_command_runs_once_over_a_failing_network,
    a_new_stream_fences_the_old_and_repeats_replies,
    a_gap_in_the_sequence_ends_the_stream_but_not_the_lease,
    a_vanished_callers_work_stops,
    tensors_survive_an_outage_that_callers_gave_up_on,
);

async fn every_command_runs_once_over_a_failing_network(backend: Backend) {
    let server = Server::start(backend, "");
    let proxy = Proxy::to(server.address()).await;
    let gpu = proxy.client().await;
    let (graph, x) = (gpu.create_graph(&adder()).unwrap(), gpu.upload(&counting(16, 0)).unwrap());
    let step =
        || graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x).submit().unwrap();
    for round in 1..=20 {
        let steps: Vec<_> = (0..50).map(|_| (step(), x.start_download().unwrap())).collect();
        for (count, (step, read)) in (1..).zip(steps) {
            step.await.unwrap();
            assert_eq!(read.await.unwrap(), counting(16, (round - 1) * 50 + count));
            // The last cut of each round finds the connection idle.
            if count == round || count == 50 {
                proxy.restart();
            }
        }
    }
    assert_eq!(x.download().await.unwrap(), counting(16, 1000));
}

async fn a_new_stream_fences_the_old_and_repeats_replies(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let commands = [
        raw::create_graph(ADDER, &adder()),
        raw::create(1, &counting(1, 0)),
        raw::add_one(1, 1, 1),
        raw::read(1),
    ];
    let mut old = lease.attach().await;
    for command in commands.clone() {
        old.call(command).await.unwrap();
    }

    let mut new = lease.attach().await;
    assert_refused(old.ending().await, Reason::StreamFenced, "newer command stream");
    for command in commands.clone() {
        new.call(command).await.unwrap();
    }
    assert_eq!(new.read(1).await.unwrap(), [1.0]);

    new.requests.send(ExecuteRequest { action: None, acknowledged_sequence: 3 }).unwrap();
    new.last_sequence = 2;
    assert_refused(new.call(commands[2].clone()).await, Reason::ReplyLost, "command 3 has run");
    assert_eq!(lease.read(1).await.unwrap(), counting(1, 1));
}

async fn a_gap_in_the_sequence_ends_the_stream_but_not_the_lease(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create(1, &counting(1, 4))).await.unwrap();
    stream.last_sequence += 1;
    stream.send(raw::free(1));
    assert_refused(stream.ending().await, Reason::OutOfSequence, "3, but 2 comes next");
    assert_eq!(lease.read(1).await.unwrap(), counting(1, 4));
}

async fn a_vanished_callers_work_stops(backend: Backend) {
    let server = Server::start(backend, "");
    let proxy = Proxy::to(server.address()).await;
    let lease = RawLease::open_on(crate::support::process::channel(&proxy.address, None)).await;
    let mut stream = lease.attach().await;
    for command in
        [raw::create_graph(ADDER, &adder()), raw::create(1, &counting(1, 0)), raw::add_one(1, 1, u32::MAX)]
    {
        stream.send(command);
    }
    server.wait_until("the launch runs", |device| device.cache.unwrap().replays > 10).await;

    proxy.go_down();
    eventually("the device is left alone", async || {
        let before = server.cache().await.replays;
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        let device = server.device().await;
        (device.cache.unwrap().replays, device.streams.unwrap().busy) == (before, 0)
    })
    .await;

    let (stopped_at, lease) = (server.cache().await.replays, RawLease { channel: server.channel(), ..lease });
    let _stream = lease.attach().await;
    server.wait_until("the launch goes on", |device| device.cache.unwrap().replays > stopped_at).await;
    lease.close().await;
    server.assert_unharmed().await;
}

async fn tensors_survive_an_outage_that_callers_gave_up_on(backend: Backend) {
    let server = Server::start(backend, "");
    let proxy = Proxy::to(server.address()).await;
    let x = proxy.client().await.upload(&counting(4, 0)).unwrap();
    x.ready().await.unwrap();
    proxy.go_down();
    assert_refused(x.download().await, Reason::Unreachable, &proxy.address);
    proxy.restart();
    eventually("the client is back", async || x.download().await == Ok(counting(4, 0))).await;
}
