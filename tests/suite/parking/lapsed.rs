//! A lease that is not renewed is parked, and keeps what it owns for its client's return.

use std::time::Duration;

use rustix::process::Signal;
use telegpu_client::DType::F32;
use telegpu_client::{Client, GraphBuilder, Options, Reason, Transport};
use telegpu_proto::v1::OpenLeaseRequest;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;

use super::{FLOATS_PER_MIB, Site, pattern};
use crate::support::lab::Lab;
use crate::support::process::signal;
use crate::support::proxy::Proxy;
use crate::support::raw::{self, ADDER, RawLease, checked};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, filled, on_both_backends, scalar,
};

on_both_backends!(
    a_lapsed_lease_is_saved_at_once_and_outlives_a_crash,
    a_lapsed_lease_that_cannot_be_parked_gives_way_to_a_tensor_or_a_plan,
);

/// With these flags a lapsed lease has nowhere to go.
const NO_PARKING: &str = "--park-memory 0";

fn start(backend: Backend, flags: &str, users: &[&str]) -> Lab {
    Lab::start(backend.name(), &format!("--lease-ttl 300ms --log-level debug {flags}"), users)
}

/// Waits until the newest of the user's leases has lapsed, and is parked or has failed to be.
async fn let_lapse(lab: &Lab, user: &str) {
    lab.wait_for_lease(user, "the lease has lapsed", |lease| {
        let has_failed = |line: &str| {
            line.contains("cannot be parked") && line.ends_with(&format!("lease={}", lease.number))
        };
        lease.lapsed && (lease.parked_bytes == lease.tensor_bytes || lab.log().lines().any(has_failed))
    })
    .await;
}

/// A lapsed lease with one tensor of that many floats under the handle 1.
async fn sleeper(lab: &Lab, user: &str, floats: u64) -> RawLease {
    let lease = RawLease::open_on(lab.channel(user)).await;
    lease.create(1, &filled(F32, &[floats], 1.0)).await.unwrap();
    let_lapse(lab, user).await;
    lease
}

async fn hold(gpu: &Client, floats: u64) -> telegpu_client::Result<telegpu_client::Tensor> {
    let tensor = gpu.upload(&filled(F32, &[floats], 1.0))?;
    tensor.ready().await.map(|()| tensor)
}

/// Runs a graph with small inputs, a small result, and that many MiB of scratch.
async fn use_scratch(gpu: &Client, mebibytes: u64) -> telegpu_client::Result<()> {
    let builder = GraphBuilder::default();
    let table = builder.input("column", F32, [256 * mebibytes, 1]) + builder.input("row", F32, [1024]);
    table.reduce_sum(&[1]).output("y");
    builder.no_fuse(true);
    let launch = gpu.build_graph(&builder)?.launch().input("column", filled(F32, &[256 * mebibytes, 1], 1.0));
    launch.input("row", filled(F32, &[1024], 2.0)).await.map(drop)
}

/// The runtime has one thread, so blocking it stops the clients' renewals as a laptop's sleep would.
#[tokio::test]
async fn a_client_that_slept_finds_its_tensors_and_graphs() {
    let server = Server::start(Backend::Cpu, "--lease-ttl 500ms");
    let mut clients = Vec::new();
    for (same_host, transport) in [(true, Transport::SharedMemory), (false, Transport::Tcp)] {
        let gpu = Options::default().same_host(same_host).connect(server.address()).await.unwrap();
        let graph = gpu.build_graph(&adder()).unwrap();
        let x = gpu.upload(&counting(4, 0)).unwrap();
        x.ready().await.unwrap();
        clients.push((gpu, transport, graph, x));
    }
    for round in 1..=2 {
        std::thread::sleep(Duration::from_secs(2));
        for (gpu, transport, graph, x) in &clients {
            graph.launch().input("x", x).input("step", scalar(1.0)).output("sum", x).await.unwrap();
            assert_eq!(x.download().await.unwrap(), counting(4, round));
            assert_eq!(gpu.transport(), *transport);
        }
    }
}

#[tokio::test]
async fn an_outage_past_the_time_to_live_costs_not_even_a_tensor_that_was_being_overwritten() {
    let server = Server::start(Backend::Cpu, "--lease-ttl 1s");
    let proxy = Proxy::to(server.address()).await;
    let gpu = proxy.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    x.ready().await.unwrap();
    proxy.go_down();
    let step = graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x).repeat(100);
    assert_refused(step.await, Reason::Unreachable, &proxy.address);
    assert_refused(gpu.drain(0).await, Reason::Unreachable, &proxy.address);

    // What is queued for a server that stays away is bounded.
    let values = filled(F32, &[FLOATS_PER_MIB], 1.0);
    let queued = Vec::from_iter((0..300).map_while(|_| gpu.upload(&values).ok()));
    assert_eq!(queued.len(), 256);

    proxy.restart();
    eventually("the client is back", async || gpu.drain(0).await.is_ok()).await;
    assert_eq!(x.download().await.unwrap(), counting(4, 100));
}

