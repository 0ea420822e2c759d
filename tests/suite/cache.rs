//! The plan cache, the stream pool and the memory pool.

use futures_util::future::join_all;
use telegpu_client::DType::F32;
use telegpu_client::{Dim, GraphDef, NodeDef, Reason};
use telegpu_reference::RawDefinition;

use crate::support::{Backend, Server, adder, assert_refused, counting, filled, on_both_backends, scalar};

on_both_backends!(
    a_repeated_gemm_becomes_a_cached_graph,
    new_scalars_and_addresses_update_an_instance_in_place,
    a_freed_tensor_is_never_read_or_written_again,
    many_callers_each_get_their_own_answer,
    ever_new_shapes_stay_within_the_cache,
    idle_plans_give_up_their_scratch_before_memory_runs_out,
    idle_pooled_memory_goes_back,
    refused_launches_leave_no_plan_behind,
    a_plans_host_memory_counts_against_the_cache,
);

async fn a_repeated_gemm_becomes_a_cached_graph(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let [a, c] = [1.0, 0.0].map(|value| gpu.upload(&filled(F32, &[64, 64], value)).unwrap());
    let before = server.cache().await;
    for _ in 0..200 {
        gpu.gemm(&a, &a).c(&c).write_to(&c).unwrap();
    }
    assert_eq!(c.download().await.unwrap(), filled(F32, &[64, 64], 200.0 * 64.0));
    let after = server.cache().await;
    assert_eq!(
        (after.direct_runs - before.direct_runs, after.instantiations - before.instantiations),
        (1, 1)
    );
    assert_eq!((after.replays - before.replays, after.updates, after.hits - before.hits), (199, 0, 199));
}

async fn new_scalars_and_addresses_update_an_instance_in_place(backend: Backend) {
    let server = Server::start(backend, "--cache-instances 1");
    let gpu = server.client().await;
    let a = gpu.upload(&filled(F32, &[512, 512], 1.0)).unwrap();
    let before = server.cache().await;
    // Queued all at once, so that the instance is updated while earlier launches of it still run.
    let products: Vec<_> =
        (2..30).map(|alpha| (alpha, gpu.gemm(&a, &a).alpha(alpha.into()).resident().unwrap())).collect();
    for (alpha, product) in products {
        assert!(
            product.download().await.unwrap().iter_f64().all(|value| value == f64::from(alpha * 512)),
            "alpha {alpha}"
        );
    }
    let after = server.cache().await;
    assert_eq!((after.instantiations - before.instantiations, after.updates), (1, 26));
}

async fn a_freed_tensor_is_never_read_or_written_again(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let step = gpu.upload(&scalar(1.0)).unwrap();
    let mut bystanders = Vec::new();
    for round in 0..60 {
        let sum = graph
            .launch()
            .input("x", gpu.upload(&counting(1000, round)).unwrap())
            .input("step", &step)
            .resident()
            .unwrap();
        assert_eq!(sum["sum"].download().await.unwrap(), counting(1000, round + 1));
        drop(sum);
        // This takes over memory that a cached instance still points at.
        bystanders.extend((round % 3 == 0).then(|| gpu.upload(&counting(1000, 7777)).unwrap()));
    }
    for bystander in bystanders {
        assert_eq!(bystander.download().await.unwrap(), counting(1000, 7777));
    }
}

async fn many_callers_each_get_their_own_answer(backend: Backend) {
    let server = Server::start(backend, "--streams 3 --cache-instances 2 --spin 100us");
    let squared = GraphDef::default()
        .input("x", F32, [32, 32])
        .node(NodeDef::new("positive", "Relu", ["x"]))
        .node(NodeDef::new("y", "Gemm", ["positive", "positive"]))
        .output("y");
    let shared = server.client().await.build_graph(&squared).unwrap();
    let callers = (0..12).map(async |caller| {
        let gpu = server.client().await;
        let own = gpu.build_graph(&squared).unwrap();
        for round in 0..25 {
            let value = f64::from(caller * 25 + round);
            let (x, expected) = (filled(F32, &[32, 32], value), filled(F32, &[32, 32], 32.0 * value * value));
            let (own, shared, direct) =
                tokio::join!(own.launch().input("x", &x), shared.launch().input("x", &x), gpu.gemm(&x, &x));
            assert_eq!(
                [own.unwrap().get("y").unwrap(), shared.unwrap().get("y").unwrap(), &direct.unwrap()],
                [&expected; 3]
            );
        }
    });
    join_all(callers).await;
    let streams = server.device().await.streams.unwrap();
    assert!(streams.created <= 3 && streams.loans >= 12 * 25 * 3, "{streams:?}");
    server.assert_unharmed().await;
}

