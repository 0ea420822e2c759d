//! Runs the requests that wait for a model, a batch at a time.

use std::sync::Arc;
use std::time::Instant;

use telegpu_graph::{Error, HostTensor, Reason, Result, Size, refuse};
use telegpu_proto::command::RunReport;
use telegpu_proto::inference::Inference;
use telegpu_runtime::scheduler::{Caller, Copies, Finished, Turn};
use telegpu_runtime::users::User;

use super::Served;
use super::layout::Extent;
use super::packing::{pack, unpack};
use super::queue::{Call, Next};
use super::replica::{Replica, Shape, is_failed_check};

/// Padding and spare rows may make a batch's outputs this many times its replies, beyond one message's size.
const PADDED_GROWTH: u64 = 4;

/// How a batch is run.
#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    /// This is the batch's first attempt, so it may still go back to the queue to let another user go first.
    First,
    AfterSplit,
    /// One request runs at its own size, without padding or spare rows.
    Unpadded,
}

impl Served {
    /// Runs batches until the queue is empty. It starts on the thread of the request that found an instance
    /// free, so a lone request never changes threads.
    pub(super) async fn drive(self: Arc<Self>) {
        let mut finished = None;
        loop {
            match self.queue.next(finished) {
                Next::Batch(slot, replica, batch) => {
                    self.run_or_split(&replica, batch, true).await;
                    finished = Some(slot);
                }
                Next::End(stranded) => {
                    for call in stranded {
                        call.answer(Err(self.unavailable()));
                    }
                    return;
                }
            }
        }
    }

    /// Runs a batch. One that fails is halved again and again, until the requests that cause the failure are alone.
    pub(super) async fn run_or_split(&self, replica: &Replica, batch: Vec<Call>, may_yield: bool) {
        let mut parts = vec![(batch, if may_yield { Attempt::First } else { Attempt::AfterSplit })];
        while let Some((mut batch, attempt)) = parts.pop() {
            // The callers are better off with an error than with a wait, since another device or server can answer.
            let outcome = tokio::select! {
                biased;
                outcome = self.run(replica, &mut batch, attempt) => outcome,
                () = replica.scheduler.link.until_responsive_is(false) => Err(self.unavailable()),
            };
            let Err(mut error) = outcome else { continue };
            if batch.len() > 1 && replica.is_alive() {
                let second_half = batch.split_off(batch.len() / 2);
                parts.extend([(second_half, Attempt::AfterSplit), (batch, Attempt::AfterSplit)]);
                continue;
            }
            // The fault may lie in the padding, which its caller did not send and would not get.
            let layout = &self.model.layout;
            let is_padded = batch.iter().any(|call| layout.round_up(call.extent) != call.extent);
            if is_padded && !layout.is_packed && replica.is_alive() {
                match Box::pin(self.run(replica, &mut batch, Attempt::Unpadded)).await {
                    Ok(()) => continue,
                    // The model may not accept the unpadded shape at all. The device's error about the values
                    // is then the more useful one.
                    Err(unpadded) if is_failed_check(&error) && !is_failed_check(&unpadded) => {}
                    Err(unpadded) => error = unpadded,
                }
            }
            for call in batch {
                replica.scheduler.charge(&call.user, call.wasted);
                let error = self.model.explain(error.clone(), &call.inputs);
                call.answer(Err(error));
            }
        }
    }

    /// Runs a batch once. It takes the calls out of `batch`, except when it fails.
    async fn run(&self, replica: &Replica, batch: &mut Vec<Call>, attempt: Attempt) -> Result<()> {
        let Some((bucket, shape, caller, turn)) = self.take_turn(replica, batch, attempt).await? else {
            return Ok(());
        };
        let layout = &self.model.layout;
        let started = Instant::now();
        let mut wanted = Vec::from_iter(batch.iter().flat_map(|call| &call.outputs).copied());
        wanted.sort_unstable();
        wanted.dedup();
        self.check_growth(batch, &shape, &wanted)?;
        let requests = Vec::from_iter(batch.iter().map(|call| &call.inputs[..]));
        let inputs = pack(layout, &requests, &shape.inputs).into_iter().enumerate().collect();
        // A bucket of packed texts has rows for very short ones, so most of its rows are usually spare.
        let used_rows = layout.is_packed.then(|| batch.iter().map(|call| call.extent.rows).sum());
        let copies = Copies { inputs, outputs: wanted.clone(), used_rows };
        let finished = replica.run(&shape, &caller, Some(turn), copies).await;
        match finished.and_then(|finished| self.check_finite(finished)) {
            Ok(finished) => {
                let read = Extent { rows: used_rows.unwrap_or(bucket.rows), ..bucket };
                self.answer(replica, std::mem::take(batch), read, started, &wanted, &finished);
                Ok(())
            }
            Err(error) => {
                for call in batch {
                    call.wasted += shape.estimate.time;
                }
                Err(error)
            }
        }
    }

