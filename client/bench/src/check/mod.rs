//! Checking a sample of the answers.

mod oracle;
mod sampler;

use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join_all};
use serde::Serialize;
use telegpu_client::{HostTensor, Result, Tensor};

pub use oracle::Oracle;
pub use sampler::{Outputs, Sampler};

use oracle::Verdict;

/// Where a request left its results.
pub enum ResultPlace {
    None,
    Host(Vec<HostTensor>),
    /// The result is a new tensor on the device.
    NewTensor(Tensor),
    /// The results are in tensors on the device that each request overwrites.
    Overwritten(Arc<Outputs>),
}

pub type Check = BoxFuture<'static, Result<Verdict>>;

/// Queues the commands that a check needs. Gives `None` if there is nothing to look at.
pub fn start(results: ResultPlace, oracle: &Oracle, sampler: Result<&Sampler>) -> Result<Option<Check>> {
    let Some(known) = oracle.known().cloned() else { return Ok(None) };
    let samples = match results {
        ResultPlace::None => return Ok(None),
        ResultPlace::Host(results) => {
            // Comparing a large download would hold up the thread's other requests.
            let verdict = tokio::task::spawn_blocking(move || known.judge_whole(&results));
            return Ok(Some(Box::pin(async { verdict.await.map_err(telegpu_graph::Error::internal) })));
        }
        ResultPlace::NewTensor(tensor) => sampler?.sample(&[tensor], known.positions())?,
        ResultPlace::Overwritten(outputs) => match sampler?.sample_and_blank(&outputs, known.positions())? {
            Some(samples) => samples,
            None => return Ok(None),
        },
    };
    Ok(Some(Box::pin(async move { Ok(known.judge(&try_join_all(samples).await?)) })))
}

/// The checks of a run, with those of its set-up and warm-up: a wrong answer counts whenever it comes.
#[derive(Clone, Default, Serialize)]
pub struct Checks {
    /// This says what the answers were compared with, or why they could not be checked.
    pub method: String,
    pub checked: u64,
    pub wrong: u64,
    pub first_wrong: Option<String>,
    /// This many checks failed in their own commands, and so say nothing about the answers.
    pub not_done: u64,
    pub first_not_done: Option<String>,
}

impl Checks {
    pub fn new<'a>(oracles: impl Iterator<Item = &'a Oracle>, are_wanted: bool) -> Self {
        let mut methods = Vec::from_iter(oracles.map(Oracle::method));
        methods.sort();
        methods.dedup();
        let method = if are_wanted { methods.join("; ") } else { "none: --no-check".to_owned() };
        Self { method, ..Self::default() }
    }

    pub fn record(&mut self, verdict: Result<Verdict>) {
        match verdict {
            Ok(Verdict::First) => {}
            Ok(Verdict::Right) => self.checked += 1,
            Ok(Verdict::Wrong(how)) => {
                self.checked += 1;
                self.wrong += 1;
                self.first_wrong.get_or_insert(how);
            }
            Err(error) => {
                self.not_done += 1;
                self.first_not_done.get_or_insert_with(|| error.to_string());
            }
        }
    }
}
