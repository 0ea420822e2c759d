//! The doctor's findings and its report on a machine, as text that is short enough for a bug report, and safe for a terminal.

use std::time::Duration;

use telegpu_client::diagnostics::{
    DeviceReport, Finding, LibraryCopy, LibraryReport, MachineReport, Stage, Telemetry, Verdict,
};
use telegpu_graph::{Size, printable};

const MAX_VALUE_CHARACTERS: usize = 300;
const MAX_SYMBOLS: usize = 6;

pub fn machine_text(machine: &MachineReport) -> String {
    let place = [(machine.in_container, ", in a container"), (machine.in_wsl, ", under WSL")];
    let place = String::from_iter(place.into_iter().filter_map(|(is_so, words)| is_so.then_some(words)));
    let mut rows = vec![
        ("telegpud".to_owned(), machine.version.clone()),
        ("system".to_owned(), format!("{}{place}", machine.system)),
    ];
    let (found, absent): (Vec<_>, Vec<_>) =
        machine.libraries.iter().partition(|library| library.used.is_some());
    let cuda = joined([
        ("up to CUDA ", &machine.driver_cuda_version),
        ("kernel module ", &machine.kernel_module_version),
        ("GEMMs on ", &machine.gemm_library),
    ]);
    rows.push(("CUDA".to_owned(), cuda));
    rows.extend(found.into_iter().flat_map(library_rows));
    rows.push((
        "not found".to_owned(),
        Vec::from_iter(absent.iter().map(|library| library.name.as_str())).join(", "),
    ));
    rows.push((
        "compiler".to_owned(),
        joined([("PTX ", &machine.ptx_version), ("targets ", &machine.compile_targets.join(" "))]),
    ));
    rows.extend(machine.variables.iter().map(|variable| {
        let value = String::from_iter(variable.value.chars().take(MAX_VALUE_CHARACTERS));
        let rest = if value.len() < variable.value.len() { "…" } else { "" };
        ("variable".to_owned(), format!("{}={value}{rest}", variable.name))
    }));
    // One line is enough for each further card of a healthy machine.
    rows.extend(
        machine.devices.iter().enumerate().flat_map(|(position, device)| device_rows(device, position == 0)),
    );
    let filled = rows.into_iter().filter(|(_, text)| !text.is_empty());
    filled.map(|(label, text)| printable(format!("{label:9} {text}").trim_end()) + "\n").collect()
}

pub fn findings_text(findings: &[Finding]) -> String {
    let text = |finding: &Finding| {
        let heading = format!("{} {}: {}.", finding.severity().word(), finding.code, finding.message);
        format!("\n{}\n  {}.\n", printable(&heading), printable(&finding.remedy))
    };
    if findings.is_empty() { "\nNo findings.\n".to_owned() } else { findings.iter().map(text).collect() }
}

/// Joins the parts that are not empty, each behind its prefix.
fn joined<const N: usize>(parts: [(&str, &String); N]) -> String {
    Vec::from_iter(
        parts.iter().filter(|(_, text)| !text.is_empty()).map(|(prefix, text)| format!("{prefix}{text}")),
    )
    .join("; ")
}

fn library_rows(library: &LibraryReport) -> Vec<(String, String)> {
    let place = |copy: &LibraryCopy| {
        format!("{} {} ({})", copy.version, copy.path, copy.origin).trim_start().to_owned()
    };
    let mut missing = library.missing_symbols[..library.missing_symbols.len().min(MAX_SYMBOLS)].join(", ");
    missing += if library.missing_symbols.len() > MAX_SYMBOLS { ", …" } else { "" };
    let mut rows = Vec::from_iter(library.used.iter().map(|used| (library.name.clone(), place(used))));
    rows.extend(library.others.iter().map(|other| ("  also".to_owned(), place(other))));
    rows.extend([("  lacks".to_owned(), missing), ("  broken".to_owned(), library.load_error.clone())]);
    rows.extend(library.handle.iter().map(stage_row));
    rows
}

fn device_rows(device: &DeviceReport, is_first: bool) -> Vec<(String, String)> {
    let memory = device
        .free_bytes
        .zip(device.total_bytes)
        .map(|(free, total)| format!("{} free of {}", Size(free), Size(total)));
    let identity = joined([
        ("", &device.name),
        ("", &device.architecture),
        ("", &device.uuid),
        ("", &memory.unwrap_or_default()),
    ]);
    let mut rows =
        vec![(device.label.clone(), if identity.is_empty() { "unknown".to_owned() } else { identity })];
    rows.extend(device.telemetry.iter().map(|telemetry| ("  state".to_owned(), telemetry_text(telemetry))));
    let count = |verdict| device.stages.iter().filter(|stage| stage.verdict() == verdict).count();
    let is_full = device.stages.iter().any(|stage| stage.name == "bandwidth");
    let is_detailed = |stage: &&Stage| {
        stage.verdict() == Verdict::Fail
            || (count(Verdict::Pass) > 0
                && (is_first || is_full)
                && (stage.verdict() == Verdict::Pass || count(Verdict::Fail) == 0))
    };
    rows.extend(device.stages.iter().filter(is_detailed).map(stage_row));
    let time =
        Duration::from_micros(device.stages.iter().fold(0, |sum, stage| stage.time_us.saturating_add(sum)));
    let summary = match device.stages.first() {
        None => "not run".to_owned(),
        Some(first) if count(Verdict::Skip) == device.stages.len() => format!("not run: {}", first.detail),
        Some(_) => format!(
            "{} passed, {} failed, {} skipped, in {time:.1?}",
            count(Verdict::Pass),
            count(Verdict::Fail),
            count(Verdict::Skip)
        ),
    };
    rows.push(("  test".to_owned(), summary));
    rows
}

fn stage_row(stage: &Stage) -> (String, String) {
    let time = if stage.verdict() == Verdict::Skip {
        String::new()
    } else {
        format!("{:.1} ms", stage.time_us as f64 / 1e3)
    };
    (format!("  {}", stage.verdict().word()), format!("{:18} {time:>10}  {}", stage.name, stage.detail))
}

fn telemetry_text(read: &Telemetry) -> String {
    let pair = |now: Option<u32>, best: Option<u32>| {
        Some(format!("{}{}", now?, best.map_or(String::new(), |best| format!(" of {best}"))))
    };
    let watts = |watts: Option<f64>| watts.map(|watts| watts.round() as u32);
    let parts = [
        read.load_percent.map(|load| format!("load {load}%")),
        read.temperature_celsius.map(|degrees| format!("{degrees} °C")),
        pair(watts(read.power_watts), watts(read.power_limit_watts)).map(|watts| format!("{watts} W")),
        read.throttling.as_ref().map(|why| {
            if why.is_empty() { "not throttled".to_owned() } else { format!("throttled by {why}") }
        }),
        read.corrected_ecc_errors
            .zip(read.uncorrected_ecc_errors)
            .map(|(mended, not)| format!("ECC errors {mended} corrected, {not} not")),
        pair(read.pcie_generation, read.max_pcie_generation)
            .map(|generation| format!("PCIe gen {generation}")),
        pair(read.pcie_lanes, read.max_pcie_lanes).map(|lanes| format!("{lanes} lanes")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}
