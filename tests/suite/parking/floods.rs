//! One user's floods cost a bystander no answer.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use telegpu_client::Reason;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::tensor_service_client::TensorServiceClient;
use telegpu_proto::v1::{BeginDownload, DownloadRequest, OpenLeaseRequest, command::Kind};

use super::{FLOATS_PER_MIB, Site, assert_holds, hold, pattern};
use crate::sharing::checked_gemm;
use crate::support::raw::{self, RawLease};
use crate::support::{Backend, eventually};

/// Runs a flood, while a bystander keeps connecting, computing, and moving a tensor that travels in chunks.
async fn beside_a_bystander<T>(site: &Site, flood: impl Future<Output = T>) -> T {
    let is_over = AtomicBool::new(false);
    let bystander = async {
        for seed in 0.. {
            let is_last = is_over.load(SeqCst);
            let gpu = site
                .options("bystander")
                .same_host(seed % 2 == 0)
                .connect(&site.daemon.address)
                .await
                .unwrap();
            checked_gemm(&gpu, seed).await.unwrap();
            assert_holds(&hold(&gpu, 5, seed).await.unwrap(), seed).await;
            gpu.close().await.unwrap();
            if is_last {
                break;
            }
        }
    };
    let flood = async {
        let left_open = flood.await;
        is_over.store(true, SeqCst);
        left_open
    };
    tokio::join!(flood, bystander).0
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_of_connections_costs_a_bystander_no_answer() {
    let site = Site::start(Backend::Cpu, "--max-connections 128", &["flooder", "bystander"]);
    let flood = async {
        let mut open = Vec::new();
        let mut refusals = 0;
        for _ in 0..15 {
            let connections = Vec::from_iter((0..20).map(|_| site.connection("flooder")));
            let answers = join_all(connections.iter().map(|connection| connection.server_info())).await;
            refusals += answers.iter().filter(|answer| answer.is_err()).count();
            open.extend(connections);
        }
        assert!(refusals >= 300 - 64);
        open
    };
    beside_a_bystander(&site, flood).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_of_abandoned_leases_is_bounded_and_costs_a_bystander_no_answer() {
    let site = Site::start(
        Backend::Cpu,
        "--max-leases 100 --lease-ttl 200ms --device-memory 16MiB",
        &["flooder", "bystander"],
    );
    let channel = site.channel("flooder");
    let abandon = async |seed| {
        let opened = LeaseServiceClient::new(channel.clone()).open_lease(OpenLeaseRequest::default()).await;
        let lease =
            RawLease { id: raw::checked(opened)?.lease_id, same_host: None, channel: channel.clone() };
        lease.create(1, &pattern(FLOATS_PER_MIB / 4, seed)).await
    };
    let flood = async {
        let mut opened = 0;
        while opened < 400 {
            for outcome in join_all((0..50).map(abandon)).await {
                match outcome.map_err(|error| (error.reason(), error)) {
                    Ok(()) => opened += 1,
                    Err((Reason::QueueFull | Reason::LeaseExpired | Reason::Unreachable, _)) => {}
                    Err((_, error)) => panic!("{error:?}"),
                }
            }
            let held = site.leases("flooder").await.len();
            assert!(held <= 100, "the user holds {held} leases");
        }
    };
    beside_a_bystander(&site, flood).await;
    eventually("the files are bounded too", async || site.state_files("tensors").len() <= 100).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stopped_reader_with_hundreds_of_calls_costs_a_bystander_no_answer() {
    const CALLS: u64 = 200;
    let site = Site::start(Backend::Cpu, "--arena 4MiB", &["flooder", "bystander"]);
    let channel = site.channel("flooder");
    let lease = RawLease::open_on(site.channel("flooder")).await;
    let mut stream = lease.attach().await;
    let bytes = 3 << 20;
    stream.call(raw::create(1, &pattern(bytes / 4, 1))).await.unwrap();
    let flood = async {
        let mut unread = Vec::new();
        for _ in 0..CALLS {
            let sequence = stream.send(Kind::BeginDownload(BeginDownload { handle: 1, elements: None }));
            let request = DownloadRequest { range: Some(lease.range(sequence, 0, bytes)) };
            let mut service = TensorServiceClient::new(channel.clone());
            unread.push(tokio::spawn(async move { service.download(request).await }));
            stream.send(raw::read(1));
        }
        site.wait_for_lease("flooder", "its calls stand still", |lease| lease.queued_commands >= 64).await;
        unread
    };
    beside_a_bystander(&site, flood).await;
}
