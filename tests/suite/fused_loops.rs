//! Work that the planner turns into one loop although it is not written as one.

use rand::SeedableRng;
use rand::rngs::StdRng;
use telegpu_client::DType::*;
use telegpu_client::{Client, GraphBuilder, HostTensor, Value};
use telegpu_reference::Array;

use crate::inspection::steps;
use crate::support::{Backend, Server, on_both_backends};

on_both_backends!(
    two_reductions_in_a_row_are_one,
    a_reduction_is_not_moved_past_a_write_of_its_operand,
    a_roll_and_a_permutation_are_one_loop,
    a_batch_of_tiny_products_is_one_loop,
);

fn bind<'g>(gpu: &Client, builder: &'g GraphBuilder, name: &str, values: HostTensor) -> Value<'g> {
    builder.bound(name, &gpu.upload(&values).unwrap())
}

/// Returns the elements of the output `y`, after checking that one step computes them.
async fn run_as_one_step(gpu: &Client, builder: &GraphBuilder) -> Vec<f64> {
    let graph = gpu.build_graph(builder).unwrap();
    let inspection = graph.inspect().await.unwrap();
    assert_eq!(steps(&inspection).len(), 1, "{:?}", inspection.running.nodes);
    graph.launch().await.unwrap().get("y").unwrap().to_f64_vec()
}

fn sum(line: &[f64]) -> Vec<f64> {
    vec![line.iter().sum()]
}

fn largest(line: &[f64]) -> Vec<f64> {
    vec![line.iter().copied().fold(f64::MIN, f64::max)]
}

async fn two_reductions_in_a_row_are_one(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut StdRng::seed_from_u64(0);
    for (dtype, shape) in [(F16, [300, 2, 40, 2]), (F32, [7, 3, 1, 5]), (F64, [1, 70, 6, 4])] {
        let x = Array::small_integers(random, &shape);
        for (op, of_line) in [("ReduceSum", sum as fn(&[f64]) -> _), ("ReduceMax", largest)] {
            for keeps_axes in [false, true] {
                let builder = GraphBuilder::default();
                let reduce = |operand, axis: i64| {
                    builder.op(op, [operand, builder.ints(&[axis])]).with("keepdims", keeps_axes)
                };
                reduce(reduce(bind(gpu, &builder, "x", x.tensor(dtype)), 3), 1).output("y");
                let exact = x.by_line(3, &of_line).by_line(1, &of_line);
                assert_eq!(run_as_one_step(gpu, &builder).await, exact.values, "{op} of {shape:?}");
            }
        }
    }
}

async fn a_reduction_is_not_moved_past_a_write_of_its_operand(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let x = Array::small_integers(&mut StdRng::seed_from_u64(1), &[6, 4]);
    let builder = GraphBuilder::default();
    let state = bind(gpu, &builder, "x", x.tensor(F32));
    let rows = state.reduce_sum(&[1]);
    let written = state.assign(state + builder.scalar(F32, 1.0)).after(rows);
    rows.reduce_sum(&[0]).after(written).output("y");
    let outputs = gpu.build_graph(&builder).unwrap().launch().await.unwrap();
    assert_eq!(outputs.get("y").unwrap().to_f64_vec(), sum(&x.values));
}

async fn a_roll_and_a_permutation_are_one_loop(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let x = Array::small_integers(&mut StdRng::seed_from_u64(2), &[3, 14, 21, 40]);
    for dtype in [BF16, F32] {
        let builder = GraphBuilder::default();
        let rolled = [1, 2].into_iter().fold(bind(gpu, &builder, "x", x.tensor(dtype)), |image, axis| {
            image.slice(axis, 3, i64::MAX).concat(image.slice(axis, 0, 3), axis)
        });
        rolled.reshape(&[3, 2, 7, 3, 7, 40]).transpose(&[0, 1, 3, 2, 4, 5]).output("y");
        let exact = Array::from_fn(&[3, 2, 3, 7, 7, 40], |at| {
            x.at(&[at[0], (7 * at[1] + at[3] + 3) % 14, (7 * at[2] + at[4] + 3) % 21, at[5]])
        });
        assert_eq!(run_as_one_step(gpu, &builder).await, exact.values, "{dtype}");
    }
}

async fn a_batch_of_tiny_products_is_one_loop(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let random = &mut StdRng::seed_from_u64(3);
    for (case, [m, n, k]) in
        [[3, 3, 3], [2, 5, 4], [8, 1, 7], [4, 6, 1], [1, 1, 30], [8, 8, 8]].into_iter().enumerate()
    {
        let dtype = [F32, F16, F64][case % 3];
        let [trans_a, trans_b] = [case % 2 == 1, case % 4 >= 2];
        let a = Array::small_integers(random, &[100, 1, m, k]);
        let b = Array::small_integers(random, &[3, k, n]);
        let c = Array::small_integers(random, &[n]);
        let builder = GraphBuilder::default();
        let operands =
            [("a", a.transposed(trans_a)), ("b", b.transposed(trans_b)), ("c", c.transposed(false))];
        let product =
            builder.op("Gemm", operands.map(|(name, array)| bind(gpu, &builder, name, array.tensor(dtype))));
        product
            .with("trans_a", trans_a)
            .with("trans_b", trans_b)
            .with("alpha", 0.5)
            .with("beta", -2.0)
            .output("y");
        let exact = a.matmul(&b).zip(&c, |product, c| 0.5 * product - 2.0 * c);
        assert_eq!(run_as_one_step(gpu, &builder).await, exact.values, "{m}×{n}×{k} in {dtype}");
    }
}
