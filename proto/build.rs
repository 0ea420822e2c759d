//! Generates the protocol's code with protox, so that building needs no protoc.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=telegpu");
    let files = ["diagnostics", "gemm", "graph", "inspection", "lease", "tensor"]
        .map(|name| format!("telegpu/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["."])?;
    std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    // Diagnostics are printed as JSON. Findings are listed apart, with their severity as a word.
    let reported =
        ["GetServerInfoResponse", "Library", "Device", "MemoryCounters", "CacheCounters", "StreamCounters"];
    let mut generator = tonic_prost_build::configure().bytes(".").codec_path("crate::codec::CheckedCodec");
    for name in reported {
        generator = generator.type_attribute(format!(".telegpu.v1.{name}"), "#[derive(serde::Serialize)]");
    }
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    generator
        .field_attribute(".telegpu.v1.GetServerInfoResponse.findings", "#[serde(skip)]")
        .compile_fds_with_config(descriptors, messages)?;
    Ok(())
}
