//! A request for embeddings, as OpenAI's API has it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use clap::Args;
use hyper::http::uri::PathAndQuery;
use rand::Rng;
use rand::seq::SliceRandom;
use serde::Deserialize;
use serde_json::json;
use telegpu_client::{DType, HostTensor, Reason};
use telegpu_files::UsageError;
use tokio::runtime::Handle;

use super::case::{Answer, Case, Route};
use super::workload::Workload;
use crate::check::{Oracle, ResultPlace};
use crate::http::{HttpClient, header};
use crate::input_cache::InputCache;
use crate::target::Target;
use crate::{lines, values};

/// A run has at most this many different requests, since every client sends each of them once before it starts.
const MAX_CASES: u64 = 16;
const MAX_WORDS: u64 = 1 << 22;
/// Each of these is one token in the usual vocabularies.
const WORDS: [&str; 32] = [
    "the", "of", "and", "a", "to", "in", "is", "that", "with", "for", "time", "people", "water", "house",
    "world", "work", "city", "light", "music", "school", "new", "old", "good", "long", "small", "make",
    "see", "find", "give", "know", "open", "change",
];

#[derive(Args, Clone)]
pub struct Embed {
    /// The model, as the server names it
    name: String,
    /// Texts in each request
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    batch: usize,
    /// The words of each text, which are a token each: a number, or a range to spread over
    #[arg(long, value_name = "N|A-B", default_value = "8-128", value_parser = values::lengths)]
    lengths: RangeInclusive<u64>,
    /// Take the texts of 16 requests from the lines of a file, spread over their lengths
    #[arg(long, value_name = "FILE", conflicts_with = "lengths")]
    texts: Option<PathBuf>,
    /// The route on the server
    #[arg(long, default_value = "/v1/embeddings", value_parser = route)]
    path: PathAndQuery,
    #[arg(skip)]
    target: Option<Target>,
}

#[derive(Deserialize)]
struct Reply {
    data: Vec<Item>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Item {
    embedding: Vec<f32>,
    #[serde(default)]
    index: usize,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
}

fn route(text: &str) -> Result<PathAndQuery, String> {
    text.parse()
        .ok()
        .filter(|_| text.starts_with('/'))
        .ok_or_else(|| "write a path, such as /v1/embeddings".to_owned())
}

impl Workload for Embed {
    const NAME: &str = "embed";
    const SETTINGS: &[&str] = &["model", "batch", "lengths"];

    async fn look_up(&mut self, target: &Target) -> Result<()> {
        self.target = Some(target.clone());
        Ok(())
    }

    fn devices(&self) -> Option<BTreeSet<String>> {
        Some(BTreeSet::new())
    }

