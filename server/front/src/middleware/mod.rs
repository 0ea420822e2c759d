//! What happens around every call.

mod bulk;
mod compression;
mod deadline;
mod decoding;
mod identity;
mod incoming;
mod misrouted;
mod observe;
mod unsent;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use tonic::service::Routes;
use tower::ServiceBuilder;

use crate::Front;

pub use bulk::RawBody;
pub use compression::Encoding;
pub use incoming::{SMALL_BYTES, suggest_chunks, try_take_room};
pub use observe::{RestRoute, register_call_counters};
pub use unsent::Unsent;

pub fn around(routes: Routes, front: &Arc<Front>) -> Router {
    let stack = ServiceBuilder::new()
        // This layer is outermost, so that it counts and logs what the caller hears.
        .layer(from_fn(observe::observe))
        // Authentication comes before any decoding, so that no memory is spent on a stranger.
        .layer(from_fn_with_state(front.clone(), identity::identify))
        // This layer comes after authentication, so that only users learn this server's name.
        .layer(from_fn_with_state(front.clone(), misrouted::explain))
        // Dropping a call cancels its work, so the deadline needs no help from the layers below.
        .layer(from_fn(deadline::enforce))
        // This layer needs only the encoded reply, so its position does not matter.
        .layer(from_fn_with_state(front.limits.transfer_timeout, unsent::keep_charged))
        .layer(from_fn_with_state(front.clone(), compression::expand))
        // Decoding lies within the deadline, since a call may have to wait for its turn to be decoded.
        .layer(from_fn_with_state(front.clone(), decoding::place))
        // This layer is innermost, so that every limit above also holds for the bodies that bypass the codec.
        .layer(from_fn(bulk::bypass_codec));
    routes.into_axum_router().layer(stack)
}

/// Adds the layers of [`around`] that do not look into gRPC's messages. Each request must have its [`RestRoute`], and
/// a failure comes out as a gRPC status.
pub fn around_rest(routes: Router, front: &Arc<Front>) -> Router {
    let stack = ServiceBuilder::new()
        .layer(from_fn(observe::observe))
        .layer(from_fn_with_state(front.clone(), identity::identify))
        .layer(from_fn(deadline::enforce))
        .layer(from_fn_with_state(front.limits.transfer_timeout, unsent::keep_charged));
    routes.layer(stack)
}
