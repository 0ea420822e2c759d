//! The keys of Transformers' `config.json` that a model's results depend on. Its widths come from its weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use telegpu_graph::{DType, Reason, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub model_type: String,
    architectures: Option<Vec<String>>,
    /// This names the classes of a model that brings its own code.
    pub auto_map: Option<BTreeMap<String, Value>>,
    pub quantization_config: Option<Value>,
    dtype: Option<Value>,
    torch_dtype: Option<Value>,
    pub id2label: Option<BTreeMap<u64, Value>>,
    pub tokenizer_class: Option<String>,
    pub problem_type: Option<String>,
    pub pad_token_id: Option<i64>,
    pub max_position_embeddings: Option<i64>,

    num_hidden_layers: Option<u64>,
    n_layers: Option<u64>,
    num_attention_heads: Option<u32>,
    n_heads: Option<u32>,
    hidden_act: Option<Value>,
    hidden_activation: Option<Value>,
    activation: Option<Value>,
    pub layer_norm_eps: Option<f64>,
    pub norm_eps: Option<f64>,
    pub rms_norm_eps: Option<f64>,
    pub position_embedding_type: Option<String>,
    pub is_decoder: Option<bool>,
    pub is_causal: Option<bool>,

    pub layer_types: Option<Vec<String>>,
    pub use_sliding_window: Option<bool>,
    pub sliding_window: Option<Value>,
    pub max_window_layers: Option<u64>,
    pub local_attention: Option<u32>,
    pub global_attn_every_n_layers: Option<u64>,

    /// Transformers 5 writes this key, and earlier releases write the four after it.
    pub rope_parameters: Option<Value>,
    pub rope_scaling: Option<Value>,
    pub rope_theta: Option<f64>,
    pub global_rope_theta: Option<f64>,
    pub local_rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,

    pub classifier_pooling: Option<String>,
    pub classifier_activation: Option<String>,
}

impl Config {
    /// Says whether the model was saved as a class whose name ends like this, such as `ForCausalLM`.
    pub fn has_class(&self, ending: &str) -> bool {
        self.architectures.iter().flatten().any(|class| class.ends_with(ending))
    }

    pub fn layers(&self) -> Result<u64> {
        self.num_hidden_layers.or(self.n_layers).ok_or_else(|| missing("num_hidden_layers"))
    }

    pub fn heads(&self) -> Result<i64> {
        let heads = self.num_attention_heads.or(self.n_heads).filter(|&heads| heads > 0);
        heads.map(i64::from).ok_or_else(|| missing("num_attention_heads"))
    }

    pub fn activation(&self, default: &str) -> String {
        match self.hidden_activation.as_ref().or(self.hidden_act.as_ref()).or(self.activation.as_ref()) {
            None => default.to_owned(),
            Some(name) => plain(name),
        }
    }

    /// Returns the type that Transformers would load the model in, if the file names one.
    pub fn dtype(&self) -> Option<DType> {
        match self.dtype.as_ref().or(self.torch_dtype.as_ref())?.as_str()? {
            "float32" => Some(DType::F32),
            "float16" => Some(DType::F16),
            "bfloat16" => Some(DType::BF16),
            _ => None,
        }
    }

    /// Says whether a layer attends within a window, if the file lists each layer's kind.
    pub fn slides(&self, layer: u64) -> Option<bool> {
        Some(self.layer_types.as_ref()?.get(layer as usize)? == "sliding_attention")
    }
}

/// Returns a value as text, without the quotes of JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn missing(key: &str) -> telegpu_graph::Error {
    Reason::InvalidRequest.error(format!("config.json lacks {key}; download it again"))
}
