//! The server's sockets and services. It never touches CUDA.
//!
//! A call passes through `listen`, `middleware`, and `rpc` or `rest`, in that order, and from there to the runtime
//! or to a served model.

pub mod auth;
mod doctor;
mod listen;
mod middleware;
mod monitoring;
mod open_inference;
mod rest;
mod rpc;
mod state;
pub mod tls;
mod watched;

use std::sync::Arc;

use tonic_health::server::HealthReporter;

pub use doctor::{Doctor, Reading};
pub use listen::{ConnectionLimits, ConnectionTable, Listeners, LocalSocket, Port, bind};
pub use monitoring::Monitor;
pub use state::Front;
pub use watched::{Reload, Watched};

/// Starts to take calls, and returns.
pub async fn serve(front: &Arc<Front>, listeners: Listeners) -> anyhow::Result<Port> {
    let health = HealthReporter::new();
    rpc::health::publish(front.clone(), health.clone()).await;
    let grpc = middleware::around(rpc::routes(front, health).await?, front);
    let rest = rest::routes(front, listeners.tcp.local_addr()?);
    Ok(listen::serve(listeners, listen::Services { grpc, rest }, front)?)
}
