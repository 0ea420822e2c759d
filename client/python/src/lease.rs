//! A lease, and the work that Python queues on it.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use telegpu_client::{BoundGraph, Client, Gemm, GraphDef, Model, Pooling, Reason};

use crate::definition::{Input, Node, definition};
use crate::engine::ForkGuarded;
use crate::error::Result;
use crate::graph::Graph;
use crate::handle::{Handle, operand};
use crate::host::{Host, Received, downloaded};
use crate::queue::{finish, limit_queue};

#[pyclass(frozen, module = "telegpu._native")]
pub struct Lease(pub ForkGuarded<Client>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GemmSettings {
    alpha: f64,
    beta: f64,
    trans_a: bool,
    trans_b: bool,
    tf32: bool,
    scale_a: f64,
    scale_b: f64,
    #[pyo3(default)]
    output_dtype: Option<String>,
}

/// Pooling, as its method, whether to normalise, the output to pool, and the mask.
type PoolingSettings = (String, bool, Option<String>, Option<String>);

#[pymethods]
impl Lease {
    /// Gives the device's label, its name, and the transport.
    fn describe(&self) -> Result<(String, String, String)> {
        let (client, _) = self.0.get()?;
        Ok((client.device(), client.device_name(), client.transport().to_string()))
    }

    /// Only queues the upload, so the array must stay as it is until the tensor is ready.
    fn upload(&self, py: Python, values: &Host) -> Result<Handle> {
        let (client, engine) = self.0.get()?;
        limit_queue(py, client, engine)?;
        Ok(Handle::new(client.upload(&values.0)?, engine))
    }

    fn gemm(
        &self,
        py: Python,
        operands: Vec<Bound<PyAny>>,
        settings: Option<GemmSettings>,
    ) -> Result<Received> {
        let (client, engine) = self.0.get()?;
        limit_queue(py, client, engine)?;
        let (result, _) = finish(py, engine, product(client, &operands, settings)?.submit()?)?;
        Ok(downloaded(py, engine, result)?)
    }

    fn queue_gemm(
        &self,
        py: Python,
        operands: Vec<Bound<PyAny>>,
        settings: Option<GemmSettings>,
    ) -> Result<Handle> {
        let (client, engine) = self.0.get()?;
        limit_queue(py, client, engine)?;
        Ok(Handle::new(product(client, &operands, settings)?.resident()?, engine))
    }

    fn create_graph(
        &self,
        py: Python,
        inputs: Vec<Input>,
        nodes: Vec<Node>,
        outputs: Vec<String>,
        bound: HashMap<String, Py<Handle>>,
    ) -> Result<Graph> {
        let (client, engine) = self.0.get()?;
        limit_queue(py, client, engine)?;
        let definition = definition(inputs, nodes, outputs)?;
        let bindings = bound.iter().map(|(name, handle)| Ok((name.clone(), handle.get().tensor()?.clone())));
        let graph =
            client.build_graph(BoundGraph::new(definition.clone(), bindings.collect::<Result<_>>()?))?;
        Ok(Graph::new(graph, client, engine, definition, |name| bound.contains_key(name)))
    }

    /// Loads an ONNX model or a graph file.
    fn load(
        &self,
        py: Python,
        path: PathBuf,
        fuse: bool,
        precision: Option<String>,
        pooling: Option<PoolingSettings>,
    ) -> Result<Graph> {
        let (client, engine) = self.0.get()?;
        let (graph, model) = engine.wait(py, async {
            let place = path.display().to_string();
            let reading = tokio::task::spawn_blocking(move || read_model(path, fuse, precision, pooling));
            let model = reading.await.map_err(|error| Reason::Internal.error(error.to_string()))?;
            let model = model.map_err(|error| error.within(place))?;
            client.room().await?;
            let graph = client.load_model(&model)?;
            graph.ready().await.map(|()| (graph, model))
        })?;
        Ok(Graph::new(graph, client, engine, model.definition, |name| model.weights.contains_key(name)))
    }

    fn synchronize(&self, py: Python) -> Result<()> {
        let (client, engine) = self.0.get()?;
        engine.wait(py, client.drain(0))
    }

    fn close(&self, py: Python) -> Result<()> {
        let (client, engine) = self.0.get()?;
        engine.wait(py, client.clone().close())
    }
}

fn product(client: &Client, operands: &[Bound<PyAny>], settings: Option<GemmSettings>) -> Result<Gemm> {
    let [a, b, c @ ..] = operands else {
        return Err(Reason::InvalidRequest.error("a GEMM needs A and B").into());
    };
    let mut gemm = client.gemm(operand(a)?, operand(b)?);
    if let Some(c) = c.first() {
        gemm = gemm.c(operand(c)?);
    }
    let Some(given) = settings else { return Ok(gemm) };
    if let Some(dtype) = given.output_dtype {
        gemm = gemm.output_dtype(dtype.parse()?);
    }
    let gemm = gemm.alpha(given.alpha).beta(given.beta).scales(given.scale_a, given.scale_b);
    Ok(gemm.trans_a(given.trans_a).trans_b(given.trans_b).tf32(given.tf32))
}

fn read_model(
    path: PathBuf,
    fuse: bool,
    precision: Option<String>,
    pooling: Option<PoolingSettings>,
) -> telegpu_client::Result<Model> {
    let is_graph_file = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let mut model =
        if is_graph_file { GraphDef::from_file(path)?.into() } else { Model::from_onnx(path, fuse)? };
    model.definition.no_fuse = !fuse;
    if let Some((method, normalize, output, mask)) = pooling {
        model = model.with_pooling(&Pooling { method: method.parse()?, normalize, output, mask })?;
    }
    match precision {
        Some(dtype) => model.with_precision(dtype.parse()?),
        None => Ok(model),
    }
}
