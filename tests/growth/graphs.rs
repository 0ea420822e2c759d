//! Graphs that are legal but extreme, each in its own way.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use telegpu_graph::DType::F32;
use telegpu_graph::limits::{MAX_FOLDED_ELEMENTS, MAX_NAME_BYTES, MAX_RANK, MAX_STATE_WRITERS};
use telegpu_graph::{Attribute, Dim, Edit, GraphDef, NodeDef};
use telegpu_reference::RawDefinition;

/// Adds about that many parts to a graph.
pub type Family = fn(&mut Builder, usize);

pub const FAMILIES: &[(&str, Family)] = &[
    ("a deep chain", deep_chain),
    ("a Max of its after list", max_of_its_after_list),
    ("a Concat of its after list", concat_of_its_after_list),
    ("one operand, repeated under a long name", repeated_operand),
    ("random edges", random_edges),
    ("splits that wait for splits", splits),
    ("many inputs and outputs", inputs_and_outputs),
    ("much state", states),
    ("symbolic dimensions", symbols),
    ("constants that fold", folded_constants),
    ("edits of one node's edges", edits_of_edges),
    ("edits of one node's attributes", edits_of_attributes),
    ("composed graphs", compositions),
];

/// The extent of every fixed input.
const WIDTH: u64 = MAX_FOLDED_ELEMENTS;

pub struct Builder {
    pub graph: GraphDef,
    /// A client would send these after the graph.
    pub edits: Vec<Edit>,
    random: StdRng,
    name_bytes: usize,
    names_used: usize,
}

impl Builder {
    /// The seed picks the length of the names, the operations, the edges and the order of the nodes.
    pub fn build(family: Family, size: usize, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let name_bytes = *[4, 4, 4, 24, MAX_NAME_BYTES / 2].choose(&mut random).unwrap();
        let graph = GraphDef::default().input("x", F32, [WIDTH]);
        let mut builder = Self { graph, edits: Vec::new(), random, name_bytes, names_used: 0 };
        family(&mut builder, size);
        builder.graph.nodes.shuffle(&mut builder.random);
        builder
    }

    fn name(&mut self) -> String {
        self.names_used += 1;
        format!("{:_>1$x}", self.names_used, self.name_bytes)
    }

    fn input(&mut self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> String {
        let name = self.name();
        self.graph = std::mem::take(&mut self.graph).input(&name, F32, shape);
        name
    }

    fn node(
        &mut self,
        op: &str,
        inputs: &[impl AsRef<str>],
        finish: impl FnOnce(NodeDef) -> NodeDef,
    ) -> String {
        let name = self.name();
        self.graph.nodes.push(finish(NodeDef::new(&name, op, inputs.iter().map(AsRef::as_ref))));
        name
    }

    fn unary(&mut self, input: &str) -> String {
        let op = ["Relu", "Neg", "Softmax", "Identity"].choose(&mut self.random).unwrap();
        self.node(op, &[input], |node| node)
    }

    fn branches(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.unary("x")).collect()
    }

    fn output(&mut self, name: String) {
        self.graph.outputs.push(name);
    }
}

fn after(node: NodeDef, earlier: &[String]) -> NodeDef {
    earlier.iter().fold(node, NodeDef::after)
}

fn deep_chain(builder: &mut Builder, size: usize) {
    let mut last = "x".to_owned();
    for _ in 0..size / 2 {
        last = builder.unary(&last);
        last = builder.node("Add", &[last.as_str(), "x"], |node| node);
    }
    builder.output(last);
}

fn max_of_its_after_list(builder: &mut Builder, size: usize) {
    let branches = builder.branches(size);
    let largest = builder.node("Max", &branches, |node| after(node, &branches));
    builder.output(largest);
}

fn concat_of_its_after_list(builder: &mut Builder, size: usize) {
    let branches = builder.branches(size);
    let joined = builder.node("Concat", &branches, |node| after(node, &branches).with("axis", 0));
    builder.output(joined);
}

fn repeated_operand(builder: &mut Builder, size: usize) {
    builder.name_bytes = MAX_NAME_BYTES;
    let joined = builder.node("Concat", &vec!["x"; size], |node| node.with("axis", 0));
    let least = builder.node("Min", &vec!["x"; size], |node| node);
    builder.output(joined);
    builder.output(least);
}

