//! Graphs whose shapes depend on data.

use telegpu_client::DType::*;
use telegpu_client::{GraphBuilder, GraphDef, HostTensor, Reason, Value};

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends, tensor};

on_both_backends!(
    each_launch_gets_the_shapes_of_its_own_data,
    what_the_data_makes_too_large_fails_one_launch
);

fn positions_of_nonzeros<'a>(builder: &'a GraphBuilder, x: Value<'a>) -> Value<'a> {
    let [positions, count] = builder.op("PaddedNonZero", [x]).results();
    builder.op("Slice", [positions, builder.ints(&[0]), count, builder.ints(&[1])]).reshape(&[-1])
}

/// Leaves out the zeros, and then the ones, which takes three stages.
fn filter() -> GraphDef {
    let builder = GraphBuilder::default();
    let x = builder.input("x", F32, ["n"]);
    (x + x).output("doubled");
    let some = x.gather(positions_of_nonzeros(&builder, x), 0);
    some.gather(positions_of_nonzeros(&builder, some - builder.scalar(F32, 1.0)), 0).output("rest");
    builder.definition()
}

async fn each_launch_gets_the_shapes_of_its_own_data(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&filter()).unwrap();
    let cases = [[0.0, 5.0, 1.0, 7.0], [0.0; 4], [1.0; 4], [2.0, 3.0, 4.0, 5.0]];
    let pending = cases.map(|x| graph.launch().input("x", tensor(F32, &[4], &x)).submit().unwrap());
    for (x, pending) in cases.into_iter().zip(pending) {
        let rest = Vec::from_iter(x.into_iter().filter(|&value| value > 1.0));
        assert_eq!(pending.await.unwrap().get("rest").unwrap(), &tensor(F32, &[rest.len() as u64], &rest));
    }

    let [x, doubled] = [3.0, 0.0].map(|value| gpu.upload(&filled(F32, &[4], value)).unwrap());
    let launch = || graph.launch().input("x", &x);
    assert_eq!(launch().output("doubled", &doubled).await.unwrap().get("rest").unwrap().shape(), [4]);
    assert_eq!(doubled.download().await.unwrap(), filled(F32, &[4], 6.0));
    assert_refused(launch().resident(), Reason::InvalidRequest, "cannot stay on the device");
    assert_refused(
        launch().output("rest", &doubled).await,
        Reason::InvalidRequest,
        "cannot stay on the device",
    );
    assert_refused(launch().repeat(2).await, Reason::InvalidRequest, "cannot repeat");
    assert_refused(launch().output("doubled", &x).await, Reason::InvalidRequest, "cannot overwrite an input");
}

async fn what_the_data_makes_too_large_fails_one_launch(backend: Backend) {
    let server = Server::start(backend, "");
    let builder = GraphBuilder::default();
    let positions = positions_of_nonzeros(&builder, builder.input("x", U8, ["n"]));
    (positions.reshape(&[-1, 1]) + positions).output("sums");
    let graph = server.client().await.build_graph(&builder).unwrap();
    let sums = async |x: HostTensor| Ok(graph.launch().input("x", x).await?.get("sums")?.to_f64_vec());
    assert_refused(sums(filled(U8, &[3000], 1.0)).await, Reason::LimitExceeded, "its size depends on data");
    let huge = sums(filled(U8, &[1 << 20], 1.0)).await.unwrap_err();
    assert!(matches!(huge.reason(), Reason::LimitExceeded | Reason::OutOfMemory), "{huge}");
    assert_eq!(sums(tensor(U8, &[3], &[9.0, 0.0, 9.0])).await, Ok(vec![0.0, 2.0, 2.0, 4.0]));
}
