//! Answers requests that have texts: it embeds, classifies, reranks and tokenizes them.

mod parts;
mod rows;

use std::sync::Arc;
use std::time::Instant;

use telegpu_graph::{Error, Quoted, Reason, Result, Size, refuse};
use telegpu_hub::{Scores, Task};
use telegpu_runtime::leases::Charge;

use crate::requester::Requester;
use crate::served::{Served, Urgency};
pub use crate::text_model::TextModel;
pub use crate::tokenizer::{Text, TextOptions, Token};

/// A request may have this many texts, as with OpenAI.
pub const MAX_TEXTS: usize = 2048;
/// Texts of more bytes than this are tokenized on a background thread.
const FEW_BYTES: usize = 512;
/// More results than this are normalised or encoded on a background thread.
const FEW_VALUES: usize = 8192;
/// A token has at least one byte of its text, and this many once it has its id and type.
const BYTES_PER_TOKEN: u64 = 5;

/// A row of numbers for each text.
pub struct Rows {
    pub values: Vec<f32>,
    pub width: usize,
    /// The tokens of all texts, after any truncation.
    pub tokens: u64,
    /// How many texts, of any request, were in the largest batch that this one had a part in.
    pub batch_size: u64,
    /// This keeps the reply in its user's backlog.
    pub charge: Arc<Charge>,
}

impl Rows {
    pub fn iter(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    pub fn is_large(&self) -> bool {
        self.values.len() > FEW_VALUES
    }
}

/// Returns the positions of the scores with their values, highest first. Equal ones keep their order.
pub fn ranked(scores: &[f32]) -> Vec<(usize, f32)> {
    let mut ranked = Vec::from_iter(scores.iter().copied().enumerate());
    ranked.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    ranked
}

impl Served {
    pub fn text_model(&self) -> Result<&Arc<TextModel>> {
        let name = Quoted(&self.model.name);
        self.model
            .text
            .as_ref()
            .map_err(|error| error.clone().within(format_args!("the model {name} takes no text")))
    }

    fn text_model_for(&self, task: &str, suits: fn(&TextModel) -> bool) -> Result<&Arc<TextModel>> {
        let model = self.text_model()?;
        if !suits(model) {
            let name = Quoted(&self.model.name);
            refuse!(
                Unsupported,
                "the model {name} is for {}; choose one that is for {task}",
                model.task_name()
            );
        }
        Ok(model)
    }

    /// Keeps the first `dimensions` of each embedding, and then normalises it. By default, that is as the model's folder says.
    pub async fn embed(
        self: &Arc<Self>,
        requester: &Requester,
        texts: Vec<Text>,
        options: TextOptions,
        normalize: Option<bool>,
        dimensions: Option<usize>,
    ) -> Result<Rows> {
        let model = self.text_model_for("embedding", TextModel::embeds)?;
        let width = dimensions.unwrap_or(model.width);
        if !(1..=model.width).contains(&width) {
            refuse!(InvalidRequest, "dimensions is {width}; this model gives from 1 to {}", model.width);
        }
        let normalizes = normalize.unwrap_or(model.normalizes);
        let rows = self.run_texts(requester, model, texts, options).await?;
        let is_large = rows.is_large();
        let shape = move || {
            let mut values = Vec::with_capacity(rows.iter().len() * width);
            for row in rows.iter().map(|row| &row[..width]) {
                let length = if normalizes { length_of(row) } else { 1.0 };
                values.extend(row.iter().map(|value| value / length));
            }
            Ok(Rows { values, width, ..rows })
        };
        requester.compute(is_large, shape).await
    }

    /// Gives each class's probability, or else its logit.
    pub async fn classify(
        self: &Arc<Self>,
        requester: &Requester,
        texts: Vec<Text>,
        options: TextOptions,
        is_raw: bool,
    ) -> Result<Rows> {
        let model = self.text_model_for("classification", TextModel::classifies)?;
        let scores = match model.task {
            // A reranker's score lies between 0 and 1, however it was trained.
            _ if model.reranks() => Scores::EachClassByItself,
            Task::Classification { scores, .. } => scores,
            _ => Scores::OneOfTheClasses,
        };
        let mut rows = self.run_texts(requester, model, texts, options).await?;
        if is_raw || scores == Scores::Quantities {
            return Ok(rows);
        }
        let is_large = rows.is_large();
        let to_probabilities = move || {
            rows.values.chunks_exact_mut(rows.width).for_each(if scores == Scores::EachClassByItself {
                sigmoid
            } else {
                softmax
            });
            Ok(rows)
        };
        requester.compute(is_large, to_probabilities).await
    }

