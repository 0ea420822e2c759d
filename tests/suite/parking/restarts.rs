//! A planned stop saves every lease, and clients go on after the restart.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use telegpu_client::DType::{Bool, F32};
use telegpu_client::{Client, Graph, GraphBuilder, Reason, Tensor, Transport};

use super::{FLOATS_PER_MIB, Site, add_one_in_place, assert_holds, hold, pattern, plus, telegpud};
use crate::support::lab::{add_user, administer};
use crate::support::process::signal;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{
    Backend, Frozen, adder, assert_refused, counting, eventually, filled, on_both_backends, scalar,
};

on_both_backends!(
    every_command_runs_once_through_restarts,
    a_reply_that_never_arrived_is_sent_again_after_a_restart
);

/// Each round has launches, an upload and a download in flight, and the server waits for none of them.
async fn count_on(gpu: &Client, is_over: impl Fn() -> bool) {
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(16, 0)).unwrap();
    let large = pattern(5 * FLOATS_PER_MIB, 1);
    let mut buffer = gpu.buffer(F32, [5 * FLOATS_PER_MIB]).await.unwrap();
    let mut count = 0;
    while !is_over() {
        let step =
            || graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x).submit().unwrap();
        let steps = Vec::from_iter((0..20).map(|_| (step(), x.start_download().unwrap())));
        buffer.bytes_mut().fill(0);
        buffer = gpu.upload(&large).unwrap().download_into(buffer).unwrap().await.unwrap();
        assert!(gpu.upload_from(&buffer).await.unwrap().download().await.unwrap() == large);
        for (step, read) in steps {
            step.await.unwrap();
            count += 1;
            assert_eq!(read.await.unwrap(), counting(16, count));
        }
    }
    assert_eq!(x.download().await.unwrap(), counting(16, count));
}

async fn every_command_runs_once_through_restarts(backend: Backend) {
    let mut site = Site::start(backend, "--drain-time 2s", &["alice"]);
    let is_over = tokio::sync::SetOnce::new();
    let mut clients = Vec::new();
    for same_host in [true, false] {
        clients.push(site.options("alice").same_host(same_host).connect(&site.daemon.address).await.unwrap());
    }
    let admin = async {
        for (round, how) in [Signal::TERM, Signal::INT, Signal::INT, Signal::INT].into_iter().enumerate() {
            site.wait_for_lease("alice", "the work goes on", |lease| {
                lease.parked_bytes == 0 && lease.tensor_bytes > 64
            })
            .await;
            site.stop(how).await;
            // This is longer than a client waits for a server that has gone without a word.
            if round == 0 {
                tokio::time::sleep(Duration::from_secs(12)).await;
            }
            site.start_again("");
        }
        is_over.set(()).unwrap();
    };
    let is_over = || is_over.initialized();
    tokio::join!(count_on(&clients[0], is_over), count_on(&clients[1], is_over), admin);
    assert_eq!([clients[0].transport(), clients[1].transport()], [Transport::SharedMemory, Transport::Tcp]);
}

async fn a_reply_that_never_arrived_is_sent_again_after_a_restart(backend: Backend) {
    let mut site = Site::start(backend, "", &["alice"]);
    let lease = RawLease::open_on(site.channel("alice")).await;
    let commands = [
        raw::create_graph(ADDER, &adder()),
        raw::create(1, &counting(1, 0)),
        raw::add_one(1, 1, 1),
        raw::read(1),
    ];
    let mut stream = lease.attach().await;
    for command in commands.clone() {
        stream.call(command).await.unwrap();
    }
    assert_refused(stream.call(raw::add_one(9, 2, 1)).await, Reason::HandleNotFound, "handle 9");
    site.restart("").await;
    let notice = assert_refused(stream.ending().await, Reason::Unreachable, "The lease is kept");
    assert!(notice.retry_after().is_some());

    let lease = RawLease { channel: site.channel("alice"), ..lease };
    let mut stream = lease.attach().await;
    for command in commands {
        stream.call(command).await.unwrap();
    }
    assert_refused(stream.call(raw::add_one(9, 2, 1)).await, Reason::HandleNotFound, "handle 9");
    assert!(assert_refused(stream.read(2).await, Reason::HandleNotFound, "handle 9").is_inherited());
    stream.call(raw::add_one(1, 1, 1)).await.unwrap();
    assert_eq!(stream.read(1).await.unwrap(), [2.0]);
}

