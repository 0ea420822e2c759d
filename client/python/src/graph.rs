//! Launching and inspecting a graph.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use telegpu_client::{Client, GraphDef, Launch, inspection};
use telegpu_graph::InputDef;
use telegpu_reports::inspection::{dot, json, svg, table};

use crate::definition::{Extent, Input};
use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::handle::{Handle, operand};
use crate::host::{Received, downloaded};
use crate::queue::{finish, limit_queue};

#[pyclass(frozen, module = "telegpu._native")]
pub struct Graph {
    graph: ForkGuarded<(telegpu_client::Graph, Client)>,
    /// These are the inputs that are not weights.
    inputs: Vec<InputDef>,
    #[pyo3(get)]
    outputs: Vec<String>,
}

/// A finished launch: the outputs that came back, in the graph's order, and the seconds on the device.
type Finished<'a> = (Vec<(&'a str, Received)>, f64);

#[pymethods]
impl Graph {
    #[getter]
    fn inputs(&self) -> Vec<Input> {
        let describe = |InputDef { name, dtype, shape, .. }: &InputDef| {
            (name.clone(), dtype.name().to_owned(), shape.iter().cloned().map(Extent::from).collect())
        };
        self.inputs.iter().map(describe).collect()
    }

    /// Gives the inputs that a launch updates in place.
    #[getter]
    fn states(&self) -> Result<Vec<String>> {
        let ((graph, _), _) = self.graph.get()?;
        Ok(graph.states())
    }

    /// Says whether the server has refused the graph so far. The cause may pass, as a quota's does, so a cache must not
    /// keep such a graph.
    #[getter]
    fn was_refused(&self) -> Result<bool> {
        let ((graph, _), _) = self.graph.get()?;
        Ok(matches!(graph.ready().now_or_never(), Some(Err(_))))
    }

    /// Gives a new tensor for each output that `out` does not name, in the graph's order.
    fn queue(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        out: Option<&Bound<PyDict>>,
        repeat: u32,
    ) -> Result<Vec<Handle>> {
        let ((_, client), engine) = self.graph.get()?;
        limit_queue(py, client, engine)?;
        let mut made = self.launch(inputs, out, repeat)?.resident()?;
        Ok(self.outputs.iter().filter_map(|name| Some(Handle::new(made.remove(name)?, engine))).collect())
    }

    fn run(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        out: Option<&Bound<PyDict>>,
        repeat: u32,
    ) -> Result<Finished<'_>> {
        let ((_, client), engine) = self.graph.get()?;
        limit_queue(py, client, engine)?;
        let mut finished = finish(py, engine, self.launch(inputs, out, repeat)?.submit()?)?;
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
        let ((graph, _), engine) = self.graph.get()?;
        let mut inspector = graph.inspect();
        for (name, extent) in dims {
            inspector = inspector.dim(name, extent);
        }
        for (name, value) in inputs {
            inspector = inspector.input(name.extract::<String>()?, operand(&value)?);
        }
        engine.wait(py, inspector.profile(profile).into_future()).map(Inspection)
    }
}

impl Graph {
    pub fn new(
        graph: telegpu_client::Graph,
        client: &Client,
        engine: &Arc<Engine>,
        definition: GraphDef,
        is_weight: impl Fn(&str) -> bool,
    ) -> Self {
        let inputs = definition.inputs.into_iter().filter(|input| !is_weight(&input.name)).collect();
        Self { graph: ForkGuarded::new((graph, client.clone()), engine), inputs, outputs: definition.outputs }
    }

    fn launch(&self, inputs: &Bound<PyDict>, out: Option<&Bound<PyDict>>, repeat: u32) -> Result<Launch> {
        let ((graph, _), _) = self.graph.get()?;
        let mut launch = graph.launch().repeat(repeat);
        for (name, value) in inputs {
            launch = launch.input(name.extract::<String>()?, operand(&value)?);
        }
        for (name, target) in out.into_iter().flatten() {
            let target = target.cast_exact::<Handle>().map_err(PyErr::from)?;
            launch = launch.output(name.extract::<String>()?, target.get().tensor()?);
        }
        Ok(launch)
    }
}

#[pyclass(frozen, module = "telegpu._native")]
pub struct Inspection(inspection::Inspection);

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
