//! Sends replies, which stay in their user's backlog until they have left.

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use telegpu_graph::{Error, Result};
use telegpu_serving::Requester;
use telegpu_serving::text::Rows;

use super::failure::Answer;
use crate::middleware::Unsent;

pub const JSON: &str = "application/json";

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

/// With its length stated, a reply that is given up midway cannot pass for a whole one.
pub fn whole(content_type: &'static str, bytes: Bytes) -> Response {
    ([(CONTENT_TYPE, content_type)], [(CONTENT_LENGTH, bytes.len())], bytes).into_response()
}

/// This is for a reply whose size does not depend on the request.
pub fn small(value: &impl Serialize) -> Answer {
    Ok(whole(JSON, encode(value)?.into()))
}

pub fn charged(requester: &Requester, content_type: &'static str, bytes: Vec<u8>) -> Response {
    let unsent = Unsent::default();
    unsent.add(requester.backlog.charge(bytes.len() as u64));
    let mut response = whole(content_type, bytes.into());
    response.extensions_mut().insert(unsent);
    response
}

/// Answers with what `write` makes of a model's rows. `other_bytes` is the size of anything else that it writes.
pub async fn of_rows(
    requester: &Requester,
    rows: Rows,
    other_bytes: usize,
    write: impl FnOnce(&Rows) -> Result<Vec<u8>> + Send + 'static,
) -> Answer {
    const FEW_BYTES: usize = 32 << 10;
    let headers = [("x-compute-tokens", rows.tokens), ("x-batch-size", rows.batch_size)];
    let bytes = requester.compute(rows.is_large() || other_bytes > FEW_BYTES, move || write(&rows)).await?;
    Ok((headers, charged(requester, JSON, bytes)).into_response())
}
