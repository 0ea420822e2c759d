//! Generates the protocol's code with protox, so that building needs no protoc.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=telegpu");
    println!("cargo::rerun-if-changed=inference");
    let files = "diagnostics gemm graph inspection lease machine model same_host tensor text usage"
        .split(' ')
        .map(|name| format!("telegpu/v1/{name}.proto"))
        .chain(["inference/inference.proto".to_owned()]);
    let mut descriptors = protox::compile(files, ["."])?;
    std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    // On the wire a map is a list of entries. Hashing a launch's few names would cost a tenth of its time.
    for file in &mut descriptors.file {
        if let Some(launch) =
            file.message_type.iter_mut().find(|message| message.name() == "LaunchGraphRequest")
        {
            for entry in &mut launch.nested_type {
                entry.options = None;
            }
            // The generator would look for the entries' comments.
            file.source_code_info = None;
        }
    }
    // Diagnostics are printed as JSON, with their enums as words. Findings are listed apart.
    let reported = "GetServerInfoResponse Library Device MemoryCounters CacheCounters StreamCounters Finding \
                    MachineReport LibraryReport LibraryCopy Variable DeviceReport Telemetry Stage \
                    UserUsage LeaseUsage";
    let mut generator = tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .codec_path("crate::codec::CheckedCodec");
    for name in reported.split_whitespace() {
        generator = generator.type_attribute(format!(".telegpu.v1.{name}"), "#[derive(serde::Serialize)]");
    }
    // These are also answered over HTTP, where their fields have the same names.
    let over_http = "ServerMetadataResponse ModelMetadataResponse TensorMetadata ModelConfig ModelInput ModelOutput \
                     ModelDynamicBatching ModelStatisticsResponse ModelStatistics InferStatistics StatisticDuration ModelIndex";
    for name in over_http.split_whitespace() {
        generator = generator.type_attribute(format!(".inference.{name}"), "#[derive(serde::Serialize)]");
    }
    for name in ["ModelInput", "ModelOutput"] {
        let as_word = r#"#[serde(serialize_with = "crate::inference::data_type_name")]"#;
        generator = generator.field_attribute(format!(".inference.{name}.data_type"), as_word);
    }
    for (field, test) in [
        ("ModelConfig.dynamic_batching", "Option::is_none"),
        ("ModelIndex.version", "String::is_empty"),
        ("ModelIndex.reason", "String::is_empty"),
    ] {
        generator = generator.field_attribute(
            format!(".inference.{field}"),
            format!(r#"#[serde(skip_serializing_if = "{test}")]"#),
        );
    }
    // The client's public API shows these enums, and a later version may add to them.
    for name in ["ModelState", "Severity", "TrialKind", "TrialVerdict", "Verdict"] {
        generator = generator.type_attribute(format!(".telegpu.v1.{name}"), "#[non_exhaustive]");
    }
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    generator
        .field_attribute(".telegpu.v1.GetServerInfoResponse.findings", "#[serde(skip)]")
        .field_attribute(
            ".telegpu.v1.Finding.severity",
            r#"#[serde(serialize_with = "crate::findings::severity")]"#,
        )
        .field_attribute(
            ".telegpu.v1.Stage.verdict",
            r#"#[serde(serialize_with = "crate::findings::verdict")]"#,
        )
        .compile_fds_with_config(descriptors, messages)?;
    Ok(())
}
