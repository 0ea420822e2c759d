//! The `authorization` header of a call.

use std::sync::Arc;

use telegpu_graph::{Reason, Result};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::credentials::Credentials;
use crate::owner_token::TokenFile;

/// Puts the bearer token on every call.
#[derive(Clone, Debug)]
pub struct Bearer {
    header: Option<AsciiMetadataValue>,
    /// An owner's token is sent only while its server runs, since anybody may take the port afterwards.
    owner_file: Option<Arc<TokenFile>>,
}

impl Bearer {
    pub(super) fn new(credentials: &Credentials) -> Result<Self> {
        Ok(Self { header: credentials.trimmed_token().map(header).transpose()?, owner_file: None })
    }

    pub(super) fn header_value(&self) -> Option<&[u8]> {
        self.header.as_ref().map(AsciiMetadataValue::as_bytes)
    }

    pub(super) fn of_owner(token: &str, file: TokenFile) -> Result<Self> {
        Ok(Self { header: Some(header(token.trim())?), owner_file: Some(Arc::new(file)) })
    }
}

fn header(token: &str) -> Result<AsciiMetadataValue> {
    match AsciiMetadataValue::try_from(format!("Bearer {token}")) {
        Ok(mut value) if token.is_ascii() => {
            value.set_sensitive(true);
            Ok(value)
        }
        _ => {
            Err(Reason::InvalidRequest.error("the token holds a character that no token has; copy it again"))
        }
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.header
            && self.owner_file.as_ref().is_none_or(|file| file.is_server_running())
        {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}
