//! Deadlines, in the client and on the server.

use std::time::Duration;

use telegpu_client::{Call, GrpcCode, Options, Reason};
use telegpu_proto::v1::Command;
use telegpu_proto::v1::execute_request::Action;

use super::BRIEFLY;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{Backend, Frozen, Server, adder, assert_refused, counting, on_both_backends, scalar};

on_both_backends!(the_server_drops_a_command_at_its_deadline, a_late_write_still_takes_place);

async fn the_server_drops_a_command_at_its_deadline(backend: Backend) {
    let server = Server::start(backend, "");
    let mut stream = RawLease::open(&server).await.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(1, &counting(4, 0))).await.unwrap();
    for (sequence, times, timeout_us) in [(3, u32::MAX, 50_000), (4, 1, u64::MAX)] {
        let kind = Some(raw::add_one(1, sequence, times));
        stream.act(Action::Command(Command { sequence, kind, timeout_us, ..Default::default() }));
    }
    let [endless, brief] = [stream.next().await, stream.next().await];
    let [endless, brief] = if endless.0 == 3 { [endless, brief] } else { [brief, endless] };
    assert_refused(endless.1, Reason::DeadlineExceeded, "command's deadline");
    brief.1.unwrap();
}

async fn a_late_write_still_takes_place(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    x.ready().await.unwrap();
    let frozen = Frozen::new(server.daemon.child.id());
    let step = graph.launch().input("x", &x).input("step", scalar(1.0)).output("sum", &x);
    assert_refused(step.timeout(BRIEFLY).await, Reason::DeadlineExceeded, "deadline");
    drop(frozen);
    assert_eq!(x.download().await.unwrap(), counting(4, 1));
}

#[tokio::test]
async fn the_default_holds_for_every_call_unless_one_has_its_own() {
    let server = Server::start(Backend::Cpu, "");
    let gpu = Options::default().timeout(BRIEFLY).connect(server.address()).await.unwrap();
    let frozen = Frozen::new(server.daemon.child.id());
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    let large = gpu.upload(&counting(2 << 20, 0)).unwrap();
    let launch = || graph.launch().input("x", &x).input("step", scalar(1.0));
    for outcome in [
        graph.ready().await,
        x.ready().await,
        x.written().await,
        x.download().await.map(drop),
        large.download().await.map(drop),
        large.download_with(|_, _| Ok(())).await,
        gpu.gemm(&x, &x).await.map(drop),
        launch().await.map(drop),
        launch().submit().unwrap().await.map(drop),
        graph.inspect().await.map(drop),
        graph.edit().set_outputs(["sum"]).await.map(drop),
        gpu.drain(0).await,
        gpu.connection().devices().await.map(drop),
        gpu.connection().model("m").infer().await.map(drop),
    ] {
        let error = assert_refused(outcome, Reason::DeadlineExceeded, "deadline");
        assert!(
            error.is_retryable() && !error.is_lease_lost() && error.grpc_code() == GrpcCode::DeadlineExceeded
        );
    }
    let thaw = async {
        tokio::time::sleep(3 * BRIEFLY).await;
        drop(frozen);
    };
    let (outputs, ()) = tokio::join!(launch().timeout(Duration::MAX), thaw);
    assert_eq!(outputs.unwrap().tensors["sum"], counting(4, 1));
    assert_eq!(large.download().timeout(Duration::MAX).await.unwrap(), counting(2 << 20, 0));
}
