//! The server and the command, when their surroundings fail them.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustix::process::Signal;
use telegpu_client::{Client, Connection, DType, Reason};

use crate::support::desk::{Desk, Ran};
use crate::support::lab::Lab;
use crate::support::process::{command, signal};
use crate::support::{
    Backend, Frozen, Server, assert_refused, counting, eventually, filled, http_get, on_both_backends,
};

on_both_backends!(a_frozen_worker_makes_the_server_unready_until_it_is_back, long_work_raises_no_alarm);

async fn a_frozen_worker_makes_the_server_unready_until_it_is_back(backend: Backend) {
    let mut server = Server::start(backend, "--http 127.0.0.1:0");
    let http = server.daemon.announcement("monitoring on ");
    let kept = server.client().await.upload(&counting(4, 0)).unwrap();
    kept.ready().await.unwrap();
    let frozen = Frozen::new(server.device().await.worker_pid);
    eventually("it is not ready", async || http_get(&http, "/readyz").contains("does not respond")).await;
    assert!(!server.device().await.healthy && http_get(&http, "/healthz").contains("200 OK"));
    assert_refused(Client::connect(server.address()).await, Reason::DeviceUnavailable, "does not respond");
    drop(frozen);
    eventually("it is ready again", async || http_get(&http, "/readyz").contains("200 OK")).await;
    assert_eq!((kept.download().await.unwrap(), server.device().await.restarts), (counting(4, 0), 0));
}

