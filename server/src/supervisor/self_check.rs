//! Only running work proves that a device is healthy.

use std::sync::Arc;

use telegpu_graph::{DType, Graph, GraphDef, HostTensor, NodeDef, Result, refuse};

use crate::middleware::User;
use crate::scheduler::{Caller, Launch, Program, Scheduler};

/// Copies, captures, and runs a library GEMM and a built-in kernel. TF32 would lose the halves.
pub async fn run(scheduler: &Arc<Scheduler>) -> Result<()> {
    const EXPECTED: [f32; 4] = [1024.5, 0.0, 0.0, 2049.0];
    let mut definition = GraphDef::default()
        .input("a", DType::F32, [2, 2])
        .input("b", DType::F32, [2, 2])
        .node(NodeDef::new("product", "Gemm", ["a", "b"]))
        .node(NodeDef::new("result", "Relu", ["product"]))
        .output("result");
    // Fused, the library would do both.
    definition.no_fuse = true;
    let operands = [[1024.5, -3.0, 0.0, 1024.5], [1.0_f32, 0.0, 0.0, 2.0]];

    let caller = Caller { user: User::named("self-check"), presence: None };
    let (mut inputs, mut receipts) = (Vec::new(), Vec::new());
    for values in operands {
        let values = HostTensor::new([2, 2], values)?;
        let tensor = scheduler.tensor(values.spec().clone())?;
        receipts.extend(tensor.fill(&caller.user, values.bytes()).await?);
        inputs.push(tensor);
    }
    let output = scheduler.tensor(inputs[0].spec.clone())?;
    let program = Program::Graph(scheduler.graph(Arc::new(Graph::check(&definition)?)), Vec::new());
    let launch =
        Launch { program, inputs, outputs: vec![output.clone()], times: 1, estimate: Default::default() };
    receipts.extend(scheduler.launch(&caller, &launch).await?.last_slices);
    let reading = output.read(&caller.user).await;
    for receipt in receipts {
        receipt.wait().await?;
    }
    let result = reading.await?.to_vec::<f32>()?;
    if result != EXPECTED {
        refuse!(
            DeviceFault,
            "its first GEMM gave {result:?} where {EXPECTED:?} is right; check the card and its libraries"
        );
    }
    Ok(())
}
