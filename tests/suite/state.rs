//! What a launch does to its inputs: it writes parts of them, spares them when it fails, or uses them up.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{Client, Graph, GraphBuilder, HostTensor, Launch, Reason, Tensor, Value};
use telegpu_proto::v1::LaunchGraphRequest;
use telegpu_proto::v1::command::Kind;
use telegpu_reference::Array;

use crate::support::raw::{self, RawLease};
use crate::support::{Backend, Server, assert_refused, counting, filled, on_both_backends, sample};

on_both_backends!(
    random_partial_writes_agree_with_f64,
    a_failure_reaches_all_the_state_that_was_queued_behind_it,
    a_failed_launch_and_those_behind_it_spare_their_state,
    a_failure_in_another_graph_spares_the_state_too,
    a_refused_launch_stops_those_behind_it,
    state_fails_with_a_launch_whose_input_is_known_to_have_failed,
    a_malformed_launch_fails_the_flag_and_no_other_state,
    a_cancelled_launch_spares_its_state_in_the_midst_of_its_segments,
    a_cancelled_launch_has_written_its_state_only_if_it_succeeds,
    a_donated_tensor_makes_room_for_the_result,
    what_cannot_be_spared_or_donated_is_refused,
);

/// The elements of a matrix that a start, a step and a count on each axis pick.
#[derive(Clone, Copy)]
struct Window([(i64, i64, u64); 2]);

impl Window {
    fn within(random: &mut StdRng, whole: &[u64], shape: [u64; 2]) -> Self {
        Self([0, 1].map(|axis| {
            let reach = |step: i64| step.unsigned_abs() * (shape[axis] - 1);
            let fitting =
                Vec::from_iter([1, 1, -1, 2, -3].into_iter().filter(|&step| reach(step) < whole[axis]));
            let step = *fitting.choose(random).unwrap();
            let lowest = random.random_range(0..whole[axis] - reach(step));
            ((lowest + if step < 0 { reach(step) } else { 0 }) as i64, step, shape[axis])
        }))
    }

    fn bound<'g>(self, node: Value<'g>) -> Value<'g> {
        let ends = self.0.map(|(start, step, count)| start + step * count as i64);
        let node = node.with("starts", self.0.map(|axis| axis.0)).with("steps", self.0.map(|axis| axis.1));
        node.with("ends", ends.map(|end| if end < 0 { i64::MIN } else { end }))
    }

    fn index(self, own: &[u64]) -> [u64; 2] {
        [0, 1].map(|axis| (self.0[axis].0 + self.0[axis].1 * own[axis] as i64) as u64)
    }
}

/// Builds a graph that writes a few parts of the state `x`, each from some part of it. Returns what `x` starts and ends as,
/// and what the output `sum` is, which adds up the state as it was after each write.
pub fn partial_writes(graph: &GraphBuilder, seed: u64, dtype: DType) -> [Array; 3] {
    let random = &mut StdRng::seed_from_u64(seed);
    let whole = [0; 2].map(|_| *[1, 4, 9, 40, 600].choose(random).unwrap());
    let whole = [whole[0].min(40), whole[1]];
    let start = Array::small_integers(random, &whole);
    let state = graph.input("x", dtype, whole);
    let mut current = graph.op("Identity", [state]);
    let mut exact = start.clone();
    let mut sum = (current, start.clone());
    for _ in 0..random.random_range(1..5) {
        let shape =
            whole.map(|extent| if random.random() { extent } else { random.random_range(1..=extent) });
        let target = Window::within(random, &whole, shape);
        let source = if random.random() { target } else { Window::within(random, &whole, shape) };
        let part = source.bound(graph.op("Slice", [current]));
        let old = Array::from_fn(&shape, |index| exact.at(&source.index(index)));
        let (value, new) = match random.random_range(0..4) {
            0 => (part, old),
            1 => (graph.scalar(dtype, 1.0) - part, old.map(|x| 1.0 - x)),
            2 => (
                part.reduce_max(&[1]),
                old.by_line(1, &|line| vec![line.iter().copied().fold(f64::MIN, f64::max)]),
            ),
            _ => (graph.scalar(dtype, 2.0), old.map(|_| 2.0)),
        };
        Array::from_fn(&shape, |index| {
            let [row, column] = target.index(index);
            exact.values[(row * whole[1] + column) as usize] = new.at(index);
            0.0
        });
        current = target.bound(state.assign(value)).after(current);
        sum = (sum.0 + current, sum.1.zip(&exact, |sum, x| sum + x));
    }
    sum.0.output("sum");
    [start, exact, sum.1]
}

