//! Commands take effect as if run in sequence.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::F32;
use telegpu_client::Reason;
use telegpu_proto::v1::GemmRequest;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_request::Action;

use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{Backend, Server, adder, assert_refused, counting, filled, on_both_backends, scalar};

on_both_backends!(
    random_pipelines_match_a_sequential_model,
    independent_commands_pass_one_that_waits,
    a_refused_command_fails_only_its_dependents,
    a_cancelled_write_is_seen_by_later_readers_only,
    an_endless_launch_shares_the_device_and_can_be_cancelled,
    a_free_makes_room_for_what_follows_it,
    a_cancellation_passes_a_full_queue,
    a_full_queue_holds_the_stream_back_and_refuses_calls,
    a_caller_may_close_its_half_and_still_hear_the_replies,
);

async fn random_pipelines_match_a_sequential_model(backend: Backend) {
    // The longer tensors travel in chunks, and everything competes for two slots and three streams.
    let server =
        Server::start(backend, "--max-message 2MiB --arena 2MiB --streams 3 --max-queued-commands 16");
    for (seed, length) in [(0, 5), (1, 5), (2, 40_000), (3, 600_000)] {
        let (gpu, mut random) = (server.client().await, StdRng::seed_from_u64(seed));
        let graph = gpu.build_graph(&adder()).unwrap();
        let mut model = [0; 4];
        let mut tensors = model.map(|first| gpu.upload(&counting(length, first)).unwrap());
        let mut reads = Vec::new();
        for _ in 0..150 {
            let (from, to, step) =
                (random.random_range(0..4), random.random_range(0..4), random.random_range(1..100));
            let launch = graph.launch().input("x", &tensors[from]).input("step", scalar(step as f64));
            match random.random_range(0..5) {
                0 => (model[to], tensors[to]) = (step, gpu.upload(&counting(length, step)).unwrap()),
                1 => {
                    (model[to], tensors[to]) =
                        (model[from] + step, launch.resident().unwrap().remove("sum").unwrap())
                }
                2 => reads.push((model[from], tensors[from].start_download().unwrap())),
                _ => {
                    launch.output("sum", &tensors[to]).repeat(3).submit().unwrap();
                    model[to] = model[from] + step * if from == to { 3 } else { 1 };
                }
            }
        }
        reads.extend(model.into_iter().zip(tensors.map(|tensor| tensor.start_download().unwrap())));
        for (index, (first, read)) in reads.into_iter().enumerate() {
            assert!(read.await.unwrap() == counting(length, first), "seed {seed}, read {index}");
        }
    }
    server.assert_unharmed().await;
}

async fn independent_commands_pass_one_that_waits(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    let upload = stream.send(raw::begin_upload(1, 2));
    stream.send(raw::add_one(1, 2, 1));
    stream.send(raw::read(2));

    stream.call(raw::create(3, &counting(2, 10))).await.unwrap();
    stream.call(raw::add_one(3, 3, 1)).await.unwrap();
    assert_eq!(stream.read(3).await.unwrap(), [11.0, 12.0]);
    // Queued commands keep what they need of these.
    stream.call(raw::free(1)).await.unwrap();
    stream.call(raw::free(2)).await.unwrap();
    stream
        .call(Kind::FreeGraph(telegpu_proto::v1::FreeGraphRequest { handle: ADDER, ..Default::default() }))
        .await
        .unwrap();

    lease.upload(upload, 0, 8).chunk(0, counting(2, 20).bytes()).finish().await.unwrap();
    let [_, _, read] = stream.collect().await;
    assert_eq!(raw::values(read).unwrap(), [21.0, 22.0]);
}

