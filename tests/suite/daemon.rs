//! `telegpud` as a program, and the standard services.

use rustix::process::Signal;
use telegpu_client::Reason;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::support::desk::Ran;
use crate::support::process::{command, signal};
use crate::support::raw::RawLease;
use crate::support::{Backend, Server, assert_refused, on_both_backends};

on_both_backends!(
    the_demo_checks_its_result,
    metrics_and_probes_are_served,
    a_stopped_server_tells_its_callers
);

fn telegpud(arguments: &str) -> Ran {
    command("telegpud").args(arguments.split_whitespace()).output().unwrap().into()
}

async fn the_demo_checks_its_result(backend: Backend) {
    let report = telegpud(&format!("demo --backend {}", backend.name())).expect(0, "").stdout;
    let field = |name: &str| {
        report.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()).expect(name)
    };
    assert_eq!(field("device:"), backend.label() + ",");
    assert!(
        field("time per launch:").ends_with('s') && field("GFLOP/s:").parse::<f64>().unwrap() > 0.0,
        "{report}"
    );
    // No f32 result can be nearer than its own rounding.
    assert!((1e-8..=1e-6).contains(&field("error:").parse::<f64>().unwrap()), "{report}");
}

async fn metrics_and_probes_are_served(backend: Backend) {
    let mut server = Server::start(backend, "--http 127.0.0.1:0");
    let address = server.daemon.announcement("monitoring on ");
    let get = |path| crate::support::http_get(&address, path);
    server.assert_computes().await;
    RawLease::open(&server).await.read(1).await.unwrap_err();
    assert!(get("/healthz").contains("200 OK") && get("/readyz").contains("200 OK"));
    let metrics = get("/metrics");
    for line in [
        r#"telegpu_calls_total{method="OpenLease",code="Ok"} 2"#,
        r#"telegpu_calls_total{method="ReadTensor",code="NotFound"} 1"#,
        r#"telegpu_commands_total{outcome="OK"} 1"#,
        &format!(r#"telegpu_leases{{device="{}"}} 1"#, backend.label()),
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
}

async fn a_stopped_server_tells_its_callers(backend: Backend) {
    let mut server = Server::start(backend, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    let tensor = server.client().await.upload(&crate::support::scalar(1.0)).unwrap();
    tensor.ready().await.unwrap();
    signal(server.daemon.child.id(), Signal::TERM);
    assert_refused(stream.ending().await, Reason::WorkerLost, "stopped with the server");
    assert_eq!(server.daemon.child.wait().unwrap().code(), Some(0));
    assert_refused(tensor.download().await, Reason::WorkerLost, "stopped with the server");
}

#[tokio::test]
async fn reflection_lists_every_service_and_health_knows_each() {
    let server = Server::start(Backend::Cpu, "");
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut replies = ServerReflectionClient::new(server.channel())
        .server_reflection_info(tokio_stream::once(request))
        .await
        .unwrap()
        .into_inner();
    let Some(MessageResponse::ListServicesResponse(list)) =
        replies.message().await.unwrap().unwrap().message_response
    else {
        panic!("no list")
    };
    for name in
        ["Diagnostics", "Gemm", "Graph", "Lease", "Tensor"].map(|name| format!("telegpu.v1.{name}Service"))
    {
        assert!(list.service.iter().any(|service| service.name == name), "{name}");
        let health =
            HealthClient::new(server.channel()).check(HealthCheckRequest { service: name }).await.unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::Serving);
    }
}

#[tokio::test]
async fn wrong_calls_exit_2_and_failures_1() {
    telegpud("--listen 0.0.0.0:0").expect(2, "--insecure");
    telegpud("serve --listen 127.0.0.1:0 --http [::]:0").expect(2, "--insecure");
    telegpud("--listen 7171").expect(2, "HOST:PORT");
    telegpud("--devices 5-0").expect(2, "0-5");
    telegpud("--lease-ttl 5").expect(2, "with its unit");
    let taken = Server::start(Backend::Cpu, "");
    telegpud(&format!("--listen {}", taken.address())).expect(1, "cannot listen on");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_is_chosen_unasked_and_a_hidden_or_missing_card_is_refused() {
    assert!(telegpud("demo").expect(0, "").stdout.contains("cuda:"));
    telegpud("demo --devices 63").expect(1, "--devices names device 63");
    Ran::from(command("telegpud").arg("demo").env("CUDA_VISIBLE_DEVICES", "").output().unwrap())
        .expect(1, "CUDA_VISIBLE_DEVICES is \"\"");
}
