//! Receives a request's body within its user's limits, and parses it.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use telegpu_graph::{Error, Reason, Size};
use telegpu_runtime::settings::Limits;
use telegpu_runtime::users::{Share, User};
use telegpu_serving::Requester;
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use crate::Front;
use crate::middleware::{Encoding, SMALL_BYTES, try_take_room};

/// A larger body is parsed on a background thread.
const FEW_BYTES: usize = 16 << 10;

/// A whole body, and who sent it.
pub struct Received {
    pub requester: Requester,
    bytes: Bytes,
    /// This is the body's room among its user's incoming bytes.
    room: Vec<Share>,
}

impl FromRequest<Arc<Front>> for Received {
    type Rejection = Failure;

    async fn from_request(request: Request, front: &Arc<Front>) -> Result<Self, Failure> {
        let (parts, body) = request.into_parts();
        let user =
            parts.extensions.get::<User>().ok_or_else(|| Error::internal("the request has no user"))?;
        let encoding = check_headers(&parts.headers)?;
        let (bytes, room) = receive(body, user, &front.limits).await?;
        let requester = front.requester(user.clone());
        let Some(encoding) = encoding else { return Ok(Self { requester, bytes, room }) };
        let user = user.clone();
        let max_bytes = front.limits.max_message;
        let expand = move || {
            drop(room);
            encoding.expand(&bytes, |_| Vec::new(), max_bytes, &user)
        };
        let bytes = requester.compute(true, expand).await.map_err(too_large_or_other)?;
        Ok(Self { requester, bytes, room: Vec::new() })
    }
}

impl Received {
    pub async fn parse_with<T: Send + 'static>(
        self,
        parse: impl FnOnce(Bytes) -> Result<T, Failure> + Send + 'static,
    ) -> Result<(Requester, T), Failure> {
        let Self { requester, bytes, room } = self;
        let is_large = bytes.len() > FEW_BYTES;
        let work = move || {
            drop(room);
            Ok(parse(bytes))
        };
        let parsed = requester.compute(is_large, work).await??;
        Ok((requester, parsed))
    }

    pub async fn json<T: DeserializeOwned + Send + 'static>(self) -> Result<(Requester, T), Failure> {
        self.parse_with(|bytes| parse_json(&decode(&bytes)?)).await
    }

    pub async fn optional_json<T: DeserializeOwned + Default + Send + 'static>(self) -> Result<T, Failure> {
        if self.bytes.is_empty() { Ok(T::default()) } else { Ok(self.json().await?.1) }
    }
}

pub fn decode(bytes: &[u8]) -> Result<std::borrow::Cow<'_, str>, Failure> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(bad_request("the body is not text in UTF-8; send it as that".to_owned()));
    }
    Ok(text)
}

pub fn parse_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Failure> {
    if !text.trim_start().starts_with('{') {
        return Err(bad_request(
            "the body is no JSON object; send one, as /openapi.json describes it".to_owned(),
        ));
    }
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        if !error.inner().is_data() {
            return not_json(error.inner());
        }
        let place =
            if error.path().iter().len() == 0 { "the body".to_owned() } else { error.path().to_string() };
        let problem = format!("{place}: {}; /openapi.json describes each field", without_text(error.inner()));
        Reason::InvalidRequest.error(problem).into()
    })?;
    deserializer.end().map(|()| value).map_err(|error| not_json(&error))
}

fn not_json(error: &serde_json::Error) -> Failure {
    let cause = error.to_string();
    let is_half_a_pair = ["surrogate", "hex escape"].iter().any(|words| cause.contains(words));
    let remedy = if is_half_a_pair {
        "a string has half of a surrogate pair, so cut texts only between characters"
    } else {
        "correct it"
    };
    bad_request(format!("the body is not valid JSON: {cause}; {remedy}"))
}

/// The parser quotes a string that stands where none belongs. That may be a user's document, and errors are logged.
pub fn without_text(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let around = message
        .split_once("string \"")
        .and_then(|(before, rest)| Some((before, rest.rsplit_once("\", expected")?.1)));
    around.map_or_else(|| message.clone(), |(before, after)| format!("{before}a string, expected{after}"))
}

fn bad_request(problem: String) -> Failure {
    Failure::with_status(StatusCode::BAD_REQUEST, Reason::InvalidRequest.error(problem))
}

fn too_large_or_other(error: Error) -> Failure {
    match error.reason() {
        Reason::LimitExceeded => Failure::with_status(StatusCode::PAYLOAD_TOO_LARGE, error),
        _ => error.into(),
    }
}

/// Returns how the body is compressed, if it is.
fn check_headers(headers: &HeaderMap) -> Result<Option<Encoding>, Failure> {
    let unsupported = |problem| {
        Failure::with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE, Reason::InvalidRequest.error(problem))
    };
    // This is the only type in which a web page's form can send JSON, and old browsers name no origin for a form.
    if headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"text/plain"))
    {
        return Err(unsupported(
            "the body's type is text/plain; send the header `Content-Type: application/json`",
        ));
    }
    let name = headers.get(CONTENT_ENCODING).filter(|&name| name != "identity");
    let unknown = || unsupported("the body's Content-Encoding is not supported; use gzip, deflate or none");
    name.map(|name| Encoding::named(name.as_bytes().to_ascii_lowercase().as_slice()).ok_or_else(unknown))
        .transpose()
}

/// A body takes memory and room only as it arrives, so a slow sender keeps nothing from others.
async fn receive(body: Body, user: &User, limits: &Limits) -> Result<(Bytes, Vec<Share>), Failure> {
    let check_size = |bytes: u64| {
        if bytes <= limits.max_message {
            return Ok(());
        }
        let limit = Size(limits.max_message);
        let problem =
            format!("the body has more than the limit of {limit} (--max-message); send less at once");
        Err(too_large_or_other(Reason::LimitExceeded.error(problem)))
    };
    check_size(body.size_hint().lower())?;
    let patience = limits.transfer_timeout;
    let too_slow = |_| {
        let least = Size(SMALL_BYTES);
        let problem = format!(
            "less than {least} of the body came in {patience:?} (--transfer-timeout); send it again, without a pause"
        );
        Reason::TransferIncomplete.error(problem)
    };
    let received = metrics::counter!("telegpu_received_bytes_total");
    let mut pieces = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut room = Vec::new();
    let mut counted = 0;
    let mut deadline = Instant::now() + patience;
    while let Some(piece) = timeout_at(deadline, pieces.next()).await.map_err(too_slow)? {
        let piece =
            piece.map_err(|error| bad_request(format!("the body broke off ({error}); send it again")))?;
        received.increment(piece.len() as u64);
        let length = (bytes.len() + piece.len()) as u64;
        check_size(length)?;
        if length - counted > SMALL_BYTES {
            room.push(try_take_room(user, length - counted)?);
            counted = length;
            deadline = Instant::now() + patience;
        }
        bytes.extend_from_slice(&piece);
    }
    Ok((bytes.into(), room))
}
