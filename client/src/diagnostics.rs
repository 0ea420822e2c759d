//! What a server says about itself.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use telegpu_graph::Result;
use telegpu_proto::v1::diagnostics_service_client::DiagnosticsServiceClient;
use telegpu_proto::v1::usage_service_client::UsageServiceClient;
pub use telegpu_proto::v1::{
    CacheCounters, Device, DeviceReport, Finding, GetServerInfoResponse as ServerInfo,
    GetUsageHistoryResponse as UsageHistory, GetUsageResponse as Usage, LeaseUsage, Library, LibraryCopy,
    LibraryReport, MachineReport, MemoryCounters, Severity, Stage, StreamCounters, Telemetry, UsageTotal,
    UserUsage, Variable, Verdict,
};
use telegpu_proto::v1::{
    EndLeaseRequest, ExamineMachineRequest, GetServerInfoRequest, GetUsageHistoryRequest, GetUsageRequest,
    ListDevicesRequest,
};

use crate::Connection;
use crate::connection::PATIENCE;

/// The doctor may take this long, since several stages of its self-test may each run into their own limit.
const EXAMINATION_TIMEOUT: Duration = Duration::from_secs(600);

impl Connection {
    /// Returns the server's version, its libraries, and who the caller is to it.
    pub async fn server_info(&self) -> Result<ServerInfo> {
        self.call(PATIENCE, GetServerInfoRequest {}, async |channel, request| {
            DiagnosticsServiceClient::new(channel).get_server_info(request).await
        })
        .await
    }

    /// Lists the server's devices, with their health and their counters.
    pub async fn devices(&self) -> Result<Vec<Device>> {
        let listed = self.call(PATIENCE, ListDevicesRequest {}, async |channel, request| {
            DiagnosticsServiceClient::new(channel).list_devices(request).await
        });
        Ok(listed.await?.devices)
    }

    /// Runs the doctor on the server's machine, which takes seconds.
    pub async fn examine(&self) -> Result<(MachineReport, Vec<Finding>)> {
        let examined = self.call(EXAMINATION_TIMEOUT, ExamineMachineRequest {}, async |channel, request| {
            DiagnosticsServiceClient::new(channel).examine_machine(request).await
        });
        let examined = examined.await?;
        Ok((examined.report.unwrap_or_default(), examined.findings))
    }

    /// Returns every user's totals, and the leases that this user may see.
    pub async fn usage(&self) -> Result<Usage> {
        self.call(PATIENCE, GetUsageRequest {}, async |channel, request| {
            UsageServiceClient::new(channel).get_usage(request).await
        })
        .await
    }

    /// Returns what was used in a period: by everybody for an admin, and otherwise by this user.
    ///
    /// Both ends are rounded down to a whole hour. Without `until`, the period lasts up to now.
    pub async fn usage_history(
        &self,
        since: SystemTime,
        until: Option<SystemTime>,
        by_hour: bool,
    ) -> Result<UsageHistory> {
        let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let request = GetUsageHistoryRequest {
            since_seconds: seconds(since),
            until_seconds: until.map(seconds),
            by_hour,
        };
        self.call(PATIENCE, request, async |channel, request| {
            UsageServiceClient::new(channel).get_usage_history(request).await
        })
        .await
    }

    /// Ends a lease, by its number in [`usage`](Self::usage). Only an admin may end another user's.
    pub async fn end_lease(&self, number: u64) -> Result<()> {
        let owner = self.as_owner()?;
        let ended = owner.call(PATIENCE, EndLeaseRequest { number }, async |channel, request| {
            UsageServiceClient::new(channel).end_lease(request).await
        });
        ended.await.map(drop)
    }
}
