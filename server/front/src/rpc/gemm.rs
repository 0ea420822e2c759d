//! Implements `GemmService`, which runs a GEMM with or without a lease.

use std::sync::Arc;

use telegpu_graph::Result;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_response::Outcome;
use telegpu_proto::v1::gemm_service_server::GemmService;
use telegpu_proto::v1::operand::Source;
use telegpu_proto::v1::{GemmRequest, GemmResponse};
use telegpu_runtime::leases::Lease;
use tonic::Request;

use super::call::{Answer, answer, unexpected_reply};
use crate::Front;
use crate::auth::user_of;

#[tonic::async_trait]
impl GemmService for Front {
    async fn gemm(&self, request: Request<GemmRequest>) -> Answer<GemmResponse> {
        let response = async {
            match self.lease_for(&request).await?.call(Kind::Gemm(request.into_inner())).await?.encode() {
                Some(Outcome::Gemm(response)) => Ok(response),
                _ => Err(unexpected_reply()),
            }
        };
        answer(response.await)
    }
}

impl Front {
    async fn lease_for(&self, request: &Request<GemmRequest>) -> Result<Arc<Lease>> {
        let gemm = request.get_ref();
        let mut operands = [&gemm.a, &gemm.b, &gemm.c].into_iter().flatten();
        let has_handles = gemm.output_handle != 0
            || operands.any(|operand| matches!(operand.source, Some(Source::Handle(_))));
        if has_handles || !gemm.lease_id.is_empty() {
            return self.lease(request, &gemm.lease_id).await;
        }
        Ok(self.leases.for_one_call(user_of(request)?, self.supervisor.place(gemm.device_index)?))
    }
}
