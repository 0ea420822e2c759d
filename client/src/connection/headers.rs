//! Headers that a caller adds.

use std::fmt;

use telegpu_graph::{Quoted, Result, refuse};
use telegpu_proto::SERVER_ID_HEADER;
use tonic::codegen::http::{HeaderName, HeaderValue};

/// These are set by gRPC or by telegpu, or HTTP/2 forbids them.
const RESERVED: [&str; 11] = [
    SERVER_ID_HEADER,
    "authorization",
    "connection",
    "content-length",
    "content-type",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Names and values that are yet to be checked. A value may be a secret, so none is ever shown.
#[derive(Clone, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

pub fn parse(name: &str, value: &str) -> Result<(HeaderName, HeaderValue)> {
    let quoted = Quoted(name);
    let (Ok(name), Ok(mut value)) = (name.parse::<HeaderName>(), value.parse::<HeaderValue>()) else {
        refuse!(
            InvalidRequest,
            "the header {quoted} has a character that HTTP does not allow, in its name or its value; remove that"
        );
    };
    if name.as_str().starts_with("grpc-") || RESERVED.contains(&name.as_str()) {
        refuse!(
            InvalidRequest,
            "the header {quoted} is reserved; pick another name, or give a token in Credentials"
        );
    }
    value.set_sensitive(true);
    Ok((name, value))
}
