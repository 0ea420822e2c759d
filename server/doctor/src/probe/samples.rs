//! The graphs and values that the self-test runs.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_graph::DType::F32;
use telegpu_graph::{DType, Graph, GraphBuilder, HostTensor, Result, TensorSpec, refuse};

pub fn expect(got: &HostTensor, expected: impl IntoIterator<Item = f64>) -> Result<()> {
    if let Some((at, (got, expected))) =
        got.iter_f64().zip(expected).enumerate().find(|(_, (got, expected))| got != expected)
    {
        refuse!(DeviceFault, "element {at} is {got} where {expected} is right");
    }
    Ok(())
}

/// Returns a square matrix of seeded integers from `-bound` to `bound`. They are small enough for every sum
/// to be exact in any type.
pub fn integers(seed: u64, size: u64, bound: i32) -> Vec<f64> {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..size * size).map(|_| random.random_range(-bound..=bound).into()).collect()
}

pub fn matrix(values: &[f64], dtype: DType) -> Result<HostTensor> {
    HostTensor::new([values.len().isqrt() as u64; 2], values)?.cast(dtype)
}

/// Makes a graph of `A · Bᵀ`, the one layout that every type supports without a copy.
pub fn product(operands: DType, result: DType, size: u64) -> Result<Graph> {
    let graph: GraphBuilder = GraphBuilder::default();
    let factors = ["a", "b"].map(|name| graph.input(name, operands, [size, size]));
    let product = graph.op("Gemm", factors).with("trans_b", true).output("c");
    if operands.is_fp8() {
        product.with("output_dtype", result);
    }
    Graph::check(&graph.definition())
}

/// Makes a graph in which a generated kernel makes one pass over an f32 tensor.
pub fn relu(shape: &[u64]) -> Result<Graph> {
    let graph: GraphBuilder = GraphBuilder::default();
    graph.input("x", F32, shape.iter().copied()).relu().output("y");
    Graph::check(&graph.definition())
}

/// Makes a graph of a convolution and the ReLU after it. All tensors have their channels last, so that nothing else runs.
pub fn convolution_layer(image: &TensorSpec, filters: &TensorSpec) -> Result<Graph> {
    let graph: GraphBuilder = GraphBuilder::default();
    let operands = [("x", image), ("w", filters)]
        .map(|(name, spec)| graph.input(name, spec.dtype(), spec.shape().iter().copied()));
    graph
        .op("Conv", operands.map(|operand| operand.transpose(&[0, 3, 1, 2])))
        .relu()
        .transpose(&[0, 2, 3, 1])
        .output("y");
    Graph::check(&graph.definition())
}
