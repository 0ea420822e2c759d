//! What a lease was opened with. It stays the same through parking and restarts.

use std::time::SystemTime;

use telegpu_graph::{Result, refuse};
use telegpu_proto::v1::{LeaseUsage, OpenLeaseRequest};

use crate::settings::CHUNK_BYTES;
use crate::users::User;

const LEAST_REPLY_BYTES: u64 = 2 * CHUNK_BYTES;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone)]
pub struct Terms {
    /// The secret by which its user names the lease.
    pub id: String,
    /// The number by which an admin names the lease. It is 0 for a lease that serves a single call.
    pub number: u64,
    /// The device's label, such as `cuda:0`.
    pub device: String,
    pub request: OpenLeaseRequest,
    pub opened: SystemTime,
}

impl Terms {
    pub fn check(request: &OpenLeaseRequest) -> Result<()> {
        if (1..LEAST_REPLY_BYTES).contains(&request.max_reply_bytes) {
            refuse!(
                InvalidRequest,
                "max_reply_bytes is {}, which a download's chunks would pass; allow at least {LEAST_REPLY_BYTES}",
                request.max_reply_bytes
            );
        }
        for (field, text) in
            [("host", &request.host), ("program", &request.program), ("label", &request.label)]
        {
            if text.len() > MAX_NAME_BYTES {
                refuse!(
                    InvalidRequest,
                    "the lease's {field} has {} bytes, and may have {MAX_NAME_BYTES}; shorten it",
                    text.len()
                );
            }
        }
        Ok(())
    }

    pub fn for_one_call() -> Self {
        let request = OpenLeaseRequest::default();
        Self { id: String::new(), number: 0, device: String::new(), request, opened: SystemTime::UNIX_EPOCH }
    }

    /// Returns the part of the lease's usage that does not depend on what it holds.
    pub fn usage(&self, user: &User) -> LeaseUsage {
        LeaseUsage {
            number: self.number,
            user: user.name.clone(),
            device: self.device.clone(),
            own_kernels: self.request.own_kernels,
            age_ms: self.opened.elapsed().unwrap_or_default().as_millis() as u64,
            host: self.request.host.clone(),
            program: self.request.program.clone(),
            label: self.request.label.clone(),
            ..LeaseUsage::default()
        }
    }
}