#[tokio::test]
async fn a_graph_keeps_its_edits_and_bindings() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let gpu = site.client("alice").await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let step = gpu.upload(&scalar(3.0)).unwrap();
    graph
        .edit()
        .replace_node(telegpu_client::NodeDef::new("sum", "Mul", ["x", "step"]))
        .bind("step", &step)
        .await
        .unwrap();
    site.restart("").await;
    let product = graph.launch().input("x", counting(3, 1)).await.unwrap();
    assert_eq!(product.get("sum").unwrap().to_f64_vec(), [3.0, 6.0, 9.0]);
}

#[tokio::test]
async fn only_its_own_user_can_attach_to_a_saved_lease() {
    let mut site = Site::start(Backend::Cpu, "", &["alice", "bob --admin", "carol"]);
    let mut leases = Vec::new();
    for user in ["alice", "carol"] {
        let lease = RawLease::open_on(site.channel(user)).await;
        lease.create(1, &counting(4, 0)).await.unwrap();
        leases.push(lease.id);
    }
    site.stop(Signal::TERM).await;
    let [token, _] = administer(&site.folder, "user rotate alice --users users.toml");
    site.lab.tokens.insert("alice".to_owned(), token.trim().to_owned());
    administer(&site.folder, "user remove carol --users users.toml");
    let namesake = add_user(&site.folder, "carol");
    site.lab.tokens.extend([namesake]);
    site.start_again("");

    let as_user =
        |user, id: &String| RawLease { id: id.clone(), same_host: None, channel: site.channel(user) };
    assert_refused(
        as_user("bob", &leases[0]).try_attach().await.map(drop),
        Reason::LeaseNotFound,
        "no such lease",
    );
    assert_refused(as_user("bob", &leases[0]).read(1).await, Reason::LeaseNotFound, "no such lease");
    assert_refused(
        as_user("carol", &leases[1]).read(1).await,
        Reason::LeaseExpired,
        "no longer knows its user",
    );
    assert_eq!(as_user("alice", &leases[0]).read(1).await.unwrap(), counting(4, 0));
}

fn assert_private(path: &Path) {
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    path.read_dir().into_iter().flatten().for_each(|entry| assert_private(&entry.unwrap().path()));
}

#[tokio::test]
async fn the_folder_is_private_has_a_version_and_serves_one_server() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let _x = hold(&site.client("alice").await, 1, 1).await.unwrap();
    let refusal = || {
        let mut second = telegpud(&site.folder, Backend::Cpu, "--listen 127.0.0.1:0");
        let output = second.stderr(std::process::Stdio::piped()).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal().contains("another server is using it"));
    std::fs::write(site.folder.path().join("state/version"), "2\n").unwrap();
    assert!(refusal().contains("upgrade telegpud"));
    std::fs::write(site.folder.path().join("state/version"), "").unwrap();
    assert!(refusal().contains("version is damaged"));
    site.stop(Signal::TERM).await;
    assert_eq!(site.state_files("lease").len(), 1);
    assert_private(&site.folder.path().join("state"));
}

#[tokio::test]
async fn a_command_that_does_not_end_in_time_costs_only_what_it_writes() {
    let mut site = Site::start(Backend::Cpu, "--drain-time 300ms --save-time 12s", &["alice"]);
    let gpu = site.client("alice").await;
    let kept = hold(&gpu, 1, 1).await.unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    let launch = gpu.build_graph(&adder()).unwrap().launch().input("x", &x).input("step", scalar(1.0));
    let endless = launch.output("sum", &x).repeat(u32::MAX).submit().unwrap();
    eventually("it runs", async || site.device("alice").await.cache.unwrap().replays > 10).await;
    site.restart("").await;
    assert_refused(endless.await, Reason::Cancelled, "--drain-time");
    assert_refused(x.download().await, Reason::Cancelled, "--drain-time");
    assert_holds(&kept, 1).await;
    assert!(site.log().contains("the stop waits up to"));
    assert!(site.log().contains("the stop cancels commands"));
}

#[tokio::test]
async fn a_queue_that_outlasts_the_drain_time_is_worked_off() {
    work_through_a_restart(&["alice"], 40).await;
}

#[tokio::test]
async fn a_launch_that_outlasts_the_drain_time_is_finished() {
    work_through_a_restart(&["alice"], 1).await;
}

#[tokio::test]
async fn short_launches_that_wait_for_each_other_are_finished() {
    work_through_a_restart(&["alice", "bob", "carol", "dave"], 1).await;
}

