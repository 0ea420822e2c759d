//! The gRPC service that opens, renews and closes leases, and that carries their command streams.

use std::time::Duration;

use futures_util::TryStreamExt;
use telegpu_graph::{Result, refuse};
use telegpu_proto::chunks::Reader;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::lease_service_server::LeaseService;
use telegpu_proto::v1::*;
use telegpu_proto::{refusal_in, status_from_error};
use telegpu_runtime::commands::{Attachment, StreamMessage};
use telegpu_runtime::{clock, poller};
use tonic::codegen::BoxStream;
use tonic::{Request, Streaming};

use super::call::{Answer, answer};
use crate::Front;
use crate::auth::user_of;
use crate::middleware::suggest_chunks;

/// Behind a proxy, the next try reaches another server.
const RETRY_ELSEWHERE: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl LeaseService for Front {
    type ExecuteStream = BoxStream<ExecuteResponse>;

    async fn open_lease(&self, request: Request<OpenLeaseRequest>) -> Answer<OpenLeaseResponse> {
        let opened = async {
            let retry_after = (!self.drain_notice.is_zero()).then_some(RETRY_ELSEWHERE);
            self.supervisor.check_not_draining().map_err(|error| error.with_retry_after(retry_after))?;
            let user = user_of(&request)?;
            let lease = self.leases.open(user, request.into_inner()).await?;
            Ok(OpenLeaseResponse {
                lease_id: lease.id().to_owned(),
                server_id: self.id.clone(),
                time_to_live_ms: self.limits.lease_ttl.as_millis() as u64,
                device: lease.scheduler.link.label.clone(),
                device_name: lease.scheduler.info.name.clone(),
                max_message_bytes: self.limits.max_message,
                downloads_ranges: true,
                same_host: self.same_host.as_ref().map(|socket| socket.offer(&lease)),
            })
        };
        answer(opened.await)
    }

    async fn renew_lease(&self, request: Request<RenewLeaseRequest>) -> Answer<RenewLeaseResponse> {
        answer(self.lease(&request, &request.get_ref().lease_id).await.map(|lease| {
            lease.renew();
            RenewLeaseResponse {
                worker_unresponsive: !lease.scheduler.link.is_responsive(),
                same_host: self.same_host.as_ref().map(|socket| socket.offer(&lease)),
            }
        }))
    }

    async fn close_lease(&self, request: Request<CloseLeaseRequest>) -> Answer<CloseLeaseResponse> {
        let closed = async { self.leases.close(&user_of(&request)?, &request.get_ref().lease_id).await };
        answer(closed.await.map(|()| CloseLeaseResponse {}))
    }

    async fn cancel_command(&self, request: Request<CancelCommandRequest>) -> Answer<CancelCommandResponse> {
        let CancelCommandRequest { lease_id, sequence } = request.get_ref();
        answer(
            self.lease(&request, lease_id)
                .await
                .map(|lease| lease.cancel_command(*sequence))
                .map(|()| CancelCommandResponse {}),
        )
    }

    async fn execute(&self, request: Request<Streaming<ExecuteRequest>>) -> Answer<Self::ExecuteStream> {
        answer(self.attach(request).await)
    }
}

impl Front {
    async fn attach(
        &self,
        request: Request<Streaming<ExecuteRequest>>,
    ) -> Result<BoxStream<ExecuteResponse>> {
        let user = user_of(&request)?;
        let mut messages = self.messages(&request)?;
        let first = match clock::timeout(self.limits.transfer_timeout, messages.next_encoded()).await {
            Ok(Ok(Some(bytes))) => StreamMessage::new(bytes, &user)?.decoded(),
            _ => None,
        };
        let Some(ExecuteRequest { action: Some(Action::AttachLeaseId(id)), acknowledged_sequence }) = first
        else {
            refuse!(InvalidRequest, "a command stream must start with attach_lease_id");
        };
        let (attachment, replies) = self.leases.find(&user, &id).await?.attach();
        attachment.acknowledge(acknowledged_sequence)?;
        tokio::spawn(async move {
            let cause = tokio::select! {
                biased;
                outcome = read_commands(&attachment, messages) => outcome.err(),
                cause = attachment.interrupted() => cause,
            };
            if let Some(cause) = cause {
                attachment.end_with(cause);
            }
        });
        Ok(Box::pin(replies.map_err(status_from_error)))
    }
}

async fn read_commands(attachment: &Attachment, mut messages: Reader) -> Result<()> {
    loop {
        let bytes = match messages.next_encoded().await {
            Ok(Some(bytes)) => bytes,
            Ok(None) => break,
            Err(status) => return refusal_in(&status).map(suggest_chunks).map_or(Ok(()), Err),
        };
        poller::stay_awake();
        if !attachment.try_repeat(&bytes) {
            attachment.act_on(StreamMessage::new(bytes, &attachment.lease.user)?).await?;
        }
        // One frame can hold thousands of messages, and the thread has other connections to serve.
        tokio::task::coop::consume_budget().await;
    }
    // A caller may close its half of the stream, and still wait for the replies.
    attachment.drained().await;
    Ok(())
}