fn random_edges(builder: &mut Builder, size: usize) {
    let mut nodes = builder.branches(1);
    for _ in 0..size / 2 {
        let picked = Vec::from_iter((0..8).map(|_| nodes.choose(&mut builder.random).unwrap().clone()));
        nodes.push(builder.node("Add", &picked[..2], |node| after(node, &picked[2..])));
    }
    builder.graph.outputs = nodes;
}

fn splits(builder: &mut Builder, size: usize) {
    let mut earlier = builder.branches(1);
    for _ in 0..size.div_ceil(WIDTH as usize) {
        let parts = Vec::from_iter((0..WIDTH).map(|_| builder.name()));
        let sizes = vec![1_i64; parts.len()];
        builder.output(parts[parts.len() - 1].clone());
        let split =
            builder.node("Split", &["x"], |node| after(node, &earlier).outputs(parts).with("split", sizes));
        earlier = vec![split; WIDTH as usize];
    }
    let last = builder.node("Relu", &["x"], |node| after(node, &earlier));
    builder.output(last);
}

fn inputs_and_outputs(builder: &mut Builder, size: usize) {
    for _ in 0..size {
        let input = builder.input([WIDTH]);
        let result = builder.unary(&input);
        builder.output(result);
    }
}

fn states(builder: &mut Builder, size: usize) {
    let mut last = builder.unary("x");
    for _ in 0..(size / 4).min(MAX_STATE_WRITERS) {
        let state = builder.input([WIDTH]);
        let sum = builder.node("Add", &[&state, &last], |node| node);
        let stored = builder.node("Assign", &[&state, &sum], |node| node);
        last = builder.node("Relu", &[&state], |node| node.after(stored));
    }
    builder.output(last);
}

fn symbols(builder: &mut Builder, size: usize) {
    for _ in 0..size / 4 {
        let own_symbols = Vec::from_iter((0..MAX_RANK).map(|_| Dim::Symbol(format!("n{}", builder.name()))));
        let input = builder.input(own_symbols);
        let shape = builder.node("Shape", &[&input], |node| node);
        let stretched = builder.node("Expand", &[&input, &shape], |node| node);
        builder.output(stretched);
    }
}

/// The constants decide a shape, so the host computes every element of each.
fn folded_constants(builder: &mut Builder, size: usize) {
    let zeros =
        builder.node("Constant", &[] as &[&str], |node| node.with("value", vec![0_i64; WIDTH as usize]));
    let nothing = builder.node("Constant", &[] as &[&str], |node| node.with("value", Vec::<i64>::new()));
    let mut operands = vec![nothing; size];
    operands.push(zeros.clone());
    let mut last = builder.node("Concat", &operands, |node| node.with("axis", 0));
    for _ in 0..size / 16 {
        last = builder.node("Add", &[&last, &zeros], |node| node);
    }
    let shape = builder.node("ReduceMax", &[last], |node| node);
    let reshaped = builder.node("Reshape", &["x", shape.as_str()], |node| node);
    builder.output(reshaped);
}

fn edits_of_edges(builder: &mut Builder, size: usize) {
    let branches = builder.branches(size);
    let later = builder.unary("x");
    for earlier in branches {
        builder.edits.push(Edit::AddEdge { earlier: earlier.clone(), later: later.clone() });
        match builder.random.random_range(0..8) {
            0 => builder.edits.push(Edit::RemoveEdge { earlier, later: later.clone() }),
            1 => builder.edits.push(Edit::ReplaceNode(NodeDef::new(&later, "Neg", ["x"]))),
            _ => {}
        }
    }
    builder.output(later);
}

fn edits_of_attributes(builder: &mut Builder, size: usize) {
    let node = builder.unary("x");
    for _ in 0..size {
        let name = builder.name();
        builder.edits.push(Edit::SetAttribute { node: node.clone(), name, value: Attribute::Int(1) });
    }
    builder.edits.push(Edit::ReplaceNode(NodeDef::new(&node, "Neg", ["x"])));
    builder.output(node);
}

fn compositions(builder: &mut Builder, size: usize) {
    let layer =
        GraphDef::default().input("a", F32, [WIDTH]).node(NodeDef::new("b", "Relu", ["a"])).output("b");
    let mut last = builder.unary("x");
    builder.output(last.clone());
    for _ in 0..size / 2 {
        let prefix = builder.name();
        let connections = BTreeMap::from([("a".to_owned(), last)]);
        last = format!("{prefix}/b");
        builder.edits.push(Edit::Compose { prefix, graph: layer.clone(), connections });
    }
}
