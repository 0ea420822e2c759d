//! Writes a program as a graph.

use foldhash::{HashMap, HashSet};
use telegpu_graph::{DType, GraphDef, HostTensor, InputDef, NodeDef, Result, TensorSpec};

use crate::layout::Layout;
use crate::program::{Id, Kind, Program, Value};

/// The names under which a launch gives a graph its inputs, and gets its outputs.
#[derive(Default)]
pub(crate) struct Ports {
    /// Each has its position among the call's inputs.
    pub inputs: Vec<(String, usize)>,
    pub packs: Vec<Pack>,
    pub outputs: Vec<String>,
    pub guard: Option<GuardPorts>,
}

/// All numbers of one type travel as one input, since each input costs a copy to the device.
pub(crate) struct Pack {
    pub name: String,
    dtype: DType,
    /// Each is a number's value, or else a view with the offset that the graph has for it.
    entries: Vec<(Id, u64)>,
}

pub(crate) struct GuardPorts {
    pub flag: String,
    pub earlier_proof: String,
    pub proof: String,
}

struct Writer<'p> {
    program: &'p Program,
    graph: GraphDef,
    ports: Ports,
    names: Vec<String>,
    taken: HashSet<String>,
    /// For each input, the node that last overwrote it, and those that have read it since.
    hazards: HashMap<Id, (Option<String>, Vec<String>)>,
}

/// The views that are `moving` take their offsets from an input. A guarded graph spares its state, and gives a proof of its success.
pub(crate) fn write(program: &Program, moving: &HashSet<Id>, is_guarded: bool) -> (GraphDef, Ports) {
    let mut writer = Writer {
        program,
        graph: GraphDef::default(),
        ports: Ports::default(),
        names: vec![String::new(); program.values.len()],
        taken: HashSet::default(),
        hazards: HashMap::default(),
    };
    for (id, _) in program.live_values().into_iter().enumerate().filter(|&(_, is_live)| is_live) {
        writer.value(id, moving.contains(&id));
    }
    writer.ports.outputs = program.outputs.iter().map(|&output| writer.names[output].clone()).collect();
    writer.graph.outputs = writer.ports.outputs.clone();
    if is_guarded {
        writer.guard();
    }
    let Writer { mut graph, ports, .. } = writer;
    graph
        .inputs
        .extend(ports.packs.iter().map(|pack| InputDef::new(&pack.name, pack.dtype, [pack.entries.len()])));
    (graph, ports)
}

