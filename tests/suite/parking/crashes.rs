//! Whatever happens to the server or its files, a lease is whole or clearly lost.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use telegpu_client::{HostTensor, Reason, Result};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::graph_service_client::GraphServiceClient;
use telegpu_proto::v1::tensor_service_client::TensorServiceClient;
use telegpu_proto::v1::{CreateGraphRequest, ReadTensorRequest};

use super::{FLOATS_PER_MIB, Site, assert_holds, hold, pattern};
use crate::support::process::Channel;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{Backend, adder, assert_refused, eventually, sample, scalar};

/// Leases lapse, and are saved, as soon as their calls pause.
const RESTLESS: &str = "--lease-ttl 30ms --device-memory 8MiB --park-after 0s --park-memory 3MiB";
const FLOATS: u64 = 3 * FLOATS_PER_MIB / 2;

/// A lease with two tensors, to each of which 1 has been added as often as `steps` says.
struct Counter {
    id: String,
    seed: u64,
    steps: [u64; 2],
    /// The tensor of the step that was sent and not answered, which may or may not have run.
    in_doubt: Option<usize>,
}

impl Counter {
    async fn open(site: &Site, seed: u64) -> Self {
        let lease = RawLease::open_on(site.channel("alice")).await;
        let graph = Some((&adder()).into());
        let request =
            CreateGraphRequest { lease_id: lease.id.clone(), handle: ADDER, graph, ..Default::default() };
        GraphServiceClient::new(lease.channel.clone()).create_graph(request).await.unwrap();
        for tensor in 0..2 {
            lease.create(tensor + 1, &pattern(FLOATS, seed + tensor)).await.unwrap();
        }
        Self { id: lease.id, seed, steps: [0; 2], in_doubt: None }
    }

    async fn keep_stepping(&mut self, mut service: GraphServiceClient<Channel>, mut random: StdRng) {
        loop {
            tokio::time::sleep(Duration::from_millis(random.random_range(0..150))).await;
            let tensor = random.random_range(0..2);
            let Kind::LaunchGraph(mut step) = raw::add_one(tensor + 1, tensor + 1, 1) else { unreachable!() };
            step.lease_id = self.id.clone();
            self.in_doubt = Some(tensor as usize);
            match service.launch_graph(step).await.map_err(|status| telegpu_proto::error_from_status(&status))
            {
                Ok(_) => self.steps[tensor as usize] += 1,
                // The lease went dormant just then, and did not take the call.
                Err(Some(error)) => assert_eq!(error.reason(), Reason::Unreachable, "{error}"),
                Err(None) => return,
            }
            self.in_doubt = None;
        }
    }

    async fn read(&self, site: &Site, handle: u64) -> Result<HostTensor> {
        let request = ReadTensorRequest { lease_id: self.id.clone(), handle, elements: None };
        raw::checked(TensorServiceClient::new(site.channel("alice")).read_tensor(request).await)?
            .tensor
            .unwrap()
            .try_into()
    }