async fn random_partial_writes_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for seed in 0..sample(backend, 100) {
        let dtype = [F32, BF16, F64, I8][seed as usize % 4];
        let builder = GraphBuilder::default();
        let [start, end, sum] = partial_writes(&builder, seed, dtype);
        for no_fuse in [false, true] {
            builder.no_fuse(no_fuse);
            let x = gpu.upload(&start.tensor(dtype)).unwrap();
            let results = gpu.build_graph(&builder).unwrap().launch().input("x", &x).await.unwrap();
            let case = format!("seed {seed}, no_fuse {no_fuse}");
            sum.assert_equals(results.get("sum").unwrap(), &case);
            end.assert_equals(&x.download().await.unwrap(), &case);
        }
    }
}

fn index(value: i64) -> HostTensor {
    HostTensor::new([], [value]).unwrap()
}

/// Counts its steps in `count`, and adds to `total` the entry of the table 0, 1, … 9 at `index`.
struct Trainer {
    graph: Graph,
    total: Tensor,
    count: Tensor,
}

impl Trainer {
    /// The two writes lie `padding` steps apart.
    fn new(gpu: &Client, spares: bool, padding: usize) -> Self {
        let [total, count] = [(); 2].map(|()| gpu.upload(&filled(F32, &[], 0.0)).unwrap());
        let builder = GraphBuilder::default();
        builder.no_fuse(padding > 0);
        // This write stands first and does not depend on the check, and must still be held back.
        let steps = builder.bound("count", &count);
        let counted = steps.assign(steps + builder.scalar(F32, 1.0));
        let entry = builder.constant(counting(10, 0)).gather(builder.input("index", I64, [0_u64; 0]), 0);
        let entry = (0..padding).fold(entry + counted - counted, |entry, _| entry.abs());
        let sum = builder.bound("total", &total);
        sum.assign(sum + entry);
        if spares {
            builder.spare_state(builder.input("flag", Bool, [0_u64; 0]));
        }
        Self { graph: gpu.build_graph(&builder).unwrap(), total, count }
    }

    fn step(&self, flag: &Tensor, at: i64) -> Launch {
        self.graph.launch().input("flag", flag).input("index", index(at))
    }

    async fn state(&self) -> [f64; 2] {
        self.total.ready().await.unwrap();
        [self.total.download().await, self.count.download().await].map(|value| value.unwrap().to_f64_vec()[0])
    }
}

fn new_flag(gpu: &Client) -> Tensor {
    gpu.upload(&filled(Bool, &[], 0.0)).unwrap()
}

async fn a_failure_reaches_all_the_state_that_was_queued_behind_it(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let trainer = Trainer::new(&gpu, false, 0);
    let [good, bad] = [3, 10].map(|at| gpu.upload(&index(at)).unwrap());
    let step = |at| trainer.graph.launch().input("index", at).submit().unwrap();
    // These are prepared launches, which the front sends on without a look at the earlier ones.
    let steps = [&good, &good, &good, &bad, &good, &good].map(step);
    let mut outcomes = Vec::new();
    for step in steps {
        outcomes.push(step.await.err().map(|error| (error.reason(), error.is_inherited())));
    }
    let failed = |is_inherited| Some((Reason::IndexOutOfRange, is_inherited));
    assert_eq!(outcomes, [None, None, None, failed(false), failed(true), failed(true)]);
    assert_refused(trainer.count.download().await, Reason::IndexOutOfRange, "the index 10");
}

async fn a_failed_launch_and_those_behind_it_spare_their_state(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for padding in [0, 1500] {
        let trainer = Trainer::new(&gpu, true, padding);
        let flag = new_flag(&gpu);
        let [first, second, bad, later] = [1, 2, -11, 4].map(|at| trainer.step(&flag, at).submit().unwrap());
        assert_eq!(trainer.state().await, [3.0, 2.0]);
        first.await.and(second.await).unwrap();
        let cause = assert_refused(bad.await, Reason::IndexOutOfRange, "the index -11");
        assert_eq!(later.await.unwrap_err(), cause.inherited());
        assert_eq!(trainer.step(&flag, 5).await.unwrap_err(), cause.inherited());

        let raised = gpu.upload(&filled(Bool, &[], 1.0)).unwrap();
        assert_refused(trainer.step(&raised, 6).await, Reason::Cancelled, "the flag is true");
        trainer.step(&new_flag(&gpu), 7).repeat(3).await.unwrap();
        assert_eq!(trainer.state().await, [24.0, 5.0]);
    }
    server.assert_unharmed().await;
}

