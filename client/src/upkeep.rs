//! The background task of a lease. It renews the lease, and closes it once nothing uses it.

use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::v1::{CancelCommandRequest, CloseLeaseRequest};
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::commands::Commands;
use crate::connection::runtime_is_gone;
use crate::route::Route;

const RENEWALS_PER_LIFETIME: u32 = 5;
const CLOSED: &str = "the lease was closed; connect again, and make its tensors and graphs anew";

/// Dropping it ends the lease's commands, so none waits for ever after its runtime has been shut down.
pub struct Upkeep {
    pub route: Route,
    pub commands: Arc<Commands>,
    pub ended: Arc<SetOnce<Error>>,
}

impl Upkeep {
    pub async fn run(
        self,
        time_to_live: Duration,
        mut carrying: JoinHandle<()>,
        cancellations: mpsc::UnboundedReceiver<u64>,
        unused: oneshot::Receiver<()>,
    ) {
        let Self { route, commands, .. } = &self;
        tokio::select! {
            biased;
            _ = &mut carrying => {}
            _ = unused => {
                // Closing a lease that has ended would only make the server log a failure.
                if commands.ending().is_none_or(|cause| cause.reason() != Reason::LeaseNotFound) {
                    drop(close(route, commands).await);
                }
            }
            () = keep_renewing(route, time_to_live) => {}
            () = send_cancellations(route, cancellations) => {}
            () = commands.sweep_during_stalls() => {}
        }
        carrying.abort();
        match commands.ending() {
            Some(cause) if cause.message() != CLOSED => {
                tracing::warn!(reason = cause.reason().name(), error = %cause, "the lease is lost")
            }
            _ => tracing::debug!("the lease is closed"),
        }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        drop(self.ended.set(self.commands.end(runtime_is_gone())));
    }
}

/// Renews the lease for ever. Failures are ignored, since the command stream hears of the same causes.
async fn keep_renewing(route: &Route, time_to_live: Duration) {
    loop {
        tokio::time::sleep(time_to_live / RENEWALS_PER_LIFETIME).await;
        drop(route.renew().await);
    }
}

async fn send_cancellations(route: &Route, mut sequences: mpsc::UnboundedReceiver<u64>) {
    while let Some(sequence) = sequences.recv().await {
        let request = route.request(CancelCommandRequest { lease_id: route.lease_id.clone(), sequence });
        drop(route.connection.promptly(route.service().cancel_command(request)).await);
    }
}

pub async fn close(route: &Route, commands: &Commands) -> Result<()> {
    commands.end(Reason::LeaseNotFound.error(CLOSED));
    let request = route.request(CloseLeaseRequest { lease_id: route.lease_id.clone() });
    match route.connection.promptly(route.service().close_lease(request)).await {
        Err(error) if error.reason() == Reason::Unreachable => Err(error),
        // Any other answer says that the lease is gone.
        _ => Ok(()),
    }
}
