//! Graphs' numbers.

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use telegpu_client::{DType, GraphDef, NodeDef};
use telegpu_reference::{Array, RawDefinition, narrowed};

use crate::support::{Backend, Server, adder, counting, on_both_backends, sample, scalar, tensor};

on_both_backends!(
    random_graphs_agree_with_f64,
    repeats_iterate_when_the_output_is_the_input,
    two_tensors_can_swap_their_values,
    relu_keeps_nan,
    a_long_chain_runs,
);

/// Small integers keep every sum exact in f32, so each node's result is its exact value, rounded once.
struct RandomGraph {
    dtype: DType,
    definition: GraphDef,
    inputs: Vec<(String, Array)>,
    values: Vec<(String, Array)>,
}

impl RandomGraph {
    fn new(random: &mut StdRng) -> Self {
        let dtype = *DType::FLOATS.choose(random).unwrap();
        let mut graph =
            Self { dtype, definition: GraphDef::default(), inputs: Vec::new(), values: Vec::new() };
        let shape = Vec::from_iter(
            (0..random.random_range(2..5)).map(|_| *[1, 2, 3, 8, 11, 16].choose(random).unwrap()),
        );
        graph.input(random, &shape);
        for _ in 0..random.random_range(1..12) {
            graph.grow(random);
        }
        let count = random.random_range(1..4);
        graph.definition.outputs =
            graph.values.choose_multiple(random, count).map(|(name, _)| name.clone()).collect();
        graph.definition.nodes.shuffle(random);
        graph
    }

    fn input(&mut self, random: &mut StdRng, shape: &[u64]) -> (String, Array) {
        let input = (format!("in{}", self.inputs.len()), Array::small_integers(random, shape));
        self.definition =
            std::mem::take(&mut self.definition).input(&input.0, self.dtype, shape.iter().copied());
        self.inputs.push(input.clone());
        self.values.push(input.clone());
        input
    }

    fn grow(&mut self, random: &mut StdRng) {
        let name = format!("node{}", self.definition.nodes.len());
        let (left_name, left) = self.values.choose(random).unwrap().clone();
        let (node, result) = match (random.random_range(0..4), left.shape.as_slice()) {
            (0, &[ref batch @ .., _, k]) => {
                let (trans_b, n) = (random.random(), random.random_range(1..10));
                let shape = [narrowed(random, batch), if trans_b { vec![n, k] } else { vec![k, n] }].concat();
                let ((b_name, b), (c_name, c)) = (self.input(random, &shape), self.input(random, &[n]));
                let node = NodeDef::new(&name, "Gemm", [left_name, b_name, c_name])
                    .with("transB", trans_b)
                    .with("beta", 2.0);
                (node, left.matmul(&b.transposed(trans_b)).zip(&c, |product, c| product + 2.0 * c))
            }
            (0 | 1, _) => (NodeDef::new(&name, "Relu", [left_name]), left.map(|value| value.max(0.0))),
            (choice, shape) => {
                let twins: Vec<_> =
                    self.values.iter().filter(|(_, other)| other.shape == shape).cloned().collect();
                let narrow = narrowed(random, shape);
                let (right_name, right) = if random.random() {
                    twins.choose(random).unwrap().clone()
                } else {
                    self.input(random, &narrow)
                };
                let mut names = [left_name, right_name];
                names.shuffle(random);
                match choice {
                    2 => (NodeDef::new(&name, "Add", names), left.zip(&right, |x, y| x + y)),
                    _ => (NodeDef::new(&name, "Mul", names), left.zip(&right, |x, y| x * y)),
                }
            }
        };
        if result.values.iter().all(|value| value.abs() < 30_000.0) {
            self.definition.nodes.push(node);
            self.values.push((name, result.rounded(self.dtype)));
        }
    }
}

async fn random_graphs_agree_with_f64(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for seed in 0..sample(backend, 200) {
        let RandomGraph { dtype, definition, inputs, values } =
            RandomGraph::new(&mut StdRng::seed_from_u64(seed));
        let graph = gpu.build_graph(&definition).unwrap();
        let launch = || {
            inputs
                .iter()
                .fold(graph.launch(), |launch, (name, array)| launch.input(name, array.tensor(dtype)))
        };
        let (resident, outputs) = (launch().resident().unwrap(), launch().repeat(2).await.unwrap());
        assert_eq!(
            (outputs.tensors.len(), outputs.run.device.clone()),
            (definition.outputs.len(), backend.label())
        );
        for (name, exact) in values.iter().filter(|(name, _)| definition.outputs.contains(name)) {
            exact.assert_equals(outputs.get(name).unwrap(), &format!("seed {seed}, {name}"));
            exact.assert_equals(
                &resident[name].download().await.unwrap(),
                &format!("seed {seed}, resident {name}"),
            );
        }
    }
    server.assert_unharmed().await;
    assert_eq!(server.device().await.graphs, 0);
}

async fn repeats_iterate_when_the_output_is_the_input(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(100, 0)).unwrap();
    let before = server.cache().await;
    let launch = graph
        .launch()
        .input("x", &x)
        .input("step", scalar(1.0))
        .output("sum", &x)
        .repeat(5_001)
        .submit()
        .unwrap();
    assert_eq!(x.download().await.unwrap(), counting(100, 5_001));
    assert!(!launch.await.unwrap().run.device_time.is_zero());
    let after = server.cache().await;
    assert_eq!((after.replays - before.replays, after.instantiations - before.instantiations), (5_001, 1));
}

async fn two_tensors_can_swap_their_values(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let identity =
        GraphDef::default().input("x", DType::F32, [4]).input("y", DType::F32, [4]).output("x").output("y");
    let [x, y] = [0, 10].map(|first| gpu.upload(&counting(4, first)).unwrap());
    let launch = gpu.build_graph(&identity).unwrap().launch().input("x", &x).input("y", &y);
    launch.output("x", &y).output("y", &x).repeat(3).await.unwrap();
    assert_eq!([x.download().await.unwrap(), y.download().await.unwrap()], [counting(4, 10), counting(4, 0)]);
}

async fn relu_keeps_nan(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for dtype in DType::FLOATS {
        let relu =
            GraphDef::default().input("x", dtype, [3]).node(NodeDef::new("y", "Relu", ["x"])).output("y");
        let x = tensor(dtype, &[3], &[f64::NEG_INFINITY, f64::INFINITY, f64::NAN]);
        let y = gpu
            .build_graph(&relu)
            .unwrap()
            .launch()
            .input("x", x)
            .await
            .unwrap()
            .get("y")
            .unwrap()
            .to_f64_vec();
        assert!(y[..2] == [0.0, f64::INFINITY] && y[2].is_nan(), "{dtype}: {y:?}");
    }
}

async fn a_long_chain_runs(backend: Backend) {
    const LENGTH: u64 = 100_000;
    let server = Server::start(backend, "");
    let mut chain = adder();
    chain.nodes[0].name = "1".into();
    chain.nodes.extend(
        (2..=LENGTH)
            .map(|link| NodeDef::new(link.to_string(), "Add", [(link - 1).to_string(), "step".into()])),
    );
    chain.nodes.reverse();
    chain.outputs = vec![LENGTH.to_string()];
    let launch = server.client().await.build_graph(&chain).unwrap().launch();
    let outputs = launch.input("x", counting(8, 0)).input("step", scalar(1.0)).await.unwrap();
    assert_eq!(outputs.get(&chain.outputs[0]).unwrap(), &counting(8, LENGTH));
}
