//! The models that a server serves from its folder.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use telegpu_client::Connection;
use telegpu_reports::model_json;

use crate::engine::ForkGuarded;
use crate::error::Result;
use crate::host::{Host, Received, received};

/// A server's models. They are described in JSON, as `telegpu model list --json` has it.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Models(pub ForkGuarded<Connection>);

#[pyclass(frozen, module = "telegpu._native")]
pub struct ServedModel(ForkGuarded<telegpu_client::ServedModel>);

#[pymethods]
impl Models {
    fn describe(&self, py: Python) -> Result<Vec<String>> {
        let (connection, engine) = self.0.get()?;
        Ok(engine.wait(py, connection.models())?.iter().map(|model| model_json(model).to_string()).collect())
    }

    fn load(&self, py: Python, name: &str, version: Option<u64>) -> Result<String> {
        let (connection, engine) = self.0.get()?;
        Ok(model_json(&engine.wait(py, connection.load_model(name, version))?).to_string())
    }

    fn unload(&self, py: Python, name: &str) -> Result<()> {
        let (connection, engine) = self.0.get()?;
        engine.wait(py, connection.unload_model(name))
    }

    fn model(&self, name: &str, version: Option<u64>) -> Result<ServedModel> {
        let (connection, engine) = self.0.get()?;
        let mut model = connection.model(name);
        if let Some(version) = version {
            model = model.version(version);
        }
        Ok(ServedModel(ForkGuarded::new(model, engine)))
    }
}

#[pymethods]
impl ServedModel {
    /// Gives the outputs, all of them if none is named, and the batch's seconds on the device.
    fn infer(
        &self,
        py: Python,
        inputs: &Bound<PyDict>,
        outputs: Vec<String>,
    ) -> Result<(Vec<(String, Received)>, f64)> {
        let (model, engine) = self.0.get()?;
        let mut call = outputs.into_iter().fold(model.infer(), |call, name| call.output(name));
        for (name, values) in inputs {
            let values = values.cast_exact::<Host>().map_err(PyErr::from)?;
            call = call.input(name.extract::<String>()?, &values.get().0);
        }
        let reply = engine.wait(py, call.into_future())?;
        let outputs = reply.outputs.into_iter().map(|(name, values)| Ok((name, received(py, &values)?)));
        Ok((outputs.collect::<PyResult<_>>()?, reply.run.device_time.as_secs_f64()))
    }

    fn embed(
        &self,
        py: Python,
        texts: Vec<String>,
        truncate: Option<bool>,
        normalize: Option<bool>,
        dimensions: Option<u32>,
        prompt: Option<String>,
    ) -> Result<Received> {
        let (model, engine) = self.0.get()?;
        let call = model.embed(texts).truncate(truncate).normalize(normalize).dimensions(dimensions);
        let call = prompt.into_iter().fold(call, |call, name| call.prompt(name));
        Ok(received(py, &engine.wait(py, call.into_future())?.vectors)?)
    }

    /// Gives each text's index and score, best first.
    fn rerank(
        &self,
        py: Python,
        query: String,
        texts: Vec<String>,
        truncate: Option<bool>,
        raw_scores: bool,
    ) -> Result<Vec<(u32, f32)>> {
        let (model, engine) = self.0.get()?;
        let call = model.rerank(query, texts).truncate(truncate).raw_scores(raw_scores);
        Ok(engine.wait(py, call.into_future())?.into_iter().map(|rank| (rank.index, rank.score)).collect())
    }
}