    /// Fails if a packed text's result is not finite. That can spoil the means of its whole batch, which must then be split.
    fn check_finite(&self, finished: Finished) -> Result<Finished> {
        let is_finite = |output: &HostTensor| {
            let (values, _) = output.bytes().as_chunks();
            values.iter().fold(true, |all, &value| all & f32::from_le_bytes(value).is_finite())
        };
        if self.model.layout.is_packed && !finished.outputs.iter().all(is_finite) {
            return Err(self.model.not_finite());
        }
        Ok(finished)
    }

    /// Fails if padding makes the outputs too large. They come to the host whole, while the callers are
    /// charged only for their own parts.
    fn check_growth(&self, batch: &[Call], shape: &Shape, wanted: &[usize]) -> Result<()> {
        let bytes =
            wanted.iter().map(|&output| shape.estimate.outputs[output].bytes()).fold(0, u64::saturating_add);
        let charged: u64 = batch.iter().map(|call| call.reply_bytes).sum();
        if bytes > self.host.limits.max_message + PADDED_GROWTH * charged {
            refuse!(LimitExceeded, "once padded, the outputs take {}; send fewer rows", Size(bytes));
        }
        Ok(())
    }

    /// Waits for the batch's turn on the device. Returns `None` if all callers have left, or if the batch
    /// went back to the queue for a user whose turn comes first.
    async fn take_turn(
        &self,
        replica: &Replica,
        batch: &mut Vec<Call>,
        attempt: Attempt,
    ) -> Result<Option<(Extent, Arc<Shape>, Caller, Turn)>> {
        loop {
            batch.retain(Call::is_awaited);
            let Some(first) = batch.first() else { return Ok(None) };
            let layout = &self.model.layout;
            let extent = batch[1..].iter().fold(first.extent, |all, call| layout.joined(all, call.extent));
            let bucket = if attempt == Attempt::Unpadded { extent } else { layout.round_up(extent) };
            let mut caller = Caller::of(&first.user);
            caller.shares = shares(batch, layout.is_packed);
            let shape = replica.shape(self.model.known_inputs(&first.inputs, bucket)?)?;
            let turn = tokio::select! {
                biased;
                turn = replica.scheduler.turn(&caller, shape.estimate.time) => turn,
                () = self.queue.overtaken(replica, &caller.user), if attempt == Attempt::First => {
                    self.queue.put_back(std::mem::take(batch));
                    return Ok(None);
                }
            };
            if batch.iter().all(Call::is_awaited) {
                return Ok(Some((bucket, shape, caller, turn)));
            }
        }
    }

    /// Answers each call with its part of the results. `wanted` has the sorted positions of the outputs that were read,
    /// and `read` has their extent.
    fn answer(
        &self,
        replica: &Replica,
        batch: Vec<Call>,
        read: Extent,
        started: Instant,
        wanted: &[usize],
        finished: &Finished,
    ) {
        let rows = batch.iter().map(|call| call.extent.rows).sum();
        let mut first_row = 0;
        self.statistics.note_run(&batch, started, finished);
        for call in batch {
            let output = |&output: &usize| {
                let port = &self.model.layout.outputs[output];
                let whole = &finished.outputs[wanted.binary_search(&output).map_err(|_| unread())?];
                Ok((port.name.clone(), unpack(port, whole, read, first_row, call.extent)?))
            };
            let outcome = call.outputs.iter().map(output).collect::<Result<_>>().map(|outputs| {
                let run = RunReport::new(replica.scheduler.link.label.clone(), finished.device_time);
                Inference::new(outputs, self.model.version.to_string(), run, rows, finished.is_cache_hit)
            });
            first_row += call.extent.rows;
            call.answer(outcome);
        }
    }
}

/// Divides a batch's bill among its users, in proportion to the rows and lengths that they sent.
fn shares(batch: &[Call], is_packed: bool) -> Vec<(User, f64)> {
    let size = |call: &Call| {
        let rows = if is_packed { 1 } else { call.extent.rows };
        (rows as f64 * call.extent.length as f64).max(1.0)
    };
    let total: f64 = batch.iter().map(size).sum();
    let by_user = batch.chunk_by(|one, other| one.user == other.user);
    by_user.map(|calls| (calls[0].user.clone(), calls.iter().map(size).sum::<f64>() / total)).collect()
}

fn unread() -> Error {
    Reason::Internal.error("an output was not read")
}
