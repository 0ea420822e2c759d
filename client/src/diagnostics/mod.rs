//! What a server says about itself.

mod text;

pub use telegpu_proto::v1::{
    CacheCounters, Device, DeviceReport, Finding, GetServerInfoResponse as ServerInfo,
    GetUsageResponse as Usage, LeaseUsage, Library, LibraryCopy, LibraryReport, MachineReport,
    MemoryCounters, Severity, Stage, StreamCounters, Telemetry, UserUsage, Variable, Verdict,
};
pub use text::{findings_text, machine_text};