    /// Gives one score for each text, in their own order.
    pub async fn rerank(
        self: &Arc<Self>,
        requester: &Requester,
        query: Arc<str>,
        texts: Vec<String>,
        options: TextOptions,
        is_raw: bool,
    ) -> Result<Rows> {
        self.text_model_for("reranking", TextModel::reranks)?;
        check_count(texts.len())?;
        let pairs = texts.into_iter().map(|text| Text::Pair(query.clone(), text)).collect();
        self.classify(requester, pairs, options, is_raw).await
    }

    /// Gives the ids of each text's tokens. The charge keeps them in their user's backlog.
    pub async fn tokenize(
        &self,
        requester: &Requester,
        texts: Vec<Text>,
        options: TextOptions,
        adds_special_tokens: bool,
    ) -> Result<(Vec<Vec<u32>>, Arc<Charge>)> {
        let model = self.text_model()?.clone();
        let (is_large, charge) = self.admit_texts(requester, &model, &texts, &options)?;
        let tokenize = move || model.tokenizer.tokens(texts, &options, adds_special_tokens);
        Ok((requester.compute(is_large, tokenize).await?, charge))
    }

    /// Checks the limits before any text is tokenized, and says whether that will be much work.
    fn admit_texts(
        &self,
        requester: &Requester,
        model: &TextModel,
        texts: &[Text],
        options: &TextOptions,
    ) -> Result<(bool, Arc<Charge>)> {
        check_count(texts.len())?;
        let prompt_bytes = model.tokenizer.prompt(options)?.len();
        // An empty text costs something too.
        let bytes: usize = texts.iter().map(|text| prompt_bytes + text.bytes() + size_of::<Text>()).sum();
        let limit = self.host.limits.max_message;
        if bytes as u64 > limit {
            refuse!(
                LimitExceeded,
                "the texts have {}, with any query or prompt counted for each, and the limit is {} (--max-message); send fewer at once",
                Size(bytes as u64),
                Size(limit)
            );
        }
        requester.backlog.refuse_if_full()?;
        Ok((bytes > FEW_BYTES, requester.backlog.charge(bytes as u64)))
    }

    async fn run_texts(
        self: &Arc<Self>,
        requester: &Requester,
        model: &Arc<TextModel>,
        texts: Vec<Text>,
        options: TextOptions,
    ) -> Result<Rows> {
        let urgency = Urgency {
            arrived: Instant::now(),
            priority: self.model.config.default_priority.unwrap_or(u64::MAX),
        };
        let failure = self.statistics.failure_unless_disarmed(urgency.arrived);
        let reply_bytes = self.check_reply(texts.len(), &[model.width])?;
        let (is_large, waiting) = self.admit_texts(requester, model, &texts, &options)?;
        let shared = model.clone();
        let sequences = requester.compute(is_large, move || shared.tokenizer.encode(texts, &options)).await?;
        let tokens = sequences.iter().map(|sequence| sequence.ids.len() as u64).sum();
        drop(waiting);
        let charge = requester.backlog.charge(BYTES_PER_TOKEN * tokens + reply_bytes);
        let outputs = [(model.output, model.width)];
        let (mut values, report) = self.run_sequences(requester, &sequences, &outputs, urgency).await?;
        failure.disarm();
        Ok(Rows {
            values: values.swap_remove(0),
            width: model.width,
            tokens,
            batch_size: report.batch_size,
            charge,
        })
    }
}

pub fn check_count(texts: usize) -> Result<()> {
    match texts {
        0 => refuse!(InvalidRequest, "the request has no text; send at least one"),
        1..=MAX_TEXTS => Ok(()),
        _ => Err(too_many_texts(texts)),
    }
}

pub fn too_many_texts(texts: usize) -> Error {
    Reason::LimitExceeded
        .error(format!("the request has {texts} texts, and the limit is {MAX_TEXTS}; send fewer at once"))
}

/// The floor lets a vector of zeros stay that.
fn length_of(row: &[f32]) -> f32 {
    row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12) as f32
}

fn sigmoid(row: &mut [f32]) {
    row.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp()));
}

fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    row.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
    let total: f32 = row.iter().sum();
    row.iter_mut().for_each(|power| *power /= total);
}
