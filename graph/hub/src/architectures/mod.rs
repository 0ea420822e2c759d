//! The families of models that are built from their weights alone.

mod architecture;
mod bert;
mod decoder;
mod modernbert;

use telegpu_graph::{Quoted, Result, refuse};

use crate::config::Config;
use architecture::Architecture;

/// Each is a `model_type` of `config.json`.
const ARCHITECTURES: [(&str, &dyn Architecture); 9] = [
    ("bert", &bert::Family::Bert),
    ("roberta", &bert::Family::Roberta),
    ("xlm-roberta", &bert::Family::Roberta),
    ("camembert", &bert::Family::Roberta),
    ("distilbert", &bert::Family::Distilbert),
    ("modernbert", &modernbert::ModernBert),
    ("llama", &decoder::Decoder),
    ("qwen2", &decoder::Decoder),
    ("qwen3", &decoder::Decoder),
];

pub fn of(config: &Config) -> Result<&'static dyn Architecture> {
    let kind = Quoted(&config.model_type);
    // Such a model may have the type and the tensors of a known one, and still compute something else.
    if config.auto_map.iter().flatten().any(|(class, _)| class.starts_with("AutoModel")) {
        refuse!(Unsupported, "this {kind} model brings its own code, which is never run");
    }
    if config.quantization_config.is_some() {
        refuse!(Unsupported, "quantised weights are not built in");
    }
    match ARCHITECTURES.iter().find(|(name, _)| *name == config.model_type) {
        Some(&(_, architecture)) => Ok(architecture),
        None => {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
            refuse!(Unsupported, "the model_type {kind} is not among those that are built in ({known})")
        }
    }
}
