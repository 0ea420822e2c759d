//! An inspection as a picture: the written graph in blue, beside the running one in green.

use std::collections::{HashMap, HashSet};

use layout::adt::dag::DAG;
use layout::backends::svg::SVGWriter;
use layout::gv::{DotParser, GraphBuilder};
use layout::topo::layout::VisualGraph;
use layout::topo::optimizer::RankOptimizer;
use telegpu_graph::inspection::Inspection;
use telegpu_graph::{Error, Reason, Result, printable};

use super::table::{extents, time};

/// The layout takes far more than linear time. Within these limits it takes about a second at most.
const MAX_DRAWN_NODES: usize = 600;
const MAX_DRAWN_EDGES: usize = 2000;
/// The layout places each node, and a point wherever an edge passes a row of nodes.
const MAX_POINTS: usize = 2000;
/// Ordering a row so that few edges cross takes time in the cube of its points. This bounds the sum over the rows.
const MAX_ORDERING_COST: usize = 300_000;
const LONGEST_LINE: usize = 60;

pub fn dot(inspection: &Inspection) -> String {
    // Graphviz reads entities such as `&lt;` in a label. Only labels hold an ampersand.
    dot_without_entities(inspection).replace('&', "&amp;")
}

fn dot_without_entities(inspection: &Inspection) -> String {
    let mut dot = String::from("digraph telegpu {\n");
    dot += &node("written", "white", &["as written"]);
    let outputs: HashSet<_> = inspection.outputs.iter().collect();
    let numbers: HashMap<_, _> = inspection.written.iter().map(|node| &node.name).zip(0..).collect();
    for (number, written) in inspection.written.iter().enumerate() {
        let id = format!("w{number}");
        let colour = if outputs.contains(&written.name) { "lightskyblue" } else { "aliceblue" };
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
        // Apart from the control characters, these two are all that XML forbids.
        let line = printable(line).replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}");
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
    let written = &inspection.written;
    let running = &inspection.running.nodes;
    let nodes = written.len() + running.len();
    if nodes > MAX_DRAWN_NODES {
        return Err(too_many(nodes, "nodes", MAX_DRAWN_NODES));
    }
    let written_edges = written.iter().map(|node| node.inputs.len() + node.after.len());
    let edges = written_edges.chain(running.iter().map(|node| node.after.len())).sum();
    if edges > MAX_DRAWN_EDGES {
        return Err(too_many(edges, "edges", MAX_DRAWN_EDGES));
    }

    let parsed = DotParser::new(&dot_without_entities(inspection)).process();
    let parsed =
        parsed.map_err(|error| Reason::Internal.error(format!("cannot lay out the graph: {error}")))?;
    let mut builder = GraphBuilder::new();
    builder.visit_graph(&parsed);
    let is_ordered = can_be_ordered(unplaced(&builder))?;
    let mut picture = SVGWriter::new();
    unplaced(&builder).do_it(false, !is_ordered, false, &mut picture);
    Ok(picture.finalize())
}

fn unplaced(builder: &GraphBuilder) -> VisualGraph {
    let mut graph = builder.get();
    // The library would search the whole graph for cycles again after each edge.
    graph.dag.set_validate(false);
    graph
}

/// Says whether there is time to shorten the edges and order the rows. It refuses a graph that is too slow even without
/// that.
fn can_be_ordered(mut graph: VisualGraph) -> Result<bool> {
    graph.to_valid_dag();
    graph.dag.recompute_node_ranks();
    let plain_points: usize = points_in_rows(&graph.dag).iter().sum();
    RankOptimizer::new(&mut graph.dag).optimize();
    let rows = points_in_rows(&graph.dag);
    if rows.iter().sum::<usize>() <= MAX_POINTS
        && rows.iter().map(|points| points.pow(3)).sum::<usize>() <= MAX_ORDERING_COST
    {
        return Ok(true);
    }
    if plain_points > MAX_POINTS {
        return Err(too_many(plain_points, "nodes and bends of long edges", MAX_POINTS));
    }
    Ok(false)
}

fn points_in_rows(dag: &DAG) -> Vec<usize> {
    let mut rows = Vec::from_iter(dag.ranks().iter().map(Vec::len));
    for node in dag.iter() {
        for &successor in dag.successors(node) {
            for points in &mut rows[dag.level(node) + 1..dag.level(successor)] {
                *points += 1;
            }
        }
    }
    rows
}

fn too_many(count: usize, what: &str, limit: usize) -> Error {
    Reason::LimitExceeded.error(format!(
        "{count} {what} are too many to draw, as the limit is {limit}; use --format dot, and Graphviz"
    ))
}
