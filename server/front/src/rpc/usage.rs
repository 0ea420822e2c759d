//! Implements `UsageService`, which reports what users hold and have used, and ends leases.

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
            leases: self.leases.usage(&caller),
            caller: caller.name.clone(),
        }))
    }

    async fn end_lease(&self, request: Request<EndLeaseRequest>) -> Answer<EndLeaseResponse> {
        let end = async {
            let caller = user_of(&request)?;
            // Guests share the owner's account, so none of its leases is known to be theirs.
            caller.check_not_guest("end a lease by its number")?;
            self.leases.end_by_number(&caller, request.get_ref().number).await
        };
        answer(end.await.map(|()| EndLeaseResponse {}))
    }

    async fn get_usage_history(
        &self,
        request: Request<GetUsageHistoryRequest>,
    ) -> Answer<GetUsageHistoryResponse> {
        let history = async {
            let caller = user_of(&request)?;
            let GetUsageHistoryRequest { since_seconds, until_seconds, by_hour } = *request.get_ref();
            let has_all_users = caller.is_admin() || !self.users.has_file();
            let only = (!has_all_users).then(|| caller.name.clone());
            self.usage.sample(self.users.all());
            let period = since_seconds..until_seconds.unwrap_or(u64::MAX);
            let totals = self.usage.totals(period, only, by_hour).await?;
            Ok(GetUsageHistoryResponse {
                totals,
                outlives_restarts: self.usage.outlives_restarts,
                has_all_users,
            })
        };
        answer(history.await)
    }
}

pub fn user_usage(user: &User) -> UserUsage {
    UserUsage {
        name: user.name.clone(),
        weight: user.weight(),
        memory_bytes: user.device_memory(),
        parked_bytes: user.parked_bytes(),
        memory_quota_bytes: user.memory_quota(),
        leases: user.quotas.leases.used(),
        queued_commands: user.quotas.queued_commands.used(),
        device_time_ns: user.device_time().as_nanos() as u64,
    }
}
