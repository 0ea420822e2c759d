//! Converts an f32 model to run in f16 or bf16.

mod convolutions;
mod demand;
mod magnitude;
mod overflow;
mod placement;

use std::collections::{BTreeMap, HashMap};

use telegpu_graph::ops::Op;
use telegpu_graph::{DType, Graph, HostTensor, Node, NodeDef, Result, ValueId, refuse};

use crate::model::{Constants, Model, Names};
use demand::is_product;
use placement::{Placement, Width};

impl Model {
    /// Runs an f32 model in f16 or bf16. Its inputs and outputs keep their types, and its weights are
    /// converted here. Positions, masks and constants that 16 bits cannot hold stay in f32.
    ///
    /// A launch in which a value overflows f16 fails with [`Reason::Overflow`](telegpu_graph::Reason::Overflow).
    pub fn with_precision(mut self, dtype: DType) -> Result<Self> {
        if ![DType::F32, DType::F16, DType::BF16].contains(&dtype) {
            refuse!(Unsupported, "a model cannot run in {dtype}; choose f32, f16 or bf16");
        }
        let graph = self.sort("another precision")?;
        let placement = Placement::of(&graph, Constants { graph: &graph, weights: &self.weights });
        let products = graph.results().filter(|(_, node)| is_product(&node.op));
        let mut own_types = products.map(|(value, _)| placement.dtypes[value]);
        // A convolution of integers is summed in f64, although the model itself has no such tensor.
        let is_declared =
            |own: &DType| *own != DType::F64 || graph.inputs().iter().any(|input| input.dtype == *own);
        let is_other = |own: &DType| own.is_float() && ![DType::F32, dtype].contains(own);
        if let Some(own) = own_types.find(|own| is_other(own) && is_declared(own)) {
            refuse!(
                Unsupported,
                "the model is in {own}, and only f32 can be changed to {dtype}; export it in f32"
            );
        }
        if dtype == DType::F32 {
            return Ok(self);
        }

        let mut narrowing = Narrowing {
            values: (0..placement.dtypes.len()).map(|value| (graph.name(value), value)).collect(),
            names: Names::of(&self.definition),
            versions: HashMap::new(),
            nodes: Vec::new(),
            weights: BTreeMap::new(),
            rounded_factors: BTreeMap::new(),
            graph: &graph,
            placement,
            dtype,
        };
        for node in std::mem::take(&mut self.definition.nodes) {
            narrowing.add(node)?;
        }
        let Narrowing { nodes, weights, versions, rounded_factors, .. } = narrowing;
        self.definition.nodes = nodes;
        self.weights.extend(weights);
        let mut model = self.pruned();
        // bf16 has the range of f32, so only f16 can overflow where the model as written does not.
        if dtype == DType::F16 {
            let narrow = versions.iter().filter(|((_, version), _)| *version == Version::Narrow);
            let factors = Vec::from_iter(
                rounded_factors.iter().map(|(&input, &scale)| (&graph.inputs()[input], scale)),
            );
            model.check_for_overflow(&narrow.map(|(_, name)| name.as_str()).collect(), &factors)?;
        }
        Graph::check(&model.definition).map(|_| model)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Version {
    Wide,
    Narrow,
}

struct Narrowing<'a> {
    graph: &'a Graph,
    placement: Placement<'a>,
    dtype: DType,
    values: HashMap<&'a str, ValueId>,
    names: Names,
    /// Each value is converted once, however many nodes read it.
    versions: HashMap<(ValueId, Version), String>,
    nodes: Vec<NodeDef>,
    weights: BTreeMap<String, HostTensor>,
    /// The caller's inputs that are checked for underflow, because they are rounded to 16 bits for a product. Each has
    /// the least factor by which it is scaled before that.
    rounded_factors: BTreeMap<ValueId, f64>,
}

impl Narrowing<'_> {
    fn add(&mut self, mut node: NodeDef) -> Result<()> {
        let graph = self.graph;
        let results = if node.outputs.is_empty() { std::slice::from_ref(&node.name) } else { &node.outputs };
        let results = Vec::from_iter(results.iter().map(|name| self.values[name.as_str()]));
        let is_narrow = self.placement.widths[results[0]] == Width::Narrow;
        for (position, name) in node.inputs.iter_mut().enumerate() {
            let input = self.values.get(name.as_str()).copied();
            let Some(input) = input.filter(|&input| self.placement.dtypes[input] == DType::F32) else {
                continue;
            };
            let reads_narrow = self.placement.reads_narrow(results[0], position, input);
            let version = if reads_narrow { Version::Narrow } else { Version::Wide };
            *name = self.version(input, version)?;
            if reads_narrow
                && position < 2
                && matches!(graph.node(results[0]), Some(Node { op: Op::Gemm(_) | Op::Convolution(_), .. }))
                && let Some((source, scale)) = self.placement.scaled_inputs[input]
            {
                let least = self.rounded_factors.entry(source).or_insert(scale);
                *least = least.min(scale);
            }
        }
        if !is_narrow || self.placement.dtypes[results[0]] != DType::F32 {
            self.nodes.push(node);
            return Ok(());
        }

        // An output's name passes to the cast that gives it its type back.
        let mut casts = Vec::new();
        let names =
            if node.outputs.is_empty() { std::slice::from_mut(&mut node.name) } else { &mut node.outputs };
        for (name, value) in names.iter_mut().zip(results) {
            if self.placement.dtypes[value] != DType::F32 {
                continue;
            }
            if graph.outputs().contains(&value) {
                let output = std::mem::replace(name, self.name_for(value, self.dtype));
                casts.push(NodeDef::new(&output, "Cast", [&*name]).with("to", DType::F32));
                self.versions.insert((value, Version::Wide), output);
            }
            self.versions.insert((value, Version::Narrow), name.clone());
        }
        self.nodes.extend([node].into_iter().chain(casts));
        Ok(())
    }

    fn version(&mut self, value: ValueId, version: Version) -> Result<String> {
        if let Some(name) = self.versions.get(&(value, version)) {
            return Ok(name.clone());
        }
        let own = self.graph.name(value).to_owned();
        let name = match (version, self.placement.constants.get(value)) {
            (Version::Wide, _) if self.placement.widths[value] != Width::Narrow => own,
            (Version::Wide, _) => self.cast(value, own, DType::F32),
            (Version::Narrow, Some(values)) => self.narrow_constant(value, values)?,
            (Version::Narrow, None) => self.cast(value, own, self.dtype),
        };
        self.versions.insert((value, version), name.clone());
        Ok(name)
    }

    fn name_for(&mut self, value: ValueId, dtype: DType) -> String {
        self.names.fresh(&format!("{}.{dtype}", self.graph.name(value)))
    }

    fn cast(&mut self, value: ValueId, source: String, dtype: DType) -> String {
        let name = self.name_for(value, dtype);
        self.nodes.push(NodeDef::new(&name, "Cast", [source]).with("to", dtype));
        name
    }

    fn narrow_constant(&mut self, value: ValueId, values: &HostTensor) -> Result<String> {
        let narrow = values.cast(self.dtype)?;
        let name = self.name_for(value, self.dtype);
        if self.graph.node(value).is_some() {
            self.nodes.push(NodeDef::new(&name, "Constant", [""; 0]).with("value", narrow));
        } else {
            self.weights.insert(name.clone(), narrow);
        }
        Ok(name)
    }
}
