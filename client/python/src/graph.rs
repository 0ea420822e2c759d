//! Launching and inspecting a graph.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use telegpu_client::{Dim, GraphDef, Launch, inspection};
use telegpu_graph::InputDef;
use telegpu_recorder::{Operand, Recorder};
use telegpu_reports::inspection::{dot, json, svg, table};

use crate::array::{Handle, operand};
use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::host::{Received, downloaded};
use crate::queue::{finish, limit_queue};

#[pyclass(frozen, module = "telegpu._native")]
pub struct Graph {
    graph: ForkGuarded<(telegpu_client::Graph, Arc<Recorder>)>,
    /// These are the inputs that are not weights.
    inputs: Vec<InputDef>,
    #[pyo3(get)]
    outputs: Vec<String>,
    /// Whether a launch leaves all of its inputs as they are, so that it may run again.
    is_pure: bool,
}

#[derive(IntoPyObject)]
enum Extent {
    Fixed(u64),
    Symbol(String),
}

/// A finished launch: the outputs that came back, in the graph's order, and the seconds on the device.
type Finished<'a> = (Vec<(&'a str, Received)>, f64);

#[pymethods]
impl Graph {
    /// Gives each input's name, type and shape.
    #[getter]
    fn inputs(&self) -> Vec<(&str, &str, Vec<Extent>)> {
        let extent = |dim: &Dim| match dim {
            Dim::Fixed(extent) => Extent::Fixed(*extent),
            Dim::Symbol(symbol) => Extent::Symbol(symbol.clone()),
        };
        let inputs = self.inputs.iter();
        inputs
            .map(|input| (&input.name[..], input.dtype.name(), input.shape.iter().map(extent).collect()))
            .collect()
    }

    /// Gives the inputs that a launch updates in place.
    #[getter]
    fn states(&self) -> Result<Vec<String>> {
        let ((graph, _), _) = self.graph.get()?;
        Ok(graph.states())
    }

    /// Gives a new tensor for each output that `out` does not name, in the graph's order.
    fn queue(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        out: Option<&Bound<PyDict>>,
        repeat: u32,
    ) -> Result<Vec<Handle>> {
        let ((graph, recorder), engine) = self.graph.get()?;
        limit_queue(py, recorder.client(), engine)?;
        let mut made: HashMap<_, _> = if self.is_pure && out.is_none() {
            let inputs = named(inputs)?;
            engine.wait(py, recorder.launch_graph(graph, inputs, repeat))?.into_iter().collect()
        } else {
            let tensors = self.launch(py, inputs, out, repeat)?.resident()?;
            tensors.into_iter().map(|(name, tensor)| (name, recorder.adopt(tensor))).collect()
        };
        Ok(self.outputs.iter().filter_map(|name| Some(Handle::new(made.remove(name)?, engine))).collect())
    }

    fn run(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        out: Option<&Bound<PyDict>>,
        repeat: u32,
    ) -> Result<Finished<'_>> {
        let ((_, recorder), engine) = self.graph.get()?;
        limit_queue(py, recorder.client(), engine)?;
        let mut finished = finish(py, engine, self.launch(py, inputs, out, repeat)?.submit()?)?;
        let mut outputs = Vec::new();
        for name in &self.outputs {
            if let Some(values) = finished.tensors.remove(name) {
                outputs.push((name.as_str(), downloaded(py, engine, values)?));
            }
        }
        Ok((outputs, finished.run.device_time.as_secs_f64()))
    }

    fn inspect(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        dims: HashMap<String, u64>,
        profile: bool,
    ) -> Result<Inspection> {
        let ((graph, recorder), engine) = self.graph.get()?;
        let mut inspector = graph.inspect();
        for (name, extent) in dims {
            inspector = inspector.dim(name, extent);
        }
        for (name, value) in engine.wait(py, recorder.settled(named(inputs)?))? {
            inspector = inspector.input(name, value);
        }
        engine.wait(py, inspector.profile(profile).into_future()).map(Inspection)
    }
}

impl Graph {
    pub fn new(
        graph: telegpu_client::Graph,
        recorder: &Arc<Recorder>,
        engine: &Arc<Engine>,
        definition: GraphDef,
        is_weight: impl Fn(&str) -> bool,
    ) -> Self {
        let donates = definition.nodes.iter().any(|node| node.op.eq_ignore_ascii_case("Donate"));
        let is_pure = graph.states().is_empty() && !donates && !definition.has_own_kernels();
        let inputs = definition.inputs.into_iter().filter(|input| !is_weight(&input.name)).collect();
        Self {
            graph: ForkGuarded::new((graph, recorder.clone()), engine),
            inputs,
            outputs: definition.outputs,
            is_pure,
        }
    }

    /// Waits until what has been recorded is certain, since this launch cannot run again.
    fn launch(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        out: Option<&Bound<PyDict>>,
        repeat: u32,
    ) -> Result<Launch> {
        let ((graph, recorder), engine) = self.graph.get()?;
        let mut launch = graph.launch().repeat(repeat);
        for (name, value) in engine.wait(py, recorder.settled(named(inputs)?))? {
            launch = launch.input(name, value);
        }
        for (name, target) in out.into_iter().flatten() {
            let target = target.cast_exact::<Handle>().map_err(PyErr::from)?;
            launch = launch.output(name.extract::<String>()?, &recorder.target(target.get().array()?)?);
        }
        Ok(launch)
    }
}

fn named(inputs: &Bound<PyDict>) -> Result<Vec<(String, Operand)>> {
    inputs.iter().map(|(name, value)| Ok((name.extract()?, operand(&value)?))).collect()
}

#[pyclass(frozen, module = "telegpu._native")]
pub struct Inspection(pub inspection::Inspection);

#[pymethods]
impl Inspection {
    fn json(&self) -> String {
        json(&self.0).to_string()
    }

    fn table(&self) -> String {
        table(&self.0)
    }

    fn dot(&self) -> String {
        dot(&self.0)
    }

    fn svg(&self, py: Python) -> Result<String> {
        Ok(py.detach(|| svg(&self.0))?)
    }
}