async fn a_refused_command_fails_only_its_dependents(backend: Backend) {
    let server = Server::start(backend, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    let [a, b] = [[3, 4], [5, 4]].map(|shape| raw::inline(&filled(F32, &shape, 1.0)));
    stream.send(Kind::Gemm(GemmRequest { a, b, output_handle: 1, ..Default::default() }));
    for command in [
        raw::add_one(1, 2, 1),
        raw::read(2),
        raw::create(3, &counting(1, 5)),
        raw::add_one(3, 2, 1),
        raw::read(2),
    ] {
        stream.send(command);
    }
    let [gemm, dependent, indirect, _, _, rewritten] = stream.collect().await;
    let cause = assert_refused(gemm, Reason::ShapeMismatch, "A is 3×4 and B is 5×4");
    assert!(!cause.is_inherited());
    assert_eq!([dependent.unwrap_err(), indirect.unwrap_err()], [cause.inherited(), cause.inherited()]);
    assert_eq!(raw::values(rewritten).unwrap(), [6.0]);
}

async fn a_cancelled_write_is_seen_by_later_readers_only(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    let upload = stream.send(raw::begin_upload(1, 1));
    stream.send(raw::read(1));
    let write = stream.send(raw::add_one(1, 1, 1));
    stream.send(raw::read(1));
    stream.act(Action::CancelSequence(write));
    let (answered, reply) = stream.next().await;
    assert_eq!(answered, write);
    let cause = assert_refused(reply, Reason::Cancelled, "cancelled");

    lease.upload(upload, 0, 4).chunk(0, counting(1, 9).bytes()).finish().await.unwrap();
    let [_, earlier, later] = stream.collect().await;
    assert_eq!((raw::values(earlier).unwrap(), later.unwrap_err()), (vec![9.0], cause.inherited()));
    server.assert_unharmed().await;
}

async fn an_endless_launch_shares_the_device_and_can_be_cancelled(backend: Backend) {
    let server = Server::start(backend, "--device-memory 10MiB");
    let gpu = server.client().await;
    let most_of_the_memory = gpu.upload(&counting(2 << 20, 0)).unwrap();
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(1000, 0)).unwrap();
    let endless = || graph.launch().input("x", &x).input("step", scalar(1.0)).repeat(u32::MAX);
    let (kept, dropped) = (endless().submit().unwrap(), endless().submit().unwrap());
    server.wait_until("the launches run", |device| device.cache.unwrap().replays > 10).await;
    server.assert_computes().await;
    assert_eq!(gpu.gemm(counting(3, 0), counting(3, 0)).await.unwrap(), scalar(5.0));
    assert_eq!(x.download().await.unwrap(), counting(1000, 0));

    kept.cancel();
    assert_refused(kept.await, Reason::Cancelled, "cancelled");
    drop((dropped, x, most_of_the_memory));
    server.assert_unharmed().await;
}

async fn a_cancellation_passes_a_full_queue(backend: Backend) {
    let server = Server::start(backend, "--max-queued-commands 4");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(8, 0)).unwrap();
    let step = |times| {
        graph
            .launch()
            .input("x", &x)
            .input("step", scalar(1.0))
            .output("sum", &x)
            .repeat(times)
            .submit()
            .unwrap()
    };
    let (endless, _dependents) = (step(u32::MAX), [1; 20].map(step));
    server.wait_until("the launch runs", |device| device.cache.unwrap().replays > 10).await;
    endless.cancel();
    assert_refused(x.download().await, Reason::Cancelled, "cancelled");
}

async fn a_free_makes_room_for_what_follows_it(backend: Backend) {
    const SIX_MIB: u64 = 6 << 18;
    let server = Server::start(backend, "--device-memory 16MiB");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    // Each round needs 12 MiB, and frees it again.
    let rounds: Vec<_> = (0..6)
        .map(|first| {
            graph.launch().input("x", counting(SIX_MIB, first)).input("step", scalar(1.0)).submit().unwrap()
        })
        .collect();
    for (first, round) in (1..).zip(rounds) {
        assert!(round.await.unwrap().get("sum").unwrap() == &counting(SIX_MIB, first));
    }
}

async fn a_full_queue_holds_the_stream_back_and_refuses_calls(backend: Backend) {
    let server = Server::start(backend, "--max-queued-commands 4");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let upload = stream.send(raw::begin_upload(1, 1));
    for _ in 0..9 {
        stream.send(raw::read(1));
    }
    crate::support::eventually("the queue is full", async || {
        lease.read(2).await.unwrap_err().reason() == Reason::QueueFull
    })
    .await;
    assert_refused(lease.read(2).await, Reason::QueueFull, "4 commands");
    server.assert_computes().await;

    lease.upload(upload, 0, 4).chunk(0, counting(1, 3).bytes()).finish().await.unwrap();
    let [_, reads @ ..] = stream.collect::<10>().await;
    assert_eq!(reads.map(|read| raw::values(read).unwrap()[0]), [3.0; 9]);
}

async fn a_caller_may_close_its_half_and_still_hear_the_replies(backend: Backend) {
    let server = Server::start(backend, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    for command in [
        raw::create_graph(ADDER, &adder()),
        raw::create(1, &counting(1, 0)),
        raw::add_one(1, 1, 2000),
        raw::read(1),
    ] {
        stream.send(command);
    }
    stream.requests = tokio::sync::mpsc::unbounded_channel().0;
    let [.., read] = stream.collect::<4>().await;
    assert_eq!(raw::values(read).unwrap(), [2000.0]);
    assert_eq!(stream.ending().await, Ok(()));
}
