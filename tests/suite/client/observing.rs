//! Spans, events, headers and trace contexts.

use std::sync::{Arc, Mutex};

use telegpu_client::{Call, Options, Reason};
use tokio::net::TcpListener;
use tracing::Instrument;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::lab::Lab;
use crate::support::{Backend, Server, assert_refused, counting, eventually, filled};

fn traceparent(id: u32) -> String {
    format!("00-{id:032x}-00000000000000a1-01")
}

#[tokio::test]
async fn a_traceparent_reaches_the_log_by_every_way() {
    let lab = Lab::start("cpu", "--log-level debug --device-memory 1MiB", &["ada"]);
    for (first, same_host) in [(10_u32, true), (20, false)] {
        let trace = |number: u32| traceparent(first + number);
        let options = lab.options("ada").same_host(same_host).header("traceparent", trace(0));
        let gpu = options.connect(&lab.daemon.address).await.unwrap();
        let x = gpu.upload(&counting(4, 0)).unwrap();
        let y = gpu.gemm(&x, &x).resident().unwrap();
        for number in 1..4 {
            async { gpu.gemm(&x, &x).write_to(&y)?.await }.traceparent(trace(number).as_str()).await.unwrap();
        }
        let column = filled(x.dtype(), &[1024, 1], 1.0);
        let failure =
            gpu.gemm(&column, &column).trans_b(true).traceparent(trace(4).as_str()).await.unwrap_err();
        gpu.connection().model("m").infer().traceparent(trace(5).as_str()).await.unwrap_err();
        gpu.gemm(&x, &x).traceparent("forged\nline").await.unwrap();
        let id = failure.request_id().unwrap();
        for (number, words) in
            [(0, "OpenLease"), (0, "command"), (3, "command"), (4, id), (5, "MODEL_NOT_FOUND")]
        {
            let is_logged = |line: &str| line.contains(&trace(number)) && line.contains(words);
            eventually(&format!("{words} is logged"), async || lab.log().lines().any(is_logged)).await;
        }
    }
    assert!(!lab.log().contains("forged"));
}

#[tokio::test]
async fn a_header_goes_with_each_call_and_its_value_is_never_shown() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let options = Options::default().header("X-Tenant", "a secret");
    assert!(!format!("{options:?}").contains("secret"));
    let seen = async {
        let mut calls = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        calls.accept().await.unwrap().unwrap().0.headers()["x-tenant"].clone()
    };
    assert_eq!(tokio::join!(options.connect(&address), seen).1, "a secret");
    for (name, value, words) in
        [("grpc-timeout", "1S", "reserved"), ("a b", "", "character"), ("a", "\n", "character")]
    {
        assert_refused(
            Options::default().header(name, value).connect(&address).await,
            Reason::InvalidRequest,
            words,
        );
    }
}

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<String>>);

impl std::io::Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn commands_are_spans_within_the_callers_and_a_lost_lease_is_an_event() {
    let lines = Lines::default();
    let writer = lines.clone();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_span_events(FmtSpan::CLOSE);
    let _default = tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish());
    // With a single subscriber, a call site that another test's thread reaches first would count as off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let server = Server::start(Backend::Cpu, "");
    let gpu = server.client().await;
    let x = counting(4, 0);
    gpu.gemm(&x, &x).into_future().instrument(tracing::info_span!("request")).await.unwrap();
    gpu.connection().end_lease(1).await.unwrap();
    for words in ["request:command{kind=\"gemm\"", "call{path=", "the lease is lost reason=\"LEASE_EXPIRED\""]
    {
        eventually(words, async || lines.0.lock().unwrap().contains(words)).await;
    }
}