/// The work of all users together takes about 8 s, which is more than one operation may take.
async fn work_through_a_restart(users: &[&str], launches: u32) {
    let mut site = Site::start(Backend::Cpu, "--drain-time 0s --max-operation-time 5s", users);
    let add = |graph: &Graph, x: &Tensor, times| {
        graph.launch().input("x", x).input("step", scalar(1.0)).output("sum", x).repeat(times)
    };
    let mut leases = Vec::new();
    let mut seconds = 0.0;
    for user in users {
        let gpu = site.client(user).await;
        let x = gpu.upload(&filled(F32, &[FLOATS_PER_MIB], 0.0)).unwrap();
        let graph = gpu.build_graph(&adder()).unwrap();
        add(&graph, &x, 1).await.unwrap();
        let start = std::time::Instant::now();
        add(&graph, &x, 100).await.unwrap();
        seconds += start.elapsed().as_secs_f64();
        leases.push((graph, x));
    }
    let times = (100.0 * 8.0 / f64::from(launches) / seconds).ceil() as u32;
    let mut queue = Vec::new();
    for (user, (graph, x)) in users.iter().zip(&leases) {
        queue.extend((0..launches).map(|_| add(graph, x, times).submit().unwrap()));
        site.wait_for_usage(user, "the server has the queue", |usage| {
            usage.queued_commands >= launches.min(2).into()
        })
        .await;
    }
    site.restart("").await;
    join_all(queue).await.into_iter().for_each(|outcome| drop(outcome.unwrap()));
    for (_, x) in leases {
        assert_eq!(x.download_range(0..1).await.unwrap().to_f64_vec(), [f64::from(101 + launches * times)]);
    }
}

#[tokio::test]
async fn a_read_behind_a_launch_that_does_not_end_in_time_gets_its_values() {
    let mut site = Site::start(Backend::Cpu, "--drain-time 300ms --save-time 12s", &["alice"]);
    let gpu = site.client("alice").await;
    let count = gpu.upload(&scalar(0.0)).unwrap();
    let builder = GraphBuilder::default();
    let steps = builder.bound("count", &count);
    // A run of many segments takes a while to end, during which the read still waits.
    let padded = (0..3000).fold(steps, |value, _| value.abs());
    steps.assign(padded.max(builder.scalar(F32, 7.0)));
    builder.no_fuse(true);
    builder.spare_state(builder.input("flag", Bool, [0_u64; 0]));
    let flag = gpu.upload(&filled(Bool, &[], 0.0)).unwrap();
    let launch = gpu.build_graph(&builder).unwrap().launch().input("flag", &flag);
    let endless = launch.repeat(u32::MAX).submit().unwrap();
    let read = count.start_download().unwrap();
    eventually("it runs", async || site.device("alice").await.cache.unwrap().replays > 10).await;
    site.restart("").await;
    assert_refused(endless.await, Reason::Cancelled, "--drain-time");
    assert_eq!(read.await.unwrap(), scalar(7.0));
}

#[tokio::test]
async fn a_lease_that_misses_the_time_or_its_disk_quota_is_reported_lost() {
    let mut site =
        Site::start(Backend::Cpu, "--drain-time 0s --save-time 300ms", &["alice --disk 2MiB", "bob"]);
    let hers = hold(&site.client("alice").await, 1, 1).await.unwrap();
    let worker = site.device("alice").await.worker_pid;
    signal(worker, Signal::STOP);
    site.restart("").await;
    assert_refused(hers.download().await, Reason::LeaseExpired, "(--save-time); 1 tensor");

    let hers = hold(&site.client("alice").await, 3, 1).await.unwrap();
    let his = hold(&site.client("bob").await, 3, 2).await.unwrap();
    assert_eq!(site.stop(Signal::TERM).await.code(), Some(1));
    site.start_again("");
    assert_refused(hers.download().await, Reason::LeaseExpired, "disk quota of 2.0 MiB");
    assert_holds(&his, 2).await;
    assert_eq!(site.log().matches("a lease is lost").count(), 2);
    assert!(site.log().contains("disk quota of 2.0 MiB"));
}

#[tokio::test]
async fn further_signals_to_the_server_and_its_worker_cost_no_lease() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let x = hold(&site.client("alice").await, 1, 1).await.unwrap();
    let front = site.daemon.child.id();
    let worker = site.device("alice").await.worker_pid;
    // The saving cannot end while the worker stands still.
    let frozen = Frozen::new(worker);
    signal(front, Signal::TERM);
    eventually("the saving has begun", async || site.log().contains("saving the leases")).await;
    for (count, how) in [(1, Signal::TERM), (2, Signal::INT)] {
        signal(worker, how);
        signal(front, how);
        eventually("it says that it goes on", async || site.log().matches("still saving").count() == count)
            .await;
    }
    drop(frozen);
    assert!(site.ending().await.success());
    site.start_again("");
    assert_holds(&x, 1).await;
}

