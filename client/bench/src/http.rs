//! Posts JSON over HTTP/1.1, on connections that are kept open, as the usual SDKs do.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::http::uri::PathAndQuery;
use hyper::{Request, Response};
use parking_lot::Mutex;
use telegpu_client::{Error, Http1Dialer, Reason, Result};
use telegpu_graph::printable;

const MAX_REPLY_BYTES: usize = 1 << 30;
const MAX_MESSAGE_BYTES: usize = 400;

/// A connection carries one request at a time, so there are as many as have been in flight at once.
pub struct HttpClient {
    dialer: Http1Dialer,
    idle: Mutex<Vec<SendRequest<Full<Bytes>>>>,
}

impl HttpClient {
    pub fn new(dialer: Http1Dialer) -> Self {
        Self { dialer, idle: Mutex::default() }
    }

    /// Any status but a success is an error.
    pub async fn post(&self, path: &PathAndQuery, json: Bytes) -> Result<Response<Bytes>> {
        let mut request = Request::post(path.clone())
            .header(HOST, self.dialer.host())
            .header(CONTENT_TYPE, "application/json");
        if let Some(token) = self.dialer.authorization() {
            request = request.header(AUTHORIZATION, token);
        }
        let request = request.body(Full::new(json)).map_err(Error::internal)?;
        let mut connection = self.connection().await?;
        let (head, body) = connection.send_request(request).await.map_err(broken)?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(broken)?;
        self.idle.lock().push(connection);
        let response = Response::from_parts(head, body.to_bytes());
        if response.status().is_success() { Ok(response) } else { Err(refusal(&response)) }
    }

    async fn connection(&self) -> Result<SendRequest<Full<Bytes>>> {
        loop {
            let Some(mut connection) = self.idle.lock().pop() else { break };
            if connection.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        let (connection, driver) = handshake(self.dialer.dial().await?).await.map_err(broken)?;
        tokio::spawn(driver);
        Ok(connection)
    }
}

pub fn header<T: std::str::FromStr>(response: &Response<Bytes>, name: &str) -> Option<T> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}

fn broken(error: impl std::fmt::Display) -> Error {
    Reason::Unreachable
        .error(format!("the HTTP connection broke ({error}); check the address, and whether it needs TLS"))
}

fn refusal(response: &Response<Bytes>) -> Error {
    let named = header::<String>(response, "x-error-reason").and_then(|name| Reason::from_name(&name));
    let reason = named.unwrap_or(match response.status().as_u16() {
        401 => Reason::Unauthenticated,
        403 => Reason::PermissionDenied,
        429 => Reason::QueueFull,
        400..500 => Reason::InvalidRequest,
        502 | 503 => Reason::Unreachable,
        504 => Reason::DeadlineExceeded,
        _ => Reason::Unknown,
    });
    let json: serde_json::Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let message = json["error"]["message"].as_str().or(json["error"].as_str());
    let message = message.map_or_else(|| String::from_utf8_lossy(response.body()), Into::into);
    let milliseconds = header(response, "retry-after-ms")
        .or(header(response, "retry-after").map(|seconds: u64| seconds.saturating_mul(1000)));
    let error = reason.error(format!("HTTP {}: {}", response.status().as_u16(), printable(&message)));
    error.shortened(MAX_MESSAGE_BYTES).with_retry_after(milliseconds.map(std::time::Duration::from_millis))
}
