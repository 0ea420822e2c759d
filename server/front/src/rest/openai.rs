//! OpenAI's routes for embeddings.

use std::sync::Arc;

use axum::extract::{Path, State};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use telegpu_serving::text::{Rows, TextModel};

use super::body::Received;
use super::failure::Answer;
use super::inputs::{Direction, Inputs, options};
use super::reply;
use crate::Front;

#[derive(Deserialize)]
struct EmbeddingsRequest {
    input: Inputs,
    model: Option<String>,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
    /// These three are those of text-embeddings-inference, and not OpenAI's.
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
    prompt_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct Embeddings<'a> {
    data: Vec<Embedding<'a>>,
    model: &'a str,
    usage: Usage,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Embedding<'a> {
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Float(&'a [f32]),
    Base64(String),
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u64,
    total_tokens: u64,
}

pub async fn embeddings(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let (requester, request) = body.json::<EmbeddingsRequest>().await?;
    let served = front.models.find_for_text(&request.model.unwrap_or_default(), None, TextModel::embeds)?;
    let options = options(request.truncate, request.truncation_direction, request.prompt_name);
    // OpenAI's embeddings have a length of 1, and its callers rely on that.
    let rows = served
        .embed(&requester, request.input.into_texts()?, options, Some(true), request.dimensions)
        .await?;
    let write = move |rows: &Rows| {
        let embedding = |(index, row)| match request.encoding_format {
            Some(Format::Base64) => Embedding {
                index,
                embedding: Vector::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice(row))),
            },
            _ => Embedding { index, embedding: Vector::Float(row) },
        };
        reply::encode(&Embeddings {
            data: rows.iter().enumerate().map(embedding).collect(),
            model: &served.model.name,
            usage: Usage { prompt_tokens: rows.tokens, total_tokens: rows.tokens },
        })
    };
    reply::of_rows(&requester, rows, 0, write).await
}

pub async fn models(State(front): State<Arc<Front>>) -> Answer {
    let served = front.models.known().into_iter().filter(|(_, versions)| !versions.is_empty());
    reply::small(
        &json!({"object": "list", "data": Value::from_iter(served.map(|(info, _)| describe(&info.name)))}),
    )
}

pub async fn model(State(front): State<Arc<Front>>, Path(name): Path<String>) -> Answer {
    reply::small(&describe(&front.models.find(&name, "")?.model.name))
}

/// The format requires a time of creation, which a folder does not tell.
fn describe(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "telegpu"})
}
