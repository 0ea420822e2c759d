//! Implements `TensorService`, which creates, moves and frees a lease's tensors.

use telegpu_proto::status_from_error;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_proto::v1::tensor_service_server::TensorService;
use telegpu_proto::v1::*;
use tonic::{Request, Response, Streaming};

use super::call::{Answer, answer, unexpected_reply};
use super::transfer;
use crate::Front;
use crate::middleware::RawBody;

#[tonic::async_trait]
impl TensorService for Front {
    type DownloadStream = tokio_stream::Empty<tonic::Result<DownloadResponse>>;

    async fn create_tensor(&self, request: Request<CreateTensorRequest>) -> Answer<CreateTensorResponse> {
        answer(
            self.call(request, |request| &request.lease_id, Kind::CreateTensor)
                .await
                .map(|_| CreateTensorResponse {}),
        )
    }

    async fn describe_tensor(
        &self,
        request: Request<DescribeTensorRequest>,
    ) -> Answer<DescribeTensorResponse> {
        let outcome = self.call(request, |request| &request.lease_id, Kind::DescribeTensor).await;
        answer(outcome.and_then(|outcome| match outcome {
            Some(Outcome::DescribeTensor(response)) => Ok(response),
            _ => Err(unexpected_reply()),
        }))
    }

    async fn read_tensor(&self, request: Request<ReadTensorRequest>) -> Answer<ReadTensorResponse> {
        answer(self.call(request, |request| &request.lease_id, Kind::ReadTensor).await.and_then(|outcome| {
            match outcome {
                Some(Outcome::ReadTensor(response)) => Ok(response),
                _ => Err(unexpected_reply()),
            }
        }))
    }

    async fn free_tensor(&self, request: Request<FreeTensorRequest>) -> Answer<FreeTensorResponse> {
        answer(
            self.call(request, |request| &request.lease_id, Kind::FreeTensor)
                .await
                .map(|_| FreeTensorResponse {}),
        )
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Answer<UploadResponse> {
        answer(transfer::upload(self, request).await.map(|()| UploadResponse {}))
    }

    async fn download(&self, request: Request<DownloadRequest>) -> Answer<Self::DownloadStream> {
        let body = transfer::download(self, request).await.map_err(status_from_error)?;
        let mut response = Response::new(tokio_stream::empty());
        response.extensions_mut().insert(RawBody::new(body));
        Ok(response)
    }

    async fn copy_shared(&self, request: Request<CopySharedRequest>) -> Answer<CopySharedResponse> {
        answer(transfer::copy_shared(self, request).await.map(|()| CopySharedResponse {}))
    }
}
