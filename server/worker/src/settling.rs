//! Holds a launch that spares its state back until a failure of earlier work can no longer reach that state.
//!
//! A failure among the launches that share its flag stops its writes on the device, so it need not wait for those.

use telegpu_compiler::Backend;
use telegpu_graph::Result;
use telegpu_ipc::messages::Outcome;

use crate::prepared::Prepared;
use crate::verdict::{Settling, Watch};
use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    /// Returns the series that the launch goes on with, or else a new one. A launch without a flag has none.
    pub(crate) fn watch_of(&self, request: u64, launch: &Prepared) -> Option<Watch> {
        let flag = launch.definition.flag?;
        let running = self.tensors.open_verdicts(&[flag]).first().and_then(|verdict| verdict.watch);
        running.filter(|watch| watch.flag == flag).or(Some(Watch { flag, first_request: request }))
    }

    pub(crate) fn settle(&mut self, request: u64, launch: &Prepared) -> Result<()> {
        let watch = self.watch_of(request, launch);
        let mut verdicts = self.tensors.open_verdicts(&launch.definition.inputs);
        verdicts.retain(|verdict| verdict.watch != watch);
        self.settling.push(Settling { request, verdicts });
        self.answer_settled()?;
        self.flush()
    }

    pub(crate) fn answer_settled(&mut self) -> Result<()> {
        let is_settled = |settling: &mut Settling| !settling.verdicts.iter().any(|verdict| verdict.is_open());
        for Settling { request, .. } in Vec::from_iter(self.settling.extract_if(.., is_settled)) {
            self.reply(request, Ok(Outcome::default()))?;
        }
        Ok(())
    }
}