#[tokio::test]
async fn a_lapsed_leases_launches_wait_for_its_client() {
    let lab = start(Backend::Cpu, "", &["alice"]);
    let lease = RawLease::open_on(lab.channel("alice")).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(1, &counting(1, 0))).await.unwrap();
    stream.send(raw::add_one(1, 1, u32::MAX));
    let replays = async || lab.connection("alice").devices().await.unwrap()[0].cache.unwrap().replays;
    eventually("the launch runs", async || replays().await > 0).await;
    let_lapse(&lab, "alice").await;
    eventually("the device is left alone", async || {
        let before = replays().await;
        tokio::time::sleep(Duration::from_millis(300)).await;
        replays().await == before
    })
    .await;

    lab.wait_for_lease("alice", "its tensor is parked", |lease| lease.parked_bytes == 4).await;
    let stopped_at = replays().await;
    eventually("the launch goes on", async || {
        stream.requests.send(Default::default()).unwrap();
        replays().await > stopped_at
    })
    .await;
}

async fn a_lapsed_lease_is_saved_at_once_and_outlives_a_crash(backend: Backend) {
    let mut site = Site::start(backend, "--lease-ttl 300ms", &["alice"]);
    let lease = RawLease::open_on(site.channel("alice")).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(1, &counting(FLOATS_PER_MIB / 2, 0))).await.unwrap();
    // Its client goes to sleep with a launch in the queue.
    stream.send(raw::add_one(1, 1, 100));
    site.wait_for_lease("alice", "it is saved", |lease| lease.saved).await;
    let device = site.device("alice").await;
    assert_eq!((device.tensors, device.graphs, device.leases), (0, 0, 0));

    site.stop(Signal::KILL).await;
    site.start_again("");
    let mut stream = RawLease { channel: site.channel("alice"), ..lease }.attach().await;
    stream.last_sequence = 3;
    stream.call(raw::add_one(1, 1, 1)).await.unwrap();
    assert!(stream.read(1).await.unwrap() == counting(FLOATS_PER_MIB / 2, 101).to_f64_vec());
}

#[tokio::test]
async fn a_saved_lease_ends_with_its_files_when_its_time_is_up_or_somebody_ends_it() {
    let site = Site::start(Backend::Cpu, "--lease-ttl 100ms --lease-grace 3s", &["alice"]);
    let mut leases = Vec::new();
    for _ in 0..3 {
        leases.push(sleeper(&site, "alice", 4).await);
    }
    leases[0].close().await;
    site.connection("alice").end_lease(2).await.unwrap();
    eventually("no file is left", async || {
        site.state_files("lease").len() + site.state_files("tensors").len() == 0
    })
    .await;
    assert_refused(leases[0].read(1).await, Reason::LeaseNotFound, "closed");
    assert_refused(leases[1].read(1).await, Reason::LeaseExpired, "ended by alice; 1 tensor");
    assert_refused(leases[2].read(1).await, Reason::LeaseExpired, "not renewed for 3s 100ms");
}

#[tokio::test]
async fn the_oldest_lapsed_lease_gives_way_to_its_users_disk_quota_or_to_the_budget() {
    let site = Site::start(Backend::Cpu, "--lease-ttl 100ms", &["alice --disk 5MiB --memory 2MiB", "bob"]);
    let lab = start(Backend::Cpu, "--park-memory 7MiB", &["alice", "bob"]);
    for (lab, limit) in [(&*site, "--max-user-disk"), (&lab, "--park-memory")] {
        let mut hers = Vec::new();
        let oldest = RawLease::open_on(lab.channel("alice")).await;
        for (user, seed) in [("alice", 0), ("bob", 1), ("alice", 2), ("alice", 3)] {
            let lease = RawLease::open_on(lab.channel(user)).await;
            lease.create(1, &pattern(2 * FLOATS_PER_MIB, seed)).await.unwrap();
            lab.wait_for_lease(user, "it is put away", |lease| {
                lease.saved || (limit == "--park-memory" && lease.parked_bytes > 0)
            })
            .await;
            hers.push(lease);
        }
        assert_refused(hers[0].read(1).await, Reason::LeaseExpired, limit);
        assert_refused(oldest.read(1).await, Reason::HandleNotFound, "");
        assert!(hers[1].read(1).await.unwrap() == pattern(2 * FLOATS_PER_MIB, 1));
        assert!(hers[2].read(1).await.unwrap() == pattern(2 * FLOATS_PER_MIB, 2));
    }
}

