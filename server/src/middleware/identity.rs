//! Who is calling.

use std::sync::{Arc, LazyLock};

use axum::extract::Request;
use telegpu_graph::{Reason, Result};

/// Whom a request's leases, queues and limits belong to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct User(Arc<str>);

impl User {
    pub fn named(name: &str) -> Self {
        Self(name.into())
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self> {
        request.extensions().get().cloned().ok_or_else(|| Reason::Internal.error("the request has no user"))
    }
}

/// There are no credentials, so every caller is the same user.
pub async fn identify(mut request: Request) -> Request {
    static ANONYMOUS: LazyLock<User> = LazyLock::new(|| User::named("anonymous"));
    request.extensions_mut().insert(ANONYMOUS.clone());
    request
}
