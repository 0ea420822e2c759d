//! Implements `GraphService`, whose calls each run as one command of the caller's lease.

use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_proto::v1::graph_service_server::GraphService;
use telegpu_proto::v1::*;
use tonic::Request;

use super::call::{Answer, answer, unexpected_reply};
use crate::Front;

#[tonic::async_trait]
impl GraphService for Front {
    async fn create_graph(&self, request: Request<CreateGraphRequest>) -> Answer<CreateGraphResponse> {
        answer(
            self.call(request, |request| &request.lease_id, Kind::CreateGraph)
                .await
                .map(|_| CreateGraphResponse {}),
        )
    }

    async fn launch_graph(&self, request: Request<LaunchGraphRequest>) -> Answer<LaunchGraphResponse> {
        answer(self.call(request, |request| &request.lease_id, Kind::LaunchGraph).await.and_then(|outcome| {
            match outcome {
                Some(Outcome::LaunchGraph(response)) => Ok(response),
                _ => Err(unexpected_reply()),
            }
        }))
    }

    async fn edit_graph(&self, request: Request<EditGraphRequest>) -> Answer<EditGraphResponse> {
        answer(self.call(request, |request| &request.lease_id, Kind::EditGraph).await.and_then(|outcome| {
            match outcome {
                Some(Outcome::EditGraph(response)) => Ok(response),
                _ => Err(unexpected_reply()),
            }
        }))
    }

    async fn inspect_graph(&self, request: Request<InspectGraphRequest>) -> Answer<InspectGraphResponse> {
        answer(self.call(request, |request| &request.lease_id, Kind::InspectGraph).await.and_then(
            |outcome| match outcome {
                Some(Outcome::InspectGraph(response)) => Ok(response),
                _ => Err(unexpected_reply()),
            },
        ))
    }

    async fn free_graph(&self, request: Request<FreeGraphRequest>) -> Answer<FreeGraphResponse> {
        answer(
            self.call(request, |request| &request.lease_id, Kind::FreeGraph)
                .await
                .map(|_| FreeGraphResponse {}),
        )
    }
}
