//! The routes of text-embeddings-inference. Each request may also name its `model`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use telegpu_graph::{Size, refuse};
use telegpu_serving::Requester;
use telegpu_serving::text::{MAX_TEXTS, Rows, TextModel, Token, ranked};

use super::body::{Received, decode, parse_json};
use super::failure::Answer;
use super::inputs::{Direction, Inputs, options};
use super::reply;
use crate::Front;

/// About this many bytes of JSON describe one token.
const BYTES_PER_TOKEN: u64 = 64;

#[derive(Deserialize)]
struct EmbedRequest {
    inputs: Inputs,
    model: Option<String>,
    normalize: Option<bool>,
    dimensions: Option<usize>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
    prompt_name: Option<String>,
}

#[derive(Deserialize)]
struct RerankRequest {
    query: String,
    texts: Inputs,
    model: Option<String>,
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
}

#[derive(Deserialize)]
struct PredictRequest {
    inputs: Inputs,
    model: Option<String>,
    raw_scores: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
}

#[derive(Deserialize)]
struct TokenizeRequest {
    inputs: Inputs,
    model: Option<String>,
    add_special_tokens: Option<bool>,
    prompt_name: Option<String>,
}

/// The fields that tell what a request is for.
#[derive(Deserialize)]
pub struct Purpose {
    model: Option<String>,
    query: Option<IgnoredAny>,
}

enum AnyRequest {
    Embed(EmbedRequest),
    Rerank(RerankRequest),
    Predict(PredictRequest),
}

#[derive(Serialize)]
struct Rank<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    score: f32,
}

#[derive(Serialize)]
struct Prediction {
    score: f32,
    label: String,
}

#[derive(Serialize)]
struct ListedToken {
    id: u32,
    text: String,
    special: bool,
    /// These two are always null, since the tokenizer does not tell where in its text a token lies.
    start: (),
    stop: (),
}

/// Does what the model is for, as the hub's own client expects of a server's root.
pub async fn any(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let models = front.models.clone();
    let parse = move |bytes: Bytes| {
        let text = decode(&bytes)?;
        let Purpose { model, query } = parse_json(&text)?;
        let classifies = || {
            let served = models.find_for_text(&model.unwrap_or_default(), None, |_| true)?;
            served.text_model().map(|model| model.classifies())
        };
        Ok(match query {
            Some(_) => AnyRequest::Rerank(parse_json(&text)?),
            None if classifies() == Ok(true) => AnyRequest::Predict(parse_json(&text)?),
            None => AnyRequest::Embed(parse_json(&text)?),
        })
    };
    match body.parse_with(parse).await? {
        (requester, AnyRequest::Embed(request)) => answer_embed(&front, requester, request).await,
        (requester, AnyRequest::Rerank(request)) => answer_rerank(&front, requester, request).await,
        (requester, AnyRequest::Predict(request)) => answer_predict(&front, requester, request).await,
    }
}

pub async fn embed(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let (requester, request) = body.json().await?;
    answer_embed(&front, requester, request).await
}

async fn answer_embed(front: &Front, requester: Requester, request: EmbedRequest) -> Answer {
    let served = front.models.find_for_text(&request.model.unwrap_or_default(), None, TextModel::embeds)?;
    let options = options(request.truncate, request.truncation_direction, request.prompt_name);
    let normalize = request.normalize.or(Some(true));
    let rows = served
        .embed(&requester, request.inputs.into_texts()?, options, normalize, request.dimensions)
        .await?;
    reply::of_rows(&requester, rows, 0, |rows| reply::encode(&Vec::from_iter(rows.iter()))).await
}

pub async fn rerank(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let (requester, request) = body.json().await?;
    answer_rerank(&front, requester, request).await
}

