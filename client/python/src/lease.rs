//! A lease, and the work that Python queues on it.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use telegpu_client::{Client, Gemm, GraphDef, Model, Pooling, Reason};
use telegpu_recorder::{Array, Manner, Recorder};

use crate::array::Handle;
use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::graph::Graph;
use crate::host::{Host, Received, downloaded};
use crate::queue::{finish, limit_queue};
use crate::tape::Tape;

#[pyclass(frozen, module = "telegpu._native")]
pub struct Lease(pub ForkGuarded<Arc<Recorder>>);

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
        let client = self.0.get()?.0.client();
        Ok((client.device(), client.device_name(), client.transport().to_string()))
    }

    /// Gives the same lease with a recorder of its own, for training.
    fn for_training(&self) -> Result<Self> {
        let (recorder, engine) = self.0.get()?;
        Ok(Self::new(recorder.client().clone(), Manner::Training, engine))
    }

    /// Gives the tape for operations outside graph functions.
    fn tape(&self) -> Result<Tape> {
        let (recorder, engine) = self.0.get()?;
        Ok(Tape::of_lease(recorder, engine))
    }

    /// Gives a new tape for a graph function.
    fn trace(&self, is_frozen: bool) -> Result<Tape> {
        let (recorder, engine) = self.0.get()?;
        Ok(Tape::of_function(recorder, engine, is_frozen))
    }

    /// Unless it `waits`, the array must stay as it is.
    fn upload(&self, py: Python, values: &Host, waits: bool) -> Result<Handle> {
        let (recorder, engine) = self.0.get()?;
        limit_queue(py, recorder.client(), engine)?;
        let array = if waits {
            engine.wait(py, recorder.upload_and_wait(&values.0))?
        } else {
            recorder.upload(&values.0)?
        };
        Ok(Handle::new(array, engine))
    }

    fn download(&self, py: Python, handles: Vec<Py<Handle>>) -> Result<Vec<Received>> {
        let (recorder, engine) = self.0.get()?;
        let all = engine.wait(py, recorder.download(&arrays(&handles)?))?;
        Ok(all.into_iter().map(|values| downloaded(py, engine, values)).collect::<PyResult<_>>()?)
    }

    fn wait(&self, py: Python, handle: &Handle) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.wait(handle.array()?))
    }

    fn gemm(&self, py: Python, operands: Vec<Py<Host>>, settings: GemmSettings) -> Result<Received> {
        let (recorder, engine) = self.0.get()?;
        let client = recorder.client();
        limit_queue(py, client, engine)?;
        let (result, _) = finish(py, engine, product(client, &operands, settings)?.submit()?)?;
        Ok(downloaded(py, engine, result)?)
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
        let (recorder, engine) = self.0.get()?;
        let client = recorder.client();
        let (graph, model) = engine.wait(py, async {
            let place = path.display().to_string();
            let reading = tokio::task::spawn_blocking(move || read_model(path, fuse, precision, pooling));
            let model = reading.await.map_err(|error| Reason::Internal.error(error.to_string()))?;
            let model = model.map_err(|error| error.within(place))?;
            // Recorded work may hold tensors that the program has dropped to make room for these weights.
            recorder.synchronize().await?;
            let graph = client.load_model(&model)?;
            graph.ready().await.map(|()| (graph, model))
        })?;
        Ok(Graph::new(graph, recorder, engine, model.definition, |name| model.weights.contains_key(name)))
    }

    fn begin_update(&self, py: Python, handles: Vec<Py<Handle>>) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.begin_update(&arrays(&handles)?))
    }

    fn flush(&self, py: Python) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.flush())
    }

    fn raise_failure(&self, py: Python) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.take_failure())
    }

    fn synchronize(&self, py: Python) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.synchronize())
    }

    /// Counts the graphs that the recorder has created, and its launches.
    fn counts(&self) -> Result<(u64, u64)> {
        Ok(self.0.get()?.0.counts())
    }

    fn close(&self, py: Python) -> Result<()> {
        let (recorder, engine) = self.0.get()?;
        engine.wait(py, recorder.close())
    }
}

impl Lease {
    pub fn new(client: Client, manner: Manner, engine: &Arc<Engine>) -> Self {
        let recorder = Recorder::new(client, manner);
        engine.spawn(recorder.flush_when_idle());
        Self(ForkGuarded::new(recorder, engine))
    }
}

fn arrays(handles: &[Py<Handle>]) -> Result<Vec<Array>> {
    handles.iter().map(|handle| handle.get().array().cloned()).collect()
}

fn product(client: &Client, operands: &[Py<Host>], given: GemmSettings) -> Result<Gemm> {
    let [a, b, c @ ..] = operands else {
        return Err(Reason::InvalidRequest.error("a GEMM needs A and B").into());
    };
    let mut gemm = client.gemm(&a.get().0, &b.get().0);
    if let Some(c) = c.first() {
        gemm = gemm.c(&c.get().0);
    }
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
