//! What the port for metrics and the service manager are told.

use std::collections::BTreeSet;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Stdio;

use crate::serving::onnx::linear;
use crate::sharing::checked_gemm;
use crate::support::desk::Desk;
use crate::support::lab::Lab;
use crate::support::process::{Daemon, command};
use crate::support::{Backend, DEADLINE, Server, http_get};

#[tokio::test]
async fn metrics_name_no_user_unless_asked_to() {
    let mut lab = Lab::start("cpu", "--http 127.0.0.1:0", &["alice --memory 1MiB"]);
    checked_gemm(&lab.client("alice").await, 1).await.unwrap();
    let page = http_get(&lab.daemon.announcement("monitoring on "), "/metrics");
    assert!(page.contains("telegpu_device_healthy"), "{page}");
    assert!(!page.contains("alice") && !page.contains("telegpu_user_"), "{page}");
}

#[tokio::test]
async fn every_models_name_is_a_label_of_its_own() {
    let names_and_labels = [
        (r"a\", r"a\\"),
        (r"a\\", r"a\\\\"),
        (r#"a\""#, r#"a\\\""#),
        (r#"a""#, r#"a\""#),
        ("a\x1b", "a/x1b"),
        (r"a\x1b", r"a\\x1b"),
    ];
    let models = Desk::new("");
    for (name, _) in names_and_labels {
        models.write(&format!("{name}.onnx"), linear(2));
    }
    let flags = format!("--http 127.0.0.1:0 --models {}", models.path("").display());
    let mut server = Server::start(Backend::Cpu, &flags);
    let page = http_get(&server.daemon.announcement("monitoring on "), "/metrics");
    for (metric, end) in
        [("telegpu_model_ready", "\"} "), ("telegpu_model_request_seconds_count", "\",version=")]
    {
        let prefix = format!("{metric}{{model=\"");
        let labels = page.lines().filter_map(|line| Some(line.strip_prefix(&prefix)?.rsplit_once(end)?.0));
        assert_eq!(BTreeSet::from_iter(labels), names_and_labels.map(|(_, label)| label).into(), "{metric}");
    }
}

#[test]
fn a_service_manager_with_an_abstract_socket_hears_of_the_start() {
    let name = format!("telegpu-test-{:x}", rand::random::<u64>());
    let manager = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    manager.set_read_timeout(Some(DEADLINE / 10)).unwrap();
    let mut telegpud = command("telegpud");
    telegpud.args(["--backend", "cpu"]).env("NOTIFY_SOCKET", format!("@{name}")).stderr(Stdio::null());
    let _daemon = Daemon::start(&mut telegpud);
    let mut message = [0; 4096];
    manager.recv(&mut message).unwrap();
    assert!(message.starts_with(b"READY=1\n"));
}