    fn set(&mut self, name: &str, value: &str, _: &Path) -> Result<bool, String> {
        match name {
            "model" => self.name = value.to_owned(),
            "batch" => self.batch = values::count(value)?,
            "lengths" if self.texts.is_some() => {
                return Err("the file of --texts decides the lengths".to_owned());
            }
            "lengths" => self.lengths = values::lengths(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn sources(&self) -> Vec<String> {
        self.texts.iter().map(|path| path.display().to_string()).collect()
    }

    /// A single case takes the middle of a range of lengths.
    fn case(&self, cache: &mut InputCache) -> Result<Case> {
        let mut requests = self.requests(cache)?;
        self.case_of(requests.swap_remove(requests.len() / 2))
    }

    fn cases(&self, cache: &mut InputCache) -> Result<(String, Vec<Case>)> {
        let cases = self.requests(cache)?.into_iter().map(|texts| self.case_of(texts));
        Ok((self.label(), cases.collect::<Result<_>>()?))
    }
}

impl Embed {
    fn label(&self) -> String {
        let texts = match (&self.texts, self.lengths.clone().into_inner()) {
            (Some(path), _) => format!("texts from {}", path.display()),
            (None, (first, last)) if first == last => format!("{first} words"),
            (None, (first, last)) => format!("{first} to {last} words"),
        };
        format!("embed {}, batch {}, {texts}", self.name, self.batch)
    }

    /// Gives the texts of each different request.
    fn requests(&self, cache: &mut InputCache) -> Result<Vec<Vec<String>>> {
        let longest = if self.texts.is_some() { 1 } else { *self.lengths.end() };
        if longest.saturating_mul(self.batch as u64) > MAX_WORDS {
            bail!(UsageError(format!(
                "a request would have more than {MAX_WORDS} words; lower --batch or --lengths"
            )));
        }
        let random = cache.random();
        let Some(path) = &self.texts else {
            let mut text = |words| {
                Vec::from_iter((0..words).map(|_| WORDS[random.random_range(0..WORDS.len())])).join(" ")
            };
            let lengths = values::spread(self.lengths.clone(), MAX_CASES);
            return Ok(lengths
                .into_iter()
                .map(|words| (0..self.batch).map(|_| text(words)).collect())
                .collect());
        };
        let mut all = Vec::new();
        lines::read(path, "text", |_, line| {
            all.push(line.to_owned());
            Ok(())
        })?;
        let mut drawn = by_length(all, MAX_CASES as usize * self.batch);
        drawn.shuffle(random);
        Ok(drawn.chunks(self.batch).map(<[String]>::to_vec).collect())
    }

    /// The request is sent once, alone, for its tokens and for the answer that later ones are compared with.
    fn case_of(&self, texts: Vec<String>) -> Result<Case> {
        let count = texts.len();
        let json =
            Bytes::from(json!({"model": self.name, "input": texts, "encoding_format": "float"}).to_string());
        let client = self.target.as_ref().context("the server is not known")?.http(0)?;
        let alone = Handle::current().block_on(embed(&client, &self.path, json.clone(), count));
        let source = if self.texts.is_some() { "--texts" } else { "--lengths" };
        let (vectors, tokens, _) =
            alone.with_context(|| format!("the first request failed (see {source} and --path)"))?;
        let path = self.path.clone();
        Ok(Case {
            label: self.label(),
            flops: 0.0,
            bytes: 0,
            tokens,
            route: Route::Http,
            // The server does not say what it computes in, so the check allows for the coarsest type.
            oracle: Oracle::as_alone(&[vectors], Some(DType::BF16)),
            prepare: Box::new(move |session| {
                let request = Arc::new((session.http.clone(), path.clone(), json.clone()));
                Ok(Arc::new(move || {
                    let request = request.clone();
                    Ok(Box::pin(async move {
                        let (client, path, json) = &*request;
                        let (vectors, _, batch_size) = embed(client, path, json.clone(), count).await?;
                        Ok(Answer { batch_size, ..Answer::without_run(ResultPlace::Host(vec![vectors])) })
                    }))
                }))
            }),
        })
    }
}

/// Takes texts at even steps from the shortest to the longest. So few random ones could be far shorter than the rest.
fn by_length(mut texts: Vec<String>, count: usize) -> Vec<String> {
    texts.sort_by_key(String::len);
    (0..count).map(|step| texts[(2 * step + 1) * texts.len() / (2 * count)].clone()).collect()
}

/// Gives the vectors, the tokens that the server has counted, and the size of the batch if the server tells it.
async fn embed(
    client: &HttpClient,
    path: &PathAndQuery,
    json: Bytes,
    count: usize,
) -> telegpu_client::Result<(HostTensor, u64, Option<u64>)> {
    let response = client.post(path, json).await?;
    let unexpected = |why: String| {
        Reason::Unknown.error(format!("the reply is not as OpenAI's would be: {why}; check --path"))
    };
    let mut reply: Reply =
        serde_json::from_slice(response.body()).map_err(|error| unexpected(error.to_string()))?;
    let width = reply.data.first().map_or(0, |item| item.embedding.len());
    if reply.data.len() != count || width == 0 {
        return Err(unexpected(format!(
            "it has {} embeddings of {width} elements for {count} texts",
            reply.data.len()
        )));
    }
    reply.data.sort_by_key(|item| item.index);
    // The elements of a unit vector are so small that the check would let any of them pass.
    let scale = (width as f32).sqrt();
    let values =
        Vec::from_iter(reply.data.iter().flat_map(|item| &item.embedding).map(|value| value * scale));
    let tokens = reply.usage.and_then(|usage| usage.prompt_tokens).unwrap_or(0);
    Ok((HostTensor::new([count, width], values)?, tokens, header(&response, "x-batch-size")))
}
