//! A graph's recent launches, kept so that a repeat need not be checked or encoded again.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::commands::Payload;
use crate::lease::Lease;
use crate::{Operand, Tensor};

const KEPT_LAUNCHES: usize = 16;

/// What a caller has given for one launch, in the caller's own order.
#[derive(Debug)]
pub(super) struct Arguments {
    pub inputs: Vec<(String, Operand)>,
    pub outputs: Vec<(String, Tensor)>,
    pub times: u32,
}

/// Identifies a repeated launch. A lease never uses a handle twice, and a tensor never changes its type or
/// shape, so launches with equal keys pass the same checks. The key holds no tensor, so it keeps none from
/// being freed.
pub(super) struct LaunchKey {
    handles: Vec<(String, u64)>,
    input_count: usize,
    times: u32,
}

#[derive(Default)]
pub(super) struct PreparedLaunches(VecDeque<(LaunchKey, Payload)>);

impl Arguments {
    /// Lists the name and handle of each input and output, with `None` for a tensor that is on the host or
    /// belongs to another lease.
    fn handles<'a>(&'a self, lease: &'a Arc<Lease>) -> impl Iterator<Item = Option<(&'a String, u64)>> {
        let inputs = self.inputs.iter().map(|(name, operand)| (name, operand.on_device()));
        let outputs = self.outputs.iter().map(|(name, tensor)| (name, Some(tensor)));
        inputs.chain(outputs).map(|(name, tensor)| Some((name, tensor?.handle_in(lease).ok()?)))
    }

    pub fn key(&self, lease: &Arc<Lease>) -> Option<LaunchKey> {
        let handles = self.handles(lease).map(|named| named.map(|(name, handle)| (name.clone(), handle)));
        Some(LaunchKey {
            handles: handles.collect::<Option<_>>()?,
            input_count: self.inputs.len(),
            times: self.times,
        })
    }

    fn has_key(&self, key: &LaunchKey, lease: &Arc<Lease>) -> bool {
        let known = key.handles.iter().map(|(name, handle)| Some((name, *handle)));
        self.times == key.times && self.inputs.len() == key.input_count && self.handles(lease).eq(known)
    }
}

impl PreparedLaunches {
    pub fn find(&self, arguments: &Arguments, lease: &Arc<Lease>) -> Option<Payload> {
        self.0.iter().find(|(key, _)| arguments.has_key(key, lease)).map(|(_, payload)| payload.clone())
    }

    pub fn keep(&mut self, key: LaunchKey, payload: &Payload) {
        if payload.is_encoded() {
            self.0.truncate(KEPT_LAUNCHES - 1);
            self.0.push_front((key, payload.clone()));
        }
    }
}
