//! A model's settings: those of its `model.toml`, over those of Triton's `config.pbtxt`.

mod declared;
mod model_toml;
mod section;
mod text_format;
mod triton;
mod version_policy;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use telegpu_graph::{DType, Error, Quoted, Reason, Result, file_inside};
use telegpu_onnx::Pooling;
use telegpu_runtime::settings::TextFile;

pub use declared::Declared;
pub use model_toml::{Devices, Padding, TextTable};
pub use triton::TritonConfig;
pub use version_policy::VersionPolicy;

use model_toml::ModelToml;

/// With two, one batch is put together while another computes.
const USUAL_INSTANCES: u64 = 2;
pub const USUAL_BATCH_SIZE: u64 = 32;

/// Where the settings of one version of a model are.
#[derive(Clone, Default)]
pub struct ConfigFiles {
    /// The `model.toml` of this version alone, which takes the place of the shared one.
    pub own: Option<PathBuf>,
    pub shared: Option<PathBuf>,
    pub triton: Option<Arc<TritonConfig>>,
}

#[derive(Clone)]
pub struct ModelConfig {
    pub precision: Option<DType>,
    pub devices: Devices,
    /// How many batches may run on each device at once.
    pub instances: u64,
    pub batching: Option<Batching>,
    /// Whether only `config.pbtxt` asks for batches.
    pub is_batching_inherited: bool,
    /// These two bound a batch of packed texts, and are `None` unless a file sets them.
    pub max_batch_texts: Option<u64>,
    pub max_batch_tokens: Option<u64>,
    pub text: TextTable,
    pub padding: Option<Padding>,
    pub pooling: Option<Pooling>,
    /// An output that the server has added for its own use, and that a request gets only by naming it.
    pub hidden_output: Option<&'static str>,
    /// These two are for a request that gives none.
    pub default_priority: Option<u64>,
    pub default_timeout: Option<Duration>,
    /// What `config.pbtxt` says of the tensors. Its batch size is 0 if they have no batch axis.
    pub declared_inputs: Vec<Declared>,
    pub declared_outputs: Vec<Declared>,
    pub declared_batch_size: u64,
    /// The names of each output's classes.
    pub labels: BTreeMap<String, Arc<[String]>>,
    /// The settings of `config.pbtxt` that have no effect.
    pub ignored: Vec<String>,
}

#[derive(Clone)]
pub struct Batching {
    pub max_batch_size: u64,
}

impl Batching {
    /// Returns the batch sizes that requests are rounded up to: the powers of two below the largest size, and
    /// that size.
    pub fn sizes(&self) -> Vec<u64> {
        let powers = (0..).map(|power| 1 << power).take_while(|&size| size < self.max_batch_size);
        powers.chain([self.max_batch_size]).collect()
    }
}

impl ConfigFiles {
    pub fn version_policy(&self) -> Result<VersionPolicy> {
        let of_toml = ModelToml::read(self.shared.as_deref()).map_err(refusal)?.versions;
        Ok(of_toml.or_else(|| self.triton.as_ref()?.versions.clone()).unwrap_or_default())
    }

    pub fn read(&self) -> Result<ModelConfig> {
        self.merge().map_err(refusal)
    }

    fn merge(&self) -> anyhow::Result<ModelConfig> {
        let toml = ModelToml::read(self.own.as_deref().or(self.shared.as_deref()))?;
        ensure!(
            self.own.is_none() || toml.versions.is_none(),
            "a version's own model.toml has the key versions; move that to the model.toml beside the versions"
        );
        let triton = self.triton.clone().unwrap_or_default();
        let inherited = Some(triton.max_batch_size).filter(|&size| size > 0);
        let own = toml
            .batching
            .as_ref()
            .map(|table| table.max_batch_size.or(inherited).unwrap_or(USUAL_BATCH_SIZE));
        let mut labels = BTreeMap::new();
        for (output, file) in &triton.outputs {
            if let Some(file) = file {
                labels.insert(output.name.clone(), read_labels(&triton.folder, file)?);
            }
        }
        Ok(ModelConfig {
            pooling: toml.pooling(),
            hidden_output: None,
            precision: toml.precision,
            devices: toml.devices.or(triton.devices.clone()).unwrap_or(Devices::One),
            instances: toml.instances.or(triton.instances).unwrap_or(USUAL_INSTANCES),
            is_batching_inherited: toml.batching.is_none() && inherited.is_some(),
            batching: own.or(inherited).map(|max_batch_size| Batching { max_batch_size }),
            max_batch_texts: toml.batching.as_ref().and_then(|table| table.max_batch_size).or(inherited),
            max_batch_tokens: toml.batching.and_then(|table| table.max_batch_tokens),
            text: toml.text,
            padding: toml.padding,
            default_priority: triton.default_priority,
            default_timeout: triton.default_timeout,
            declared_inputs: triton.inputs.clone(),
            declared_outputs: triton.outputs.iter().map(|(output, _)| output.clone()).collect(),
            declared_batch_size: triton.max_batch_size,
            labels,
            ignored: triton.ignored.clone(),
        })
    }
}

/// Every user gets to see the labels, so their file must lie in the model's folder.
fn read_labels(folder: &Path, name: &str) -> anyhow::Result<Arc<[String]>> {
    let remedy =
        || format!("config.pbtxt names the labels {}; put that file in {}", Quoted(name), folder.display());
    let path = file_inside(folder, name).ok().flatten().with_context(remedy)?;
    let text = TextFile::read(&path)?.text.replace("\r\n", "\n");
    Ok(text.split(['\n', '\r']).map(str::to_owned).collect())
}

pub fn refusal(error: anyhow::Error) -> Error {
    Reason::InvalidRequest.error(format!("{error:#}"))
}