    /// Returns whether the lease is whole. It may also be lost, but never anything else.
    async fn is_whole(&mut self, site: &Site) -> bool {
        for tensor in 0..2 {
            let values = match self.read(site, tensor as u64 + 1).await {
                Ok(values) => values.to_vec::<f32>().unwrap(),
                Err(error) if error.is_lease_lost() && tensor == 0 => return false,
                Err(error) => panic!("{error:?}"),
            };
            let first = pattern(FLOATS, self.seed + tensor as u64).to_vec::<f32>().unwrap();
            let steps = (values[0] - first[0]) as u64;
            let has_run = self.in_doubt == Some(tensor) && steps == self.steps[tensor] + 1;
            assert!(steps == self.steps[tensor] || has_run, "{steps} steps, not {}", self.steps[tensor]);
            assert!(values.iter().zip(first).all(|(value, first)| *value == first + steps as f32));
            self.steps[tensor] = steps;
        }
        self.in_doubt = None;
        true
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_server_that_is_killed_50_times_gives_no_wrong_tensor() {
    let mut site = Site::start(Backend::Cpu, RESTLESS, &["alice"]);
    let mut random = StdRng::seed_from_u64(21);
    let mut counters = Vec::new();
    let mut fates = [0; 2];
    let mut kills = 0;
    while kills < sample(Backend::Cpu, 50) || fates.contains(&0) {
        while counters.len() < 4 {
            counters.push(Counter::open(&site, random.random_range(0..1000)).await);
        }
        let steps = counters.iter_mut().map(|counter| {
            counter.keep_stepping(
                GraphServiceClient::new(site.channel("alice")),
                StdRng::seed_from_u64(random.random()),
            )
        });
        let steps = futures_util::future::join_all(Vec::from_iter(steps));
        let kill = async {
            tokio::time::sleep(Duration::from_millis(random.random_range(0..400))).await;
            site.stop(Signal::KILL).await;
        };
        tokio::join!(steps, kill);
        kills += 1;
        site.start_again(RESTLESS);
        for mut counter in std::mem::take(&mut counters) {
            let is_whole = counter.is_whole(&site).await;
            fates[usize::from(is_whole)] += 1;
            counters.extend(is_whole.then_some(counter));
        }
        assert!(kills < 200, "{fates:?} leases were lost and whole");
    }
    assert!(!site.log().contains("damaged"), "{}", site.log());
}

fn flip_a_bit(path: &Path) {
    let mut bytes = std::fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 4;
    std::fs::write(path, bytes).unwrap();
}

fn cut_short(path: &Path) {
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_damaged_file_is_named_and_costs_only_its_lease() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let remove = |path: &Path| std::fs::remove_file(path).unwrap();
    type Damage = fn(&Path);
    let damages: [(&str, Damage); 5] = [
        ("tensors", flip_a_bit),
        ("tensors", cut_short),
        ("tensors", remove),
        ("lease", flip_a_bit),
        ("lease", cut_short),
    ];
    let mut victims = Vec::new();
    for _ in &damages {
        let lease = RawLease::open_on(site.channel("alice")).await;
        lease.create(1, &pattern(1000, 1)).await.unwrap();
        victims.push(lease.id);
    }
    let bystander = hold(&site.client("alice").await, 1, 2).await.unwrap();
    site.stop(Signal::TERM).await;
    let mut names = Vec::new();
    for (id, (extension, damage)) in victims.iter().zip(damages) {
        let name_of = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
        let file = site
            .state_files(extension)
            .into_iter()
            .find(|path| name_of(path).starts_with(&id[..16]))
            .unwrap();
        damage(&file);
        names.push(name_of(&file));
    }
    std::fs::write(site.folder.path().join("state/usage.sqlite"), [7; 5000]).unwrap();
    site.start_again("");
    for (id, name) in victims.into_iter().zip(names) {
        let lease = RawLease { id, same_host: None, channel: site.channel("alice") };
        assert_refused(lease.read(1).await, Reason::LeaseExpired, &format!("{name} is damaged"));
        eventually("the log names it", async || site.log().contains(&format!("{name} is damaged"))).await;
    }
    assert_holds(&bystander, 2).await;
    assert!(site.log().contains("usage.sqlite is damaged"));
    site.connection("alice").usage_history(UNIX_EPOCH, None, true).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_older_state_is_never_taken_for_the_current_one() {
    for (puts_a_copy_back, same_host) in [(false, false), (true, false), (true, true)] {
        let mut site = Site::start(Backend::Cpu, "", &["alice"]);
        let gpu = site.options("alice").same_host(same_host).connect(&site.daemon.address).await.unwrap();
        let x = hold(&gpu, 1, 1).await.unwrap();
        let graph = gpu.build_graph(&adder()).unwrap();
        site.stop(Signal::TERM).await;
        let folder = site.folder.path().to_owned();
        assert!(
            Command::new("cp").current_dir(&folder).args(["-a", "state", "copy"]).status().unwrap().success()
        );
        site.start_again("");
        graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x).await.unwrap();
        site.stop(Signal::KILL).await;
        if puts_a_copy_back {
            std::fs::remove_dir_all(folder.join("state")).unwrap();
            std::fs::rename(folder.join("copy"), folder.join("state")).unwrap();
        }
        site.start_again("");
        let error = x.download().await.unwrap_err();
        assert!(
            error.is_lease_lost() && error.message().contains("older state") == puts_a_copy_back,
            "{error}"
        );
    }
}

/// A limit on the size of files stands in for the full disk, since the same writes fail.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_full_disk_costs_nobody_what_is_on_the_device() {
    let site = Site::start(
        Backend::Cpu,
        "--device-memory 4MiB --park-memory 0 --lease-ttl 200ms --park-after 0s",
        &["alice", "bob"],
    );
    let bob = site.options("bob").same_host(false).connect(&site.daemon.address).await.unwrap();
    let limit_files = |bytes| {
        let front = Pid::from_raw(site.daemon.child.id() as i32);
        prlimit(front, Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    };
    limit_files(Some(1 << 20));
    let hers = RawLease::open_on(site.channel("alice")).await;
    hers.create(1, &pattern(3 * FLOATS_PER_MIB, 1)).await.unwrap();
    eventually("parking has failed", async || site.log().contains("cannot be parked")).await;
    assert_refused(hold(&bob, 3, 2).await, Reason::OutOfMemory, "the state folder did not take the file");
    assert!(site.state_files("tensors").is_empty());

    limit_files(None);
    site.wait_for_lease("alice", "it is saved after all", |lease| lease.saved).await;
    drop(hold(&bob, 3, 2).await.unwrap());
    assert!(hers.read(1).await.unwrap() == pattern(3 * FLOATS_PER_MIB, 1));
}
