//! Checks a new worker with real work, since only that proves that a device is healthy.

use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::{DType, Graph, GraphBuilder, HostTensor, Result, TensorSpec, refuse};

use crate::scheduler::{Caller, Copies, Program, Scheduler};
use crate::users::User;

/// Copies, captures, and runs a library GEMM and a generated kernel in each of `types`.
pub async fn run(scheduler: &Arc<Scheduler>, user: &User, types: &[DType]) -> Result<()> {
    for &dtype in types {
        multiply(scheduler, user, dtype).await?;
    }
    Ok(())
}

async fn multiply(scheduler: &Arc<Scheduler>, user: &User, dtype: DType) -> Result<()> {
    // These values need the type's full precision. In f32, a GEMM that fell back to TF32 would lose the 0.5.
    let value = if dtype == DType::F16 { 24.5 } else { 1024.5 };
    let expected = [value, 0.0, 0.0, 2.0 * value];
    let operands = [[value, -3.0, 0.0, value], [1.0, 0.0, 0.0, 2.0]];

    let mut copies = Copies { outputs: vec![0], ..Copies::default() };
    for (input, values) in operands.into_iter().enumerate() {
        copies.inputs.push((input, vec![HostTensor::new([2, 2], values)?.cast(dtype)?.bytes().clone()]));
    }
    let tensor = || scheduler.tensor(user, TensorSpec::new(dtype, [2, 2])?);
    let graph = scheduler.graph_without_stages(rectified_product(dtype)?).await?;
    let program = Program::Graph(graph, Vec::new());
    let launch = scheduler.launch(program, vec![tensor()?, tensor()?], vec![tensor()?], Duration::ZERO, user);
    let finished = scheduler.send(&launch, copies, &Caller::of(user), None).await?.finish().await?;
    let result = finished.outputs[0].to_f64_vec();
    if result != expected {
        refuse!(
            DeviceFault,
            "its first {dtype} GEMM gave {result:?} where {expected:?} is right; check the card and its libraries"
        );
    }
    Ok(())
}

fn rectified_product(dtype: DType) -> Result<Graph> {
    let builder: GraphBuilder = GraphBuilder::default();
    let operands = ["a", "b"].map(|name| builder.input(name, dtype, [2, 2]));
    builder.op("Gemm", operands).relu().output("result");
    // If the GEMM and the ReLU were fused, the library would do both and no generated kernel would run.
    builder.no_fuse(true);
    Graph::check(&builder.definition())
}
