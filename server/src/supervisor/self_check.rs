//! Only running work proves that a device is healthy.

use std::sync::Arc;

use telegpu_graph::{DType, Graph, GraphDef, HostTensor, NodeDef, Result, refuse};

use crate::scheduler::{Caller, Launch, Program, Scheduler};
use crate::users::User;

/// Copies, captures, and runs a library GEMM and a built-in kernel in each of `types`.
pub async fn run(scheduler: &Arc<Scheduler>, user: &User, types: &[DType]) -> Result<()> {
    for &dtype in types {
        multiply(scheduler, user, dtype).await?;
    }
    Ok(())
}

async fn multiply(scheduler: &Arc<Scheduler>, user: &User, dtype: DType) -> Result<()> {
    // TF32 would lose the half.
    let value = if dtype == DType::F16 { 24.5 } else { 1024.5 };
    let expected = [value, 0.0, 0.0, 2.0 * value];
    let mut definition = GraphDef::default()
        .input("a", dtype, [2, 2])
        .input("b", dtype, [2, 2])
        .node(NodeDef::new("product", "Gemm", ["a", "b"]))
        .node(NodeDef::new("result", "Relu", ["product"]))
        .output("result");
    // Fused, the library would do both.
    definition.no_fuse = true;
    let operands = [[value, -3.0, 0.0, value], [1.0, 0.0, 0.0, 2.0]];

    let caller = Caller { user: user.clone(), presence: None };
    let (mut inputs, mut receipts) = (Vec::new(), Vec::new());
    for values in operands {
        let values = HostTensor::new([2, 2], values)?.cast(dtype)?;
        let tensor = scheduler.tensor(user, values.spec().clone())?;
        receipts.extend(tensor.fill(values.bytes()).await?);
        inputs.push(tensor);
    }
    let output = scheduler.tensor(user, inputs[0].spec.clone())?;
    let program = Program::Graph(scheduler.graph(Arc::new(Graph::check(&definition)?)), Vec::new());
    let launch =
        Launch { program, inputs, outputs: vec![output.clone()], times: 1, estimate: Default::default() };
    receipts.extend(scheduler.launch(&caller, &launch).await?.last_slices);
    let reading = output.read().await;
    super::wait_for_all(receipts).await?;
    let result = reading.await?.to_f64_vec();
    if result != expected {
        refuse!(
            DeviceFault,
            "its first {dtype} GEMM gave {result:?} where {expected:?} is right; check the card and its libraries"
        );
    }
    Ok(())
}