#[tokio::test]
async fn a_lease_comes_back_although_another_of_its_user_has_filled_the_quota() {
    let mut site = Site::start(Backend::Cpu, "", &["alice --memory 14MiB"]);
    let first = site.client("alice").await;
    let graph = first.build_graph(&adder()).unwrap();
    let x = hold(&first, 6, 1).await.unwrap();
    site.restart("--park-after 50ms").await;
    let y = hold(&site.client("alice").await, 10, 2).await.unwrap();
    for steps in 1..3 {
        add_one_in_place(&graph, &x).await;
        assert!(x.download().await.unwrap() == plus(&pattern(6 * FLOATS_PER_MIB, 1), steps));
        assert_holds(&y, 2).await;
    }
}

#[tokio::test]
async fn a_smaller_device_or_quota_costs_no_tensor() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let gpu = site.client("alice").await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let tensors = [hold(&gpu, 5, 0).await.unwrap(), hold(&gpu, 5, 1).await.unwrap()];
    for flags in ["--device-memory 8MiB", "--max-user-memory 8MiB"] {
        site.restart(flags).await;
        assert_holds(&tensors[0], 0).await;
        assert_holds(&tensors[1], 1).await;
    }
    site.restart("--max-user-memory 4MiB --memory-wait 0s").await;
    assert_refused(tensors[0].download().await, Reason::QuotaExceeded, "");
    let admin = async {
        eventually("the write waits", async || site.log().contains("a write waits")).await;
        administer(&site.folder, "user set alice --memory 12MiB --users users.toml");
    };
    tokio::join!(add_one_in_place(&graph, &tensors[0]), admin);
    assert!(tensors[0].download().await.unwrap() == plus(&pattern(5 * FLOATS_PER_MIB, 0), 1));
}

#[tokio::test]
async fn a_lease_whose_device_is_gone_or_too_small_is_kept_for_its_return() {
    let trial = async |(flags, cause)| {
        let mut site = Site::start(Backend::Cpu, "", &["alice"]);
        let gpu = site.client("alice").await;
        let graph = gpu.build_graph(&adder()).unwrap();
        let x = hold(&gpu, 3, 1).await.unwrap();
        site.restart(flags).await;
        let write = graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x);
        assert_refused(write.await, Reason::Unreachable, cause);
        site.restart("").await;
        eventually("the client is back", async || gpu.drain(0).await.is_ok()).await;
        assert!(x.download().await.unwrap() == plus(&pattern(3 * FLOATS_PER_MIB, 1), 1));
        site.log()
    };
    let trials = [("--devices 1", "it was on cpu:0"), ("--device-memory 2MiB", "a tensor of 3.0 MiB")];
    assert!(join_all(trials.map(trial)).await[0].contains("a lease waits for cpu:0"));
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU"]
async fn on_cuda_own_kernels_go_on_after_a_restart_unless_they_have_variables() {
    let mut site = Site::start(Backend::Cuda, "", &["alice --own-kernels"]);
    let mut leases = Vec::new();
    for (declaration, body) in
        [("", "y[0] = x[0] + 1 + 0 * sinf(x[0]);"), ("__device__ float calls;", "y[0] = ++calls;")]
    {
        let gpu = site.options("alice").own_kernels(true).connect(&site.daemon.address).await.unwrap();
        let builder = GraphBuilder::default();
        let source = format!("{declaration} __global__ void k(float *x, float *y) {{ {body} }}");
        let node =
            builder.op("Kernel", [builder.input("x", F32, [1])]).with("source", source).with("entry", "k");
        node.with("arguments", ["$0", "$out"]).with("block", ["1"]).output("y");
        let graph = gpu.build_graph(&builder).unwrap();
        let x = gpu.upload(&counting(1, 0)).unwrap();
        let run = async move || Ok(graph.launch().input("x", &x).await?.get("y")?.to_f64_vec());
        assert_eq!(run().await, Ok(vec![1.0]));
        leases.push(run);
    }
    site.restart("").await;
    assert_eq!(leases[0]().await, Ok(vec![1.0]));
    assert_refused(leases[1]().await, Reason::LeaseExpired, "variables of their own");
}