async fn a_failure_in_another_graph_spares_the_state_too(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let trainer = Trainer::new(&gpu, true, 0);
    let builder = GraphBuilder::default();
    let table = builder.input("table", I64, [1 << 18]).cum_sum(0);
    table.gather(builder.input("at", I64, [0_u64; 0]), 0).output("index");
    let look_up = gpu.build_graph(&builder).unwrap();
    let table = gpu.upload(&filled(I64, &[1 << 18], 0.0)).unwrap();
    for (at, steps) in [(0, 1.0), (1 << 18, 1.0), (5, 2.0), (i64::MIN, 2.0)] {
        let flag = new_flag(&gpu);
        let found = look_up.launch().input("table", &table).input("at", index(at)).resident().unwrap();
        let step = trainer.graph.launch().input("flag", &flag).input("index", &found["index"]).await;
        assert_eq!(step.is_ok(), (0..1 << 18).contains(&at));
        assert_eq!(trainer.state().await, [0.0, steps]);
    }
}

async fn a_refused_launch_stops_those_behind_it(backend: Backend) {
    let server = Server::start(backend, "--max-operation-time 1s");
    let gpu = server.client().await;
    let trainer = Trainer::new(&gpu, true, 0);
    let builder = GraphBuilder::default();
    let total = builder.bound("total", &trainer.total);
    let huge = total.expand(builder.ints(&[1 << 22, 1 << 22])).sin();
    total.assign(huge.reduce_sum(&[0, 1]).reshape(&[]));
    builder.spare_state(builder.input("flag", Bool, [0_u64; 0]));
    let flag = new_flag(&gpu);
    let refused = gpu.build_graph(&builder).unwrap().launch().input("flag", &flag).submit().unwrap();
    let later = trainer.step(&flag, 1).submit().unwrap();
    let cause = assert_refused(refused.await, Reason::LimitExceeded, "--max-operation-time");
    assert_eq!(later.await.unwrap_err(), cause.inherited());
    assert_eq!(trainer.state().await, [0.0, 0.0]);
}

async fn state_fails_with_a_launch_whose_input_is_known_to_have_failed(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let trainer = Trainer::new(&gpu, false, 0);
    let builder = GraphBuilder::default();
    builder.ints(&[1, 2]).gather(builder.input("at", I64, [0_u64; 0]), 0).output("index");
    let found = gpu.build_graph(&builder).unwrap().launch().input("at", index(2)).resident().unwrap();
    let cause = found["index"].ready().await.unwrap_err();
    assert_eq!(trainer.graph.launch().input("index", &found["index"]).await.unwrap_err(), cause.inherited());
    assert_eq!(trainer.graph.launch().input("index", index(1)).await.unwrap_err(), cause.inherited());
}

async fn a_malformed_launch_fails_the_flag_and_no_other_state(backend: Backend) {
    const FLAG: u64 = 2;
    let server = Server::start(backend, "");
    let lease = RawLease::open_on(server.channel()).await;
    let mut stream = lease.attach().await;
    let builder: GraphBuilder = GraphBuilder::default();
    let x = builder.input("x", F32, [1]);
    x.assign(x + builder.input("step", F32, [1])).output("sum");
    builder.spare_state(builder.input("flag", Bool, [1]));
    stream.call(raw::create_graph(1, &builder.definition())).await.unwrap();
    stream.call(raw::create(1, &counting(1, 5))).await.unwrap();
    let launch = |step| {
        let inputs = [("x", 1), ("flag", FLAG), ("step", step)];
        let launch = LaunchGraphRequest { handle: 1, ..Default::default() };
        inputs
            .into_iter()
            .fold(launch, |launch, (name, handle)| launch.with_input(name, raw::resident(handle).unwrap()))
    };
    stream.call(raw::create(3, &counting(1, 1))).await.unwrap();
    for bad in [launch(0), launch(3).with_output("sum", 1)] {
        stream.call(raw::create(FLAG, &filled(Bool, &[1], 0.0))).await.unwrap();
        let cause = stream.call(Kind::LaunchGraph(bad)).await.unwrap_err();
        assert_eq!(stream.call(Kind::LaunchGraph(launch(3))).await.unwrap_err(), cause.inherited());
        assert_eq!(lease.read(1).await.unwrap(), counting(1, 5));
    }
}

async fn a_cancelled_launch_spares_its_state_in_the_midst_of_its_segments(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let trainer = Trainer::new(&gpu, true, 3000);
    for _ in 0..5 {
        let replays = server.cache().await.replays;
        let launch = trainer.step(&new_flag(&gpu), 1).repeat(1_000_000).submit().unwrap();
        server.wait_until("it runs", |device| device.cache.unwrap().replays > replays).await;
        launch.cancel();
        assert_refused(launch.await, Reason::Cancelled, "cancelled");
        let [total, count] = trainer.state().await;
        assert!(total == count && count > 0.0, "{count} runs began, and {total} ended");
    }
}

