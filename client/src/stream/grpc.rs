//! Carries a lease's commands over one call after another.
//!
//! Sending a command again is always safe: the server knows it by its sequence number.

use std::sync::Arc;
use std::time::{Duration, Instant};

use telegpu_graph::{Error, Result};
use telegpu_proto::chunks::{EXECUTE_PATH, Reader};
use telegpu_proto::codec::decode_shared;

use crate::commands::Commands;
use crate::connection::PATIENCE;
use crate::route::Route;
use crate::same_host::LocalSocket;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Returns the cause when the lease is over. Only the server can say so, since it keeps a lapsed lease for a long time.
///
/// A lease that went through shared memory with the `former` socket takes that way again if it has been dormant since,
/// and this then returns `Ok`.
pub async fn carry(route: &Route, commands: &Arc<Commands>, former: Option<LocalSocket>) -> Result<()> {
    let mut last_contact = Instant::now();
    let mut pause = SHORTEST_PAUSE;
    let mut is_away = false;
    loop {
        let attached = match new_offer(route, commands, former.as_ref()).await {
            Ok(Some(socket)) if route.enter_shared_memory(socket.clone(), commands).await => {
                commands.note_server_is_back();
                return Ok(());
            }
            Ok(_) => attach(route, commands).await,
            Err(cause) => Err(cause),
        };
        let cause = match attached {
            Ok(replies) => {
                if std::mem::take(&mut is_away) {
                    tracing::info!("the connection is back, and the lease goes on");
                }
                commands.note_server_is_back();
                let cause = tokio::select! {
                    biased;
                    cause = read_replies(route, commands, replies) => cause,
                    cause = route.silence() => cause,
                };
                last_contact = Instant::now();
                pause = SHORTEST_PAUSE;
                cause
            }
            Err(cause) => cause,
        };
        if !commands.may_reconnect_after(&cause) || commands.ending().is_some() {
            return Err(cause);
        }
        if !std::mem::replace(&mut is_away, true) {
            tracing::warn!(error = %cause, "the connection is lost; reconnecting");
        }
        // Callers get their error soon, but the tensors are not given up while the lease may be alive.
        if last_contact.elapsed() > PATIENCE && !commands.awaits_restart() {
            commands.give_up_waiting(&cause);
        }
        tokio::time::sleep(pause).await;
        commands.ending().map_or(Ok(()), Err)?;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Asks for the way through shared memory. The former socket's own offer is of no use, since
/// its ring broke for a cause that only gRPC can tell.
async fn new_offer(
    route: &Route,
    commands: &Commands,
    former: Option<&LocalSocket>,
) -> Result<Option<LocalSocket>> {
    if former.is_none() {
        return Ok(None);
    }
    let offer = match route.renew().await {
        Err(cause) if commands.may_reconnect_after(&cause) => return Err(cause),
        renewal => renewal.ok().and_then(|renewal| renewal.same_host),
    };
    Ok(offer.and_then(LocalSocket::accept).filter(|socket| Some(socket) != former))
}

async fn attach(route: &Route, commands: &Arc<Commands>) -> Result<Reader> {
    let call = commands.rewind(route.lease_id.clone());
    let commands = commands.clone();
    let frames = futures_util::stream::poll_fn(move |context| commands.poll_frames(call, context));
    let channel = route.connection.channel();
    let attaching = route.call(&channel, EXECUTE_PATH, frames, usize::MAX);
    let attached = tokio::time::timeout(PATIENCE, attaching).await;
    attached.map_err(|_| route.connection.no_answer_in(PATIENCE))?
}

async fn read_replies(route: &Route, commands: &Commands, mut replies: Reader) -> Error {
    loop {
        match replies.next_encoded().await {
            Ok(Some(bytes)) => match decode_shared(bytes) {
                Ok(reply) => commands.answer(reply),
                Err(error) => return error,
            },
            Ok(None) => return route.connection.unreachable("it ended the command stream"),
            Err(status) => return route.connection.explain(&status),
        }
    }
}