async fn a_lapsed_lease_that_cannot_be_parked_gives_way_to_a_tensor_or_a_plan(backend: Backend) {
    let lab = start(backend, &format!("--device-memory 16MiB {NO_PARKING}"), &["alice", "bob"]);
    let bob = lab.client("bob").await;
    let hers = sleeper(&lab, "alice", 3 * FLOATS_PER_MIB).await;
    drop(hold(&bob, 3 * FLOATS_PER_MIB).await.unwrap());
    hers.read(1).await.expect("the device had room for both");

    let_lapse(&lab, "alice").await;
    eventually("it gives way", async || hold(&bob, 14 * FLOATS_PER_MIB).await.is_ok()).await;
    assert_refused(hers.read(1).await, Reason::LeaseExpired, "memory on its device; 1 tensor (3.0 MiB)");

    let hers = sleeper(&lab, "alice", 3 * FLOATS_PER_MIB).await;
    use_scratch(&bob, 14).await.unwrap();
    assert_refused(hers.read(1).await, Reason::LeaseExpired, "memory on its device");
}

#[tokio::test]
async fn a_request_that_is_bound_to_fail_ends_no_lapsed_lease() {
    let lab = start(
        Backend::Cpu,
        &format!("--device-memory 16MiB {NO_PARKING}"),
        &["alice --memory 4MiB", "bob --memory 6MiB", "carol"],
    );
    let hers = sleeper(&lab, "alice", FLOATS_PER_MIB).await;
    let bob = lab.client("bob").await;
    let _his = hold(&bob, 4 * FLOATS_PER_MIB).await.unwrap();
    assert_refused(hold(&bob, 11 * FLOATS_PER_MIB + 64).await, Reason::QuotaExceeded, "");
    let carol = lab.client("carol").await;
    assert_refused(hold(&carol, 13 * FLOATS_PER_MIB).await, Reason::OutOfMemory, "");
    assert_refused(use_scratch(&carol, 13).await, Reason::OutOfMemory, "");
    assert_refused(hold(&lab.client("alice").await, 5 * FLOATS_PER_MIB).await, Reason::QuotaExceeded, "");
    hers.read(1).await.unwrap();
}

#[tokio::test]
async fn the_oldest_lapsed_leases_give_way_until_half_of_the_device_is_free() {
    let lab = start(Backend::Cpu, &format!("--device-memory 4MiB {NO_PARKING}"), &["alice", "bob"]);
    let empty = RawLease::open_on(lab.channel("alice")).await;
    let older = sleeper(&lab, "alice", FLOATS_PER_MIB).await;
    let newer = sleeper(&lab, "alice", FLOATS_PER_MIB / 2).await;
    let _his = hold(&lab.client("bob").await, FLOATS_PER_MIB).await.unwrap();
    eventually("a lease has ended", async || lab.connection("alice").usage().await.unwrap().leases.len() < 3)
        .await;
    assert_refused(older.read(1).await, Reason::LeaseExpired, "memory on its device");
    newer.read(1).await.unwrap();
    empty.create(1, &counting(1, 0)).await.unwrap();
}

#[tokio::test]
async fn a_lapsed_lease_gives_way_to_its_own_users_quota_of_memory() {
    let lab = start(Backend::Cpu, &format!("--devices 0-1 {NO_PARKING}"), &["alice --memory 4MiB", "bob"]);
    let his = sleeper(&lab, "bob", FLOATS_PER_MIB).await;
    for device in [0, 1] {
        let hers = sleeper(&lab, "alice", 2 * FLOATS_PER_MIB).await;
        let gpu = lab.options("alice").device(device).connect(&lab.daemon.address).await.unwrap();
        if device == 0 {
            hold(&gpu, 3 * FLOATS_PER_MIB).await.unwrap();
        } else {
            use_scratch(&gpu, 3).await.unwrap();
        }
        assert_refused(hers.read(1).await, Reason::LeaseExpired, "quota of memory");
        gpu.close().await.unwrap();
    }
    his.read(1).await.unwrap();
}

