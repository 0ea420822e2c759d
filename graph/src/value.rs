//! How a graph numbers its values, and what is known of each before a launch.

use serde::{Deserialize, Serialize};

use crate::{HostTensor, TensorSpec};

/// A value of a graph: its inputs are numbered first, then its nodes' results.
pub type ValueId = usize;

/// Which of an operation's results a value is. A checked graph has a node for each.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub index: u8,
    pub count: u8,
    /// The results of one operation have this number in common.
    pub group: u32,
}

impl Part {
    pub const ONLY: Self = Self { index: 0, count: 1, group: 0 };
}

/// What is known of a value before a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Known {
    pub spec: TensorSpec,
    pub value: Option<HostTensor>,
}

impl From<TensorSpec> for Known {
    fn from(spec: TensorSpec) -> Self {
        Self { spec, value: None }
    }
}
