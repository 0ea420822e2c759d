//! An inspection as tables.

use std::collections::HashSet;

use telegpu_graph::inspection::{Inspection, RunningNode, WrittenNode};
use telegpu_graph::{Size, printable};

pub fn table(inspection: &Inspection) -> String {
    let running = &inspection.running;
    let outputs: HashSet<_> = inspection.outputs.iter().collect();
    let written_row = |node: &WrittenNode| {
        let role = if outputs.contains(&node.name) { "yes" } else { "" };
        [
            node.name.clone(),
            node.op.clone(),
            node.result.to_string(),
            role.to_owned(),
            node.inputs.join(", "),
            node.after.join(", "),
        ]
    };
    let running_row = |(number, node): (usize, &RunningNode)| {
        let after = Vec::from_iter(node.after.iter().map(u32::to_string)).join(",");
        let shared = if node.grid[0] == 0 { String::new() } else { node.shared_bytes.to_string() };
        [
            number.to_string(),
            node.kind.clone(),
            after,
            extents(node.grid),
            extents(node.block),
            shared,
            time(node),
            node.bandwidth_share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default(),
            node.origins.join(", "),
            node.kernel.clone(),
        ]
    };
    format!(
        "As written\n{}\nAs it runs on {}: {} nodes, {} of scratch\n{}{}",
        columns(
            ["name", "op", "result", "output", "inputs", "after"],
            inspection.written.iter().map(written_row).collect()
        ),
        printable(&inspection.device),
        running.nodes.len(),
        Size(running.scratch_bytes),
        columns(
            ["#", "type", "after", "grid", "block", "shared", "time", "bandwidth", "from", "kernel"],
            running.nodes.iter().enumerate().map(running_row).collect()
        ),
        String::from_iter(running.notes.iter().map(|note| format!("\n{}\n", printable(note)))),
    )
}

/// Prints the source of the server's own kernels.
pub fn sources(inspection: &Inspection) -> String {
    let sources = &inspection.running.sources;
    if sources.is_empty() {
        return format!("// On {}, this graph has no generated kernel.", printable(&inspection.device));
    }
    let lines = sources.iter().flat_map(|source| {
        let heading = format!("// ---- {} ----", printable(&source.kernel));
        [heading].into_iter().chain(source.text.lines().map(printable)).chain([String::new()])
    });
    Vec::from_iter(lines).join("\n")
}

pub fn extents([x, y, z]: [u32; 3]) -> String {
    if x == 0 { String::new() } else { format!("{x}×{y}×{z}") }
}

pub fn time(node: &RunningNode) -> String {
    node.time.map(|time| format!("{time:.1?}")).unwrap_or_default()
}

/// A column that is empty in every row is left out.
fn columns<const N: usize>(titles: [&str; N], rows: Vec<[String; N]>) -> String {
    const WIDEST_PADDING: usize = 48;
    let shown = Vec::from_iter((0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())));
    let rows = Vec::from_iter(
        [titles.map(str::to_owned)].into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))),
    );
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST_PADDING)
    });
    let line = |row: &[String; N]| {
        String::from_iter(shown.iter().map(|&column| format!("  {:1$}", row[column], widths[column])))
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}
