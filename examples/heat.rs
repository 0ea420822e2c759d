//! An iteration whose state stays on the device: heat spreading around a ring.
//!
//! `cargo run --example heat [SERVER]`

use telegpu_client::{Client, DType, GraphBuilder, HostTensor, Result};

const CELLS: usize = 4096;

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = Client::connect(std::env::args().nth(1).unwrap_or("127.0.0.1:7171".into())).await?;
    let mut start = vec![0.0; CELLS];
    start[0] = 1000.0;
    let ring = gpu.upload(&HostTensor::new([CELLS as u64], start)?)?;

    let builder = GraphBuilder::default();
    let heat = builder.bound("heat", &ring);
    let turned = |by| heat.slice(0, by, i64::MAX).concat(heat.slice(0, 0, by), 0);
    let flow = (turned(1) + turned(-1) - heat - heat) * builder.scalar(DType::F64, 0.1).named("rate");
    heat.assign(heat + flow).reduce_max(&[0]).output("peak");
    let graph = gpu.build_graph(&builder)?;

    for rate in [0.1, 0.2, 0.4] {
        let edited = graph.edit().set("rate", "value", rate).await?;
        let outputs = graph.launch().repeat(1000).await?;
        println!(
            "1000 steps at rate {rate} ({:?}): the peak is {:.3}",
            edited.effect,
            outputs.get("peak")?.to_f64_vec()[0]
        );
    }
    let total: f64 = ring.download().await?.iter_f64().sum();
    println!("{total:.6} in all");
    assert!((total - 1000.0).abs() < 1e-6, "heat was lost");
    gpu.close().await
}
