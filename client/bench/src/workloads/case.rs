//! One request, from its preparation to its answer.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::session::Session;
use crate::check::{Oracle, ResultPlace};

/// A request, with its inputs.
pub struct Case {
    pub label: String,
    pub flops: f64,
    /// This many bytes of tensors cross the network with each request, in both directions together.
    pub bytes: u64,
    /// The tokens of its texts, as the server has counted them.
    pub tokens: u64,
    pub route: Route,
    pub oracle: Oracle,
    pub prepare: Prepare,
}

/// What a request needs of its connection, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// The server need not be telegpud.
    Http,
    Lease,
    LeaseWithOwnKernels,
}

/// Queues what must be on the device before a request, and gives the function that sends it.
pub type Prepare = Box<dyn Fn(&Session) -> telegpu_client::Result<Sender> + Send + Sync>;

/// Sends the request once more.
pub type Sender = Arc<dyn Fn() -> telegpu_client::Result<Reply> + Send + Sync>;

pub type Reply = BoxFuture<'static, telegpu_client::Result<Answer>>;

pub struct Answer {
    pub device_time: Duration,
    /// The rows of the batch that a served model ran the request in.
    pub batch_size: Option<u64>,
    pub results: ResultPlace,
}

impl Answer {
    /// Makes the answer of a request that takes no time on the device.
    pub fn without_run(results: ResultPlace) -> Self {
        Self { device_time: Duration::ZERO, batch_size: None, results }
    }
}