#[tokio::test]
async fn a_lapsed_lease_gives_way_to_its_users_limits_on_leases_handles_and_nodes() {
    let lab = start(Backend::Cpu, "--max-leases 2", &["alice"]);
    let older = sleeper(&lab, "alice", 1).await;
    let newer = sleeper(&lab, "alice", 1).await;
    RawLease::open_on(lab.channel("alice")).await;
    assert_refused(older.read(1).await, Reason::LeaseExpired, "--max-leases");
    newer.read(1).await.unwrap();

    let lab = start(Backend::Cpu, "--max-user-handles 2", &["alice"]);
    let asleep = sleeper(&lab, "alice", 1).await;
    let awake = RawLease::open_on(lab.channel("alice")).await;
    for handle in [1, 2] {
        awake.create(handle, &counting(1, 0)).await.unwrap();
    }
    assert_refused(awake.create(3, &counting(1, 0)).await, Reason::LimitExceeded, "all your leases");
    assert_refused(asleep.read(1).await, Reason::LeaseExpired, "--max-user-handles");

    // The graph counts as two nodes, so each lease may have four of them, and the user 16.
    let lab = start(Backend::Cpu, "--max-nodes 2", &["alice"]);
    let mut leases = Vec::new();
    for _ in 0..5 {
        let lease = RawLease::open_on(lab.channel("alice")).await;
        let mut stream = lease.attach().await;
        for handle in 1..=4 {
            stream.call(raw::create_graph(handle, &adder())).await.unwrap();
        }
        let_lapse(&lab, "alice").await;
        leases.push(lease);
    }
    assert_refused(leases[0].read(1).await, Reason::LeaseExpired, "nodes; 0 tensors (0 B) and 4 graphs");
    assert_refused(leases[1].read(1).await, Reason::HandleNotFound, "no tensor");
}

#[tokio::test]
async fn a_lapsed_lease_gives_way_to_its_users_limit_on_queued_commands() {
    let lab = start(Backend::Cpu, "--max-user-queued-commands 1", &["alice"]);
    let asleep = RawLease::open_on(lab.channel("alice")).await;
    let mut stream = asleep.attach().await;
    stream.send(raw::begin_upload(1, 4));
    let queued = async || lab.connection("alice").usage().await.unwrap().leases[0].queued_commands;
    eventually("the command is queued", async || queued().await == 1).await;
    hold(&lab.client("alice").await, 1).await.unwrap();
    assert_refused(stream.ending().await, Reason::LeaseExpired, "--max-user-queued-commands");
}

#[tokio::test]
async fn a_dormant_lease_holds_no_call_and_no_private_worker() {
    let lab = start(Backend::Cpu, "--max-private-workers 1", &["alice --own-kernels"]);
    let mut service = LeaseServiceClient::new(lab.channel("alice"));
    let private = OpenLeaseRequest { own_kernels: true, ..Default::default() };
    let mut open = async || {
        let id = checked(service.open_lease(private.clone()).await).unwrap().lease_id;
        RawLease { id, same_host: None, channel: lab.channel("alice") }
    };
    let asleep = open().await;
    let mut stream = asleep.attach().await;
    stream.call(raw::create(1, &counting(4, 0))).await.unwrap();
    assert_refused(stream.ending().await, Reason::Unreachable, "is parked");
    open().await.close().await;
    assert_eq!(asleep.read(1).await.unwrap(), counting(4, 0));
}

#[test]
fn a_dormant_lease_holds_no_shared_memory_and_its_buffers_still_work() {
    let lab = start(Backend::Cpu, "--max-shared-memory 4MiB", &["alice"]);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let connect = async || lab.options("alice").same_host(true).connect(&lab.daemon.address).await.unwrap();
    // Its client sleeps for as long as nobody drives its runtime.
    let laptop = runtime();
    let asleep = laptop.block_on(connect());
    let mut buffer = laptop.block_on(asleep.buffer(F32, [1])).unwrap();
    runtime().block_on(async {
        let_lapse(&lab, "alice").await;
        eventually("the quota is free", async || connect().await.buffer(F32, [1]).await.is_ok()).await;
    });
    buffer.values_mut().unwrap()[0] = 7_f32;
    let download = async { asleep.upload_from(&buffer).await?.download().await };
    assert_eq!(laptop.block_on(download).unwrap().to_f64_vec(), [7.0]);
}

#[tokio::test]
async fn time_for_which_the_server_was_paused_counts_against_no_lease_and_no_transfer() {
    let server = Server::start(
        Backend::Cpu,
        "--lease-ttl 12s --lease-grace 0s --lease-idle 12s --transfer-timeout 12s",
    );
    let idle = RawLease::open(&server).await;
    idle.create(1, &counting(4, 0)).await.unwrap();
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let values = counting(4, 0);
    let sequence = stream.send(raw::begin_upload(1, 4));
    let upload = lease.upload(sequence, 0, 16).chunk(0, &values.bytes()[..8]);
    server.wait_until("the upload has begun", |device| device.tensors == 2).await;

    signal(server.daemon.child.id(), Signal::STOP);
    tokio::time::sleep(Duration::from_secs(13)).await;
    signal(server.daemon.child.id(), Signal::CONT);
    tokio::time::sleep(Duration::from_millis(200)).await;
    upload.chunk(8, &values.bytes()[8..]).finish().await.unwrap();
    assert_eq!(lease.read(1).await.unwrap(), values);
    assert_eq!(idle.read(1).await.unwrap(), values);
}
