//! What a model needs to take text: a tokenizer, inputs for the tokens, and an output with a row for each text.

use telegpu_graph::{DType, HostTensor, Quoted, Result, TensorSpec, quoted_list, refuse};
use telegpu_hub::{EMBEDDING, SENTENCE_OUTPUT, SPAN, Sequence, Task, TextSettings, UNNORMALIZED};

use crate::config::ModelConfig;
use crate::layout::{Axis, Layout, Port};
use crate::tokenizer::Tokenizer;

pub const IDS: &str = "input_ids";
pub const MASK: &str = "attention_mask";
pub const TYPES: &str = "token_type_ids";
const POSITIONS: &str = "position_ids";

/// What a model's folder says about its texts.
pub struct TextSource {
    pub settings: TextSettings,
    pub task: Task,
    /// The most tokens that the graph can take, if that is known.
    pub positions: Option<u64>,
}

pub struct TextModel {
    pub tokenizer: Tokenizer,
    pub(crate) task: Task,
    /// The position of the output that has a row for each text, and how wide that row is.
    pub(crate) output: usize,
    pub width: usize,
    /// Whether the model as its folder has it gives embeddings of length 1.
    pub(crate) normalizes: bool,
}

impl TextModel {
    /// The error has the reason `Unsupported` if the model is not one for text, and any other if its files are wrong.
    pub(crate) fn new(
        TextSource { settings, task, positions }: TextSource,
        config: &ModelConfig,
        layout: &Layout,
        outputs: &[TensorSpec],
    ) -> Result<Self> {
        let Some(file) = settings.tokenizer.clone() else {
            refuse!(
                Unsupported,
                "it has no tokenizer.json; download that file, or make it in Python with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
            );
        };
        let fixed_length = if layout.is_packed { None } else { check_inputs(&layout.inputs)? };
        let names: &[&str] = match task {
            Task::Embedding => &[UNNORMALIZED, EMBEDDING, SENTENCE_OUTPUT],
            _ => &["logits"],
        };
        let found = names.iter().find_map(|&name| layout.outputs.iter().position(|port| port.name == name));
        let width_of = |output: usize| match outputs.get(output)?.shape() {
            &[_, width @ (1..)] if task != Task::Other => Some(width as usize),
            _ => None,
        };
        let Some((output, width)) = found.zip(found.and_then(width_of)) else {
            refuse!(
                Unsupported,
                "none of its outputs is one embedding, or one set of logits, for each text; add [pooling] to model.toml, or send tensors"
            );
        };
        let positions = fixed_length.or(positions);
        let max_length = match (config.text.max_length, positions) {
            (Some(wanted), Some(most)) if wanted > most => refuse!(
                InvalidRequest,
                "text.max_length is {wanted}, and the longest that the model takes is {most}; lower it"
            ),
            (Some(wanted), _) => wanted,
            (None, _) => settings.max_length.into_iter().chain(positions).min().unwrap_or(SPAN),
        };
        let normalizes = layout.outputs[output].name == UNNORMALIZED
            || config.pooling.as_ref().is_some_and(|pooling| pooling.normalize);
        let tokenizer = Tokenizer::read(&file, settings, max_length, &config.text)?;
        Ok(Self { tokenizer, task, output, width, normalizes })
    }

    pub fn embeds(&self) -> bool {
        self.task == Task::Embedding
    }

    pub fn classifies(&self) -> bool {
        !self.embeds()
    }

    pub fn reranks(&self) -> bool {
        self.classifies() && self.width == 1
    }

    pub fn task_name(&self) -> &'static str {
        match (self.embeds(), self.reranks()) {
            (true, _) => "embedding",
            (_, true) => "reranking",
            _ => "classification",
        }
    }

    pub fn label(&self, class: usize) -> String {
        match &self.task {
            Task::Classification { labels, .. } if class < labels.len() => labels[class].clone(),
            _ => format!("LABEL_{class}"),
        }
    }
}

/// Checks that a graph for padded texts takes nothing else. Returns their length, if the graph fixes it.
fn check_inputs(ports: &[Port]) -> Result<Option<u64>> {
    let known = [IDS, MASK, TYPES, POSITIONS];
    if let Some(port) = ports.iter().find(|port| !known.contains(&&*port.name) || port.axes.len() != 2) {
        refuse!(
            Unsupported,
            "a text gives only {} as rows × tokens, and the model also needs {}; send tensors",
            quoted_list(known),
            Quoted(&port.name)
        );
    }
    let has = |name| ports.iter().any(|port| port.name == name);
    match ports.first().map(|port| &port.axes[..]) {
        Some(&[_, Axis::Fixed(length)]) if has(IDS) && has(MASK) => Ok(Some(length)),
        Some([_, Axis::Length | Axis::Free]) if has(IDS) => Ok(None),
        _ => refuse!(Unsupported, "its inputs take no tokens of a text; send tensors"),
    }
}

/// Returns the inputs of a graph for padded texts. The first sequence must be the longest.
pub fn padded(ports: &[Port], sequences: &[&Sequence]) -> Result<Vec<HostTensor>> {
    let input = |port: &Port| {
        let length =
            if let Axis::Fixed(length) = port.axes[1] { length as usize } else { sequences[0].ids.len() };
        let filler = port.filler.as_ref().map_or(0, |filler| filler.at(0).to::<i64>());
        let mut values = Vec::with_capacity(sequences.len() * length);
        for (row, Sequence { ids, types, .. }) in sequences.iter().enumerate() {
            match port.name.as_str() {
                IDS => values.extend(ids.iter().map(|&id| i64::from(id))),
                MASK => values.extend(ids.iter().map(|_| 1)),
                TYPES => {
                    values.extend((0..ids.len()).map(|at| types.get(at).map_or(0, |&kind| i64::from(kind))))
                }
                _ => values.extend(0..ids.len() as i64),
            }
            values.resize((row + 1) * length, filler);
        }
        HostTensor::new([sequences.len(), length], values)?.cast(port.dtype.unwrap_or(DType::I64))
    };
    ports.iter().map(input).collect()
}
