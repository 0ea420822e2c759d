//! The task that carries a lease's commands: through a shared ring while there is one, and otherwise over gRPC.

mod grpc;

use std::future::poll_fn;
use std::sync::Arc;

use tokio::task::JoinSet;
use tracing::Instrument;

use crate::commands::Commands;
use crate::route::Route;
use crate::same_host::{LocalSocket, Ring};

/// Returns when the lease is over.
pub async fn carry(route: Route, commands: Arc<Commands>) {
    // Polling is a task of its own, so that each round polls nothing else. It ends with the set.
    let mut polling = JoinSet::new();
    polling.spawn(poll_for_replies(commands.clone()));
    while commands.ending().is_none() {
        if let Some(ring) = commands.ring() {
            tokio::select! {
                biased;
                () = ring.drive(poll_fn(|context| commands.poll_ring(context))) => {}
                _ = route.silence() => {}
            }
        }
        // Whatever ended the ring, gRPC either goes on or gives the cause.
        let former = route.leave_shared_memory();
        let over_grpc = carry_over_grpc(route.clone(), commands.clone(), former).in_current_span();
        if commands.ending().is_some() || route.connection.tasks.adopt(over_grpc).await.is_none() {
            return;
        }
    }
}

async fn carry_over_grpc(route: Route, commands: Arc<Commands>, former: Option<LocalSocket>) {
    if let Err(cause) = grpc::carry(&route, &commands, former).await {
        commands.end(cause);
    }
}

async fn poll_for_replies(commands: Arc<Commands>) {
    let start = || {
        let polled = commands.ring().map(|ring| PolledRing::new(ring, &commands));
        move || polled.iter().for_each(PolledRing::look)
    };
    commands.waits.poll(start).await;
}

/// While this exists, the server does not ring the doorbell.
struct PolledRing<'a> {
    ring: Arc<Ring>,
    commands: &'a Commands,
}

impl<'a> PolledRing<'a> {
    fn new(ring: Arc<Ring>, commands: &'a Commands) -> Self {
        ring.start_polling();
        Self { ring, commands }
    }

    fn look(&self) {
        if self.ring.has_news() {
            self.commands.exchange();
        }
    }
}

impl Drop for PolledRing<'_> {
    fn drop(&mut self) {
        self.ring.stop_polling();
        self.look();
    }
}