/// A client runs such a launch again if it hears of a failure, so a false one would have it run twice.
async fn a_cancelled_launch_has_written_its_state_only_if_it_succeeds(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let size = if backend == Backend::Cpu { 1024 } else { 10_240 };
    let count = gpu.upload(&filled(F32, &[], 0.0)).unwrap();
    let builder = GraphBuilder::default();
    let steps = builder.bound("count", &count);
    steps.assign(steps + builder.scalar(F32, 1.0));
    let matrix = builder.input("x", F32, [0_u64; 0]).expand(builder.ints(&[size, size]));
    matrix.matmul(matrix).reduce_max(&[0, 1]).output("largest");
    builder.spare_state(builder.input("flag", Bool, [0_u64; 0]));
    let graph = gpu.build_graph(&builder).unwrap();
    let step = || graph.launch().input("flag", new_flag(&gpu)).input("x", filled(F32, &[], 1.0));
    step().await.unwrap();
    let start = Instant::now();
    step().await.unwrap();
    let run_time = start.elapsed();

    let mut successes = 2.0;
    for delay in (0..8).map(|eighths| run_time * eighths / 8) {
        let cancelled = step().submit().unwrap();
        tokio::time::sleep(delay).await;
        cancelled.cancel();
        successes += f64::from(cancelled.await.is_ok());
        assert_eq!(count.download().await.unwrap().to_f64_vec(), [successes], "after {delay:?}");
    }
}

async fn a_donated_tensor_makes_room_for_the_result(backend: Backend) {
    const LENGTH: u64 = 3 << 20;
    let server = Server::start(backend, "--device-memory 20MiB");
    let gpu = server.client().await;
    let [keeping, donating] = [false, true].map(|donates| {
        let builder = GraphBuilder::default();
        let x = builder.input("x", F32, [LENGTH]);
        ((if donates { x.donate() } else { x }) + builder.scalar(F32, 1.0)).output("y");
        gpu.build_graph(&builder).unwrap()
    });
    let first = gpu.upload(&counting(LENGTH, 0)).unwrap();
    let step =
        |graph: &Graph, x: &Tensor| graph.launch().input("x", x).resident().unwrap().remove("y").unwrap();
    assert_refused(step(&keeping, &first).ready().await, Reason::OutOfMemory, "needs");

    let last = (0..5).fold(first.clone(), |x, _| step(&donating, &x));
    assert_eq!(last.download().await.unwrap(), counting(LENGTH, 5));
    assert_refused(first.download().await, Reason::HandleNotFound, "donated to a launch, as its input \"x\"");
    for _ in 0..3 {
        donating.launch().input("x", &last).output("y", &last).submit().unwrap();
    }
    assert_eq!(last.download().await.unwrap(), counting(LENGTH, 8));
    drop((first, last));
    server.assert_unharmed().await;
}

async fn what_cannot_be_spared_or_donated_is_refused(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let refusal = |build: &dyn for<'g> Fn(&'g GraphBuilder, Value<'g>, Value<'g>), reason, words| {
        let builder = GraphBuilder::default();
        let x = builder.input("x", I64, [4]);
        build(&builder, x, builder.input("flag", Bool, [1]));
        assert_refused(gpu.build_graph(&builder).map(drop), reason, words);
    };
    refusal(&|graph, x, _| graph.spare_state(x), Reason::TypeMismatch, "make it one bool");
    refusal(
        &|graph, x, flag| {
            let new = x.assign(x + x);
            new.gather(new, 0).output("y");
            graph.spare_state(flag);
        },
        Reason::InvalidGraph,
        "may wait for a write of state",
    );
    refusal(&|_, x, _| _ = x.assign(x.donate()), Reason::InvalidGraph, "only another input can be donated");
    refusal(&|_, x, _| _ = x.assign_slice(0, 1, 3, x), Reason::ShapeMismatch, "must broadcast to");

    let builder = GraphBuilder::default();
    builder.input("x", F32, [4]).donate().relu().output("y");
    let graph = gpu.build_graph(&builder).unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    graph.inspect().input("x", &x).profile(true).await.unwrap();
    assert_eq!(x.download().await.unwrap(), counting(4, 0));
    assert_refused(
        graph.launch().input("x", &x).repeat(2).await,
        Reason::InvalidRequest,
        "cannot be repeated",
    );
    assert_eq!(x.download().await.unwrap(), counting(4, 0), "the refusal spares the tensor");
}
