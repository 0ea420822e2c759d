//! Workers that die, and a server that stops.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use telegpu_client::DType::F32;
use telegpu_client::{Client, Connection, GraphBuilder, Reason};

use telegpu_proto::v1::{GemmRequest, GemmResponse};

use super::checked_gemm;
use crate::support::lab::Lab;
use crate::support::process::{Daemon, command, signal};
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{
    Backend, DEADLINE, Server, adder, assert_refused, counting, eventually, filled, http_get, sample,
};

fn is_running(process: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|status| !status.contains(") Z "))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_killed_under_load_20_times_gives_no_wrong_answer_and_hangs_no_call() {
    let (server, is_over) = (Server::start(Backend::Cpu, ""), AtomicBool::new(false));
    let caller = async |first: u64| {
        let (mut seed, mut losses) = (first, 0);
        while !is_over.load(Relaxed) {
            let work = async {
                let gpu = Client::connect(server.address()).await?;
                while !is_over.load(Relaxed) {
                    // Every fourth caller's tensors travel in chunks.
                    let values = counting(if first == 0 { 5 << 18 } else { 1000 }, seed % 1000);
                    let (tensor, gemms) =
                        (gpu.upload(&values)?, (0..8).map(|step| checked_gemm(&gpu, seed + step)));
                    futures_util::future::try_join_all(gemms).await?;
                    assert_eq!(tensor.download().await?, values);
                    seed += 8;
                }
                telegpu_client::Result::Ok(())
            };
            match work.await.map_err(|error: telegpu_client::Error| (error.reason(), error)) {
                Ok(()) => {}
                Err((Reason::WorkerLost, _)) => losses += 1,
                Err((Reason::DeviceUnavailable, _)) => tokio::time::sleep(Duration::from_millis(50)).await,
                Err((_, error)) => panic!("{error:?}"),
            }
        }
        losses
    };
    let all_kills = sample(Backend::Cpu, 20);
    let killer = async {
        for kills in 0..all_kills {
            server
                .wait_until("work runs again", |device| {
                    device.restarts == kills
                        && device.leases == 4
                        && device.cache.is_some_and(|cache| cache.replays > 10)
                })
                .await;
            signal(server.device().await.worker_pid, Signal::KILL);
        }
        server.wait_until("it has healed", |device| device.restarts == all_kills && device.healthy).await;
        is_over.store(true, Relaxed);
    };
    let all = async { tokio::join!(futures_util::future::join_all((0..4).map(caller)), killer).0 };
    assert_eq!(tokio::time::timeout(DEADLINE, all).await.expect("a call hangs"), [all_kills; 4]);
    server.assert_computes().await;
}

#[tokio::test]
async fn readiness_follows_the_shared_workers_alone() {
    let mut server = Server::start(Backend::Cpu, "--devices 0-1 --http 127.0.0.1:0");
    let address = server.daemon.announcement("monitoring on ");
    let answers = || ["/readyz", "/healthz"].map(|path| http_get(&address, path)[9..12].to_owned());
    let children = || {
        let lists = std::fs::read_dir(format!("/proc/{}/task", server.daemon.child.id())).unwrap().flatten();
        let text = String::from_iter(
            lists.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()),
        );
        Vec::from_iter(text.split_whitespace().map(|id| id.parse::<u32>().unwrap()))
    };
    let shared = children();
    let private =
        telegpu_client::Options::default().own_kernels(true).connect(server.address()).await.unwrap();
    children()
        .into_iter()
        .filter(|child| !shared.contains(child))
        .for_each(|child| signal(child, Signal::KILL));
    assert_refused(checked_gemm(&private, 1).await, Reason::WorkerLost, "SIGKILL");
    assert_eq!(answers(), ["200"; 2]);

    signal(shared[0], Signal::KILL);
    eventually("one has gone", async || !is_running(shared[0])).await;
    assert_eq!(answers(), ["200"; 2]);
    let starve = async || {
        children().into_iter().for_each(|child| {
            _ = rustix::process::kill_process(Pid::from_raw(child as i32).unwrap(), Signal::KILL)
        });
        answers() == ["503", "200"]
    };
    eventually("it is alive and not ready", starve).await;
    eventually("it is ready again", async || answers() == ["200"; 2]).await;
    server.assert_computes().await;
}

