//! A lease outlives its connections, and no command runs twice.

use std::time::Duration;

use telegpu_client::{DType, GraphDef, NodeDef, Reason};
use telegpu_proto::command::Reply;
use telegpu_proto::same_host::{
    Pipe, SameHostRequest, SameHostResponse, read_greeting, socket_path, write_greeting,
};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::{Command, ExecuteRequest, ExecuteResponse, GemmRequest};
use telegpu_reference::RawDefinition;
use telegpu_shm::{Side, receive_regions};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::support::proxy::Proxy;
use crate::support::raw::{ADDER, RawLease};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, filled, on_both_backends, raw, scalar,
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
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(16, 0)).unwrap();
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
        tokio::time::sleep(Duration::from_millis(300)).await;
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

fn product(a: f64, b: f64) -> Kind {
    let [a, b] = [a, b].map(|value| raw::inline(&filled(DType::F32, &[1, 1], value)));
    Kind::Gemm(GemmRequest { a, b, ..Default::default() })
}

/// Its node has several attributes, which each conversion may put in another order.
fn scaled_square(alpha: f64) -> Kind {
    let node = NodeDef::new("y", "Gemm", ["x", "x"]).with("alpha", alpha).with("beta", 0.5);
    let graph = GraphDef::default().input("x", DType::F32, [2, 2]).output("y");
    raw::create_graph(7, &graph.node(node.with("transA", 1).with("transB", 1)))
}

#[tokio::test]
async fn another_command_under_a_used_number_is_refused_and_a_resend_is_answered() {
    let server = Server::start(Backend::Cpu, "");
    let Kind::LaunchGraph(mut reordered) = raw::add_one(1, 2, 1) else { unreachable!() };
    reordered.inputs.reverse();
    for (first, resend, other) in [
        (product(2.0, 3.0), product(2.0, 3.0), product(5.0, 7.0)),
        (product(2.0, 3.0), product(2.0, 3.0), product(3.0, 2.0)),
        (raw::create(2, &counting(9, 0)), raw::create(2, &counting(9, 0)), raw::create(2, &counting(9, 1))),
        (raw::read(1), raw::read(1), raw::free(1)),
        (raw::add_one(1, 2, 1), Kind::LaunchGraph(reordered), raw::add_one(1, 3, 1)),
        (scaled_square(2.0), scaled_square(2.0), scaled_square(3.0)),
    ] {
        let lease = RawLease::open(&server).await;
        for command in [first, resend] {
            let mut stream = lease.attach().await;
            for command in [raw::create_graph(ADDER, &adder()), raw::create(1, &counting(1, 0)), command] {
                stream.call(command).await.unwrap();
            }
        }
        let mut stream = lease.attach().await;
        stream.last_sequence = 2;
        stream.send(other);
        let answer = stream.replies.message().await.map_err(|status| raw::explained(&status));
        assert_refused(answer, Reason::OutOfSequence, "3 was used for another command");
        assert_eq!(lease.read(1).await.unwrap(), counting(1, 0));
    }

    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let still_running = stream.send(raw::begin_upload(1, 4));
    stream.last_sequence = still_running - 1;
    stream.send(raw::begin_upload(1, 5));
    assert_refused(stream.ending().await, Reason::OutOfSequence, "2 comes next");
}

/// Sends one command with the number 1 on a new channel through shared memory.
async fn first_on_a_channel(lease: &RawLease, kind: Kind) -> telegpu_client::Result<Reply> {
    let offer = lease.same_host.as_ref().unwrap();
    let mut socket = UnixStream::connect(socket_path(&offer.socket_name)).await.unwrap();
    write_greeting(&mut socket, &SameHostRequest { ticket: offer.ticket.clone(), region_bytes: 0 })
        .await
        .unwrap();
    read_greeting::<SameHostResponse>(&mut socket).await.unwrap();
    let [memory] = socket.async_io(Interest::READABLE, || receive_regions(&socket)).await.unwrap();
    let pipe = Pipe::open(memory, socket, Side::Child, usize::MAX).unwrap();
    let action = Some(Action::Command(Command { sequence: 1, kind: Some(kind), ..Default::default() }));
    let exchange = async {
        pipe.send_all(tokio_stream::once(ExecuteRequest { action, acknowledged_sequence: 0 })).await.unwrap();
        pipe.next_length().await.unwrap();
        pipe.receive::<ExecuteResponse>().await.unwrap()
    };
    Reply::decode(pipe.drive(exchange).await.expect("the channel closed without a word").outcome)
}

#[tokio::test]
async fn a_used_number_is_refused_through_shared_memory_too() {
    let server = Server::start(Backend::Cpu, "");
    let lease = RawLease::open(&server).await;
    for _ in 0..2 {
        let reply = first_on_a_channel(&lease, product(2.0, 3.0)).await;
        assert!(
            matches!(reply, Ok(Reply::Gemm { result: Some(result), .. }) if result.to_f64_vec() == [6.0])
        );
    }
    assert_refused(
        first_on_a_channel(&lease, product(5.0, 7.0)).await,
        Reason::OutOfSequence,
        "another command",
    );
}

#[tokio::test]
async fn draining_succeeds_once_the_network_is_back_after_a_cut_transfer() {
    let server = Server::start(Backend::Cpu, "");
    let proxy = Proxy::to(server.address()).await;
    let gpu = proxy.client().await;
    proxy.go_down();
    let cut = gpu.upload(&filled(DType::F64, &[600_000], 1.0)).unwrap();
    assert_refused(cut.ready().await, Reason::Unreachable, &proxy.address);
    proxy.restart();
    gpu.drain(0).await.unwrap();
    assert_eq!(gpu.queued(), 0);
}

#[tokio::test]
async fn a_second_close_needs_no_server() {
    let server = Server::start(Backend::Cpu, "");
    let proxy = Proxy::to(server.address()).await;
    let gpu = proxy.client().await;
    gpu.clone().close().await.unwrap();
    proxy.go_down();
    gpu.close().await.unwrap();
}