async fn long_work_raises_no_alarm(backend: Backend) {
    let mut server = Server::start(backend, "--http 127.0.0.1:0 --max-operation-time 1h");
    let http = server.daemon.announcement("monitoring on ");
    let gpu = server.client().await;
    // Either product is one kernel of ten seconds or more.
    let [side, inner] = if backend == Backend::Cpu { [4096, 1 << 15] } else { [1 << 16, 1 << 16] };
    let grow =
        |rows, columns| gpu.gemm(filled(DType::F32, &[rows, 1], 1.0), filled(DType::F32, &[1, columns], 1.0));
    let a = grow(side, inner).resident().unwrap();
    let _product = gpu.gemm(&a, &a).trans_b(true).resident().unwrap();
    for _ in 0..80 {
        assert!(http_get(&http, "/readyz").contains("200 OK"));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn an_idle_worker_that_stays_frozen_is_replaced() {
    let server = Server::start(Backend::Cpu, "--max-operation-time 200ms");
    let worker = server.device().await.worker_pid;
    let _frozen = Frozen::new(worker);
    // Asking for the devices would give the watchdog a request to time.
    eventually("it is gone", async || !std::fs::exists(format!("/proc/{worker}")).unwrap()).await;
    server.wait_until("it has a new worker", |device| device.restarts == 1 && device.healthy).await;
}

#[tokio::test]
async fn new_leases_spread_over_idle_devices() {
    let server = Server::start(Backend::Cpu, "--devices 0,1");
    let _clients = futures_util::future::join_all((0..8).map(|_| server.client())).await;
    let leases = Vec::from_iter(server.devices().await.iter().map(|device| device.leases));
    assert!(leases.iter().all(|count| (3..=5).contains(count)), "{leases:?}");
}

#[tokio::test]
async fn with_its_output_on_a_full_pipe_it_starts_serves_and_stops() {
    let (_reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(b".").is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    let (_reserved, address) = crate::support::reserved_address();
    let start = |flags: &str| {
        let mut telegpud = command("telegpud");
        telegpud
            .args(["--backend", "cpu", "--log-level", "debug", "--listen", &address])
            .args(flags.split_whitespace());
        telegpud.stdout(writer.try_clone().unwrap()).stderr(writer.try_clone().unwrap()).spawn().unwrap()
    };
    assert_eq!(start("--users missing.toml").wait().unwrap().code(), Some(1));
    let mut server = start("");
    let connection = Connection::new(&address).unwrap();
    eventually("it serves", async || connection.server_info().await.is_ok()).await;
    // These are more lines than the log keeps.
    for _ in 0..5000 {
        connection.server_info().await.unwrap();
    }
    signal(server.id(), Signal::INT);
    assert_eq!(server.wait().unwrap().code(), Some(0));
}

#[tokio::test]
async fn an_expired_certificate_never_replaces_a_good_one() {
    let mut lab = Lab::start_with_tls("cpu", "--http 127.0.0.1:0", "ada");
    let http = lab.daemon.announcement("monitoring on ");
    let metric = |name: &str| -> f64 {
        let page = http_get(&http, "/metrics");
        page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    };
    let expiry = metric("telegpu_certificate_expiry_time_seconds");
    assert!(expiry > metric("telegpu_start_time_seconds") + 86_400.0);
    for (first, last, words) in
        [(2000, 2001, "expired at 2001-01-01"), (2998, 2999, "not valid until 2998-01-01")]
    {
        let mut parameters = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        [parameters.not_before, parameters.not_after] = [first, last].map(|year| date_time_ymd(year, 1, 1));
        let key = KeyPair::generate().unwrap();
        std::fs::write(lab.folder.path().join("server.pem"), parameters.self_signed(&key).unwrap().pem())
            .unwrap();
        std::fs::write(lab.folder.path().join("server-key.pem"), key.serialize_pem()).unwrap();
        eventually("the log says why", async || lab.log().contains(words)).await;
        lab.tls_client("ada", false).await;
        assert_eq!(
            (metric("telegpu_reload_failing"), metric("telegpu_certificate_expiry_time_seconds")),
            (1.0, expiry)
        );
        let mut check = command("telegpud");
        check.current_dir(&lab.folder).args([
            "check",
            "--tls-cert",
            "server.pem",
            "--tls-key",
            "server-key.pem",
        ]);
        Ran::from(check.output().unwrap()).expect(1, words);
    }
}

/// Runs a command from a shell, after a line that sets the scene.
fn after(line: &str, command: &Command) -> Ran {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!(r#"{line}; exec "$0" "$@""#)])
        .arg(command.get_program())
        .args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(command.get_current_dir().unwrap()).output().unwrap().into()
}

#[tokio::test]
async fn a_limit_on_file_sizes_and_a_closed_stderr_are_survived() {
    let server = Server::start(Backend::Cpu, "");
    let desk = Desk::new(server.address());
    desk.write_f32("a.npy", "100, 1", &[2.0; 100]);
    let gemm = desk.command("gemm a.npy a.npy --trans-b -o out.npy");
    after("ulimit -f 1", &gemm).expect(1, "File too large");
    for arguments in ["cert 127.0.0.1", "user add ada --users users.toml"] {
        let mut telegpud = command("telegpud");
        after("ulimit -f 0", telegpud.args(arguments.split(' ')).current_dir(desk.path("")))
            .expect(1, "File too large");
    }
    let files = Vec::from_iter(desk.path("").read_dir().unwrap().map(|file| file.unwrap().file_name()));
    assert!(
        files.iter().all(|name| name == "a.npy" || name.to_string_lossy().ends_with(".lock")),
        "{files:?}"
    );

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(desk.command("gemm a.npy a.npy --trans-b -o out.npy").stderr(writer).status().unwrap().success());
    assert_eq!(crate::support::desk::read_f32(desk.open("out.npy")).1, [4.0; 10_000]);
}

#[tokio::test]
async fn a_second_interrupt_does_not_wait_for_a_frozen_server() {
    let server = Server::start(Backend::Cpu, "");
    let desk = Desk::new(server.address());
    desk.write("graph.json", include_str!("../../examples/power_iteration.json"));
    desk.write_f32("a.npy", "2, 2", &[1.0; 4]);
    desk.write_f32("v.npy", "2,", &[1.0; 2]);
    let endless = "graph run graph.json --repeat 4000000000 --in matrix=a.npy --in vector=v.npy -o out.npz";
    let mut running = desk.command(endless).stderr(Stdio::null()).spawn().unwrap();
    server.wait_until("it runs", |device| device.cache.unwrap().replays > 10).await;
    let _frozen = Frozen::new(server.daemon.child.id());
    // Closing the lease would take 50 of these.
    let mut interrupts = 0;
    while running.try_wait().unwrap().is_none() {
        signal(running.id(), Signal::INT);
        interrupts += 1;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert!(interrupts < 25 && running.wait().unwrap().code() == Some(130), "{interrupts}");
}