#[tokio::test]
async fn a_pause_of_the_whole_server_is_not_held_against_its_worker() {
    // The worker is given up after 5 s.
    let server = Server::start(Backend::Cpu, "--max-operation-time 1s");
    let front = server.daemon.child.id();
    let worker = server.device().await.worker_pid;
    let gpu = server.client().await;
    let kept = gpu.upload(&counting(4, 0)).unwrap();
    kept.ready().await.unwrap();

    signal(worker, Signal::STOP);
    let migration = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        signal(front, Signal::STOP);
        tokio::time::sleep(Duration::from_secs(6)).await;
        signal(front, Signal::CONT);
        tokio::time::sleep(Duration::from_millis(200)).await;
        // This fails if the front has killed the worker, which the assertions below report.
        _ = rustix::process::kill_process(Pid::from_raw(worker as i32).unwrap(), Signal::CONT);
    };
    let (values, ()) = tokio::join!(async { kept.download().await }, migration);
    assert_eq!(values.unwrap(), counting(4, 0));
    assert_eq!(server.device().await.restarts, 0);
}

/// The process's soft limit on core files, as /proc shows it.
fn core_limit(process: u32) -> String {
    let limits = std::fs::read_to_string(format!("/proc/{process}/limits")).unwrap();
    let row = limits.lines().find_map(|line| line.strip_prefix("Max core file size")).unwrap();
    row.split_whitespace().next().unwrap().to_owned()
}

#[tokio::test]
async fn a_worker_or_front_that_aborts_dumps_no_core() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.current_dir(&folder).stderr(Stdio::null());
    shell.args(["-c", r#"ulimit -S -c "$(ulimit -H -c)" && exec "$0" "$@""#]);
    shell.arg(command("telegpud").get_program()).args(["--backend", "cpu", "--devices", "0"]);
    let mut daemon = Daemon::start(&mut shell);
    let worker = Connection::new(&daemon.address).unwrap().devices().await.unwrap()[0].worker_pid;
    let gpu = Client::connect(&daemon.address).await.unwrap();
    let secret = gpu.upload(&counting(1000, 0)).unwrap();
    secret.ready().await.unwrap();
    let limits = [daemon.child.id(), worker].map(core_limit);

    signal(worker, Signal::ABORT);
    let loss = assert_refused(secret.download().await, Reason::WorkerLost, "SIGABRT");
    assert!(!loss.message().contains("core dumped"), "{loss}");
    signal(daemon.child.id(), Signal::ABORT);
    assert!(!daemon.child.wait().unwrap().core_dumped());
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    // A test cannot make the machine's core_pattern a pipe, which only a limit of 1 keeps a core from.
    if rustix::process::getrlimit(rustix::process::Resource::Core).maximum != Some(0) {
        assert_eq!(limits, ["1", "1"]);
    }
}

#[tokio::test]
async fn sigterm_lets_work_finish_and_opens_no_more_leases() {
    let mut server = Server::start(Backend::Cpu, "--http 127.0.0.1:0 --drain-time 10m");
    let (monitor, worker, lease) = (
        server.daemon.announcement("monitoring on "),
        server.device().await.worker_pid,
        RawLease::open(&server).await,
    );
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    let upload = stream.send(raw::begin_upload(1, 1));
    stream.send(raw::add_one(1, 1, 1000));
    stream.send(raw::read(1));
    server.wait_until("the upload has begun", |device| device.tensors == 1).await;

    signal(server.daemon.child.id(), Signal::TERM);
    eventually("it is not ready", async || http_get(&monitor, "/readyz").contains("503")).await;
    assert_refused(Client::connect(server.address()).await.map(drop), Reason::DeviceUnavailable, "stopping");
    tokio::time::sleep(Duration::from_millis(1500)).await;
    lease.upload(upload, 0, 4).chunk(0, &7_f32.to_le_bytes()).finish().await.unwrap();
    assert_eq!(raw::values(stream.collect::<3>().await[2].clone()), Ok(vec![1007.0]));
    assert_refused(stream.ending().await, Reason::WorkerLost, "stopped with the server");
    assert_eq!((server.daemon.child.wait().unwrap().code(), is_running(worker)), (Some(0), false));
}

#[tokio::test]
async fn a_drain_waits_until_a_large_reply_has_been_read() {
    let server = Server::start(Backend::Cpu, "--drain-time 10m");
    let (column, row) =
        (raw::inline(&filled(F32, &[3000, 1], 2.0)), raw::inline(&filled(F32, &[1, 3000], 3.0)));
    let mut grpc = tonic::client::Grpc::new(server.channel()).max_decoding_message_size(usize::MAX);
    grpc.ready().await.unwrap();
    let request = tonic::Request::new(GemmRequest { a: column, b: row, ..Default::default() });
    let codec = tonic_prost::ProstCodec::<GemmRequest, GemmResponse>::default();
    let mut reply = grpc
        .server_streaming(request, "/telegpu.v1.GemmService/Gemm".parse().unwrap(), codec)
        .await
        .unwrap()
        .into_inner();
    signal(server.daemon.child.id(), Signal::TERM);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(prost::Message::encoded_len(&reply.message().await.unwrap().unwrap()) > 36_000_000);
}

#[tokio::test]
async fn a_drain_ends_after_its_time_whatever_still_runs() {
    let mut server = Server::start(Backend::Cpu, "--drain-time 300ms");
    let (worker, mut stream) =
        (server.device().await.worker_pid, RawLease::open(&server).await.attach().await);
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(1, &counting(256, 0))).await.unwrap();
    stream.send(raw::add_one(1, 1, u32::MAX));
    signal(server.daemon.child.id(), Signal::TERM);
    assert_refused(stream.ending().await, Reason::WorkerLost, "1 tensor (1.0 KiB) and 1 graph were lost");
    assert_eq!((server.daemon.child.wait().unwrap().code(), is_running(worker)), (Some(0), false));
}

