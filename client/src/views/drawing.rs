//! An inspection as a picture: the written graph in blue, beside the running one in green.

use std::collections::HashMap;

use layout::backends::svg::SVGWriter;
use layout::gv::{DotParser, GraphBuilder};
use telegpu_graph::inspection::Inspection;
use telegpu_graph::{Reason, Result, printable, refuse};

use super::report::{extents, time};

/// The layout takes minutes beyond this, and nobody could read the result.
const MAX_DRAWN_NODES: usize = 600;
const LONGEST_LINE: usize = 60;

pub fn dot(inspection: &Inspection) -> String {
    let mut dot = String::from("digraph telegpu {\n");
    dot += &node("written", "white", &["as written"]);
    let numbers: HashMap<_, _> = inspection.written.iter().map(|node| &node.name).zip(0..).collect();
    for (number, written) in inspection.written.iter().enumerate() {
        let (id, colour) = (
            format!("w{number}"),
            if inspection.outputs.contains(&written.name) { "lightskyblue" } else { "aliceblue" },
        );
        dot += &node(&id, colour, &[&written.name, &format!("{}: {}", written.op, written.result)]);
        let sources = written
            .inputs
            .iter()
            .map(|name| (name, "solid"))
            .chain(written.after.iter().map(|name| (name, "dashed")));
        dot.extend(sources.filter_map(|(name, style)| {
            Some(format!("  w{} -> {id} [style={style}];\n", numbers.get(name)?))
        }));
    }
    dot += &node("running", "white", &[&format!("as it runs on {}", inspection.device)]);
    for (number, running) in inspection.running.nodes.iter().enumerate() {
        let launch = format!(
            "grid {}, block {}, {} B shared",
            extents(running.grid),
            extents(running.block),
            running.shared_bytes
        );
        let what = if running.kernel.is_empty() { &running.kind } else { &running.kernel };
        dot += &node(
            &format!("r{number}"),
            "honeydew",
            &[
                &running.origins.join(", "),
                what,
                if running.grid[0] == 0 { "" } else { &launch },
                &time(running),
            ],
        );
        dot.extend(running.after.iter().map(|earlier| format!("  r{earlier} -> r{number};\n")));
        dot.extend(running.after.is_empty().then(|| format!("  running -> r{number} [style=dashed];\n")));
    }
    dot + "}\n"
}

fn node(id: &str, colour: &str, lines: &[&str]) -> String {
    let escaped = |line: &&str| {
        let line = printable(line);
        let shown = if line.chars().count() > LONGEST_LINE {
            String::from_iter(line.chars().take(LONGEST_LINE).chain(['…']))
        } else {
            line
        };
        shown.replace('\\', "\\\\").replace('"', "\\\"")
    };
    let label = Vec::from_iter(lines.iter().filter(|line| !line.is_empty()).map(escaped)).join("\\n");
    format!("  {id} [shape=box, style=filled, fillcolor={colour}, label=\"{label}\"];\n")
}

pub fn svg(inspection: &Inspection) -> Result<String> {
    let count = inspection.written.len() + inspection.running.nodes.len();
    if count > MAX_DRAWN_NODES {
        refuse!(
            LimitExceeded,
            "{count} nodes are too many to draw, as the limit is {MAX_DRAWN_NODES}; use --format dot, and Graphviz"
        );
    }
    let (mut builder, mut picture) = (GraphBuilder::new(), SVGWriter::new());
    builder.visit_graph(
        &DotParser::new(&dot(inspection))
            .process()
            .map_err(|error| Reason::Internal.error(format!("cannot lay out the graph: {error}")))?,
    );
    builder.get().do_it(false, false, false, &mut picture);
    Ok(picture.finalize())
}
