//! Implements `UsageService`, which reports what users hold, and ends leases.

use telegpu_graph::Result;
use telegpu_proto::v1::usage_service_server::UsageService;
use telegpu_proto::v1::*;
use telegpu_runtime::users::User;
use tonic::Request;

use super::call::{Answer, answer};
use crate::Front;
use crate::auth::user_of;

#[tonic::async_trait]
impl UsageService for Front {
    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Answer<GetUsageResponse> {
        answer(user_of(&request).map(|caller| GetUsageResponse {
            users: self.users.all().iter().map(user_usage).collect(),
            leases: self.leases.visible_to(&caller).iter().map(|lease| lease.usage()).collect(),
            caller: caller.name.clone(),
        }))
    }

    async fn end_lease(&self, request: Request<EndLeaseRequest>) -> Answer<EndLeaseResponse> {
        let end = |caller: User| -> Result<_> {
            // Guests share the owner's account, so none of its leases is known to be theirs.
            caller.check_not_guest("end a lease by its number")?;
            self.leases.end_by_number(&caller, request.get_ref().number)
        };
        answer(user_of(&request).and_then(end).map(|()| EndLeaseResponse {}))
    }
}

pub fn user_usage(user: &User) -> UserUsage {
    UserUsage {
        name: user.name.clone(),
        weight: user.weight(),
        memory_bytes: user.memory(),
        memory_quota_bytes: user.memory_quota(),
        leases: user.quotas.leases.used(),
        queued_commands: user.quotas.queued_commands.used(),
        device_time_ns: user.device_time().as_nanos() as u64,
    }
}
