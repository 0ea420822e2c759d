//! What every service does with a call: it finds the caller's lease, and turns an error into a status.

use std::sync::Arc;

use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::chunks::Reader;
use telegpu_proto::status_from_error;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_runtime::leases::{Charge, Lease};
use tonic::{Request, Response, Status};

use crate::Front;
use crate::auth::user_of;
use crate::middleware::{RawBody, Unsent};

pub(super) type Answer<T> = Result<Response<T>, Status>;

pub(super) fn answer<T>(outcome: Result<T>) -> Answer<T> {
    outcome.map(Response::new).map_err(status_from_error)
}

/// Answers with a reply that stays in its user's backlog until it has been sent.
pub(super) fn answer_charged<T>(outcome: Result<(T, Arc<Charge>)>) -> Answer<T> {
    let unsent = Unsent::default();
    let reply = outcome.map(|(reply, charge)| {
        unsent.add(charge);
        reply
    });
    answer_unsent(reply, unsent)
}

pub(super) fn answer_unsent<T>(outcome: Result<T>, unsent: Unsent) -> Answer<T> {
    let mut response = answer(outcome)?;
    response.extensions_mut().insert(unsent);
    Ok(response)
}

pub(super) fn unexpected_reply() -> Error {
    Reason::Internal.error("the command's reply is of another kind")
}

impl Front {
    pub(super) async fn lease<T>(&self, request: &Request<T>, id: &str) -> Result<Arc<Lease>> {
        self.leases.find(&user_of(request)?, id).await
    }

    /// Returns a reader for the messages of a call whose body bypassed tonic's codec.
    pub(super) fn messages<T>(&self, request: &Request<T>) -> Result<Reader> {
        let Some(body) = request.extensions().get::<RawBody>() else {
            refuse!(Internal, "the call has no body")
        };
        Ok(Reader::new(body.take(), self.limits.max_message as usize))
    }

    /// Runs a call as a command of the lease that it names.
    pub(super) async fn call<T>(
        &self,
        request: Request<T>,
        lease_id: fn(&T) -> &str,
        kind: fn(T) -> Kind,
    ) -> Result<Option<Outcome>> {
        let lease = self.lease(&request, lease_id(request.get_ref())).await?;
        Ok(lease.call(kind(request.into_inner())).await?.encode())
    }
}
