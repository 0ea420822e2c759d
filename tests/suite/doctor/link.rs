//! `telegpu doctor`, from afar.

use std::io::Write;

use tokio_stream::wrappers::TcpListenerStream;
use tonic::Status;
use tonic::service::InterceptorLayer;
use tonic::transport::{Identity, ServerTlsConfig};

use super::machine::Report;
use crate::support::desk::Desk;
use crate::support::{Backend, Server, counting, dead_address, on_both_backends};

on_both_backends!(the_doctor_tests_the_server_and_measures_the_link);

fn doctor(desk: &Desk, flags: &str) -> Report {
    Report::of(desk.run(&format!("doctor --json {flags}")), "no root".to_owned())
}

async fn the_doctor_tests_the_server_and_measures_the_link(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    let bystander = server.client().await.upload(&counting(1 << 20, 0)).unwrap();
    let report = doctor(&desk, "");
    report.has("info BREAK_EVEN", &["with operands sent", "with operands resident"]);
    if backend == Backend::Cpu {
        report.only("info CPU_BACKEND", &["--backend cpu"]);
    }
    let json = &report.json;
    let link = &report.json["link"];
    assert_eq!([&json["server"]["version"], &json["client_version"]], [env!("CARGO_PKG_VERSION"); 2]);
    assert_eq!(
        [&json["devices"][0]["label"], &json["machine"]["devices"][0]["label"]],
        [&backend.label(); 2]
    );
    let last_stage = json["machine"]["devices"][0]["stages"].as_array().unwrap().last().unwrap();
    assert_eq!([&last_stage["name"], &last_stage["verdict"]], ["capture and replay", "pass"]);
    assert!(
        ["round_trip_us", "upload_bytes_per_second", "download_bytes_per_second"]
            .iter()
            .all(|key| link[key].as_f64().unwrap() > 0.0)
    );
    // Whatever the times were, the size must follow from them.
    assert_eq!(link["transport"], server.client().await.transport().to_string());
    let races = link["gemms"].as_array().unwrap().iter().rev();
    let won = races.take_while(|race| race["resident_us"].as_f64() < race["local_us"].as_f64()).last();
    assert_eq!(link["wins_from_size_resident"].as_u64(), won.and_then(|race| race["size"].as_u64()));
    assert_eq!(bystander.download().await.unwrap(), counting(1 << 20, 0));
    drop(bystander);
    server.assert_unharmed().await;
}

/// Only gRPC health, and only for the token "right".
async fn stranger(tls: Option<Identity>) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut builder = tonic::transport::Server::builder();
    if let Some(identity) = tls {
        builder = builder.tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    }
    let guard =
        InterceptorLayer::new(|request: tonic::Request<()>| match request.metadata().get("authorization") {
            Some(token) if token == "Bearer right" => Ok(request),
            _ => Err(Status::unauthenticated("no")),
        });
    let routes = builder.layer(guard).add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(routes.serve_with_incoming(TcpListenerStream::new(listener)));
    address
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn failed_connections_are_told_apart() {
    let (_socket, dead) = dead_address();
    let desk = Desk::new(&dead);
    let at = |address: &str| doctor(&desk, &format!("--server {address}"));
    at(&dead).only("error CONNECTION_REFUSED", &[&dead]);
    // No resolver is asked about a label this long.
    at(&format!("http://{}.invalid:1", "x".repeat(70))).only("error NAME_NOT_FOUND", &["xx.invalid:1"]);

    let mut server = Server::start(Backend::Cpu, "--http 127.0.0.1:0");
    at(&server.daemon.announcement("monitoring on ")).only("error NOT_TELEGPU", &["not --http"]);
    at(&format!("https://{}", server.address()))
        .only("error TLS_FAILED", &["speaks plain text", "Write http://"]);
    let shell = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = shell.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        shell.incoming().flatten().for_each(|mut socket| drop(socket.write_all(b"SSH-2.0-OpenSSH_9.2\r\n")))
    });
    at(&address).only("error NOT_TELEGPU", &[&address]);

    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    desk.write("right.pem", made.cert.pem());
    desk.write("other.pem", rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap().cert.pem());
    let secure = stranger(Some(Identity::from_pem(made.cert.pem(), made.signing_key.serialize_pem()))).await;
    at(&secure).only("error TLS_FAILED", &["speaks TLS", "Write https://"]);
    at(&format!("https://{secure} --ca other.pem")).only("error TLS_FAILED", &["certificate", "--ca"]);
    let trusted = format!("https://{secure} --ca right.pem");
    at(&trusted).only("error TOKEN_REFUSED", &["none was given", "TELEGPU_TOKEN"]);
    for (address, token, finding, words) in [
        (&trusted, "wrong", "error TOKEN_REFUSED", "does not accept this token"),
        (&trusted, "right", "error NOT_TELEGPU", "not a telegpu server"),
        (&stranger(None).await, "right", "error NOT_TELEGPU", "not a telegpu server"),
    ] {
        let ran = desk
            .command(&format!("doctor --json --server {address}"))
            .env_remove("TELEGPU_SERVER")
            .env("TELEGPU_TOKEN", token)
            .output()
            .unwrap();
        Report::of(ran.into(), "no root".to_owned()).only(finding, &[words]);
    }
}
