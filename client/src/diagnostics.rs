//! What a server says about itself.

pub use telegpu_proto::v1::{
    CacheCounters, Device, DeviceReport, Finding, GetServerInfoResponse as ServerInfo,
    GetUsageResponse as Usage, LeaseUsage, Library, LibraryCopy, LibraryReport, MachineReport,
    MemoryCounters, Severity, Stage, StreamCounters, Telemetry, UserUsage, Variable, Verdict,
};
