//! Served models as a table, and as JSON.

use serde_json::{Value, json};
use telegpu_client::models::{ModelInfo, ModelTensor, ModelTrial, TrialKind, TrialVerdict};
use telegpu_graph::{Dims, Quoted, Size, printable};

use crate::table::table;

/// Gives the state as a word, such as `ready`.
fn model_state(model: &ModelInfo) -> String {
    model.state().as_str_name().trim_start_matches("MODEL_STATE_").to_lowercase()
}

pub fn model_json(model: &ModelInfo) -> Value {
    let tensor = |tensor: &ModelTensor| {
        let dtype = tensor.element_type().ok().map(|dtype| dtype.name());
        json!({"name": tensor.name, "dtype": dtype, "shape": tensor.shape, "index_limit": tensor.index_limit})
    };
    let trial = |trial: &ModelTrial| {
        json!({
            "kind": trial.kind().as_str_name().trim_start_matches("TRIAL_KIND_").to_lowercase(),
            "verdict": trial.verdict().as_str_name().trim_start_matches("TRIAL_VERDICT_").to_lowercase(),
            "difference": trial.difference,
            "limit": trial.limit,
            "length": trial.length,
            "note": Some(&trial.note).filter(|note| !note.is_empty()),
        })
    };
    json!({
        "name": model.name,
        "state": model_state(model),
        "problem": Some(&model.problem).filter(|problem| !problem.is_empty()),
        "version": model.version,
        "versions": model.versions,
        "devices": model.devices,
        "precision": model.precision_type().map(|dtype| dtype.name()),
        "weight_bytes": model.weight_bytes,
        "max_batch_size": model.max_batch_size,
        "padded_lengths": model.padded_lengths,
        "max_length": model.max_length,
        "max_batch_tokens": model.max_batch_tokens,
        "text_task": Some(&model.text_task).filter(|task| !task.is_empty()),
        "max_text_length": model.max_text_length,
        "trials": Value::from_iter(model.trials.iter().map(trial)),
        "ignored_settings": model.ignored_settings,
        "inputs": Value::from_iter(model.inputs.iter().map(tensor)),
        "outputs": Value::from_iter(model.outputs.iter().map(tensor)),
    })
}

pub fn models_table(models: &[ModelInfo]) -> String {
    let tensors = |tensors: &[ModelTensor]| Vec::from_iter(tensors.iter().map(signature)).join(", ");
    let row = |model: &ModelInfo| {
        let served = [
            versions_text(model),
            model.devices.join(","),
            model.precision_type().map_or("as exported", |dtype| dtype.name()).to_owned(),
            Size(model.weight_bytes).to_string(),
            match (model.max_batch_tokens, model.max_batch_size) {
                (Some(tokens), _) => format!("{tokens} tokens"),
                (None, 0) => "no".to_owned(),
                (None, rows) => format!("up to {rows}"),
            },
            differences(model),
            model
                .max_text_length
                .map_or("-".to_owned(), |length| format!("{}, {length} tokens", model.text_task)),
            format!("{} -> {}", tensors(&model.inputs), tensors(&model.outputs)),
        ];
        let served = served.map(|cell| if model.version.is_some() { cell } else { "-".to_owned() });
        [model.name.clone(), model_state(model)].into_iter().chain(served).collect()
    };
    let heads = [
        "model",
        "state",
        "version",
        "devices",
        "precision",
        "weights",
        "batches",
        "differences",
        "text",
        "tensors",
    ];
    let problems = models.iter().filter(|model| !model.problem.is_empty());
    let problems = problems.map(|model| format!("cannot load {}", printable(&model.problem)));
    let notes = models.iter().flat_map(model_notes);
    Vec::from_iter(table(heads, models.iter().map(row)).into_iter().chain(notes).chain(problems)).join("\n")
}

/// Sums up the trials, as in `precision 0.083%, padding 72% (off), batching 0%`.
fn differences(model: &ModelInfo) -> String {
    let difference = |trial: &ModelTrial| {
        let setting = match trial.kind() {
            TrialKind::Precision => "precision",
            TrialKind::Padding => "padding",
            TrialKind::Batching => "batching",
            _ => "other",
        };
        let amount = trial.difference.map_or("not tried".to_owned(), ModelTrial::percent);
        let outcome = if trial.verdict() == TrialVerdict::Differs { " (off)" } else { "" };
        format!("{setting} {amount}{outcome}")
    };
    if model.trials.is_empty() {
        return "-".to_owned();
    }
    Vec::from_iter(model.trials.iter().map(difference)).join(", ")
}

/// Lists the versions that are served. The first release reports only one.
pub fn versions_text(model: &ModelInfo) -> String {
    let lower = model.versions.iter().filter(|&&version| version != model.version());
    Vec::from_iter(lower.chain(&model.version).map(u64::to_string)).join(",")
}

/// Gives a line for each trial that did not pass, and one for the settings that are ignored.
pub fn model_notes(model: &ModelInfo) -> impl Iterator<Item = String> {
    let noted = model.trials.iter().filter(|trial| !trial.note.is_empty());
    let ignored = (!model.ignored_settings.is_empty())
        .then(|| format!("of config.pbtxt, these are ignored: {}", model.ignored_settings.join(", ")));
    let notes = noted.map(|trial| trial.note.clone()).chain(ignored);
    notes.map(|note| format!("{}: {}", Quoted(&model.name), printable(&note)))
}

/// Describes an input or an output, as in `input_ids ?×? i64`.
fn signature(tensor: &ModelTensor) -> String {
    let dims =
        tensor.shape.iter().map(|&extent| if extent < 0 { "?".to_owned() } else { extent.to_string() });
    match tensor.element_type() {
        Ok(dtype) => format!("{} {} {dtype}", tensor.name, Dims(&Vec::from_iter(dims))),
        Err(_) => tensor.name.clone(),
    }
}
