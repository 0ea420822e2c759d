//! A kernel of your own and a library GEMM in one CUDA graph, which is then inspected and rewired.
//!
//! `cargo run --example kernel_and_gemm [SERVER]` needs a server with a GPU.

use telegpu_client::{Graph, GraphBuilder, HostTensor, Options, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::args().nth(1).unwrap_or("127.0.0.1:7171".into());
    let gpu = Options::default().own_kernels(true).connect(server).await?;
    let ones = gpu.upload(&HostTensor::new([512, 512], vec![1_f32; 512 * 512])?)?;

    let builder = GraphBuilder::default();
    let x = builder.bound("x", &ones);
    x.matmul(x).output("product");
    builder
        .kernel(include_str!("vector_add.cu"), "vector_add", [x, x], &["$0", "$1", "$out", "size($out)"])
        .output("sum");
    let graph = gpu.build_graph(&builder)?;

    println!("side by side:");
    show(&graph).await?;
    let edited = graph.edit().add_edge("sum", "product").await?;
    println!("with the GEMM after the kernel ({:?}):", edited.effect);
    show(&graph).await?;
    gpu.close().await
}

async fn show(graph: &Graph) -> Result<()> {
    for (number, node) in graph.inspect().await?.running.nodes.iter().enumerate() {
        println!("  {number}: {} on {:?} × {:?}, after {:?}", node.kernel, node.grid, node.block, node.after);
    }
    let outputs = graph.launch().await?;
    let [product, sum] = [outputs.get("product")?.to_f64_vec()[0], outputs.get("sum")?.to_f64_vec()[0]];
    println!("  product {product}, sum {sum}");
    assert_eq!([product, sum], [512.0, 2.0]);
    Ok(())
}
