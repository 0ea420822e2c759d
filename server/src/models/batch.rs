//! Running the requests that wait for a model, a batch at a time.

use std::sync::Arc;
use std::time::Instant;

use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::command::RunReport;
use telegpu_proto::inference::Inference;

use super::Served;
use super::layout::Extent;
use super::packing::{pack, unpack};
use super::queue::{Call, Next};
use super::replica::{Ran, Replica, Shape};
use crate::scheduler::BatchTurn;
use crate::users::User;

impl Served {
    /// It starts on the thread of the request that found an instance free, so a lone request never changes threads.
    pub(super) async fn drive(self: Arc<Self>) {
        let mut finished = None;
        loop {
            match self.queue.next(finished) {
                Next::Batch(site, replica, batch) => {
                    self.run_or_split(&replica, batch, true).await;
                    finished = Some(site);
                }
                Next::End(stranded) => {
                    return stranded.into_iter().for_each(|call| call.answer(Err(self.unavailable())));
                }
            }
        }
    }

    /// A batch that fails is halved until the requests that are to blame stand alone.
    pub(super) async fn run_or_split(&self, replica: &Replica, batch: Vec<Call>, mut may_yield: bool) {
        let mut parts = vec![batch];
        while let Some(mut batch) = parts.pop() {
            let Err(error) = self.run(replica, &mut batch, std::mem::take(&mut may_yield)).await else {
                continue;
            };
            if batch.len() > 1 && replica.is_alive() {
                parts.extend([batch.split_off(batch.len() / 2), batch]);
                continue;
            }
            for call in batch {
                replica.scheduler.charge(&call.user, call.wasted);
                call.answer(Err(error.clone()));
            }
        }
    }

    /// Unless it fails, it leaves no call in `batch`.
    async fn run(&self, replica: &Replica, batch: &mut Vec<Call>, may_yield: bool) -> Result<()> {
        let Some((bucket, shape, turn)) = self.take_turn(replica, batch, may_yield).await? else {
            return Ok(());
        };
        let (layout, started) = (&self.model.layout, Instant::now());
        let pack_input = |(input, port): (usize, _)| {
            let parts = Vec::from_iter(batch.iter().map(|call| &call.inputs[input]));
            pack(port, &parts, &shape.inputs[input].spec)
        };
        let inputs: Vec<_> = layout.inputs.iter().enumerate().map(pack_input).collect::<Result<_>>()?;
        let mut wanted = vec![false; layout.outputs.len()];
        batch.iter().flat_map(|call| &call.outputs).for_each(|&output| wanted[output] = true);
        match replica.run(&shape, turn, &inputs, &wanted).await {
            Ok(ran) => {
                self.answer(replica, std::mem::take(batch), bucket, started, &ran);
                Ok(())
            }
            Err(error) => {
                batch.iter_mut().for_each(|call| call.wasted += shape.forecast.estimate);
                Err(error)
            }
        }
    }

    /// `None` if all callers have left, or the batch went back to make way for a user whose turn comes first.
    async fn take_turn(
        &self,
        replica: &Replica,
        batch: &mut Vec<Call>,
        may_yield: bool,
    ) -> Result<Option<(Extent, Arc<Shape>, BatchTurn)>> {
        loop {
            batch.retain(Call::is_awaited);
            let Some(first) = batch.first() else { return Ok(None) };
            let bucket = self.model.layout.round_up(Extent {
                rows: batch.iter().map(|call| call.extent.rows).sum(),
                length: batch.iter().map(|call| call.extent.length).max().unwrap_or(1),
            });
            let (user, shape) = (first.user.clone(), self.shape_for(replica, &first.inputs, bucket)?);
            let turn = tokio::select! {
                biased;
                turn = replica.scheduler.batch_turn(&user, shape.forecast.estimate, shares(batch)) => turn,
                () = self.queue.overtaken(replica, &user), if may_yield => {
                    self.queue.put_back(std::mem::take(batch));
                    return Ok(None);
                }
            };
            if batch.iter().all(Call::is_awaited) {
                return Ok(Some((bucket, shape, turn)));
            }
        }
    }

    fn answer(&self, replica: &Replica, batch: Vec<Call>, bucket: Extent, started: Instant, ran: &Ran) {
        let (rows, mut first_row) = (batch.iter().map(|call| call.extent.rows).sum(), 0);
        self.statistics.note_run(&batch, started, ran);
        for call in batch {
            let output = |&output: &usize| {
                let port = &self.model.layout.outputs[output];
                let whole = ran.outputs[output].as_ref().ok_or_else(unread)?;
                Ok((port.name.clone(), unpack(port, whole, bucket, first_row, call.extent)?))
            };
            let outcome = call.outputs.iter().map(output).collect::<Result<_>>().map(|outputs| {
                let run = RunReport::new(replica.scheduler.link.label.clone(), ran.outcome.device_time);
                Inference::new(outputs, self.model.version.to_string(), run, rows, ran.outcome.is_cache_hit)
            });
            first_row += call.extent.rows;
            call.answer(outcome);
        }
    }
}

/// Each user pays for the padded batch by what they put into it.
fn shares(batch: &[Call]) -> Vec<(User, f64)> {
    let size = |call: &Call| (call.extent.rows as f64 * call.extent.length as f64).max(1.0);
    let total: f64 = batch.iter().map(size).sum();
    let by_user = batch.chunk_by(|one, other| one.user == other.user);
    by_user.map(|calls| (calls[0].user.clone(), calls.iter().map(size).sum::<f64>() / total)).collect()
}

fn unread() -> Error {
    Reason::Internal.error("an output was not read")
}
