//! The Open Inference Protocol over HTTP, with Triton's extensions.

mod data;
mod request;
mod response;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::body::Received;
use super::failure::Answer;
use super::reply;
use crate::{Front, open_inference};

/// Binary tensors follow the JSON in a body, and this header says where that ends.
const JSON_LENGTH: &str = "inference-header-content-length";
/// A reply with more bytes of tensors than this is encoded on a background thread.
const FEW_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
pub struct Named {
    model: String,
    #[serde(default)]
    version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RepositoryRequest {
    ready: bool,
    parameters: BTreeMap<String, IgnoredAny>,
}

pub async fn server_metadata() -> Answer {
    reply::small(&open_inference::server_metadata())
}

pub async fn metadata(State(front): State<Arc<Front>>, Path(named): Path<Named>) -> Answer {
    let served = front.models.find(&named.model, &named.version)?;
    reply::small(&open_inference::metadata(&served, &front.models))
}

pub async fn config(State(front): State<Arc<Front>>, Path(named): Path<Named>) -> Answer {
    let served = front.models.find(&named.model, &named.version)?;
    reply::small(&open_inference::config(&served))
}

pub async fn readiness(State(front): State<Arc<Front>>, Path(named): Path<Named>) -> Answer {
    Ok(front.models.find(&named.model, &named.version)?.check_ready()?.into_response())
}

pub async fn statistics(State(front): State<Arc<Front>>, Path(named): Path<Named>) -> Answer {
    reply::small(&open_inference::statistics(&front.models, &named.model, &named.version)?)
}

pub async fn all_statistics(State(front): State<Arc<Front>>) -> Answer {
    reply::small(&open_inference::statistics(&front.models, "", "")?)
}

pub async fn infer(
    State(front): State<Arc<Front>>,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Received,
) -> Answer {
    let json_length = headers.get(JSON_LENGTH).cloned();
    let max_bytes = front.limits.max_message;
    let parse = move |bytes| request::parse(bytes, json_length, max_bytes);
    let (requester, (mut request, encodings)) = body.parse_with(parse).await?;
    request.model_name = named.model;
    request.model_version = named.version;
    let (response, _held) = open_inference::infer(&front.models, &requester, request).await?;
    let tensor_bytes: usize = response.raw_output_contents.iter().map(|bytes| bytes.len()).sum();
    let encode = move || response::encode(response, &encodings);
    Ok(match requester.compute(tensor_bytes > FEW_BYTES, encode).await? {
        (bytes, None) => reply::charged(&requester, reply::JSON, bytes),
        (bytes, Some(length)) => {
            ([(JSON_LENGTH, length)], reply::charged(&requester, "application/octet-stream", bytes))
                .into_response()
        }
    })
}

pub async fn index(State(front): State<Arc<Front>>, body: Received) -> Answer {
    let request: RepositoryRequest = body.optional_json().await?;
    reply::small(&open_inference::index(&front.models, request.ready).await)
}

pub async fn load(State(front): State<Arc<Front>>, Path(named): Path<Named>, body: Received) -> Answer {
    let user = body.requester.user.clone();
    let request: RepositoryRequest = body.optional_json().await?;
    open_inference::check_load(!request.parameters.is_empty())?;
    Ok(front.models.load(&user, named.model, None).await.map(drop)?.into_response())
}

pub async fn unload(State(front): State<Arc<Front>>, Path(named): Path<Named>, body: Received) -> Answer {
    Ok(front.models.unload(&body.requester.user, &named.model).await?.into_response())
}
