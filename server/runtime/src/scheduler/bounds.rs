//! Refuses work that would take too long, or whose reply would be too large.

use std::time::Duration;

use telegpu_graph::{Result, Size, TensorSpec, refuse};

use super::Scheduler;
use crate::settings::Limits;

pub fn check_time(estimate: Duration, scheduler: &Scheduler, limits: &Limits) -> Result<()> {
    let device = &scheduler.link.label;
    let limit = limits.max_operation_time;
    if estimate > limit {
        refuse!(
            LimitExceeded,
            "one run would take about {estimate:.1?} on {device}, and the limit is {limit:?} (--max-operation-time); split the work"
        );
    }
    Ok(())
}

/// Returns the size of a reply that holds these tensors, or fails if they do not fit in one message.
pub fn check_reply_size<'s>(
    tensors: impl IntoIterator<Item = &'s TensorSpec>,
    max_reply_bytes: u64,
    remedy: &str,
) -> Result<u64> {
    let mut bytes = 0_u64;
    for spec in tensors {
        bytes = bytes.saturating_add(spec.bytes() + telegpu_proto::TENSOR_ENVELOPE_BYTES);
        if bytes > max_reply_bytes {
            let size = Size(spec.bytes());
            let limit = Size(max_reply_bytes);
            refuse!(
                LimitExceeded,
                "a {spec} result of {size} does not fit in a message of {limit}; {remedy}"
            );
        }
    }
    Ok(bytes)
}