/// `(x + step) + step`, which unfused needs scratch memory of `x`'s size.
fn with_scratch() -> GraphDef {
    let mut graph = adder().node(NodeDef::new("again", "Add", ["sum", "step"]));
    (graph.outputs, graph.no_fuse) = (vec!["again".into()], true);
    graph
}

async fn ever_new_shapes_stay_within_the_cache(backend: Backend) {
    for (flags, plans, bytes) in
        [("--cache-plans 8", 8, u64::MAX), ("--cache-memory 200KiB", u64::MAX, 200 << 10)]
    {
        let server = Server::start(backend, flags);
        let graph = server.client().await.build_graph(&with_scratch()).unwrap();
        for length in 4000..4100 {
            let outputs =
                graph.launch().input("x", counting(length, 0)).input("step", scalar(1.0)).await.unwrap();
            assert_eq!(outputs.get("again").unwrap(), &counting(length, 2));
        }
        let cache = server.cache().await;
        assert!(
            (1..=plans).contains(&cache.plans) && cache.size_bytes <= bytes && cache.evictions > 90,
            "{cache:?}"
        );
        server.assert_unharmed().await;
    }
}

async fn idle_plans_give_up_their_scratch_before_memory_runs_out(backend: Backend) {
    const FOUR_MIB: u64 = 1 << 20;
    let server = Server::start(backend, "--device-memory 14MiB");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&with_scratch()).unwrap();
    let run = async || {
        let launch = graph.launch().input("x", counting(FOUR_MIB, 0)).input("step", scalar(1.0));
        launch.await.unwrap().get("again").unwrap().clone()
    };
    let first = run().await;
    let before = server.cache().await;
    assert!(before.size_bytes >= 4 << 20);
    gpu.upload(&counting(3 * FOUR_MIB, 0)).unwrap().ready().await.unwrap();
    let after = server.cache().await;
    assert!(after.plans == 1 && after.size_bytes <= before.size_bytes - (4 << 20), "{after:?}");
    assert!(run().await == first);
    assert_eq!(server.cache().await.instantiations, before.instantiations);
}

async fn idle_pooled_memory_goes_back(backend: Backend) {
    let server = Server::start(backend, "--pool-idle 200ms");
    let gpu = server.client().await;
    let tensor = gpu.upload(&counting(10 << 20, 0)).unwrap();
    tensor.ready().await.unwrap();
    assert_eq!(server.device().await.memory.unwrap().used_bytes, 40 << 20);
    drop(tensor);
    server
        .wait_until("the pool is empty", |device| {
            device.memory.is_some_and(|memory| memory.used_bytes + memory.pooled_bytes == 0)
        })
        .await;
}

async fn refused_launches_leave_no_plan_behind(backend: Backend) {
    let server = Server::start(backend, "--max-user-memory 1MiB");
    let gpu = server.client().await;
    // The input and the output are small, so only the worker finds that the scratch is past the quota.
    let mut outer_sum = GraphDef::default()
        .input("column", F32, [Dim::from("n"), Dim::from(1)])
        .node(NodeDef::new("row", "Transpose", ["column"]))
        .node(NodeDef::new("square", "Add", ["column", "row"]))
        .node(NodeDef::new("sum", "ReduceSum", ["square"]))
        .output("sum");
    outer_sum.no_fuse = true;
    let graph = gpu.build_graph(&outer_sum).unwrap();
    let before = server.cache().await;
    for rows in 1000..1020 {
        let launch = graph.launch().input("column", filled(F32, &[rows, 1], 1.0));
        assert_refused(launch.await, Reason::QuotaExceeded, "computing");
    }
    let after = server.cache().await;
    assert_eq!((after.misses - before.misses, after.plans), (20, before.plans));
}

async fn a_plans_host_memory_counts_against_the_cache(backend: Backend) {
    const INPUTS: u64 = 500;
    let server = Server::start(backend, "--cache-memory 1MiB");
    let gpu = server.client().await;
    // These plans have one step and no scratch, but each remembers the shapes of all the inputs.
    let names = Vec::from_iter((0..INPUTS).map(|number| number.to_string()));
    let inputs = names.iter().fold(GraphDef::default(), |graph, name| graph.input(name, F32, ["n"]));
    let graph = gpu.build_graph(&inputs.output("0")).unwrap();
    for length in 1..=20 {
        let tensor = gpu.upload(&counting(length, 0)).unwrap();
        names.iter().fold(graph.launch(), |launch, name| launch.input(name, &tensor)).await.unwrap();
    }
    let cache = server.cache().await;
    assert!(cache.plans > 0 && cache.size_bytes >= cache.plans * INPUTS * 64, "{cache:?}");
    assert!(cache.size_bytes <= 1 << 20 && cache.evictions > 0, "{cache:?}");
}
