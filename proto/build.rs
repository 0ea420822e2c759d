//! Generates the protocol's code with protox, so that building needs no protoc.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=telegpu");
    let files =
        ["diagnostics", "gemm", "graph", "lease", "tensor"].map(|name| format!("telegpu/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["."])?;
    std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?;
    Ok(())
}
