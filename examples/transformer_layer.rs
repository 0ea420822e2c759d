//! One causal transformer layer with resident weights, for any batch size and length.
//!
//! `cargo run --example transformer_layer [SERVER]`

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_client::{Client, DType, Dim, GraphBuilder, HostTensor, Result};

const WIDTH: u64 = 384;
const HEADS: i64 = 12;

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = Client::connect(std::env::args().nth(1).unwrap_or("127.0.0.1:7171".into())).await?;
    let builder = GraphBuilder::default();
    let weight =
        |name: &str, shape: &[u64]| Result::<_>::Ok(builder.bound(name, &gpu.upload(&noise(shape, 0.05)?)?));
    let linear = |name: &str, x, from, to| -> Result<_> {
        let matrix = weight(&format!("{name}.weight"), &[from, to])?;
        let bias = weight(&format!("{name}.bias"), &[to])?;
        Ok(builder.op("Gemm", [x, matrix, bias]).named(name))
    };

    let x = builder.input("x", DType::F16, [Dim::from("batch"), Dim::from("tokens"), Dim::from(WIDTH)]);
    let [q, k, v] = linear("qkv", x.rms_norm(weight("norm1", &[WIDTH])?), WIDTH, 3 * WIDTH)?.split(-1);
    let mixed = q.attention(k, v).with("q_num_heads", HEADS).with("is_causal", true).named("attention");
    let x = x + linear("projection", mixed, WIDTH, WIDTH)?;
    let hidden = linear("up", x.rms_norm(weight("norm2", &[WIDTH])?), WIDTH, 4 * WIDTH)?
        .gelu()
        .with("approximate", "tanh");
    (x + linear("down", hidden, 4 * WIDTH, WIDTH)?).output("y");
    let graph = gpu.build_graph(&builder)?;

    for (batch, tokens) in [(1, 128), (8, 128), (1, 7)] {
        let x = noise(&[batch, tokens, WIDTH], 1.0)?;
        graph.launch().input("x", &x).await?;
        let outputs = graph.launch().input("x", &x).repeat(10).await?;
        assert!(outputs.get("y")?.iter_f64().all(f64::is_finite));
        println!(
            "{} in {:.1?} on {}",
            outputs.get("y")?.spec(),
            outputs.run.device_time / 10,
            outputs.run.device
        );
    }
    for node in graph.inspect().dim("batch", 8).dim("tokens", 128).profile(true).await?.running.nodes {
        println!(
            "{:>9.1?}  {:24} {:.70}",
            node.time.unwrap_or_default(),
            node.origins.join(", "),
            node.kernel
        );
    }
    gpu.close().await
}

fn noise(shape: &[u64], size: f32) -> Result<HostTensor> {
    let mut random = StdRng::seed_from_u64(shape.iter().sum());
    let values = (0..shape.iter().product::<u64>()).map(|_| random.random_range(-size..size));
    HostTensor::new(shape, Vec::from_iter(values))?.cast(DType::F16)
}