#[tokio::test]
async fn an_idle_lease_ends_although_it_is_renewed() {
    let server = Server::start(Backend::Cpu, "--lease-idle 2s");
    let (idle, busy) = (server.client().await.upload(&counting(4, 0)).unwrap(), server.client().await);
    eventually("one lease is left", async || {
        checked_gemm(&busy, 1).await.is_ok() && server.device().await.leases == 1
    })
    .await;
    assert_refused(idle.download().await, Reason::LeaseExpired, "no command for 2s");
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU"]
async fn on_cuda_a_wild_or_endless_kernel_costs_another_user_nothing() {
    let lab = Lab::start("cuda", "--max-operation-time 8s", &["clumsy --own-kernels", "bystander"]);
    let (bystander, is_over) = (lab.client("bystander").await, AtomicBool::new(false));
    let kept = bystander.upload(&counting(1000, 0)).unwrap();
    let mistakes = async {
        let other = lab.client("clumsy").await;
        for (body, words) in [
            ("y[1LL << 40] = 1;", "ILLEGAL_ADDRESS"),
            ("while (*(volatile float *)x == 0) {}", "unanswered for 8s"),
        ] {
            let (gpu, builder) = (
                lab.options("clumsy").own_kernels(true).connect(&lab.daemon.address).await.unwrap(),
                GraphBuilder::default(),
            );
            let node = builder
                .op("Kernel", [builder.input("x", F32, [1])])
                .with("source", format!("__global__ void k(float *x, float *y) {{ {body} }}"));
            node.with("entry", "k").with("arguments", ["$0", "$out"]).output("y");
            assert_refused(
                gpu.build_graph(&builder).unwrap().launch().input("x", counting(1, 0)).await,
                Reason::WorkerLost,
                words,
            );
            checked_gemm(&other, 1).await.unwrap();
        }
        is_over.store(true, Relaxed);
    };
    let work = async {
        for seed in (0..).take_while(|_| !is_over.load(Relaxed)) {
            checked_gemm(&bystander, seed).await.unwrap();
        }
    };
    tokio::join!(mistakes, work);
    assert_eq!(
        (kept.download().await.unwrap(), lab.device("bystander").await.restarts),
        (counting(1000, 0), 0)
    );
}