impl Writer<'_> {
    fn value(&mut self, id: Id, moves: bool) {
        let value = &self.program.values[id];
        let operands =
            value.operands.iter().map(|operand| operand.map_or("", |operand| &self.names[operand]));
        let mut operands = Vec::from_iter(operands.map(str::to_owned));
        if let Some(offset) = value.movable_offset().filter(|_| moves) {
            let shift = self.number(DType::I64, id, offset);
            operands.push(self.add(shift));
        }
        let node = match &value.kind {
            Kind::Input(position, name) => {
                let name = self.fresh(name.as_deref().unwrap_or("input"));
                self.graph.inputs.push(InputDef::new(
                    &name,
                    value.spec.dtype(),
                    value.spec.shape().iter().copied(),
                ));
                self.ports.inputs.push((name.clone(), *position));
                self.hazards.insert(id, Default::default());
                return self.names[id] = name;
            }
            Kind::Result(_) => return,
            Kind::Number(_) => self.number(value.spec.dtype(), id, 0),
            Kind::Literal(values) => {
                NodeDef::new("constant", "Constant", operands).with("value", values.clone())
            }
            Kind::Operation(operation) => {
                let mut node = operation.node().clone();
                node.inputs = operands;
                node
            }
            Kind::View(layout) => strided(NodeDef::new("view", "AsStrided", operands), layout),
            Kind::Scatter(layout) => strided(NodeDef::new("write", "AsStridedScatter", operands), layout),
            Kind::Store(Some(layout)) => strided(NodeDef::new("assign", "AssignStrided", operands), layout),
            Kind::Store(None) => NodeDef::new("assign", "Assign", operands),
        };
        self.names[id] = self.add(node);
        self.order(value, self.names[id].clone());
        if let Kind::Operation(operation) = &value.kind
            && operation.op().named_results().is_some()
        {
            let name = self.names[id].clone();
            let results = id..id + usize::from(operation.results());
            for result in results.clone() {
                self.names[result] = self.fresh(&format!("{name}.{}", result - id));
            }
            self.latest_node().outputs = self.names[results].to_vec();
        }
    }

    /// Makes the latest node wait for others, so that inputs are read and written in the program's order.
    fn order(&mut self, value: &Value, name: String) {
        let mut after = Vec::new();
        for operand in value.operands() {
            let Some((writer, readers)) = self.hazards.get_mut(&operand) else { continue };
            after.extend(writer.clone());
            if value.written().any(|written| written == operand) {
                after.append(readers);
                *writer = Some(name.clone());
            } else {
                readers.push(name.clone());
            }
        }
        after.retain(|earlier| *earlier != name);
        after.sort_unstable();
        after.dedup();
        self.latest_node().after = after;
    }

    /// Makes a node that picks a new entry of its type's pack.
    fn number(&mut self, dtype: DType, id: Id, offset: u64) -> NodeDef {
        let position = self.ports.packs.iter().position(|pack| pack.dtype == dtype).unwrap_or_else(|| {
            let name = self.fresh(&format!("{dtype}_numbers"));
            self.ports.packs.push(Pack { name, dtype, entries: Vec::new() });
            self.ports.packs.len() - 1
        });
        let pack = &mut self.ports.packs[position];
        pack.entries.push((id, offset));
        let node =
            NodeDef::new("number", "AsStrided", [&pack.name]).with("offset", pack.entries.len() as i64 - 1);
        node.with("shape", [0_i64; 0]).with("strides", [0_i64; 0])
    }

    /// A launch whose graph was refused leaves the flag as it is. So each launch also reads the proof of the one before.
    fn guard(&mut self) {
        let [flag, earlier_proof] = ["flag", "earlier_proof"].map(|name| self.fresh(name));
        self.graph.inputs.extend([&flag, &earlier_proof].map(|name| InputDef::new(name, DType::Bool, [1])));
        let proof = self.add(NodeDef::new("proof", "SpareState", [&flag]));
        self.graph.outputs.push(proof.clone());
        self.ports.guard = Some(GuardPorts { flag, earlier_proof, proof });
    }

    fn add(&mut self, node: NodeDef) -> String {
        let name = self.fresh(&node.name);
        self.graph.nodes.push(node.named(&name));
        name
    }

    fn latest_node(&mut self) -> &mut NodeDef {
        self.graph.nodes.last_mut().expect("a node was just added")
    }

    fn fresh(&mut self, wanted: &str) -> String {
        let numbered = (self.taken.len()..).map(|number| format!("{wanted}_{number}"));
        let name = [wanted.to_owned()].into_iter().chain(numbered).find(|name| !self.taken.contains(name));
        let name = name.expect("only so many names are taken");
        self.taken.insert(name.clone());
        name
    }
}

fn strided(node: NodeDef, layout: &Layout) -> NodeDef {
    let shape = Vec::from_iter(layout.spec.shape().iter().map(|&extent| extent as i64));
    node.with("shape", shape).with("strides", layout.strides.clone()).with("offset", layout.offset as i64)
}

impl Pack {
    /// Gathers the numbers of a program that has this graph's signature.
    pub fn values(&self, program: &Program) -> Result<HostTensor> {
        let mut bytes = Vec::with_capacity(self.entries.len() * self.dtype.size());
        for &(id, offset) in &self.entries {
            let value = &program.values[id];
            match &value.kind {
                Kind::Number(number) => bytes.extend_from_slice(number.bytes()),
                _ => {
                    bytes.extend(value.movable_offset().unwrap_or(offset).wrapping_sub(offset).to_le_bytes())
                }
            }
        }
        HostTensor::from_bytes(TensorSpec::new(self.dtype, [self.entries.len()])?, bytes)
    }
}