async fn answer_rerank(front: &Front, requester: Requester, request: RerankRequest) -> Answer {
    let served = front.models.find_for_text(&request.model.unwrap_or_default(), None, TextModel::reranks)?;
    let options = options(request.truncate, request.truncation_direction, None);
    let texts = request.texts.into_strings()?;
    let returned = if request.return_text == Some(true) { texts.clone() } else { Vec::new() };
    let returned_bytes = returned.iter().map(String::len).sum();
    let _held = (returned_bytes > 0).then(|| requester.backlog.charge(returned_bytes as u64));
    let rows = served
        .rerank(&requester, request.query.into(), texts, options, request.raw_scores == Some(true))
        .await?;
    let write = move |rows: &Rows| {
        let rank = |(index, score)| Rank { index, text: returned.get(index).map(String::as_str), score };
        reply::encode(&Vec::from_iter(ranked(&rows.values).into_iter().map(rank)))
    };
    reply::of_rows(&requester, rows, returned_bytes, write).await
}

pub async fn predict(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let (requester, request) = body.json().await?;
    answer_predict(&front, requester, request).await
}

async fn answer_predict(front: &Front, requester: Requester, request: PredictRequest) -> Answer {
    let served =
        front.models.find_for_text(&request.model.unwrap_or_default(), None, TextModel::classifies)?;
    let options = options(request.truncate, request.truncation_direction, None);
    let (texts, is_batch) = request.inputs.into_pairs()?;
    let rows = served.classify(&requester, texts, options, request.raw_scores == Some(true)).await?;
    let write = move |rows: &Rows| {
        let model = served.text_model()?;
        let prediction = |(class, score)| Prediction { score, label: model.label(class) };
        let all =
            Vec::from_iter(rows.iter().map(|row| Vec::from_iter(ranked(row).into_iter().map(prediction))));
        if is_batch { reply::encode(&all) } else { reply::encode(&all[0]) }
    };
    reply::of_rows(&requester, rows, 0, write).await
}

pub async fn tokenize(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let (requester, request) = body.json::<TokenizeRequest>().await?;
    let served = front.models.find_for_text(&request.model.unwrap_or_default(), None, |_| true)?;
    let options = options(None, None, request.prompt_name);
    let adds_special_tokens = request.add_special_tokens.unwrap_or(true);
    let (texts, _held) =
        served.tokenize(&requester, request.inputs.into_texts()?, options, adds_special_tokens).await?;
    let max_bytes = front.limits.max_message;
    let write = move || {
        let tokens: u64 = texts.iter().map(|ids| ids.len() as u64).sum();
        if tokens * BYTES_PER_TOKEN > max_bytes {
            let limit = Size(max_bytes);
            refuse!(
                LimitExceeded,
                "a list of {tokens} tokens does not fit in {limit} (--max-message); send less at once"
            );
        }
        let tokenizer = &served.text_model()?.tokenizer;
        let listed = |&id: &u32| {
            let Token { id, text, is_special } = tokenizer.token(id);
            ListedToken { id, text, special: is_special, start: (), stop: () }
        };
        reply::encode(&Vec::from_iter(texts.iter().map(|ids| Vec::from_iter(ids.iter().map(listed)))))
    };
    Ok(reply::charged(&requester, reply::JSON, requester.compute(true, write).await?))
}

pub async fn info(State(front): State<Arc<Front>>, Query(purpose): Query<Purpose>) -> Answer {
    let served = front.models.find_for_text(&purpose.model.unwrap_or_default(), None, |_| true)?;
    let text = served.text_model()?;
    let info = served.model.describe();
    let labels = || (0..text.width).map(|class| (class, text.label(class)));
    let classes = || {
        let by_label = BTreeMap::from_iter(labels().map(|(class, label)| (label, class)));
        json!({"id2label": BTreeMap::from_iter(labels()), "label2id": by_label})
    };
    let model_type = match (text.embeds(), text.reranks()) {
        (true, _) => json!({"embedding": {}}),
        (_, true) => json!({"reranker": classes()}),
        _ => json!({"classifier": classes()}),
    };
    reply::small(&json!({
        "model_id": served.model.name,
        "model_type": model_type,
        "max_input_length": text.tokenizer.max_length,
        "max_batch_tokens": info.max_batch_tokens,
        "max_client_batch_size": MAX_TEXTS,
        "auto_truncate": text.tokenizer.truncates(),
        "version": env!("CARGO_PKG_VERSION"),
    }))
}
