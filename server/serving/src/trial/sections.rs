//! Tests whether `[padding]` and `[batching]` leave a model's results as they are.

use std::time::Duration;

use telegpu_graph::{DType, HostTensor, Reason, Result};
use telegpu_proto::v1::TrialKind;

use super::difference;
use super::difference::{Pair, Ties, WHOLLY_DIFFERENT};
use super::runner::{Case, Runner};
use super::samples::FloatRange;
use crate::layout::Extent;
use crate::model::Model;
use crate::replica::is_failed_check;

/// How many requests run at a short length. They cost little, and keep one unlucky result from deciding.
pub const SHORT_CASES: usize = 3;

/// What one trial found.
#[derive(Clone, Copy)]
pub struct Measured {
    pub difference: f64,
    pub limit: f64,
    /// The longest sequence that the trial ran.
    pub length: u64,
}

/// The short requests are padded by no more than this, so that a long first bucket does not slow the load.
const SHORT_PADDING: u64 = 16;
/// Three requests leave one spare row in a batch of four.
const SMALL_BATCH: u64 = 3;
const LARGE_BATCH: u64 = 64;
/// A large or long batch seldom shows more than a small one, so it runs only if it is estimated below this.
const QUICK_RUN: Duration = Duration::from_millis(200);

/// Large values magnify rounding, as in a sharp softmax, so with them only a difference of this size counts.
const GROSS_DIFFERENCE: f64 = 0.1;

#[derive(Clone, Copy)]
pub enum Section {
    Padding,
    Batching,
}

/// Some requests that run once each by themselves, and once together as a batch of `rows` rows.
struct Round {
    length: u64,
    cases: usize,
    /// The number of rows in a batch. The cases are repeated to fill them.
    rows: u64,
    /// The length that the cases are padded to, or `None` for no padding.
    padded_length: Option<u64>,
    floats: &'static [FloatRange],
}

impl Section {
    pub fn all_of(model: &Model) -> Vec<Self> {
        let padding = model.config.padding.as_ref().map(|_| Section::Padding);
        let batching = model.config.batching.as_ref().map(|_| Section::Batching);
        padding.into_iter().chain(batching).collect()
    }

    pub fn kind(self) -> TrialKind {
        match self {
            Section::Padding => TrialKind::Padding,
            Section::Batching => TrialKind::Batching,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Section::Padding => "[padding]",
            Section::Batching => "[batching]",
        }
    }

    /// Runs this section's short and long rounds. `precision_error` is how far this form of the model is
    /// known to lie from f32.
    pub async fn try_fully(self, runner: &Runner, precision_error: f64) -> Result<Measured> {
        let mut rounds = self.short_rounds(runner);
        let (_, ties) = rounding_of(runner)?;
        let given_inputs = &runner.model.graph.inputs()[..runner.model.layout.inputs.len()];
        // Large values are tried only in full precision, since in 16 bits they would let rounding alone
        // decide a softmax.
        if ties == Ties::Hold && given_inputs.iter().any(|input| input.dtype.is_float()) {
            let varied = |round| Round { floats: FloatRange::VARIED, ..round };
            rounds.extend(self.short_rounds(runner).into_iter().map(varied));
        }
        rounds.extend(self.long_rounds(runner));
        measure(runner, rounds, precision_error).await
    }

    pub async fn try_briefly(self, runner: &Runner, precision_error: f64) -> Result<Measured> {
        measure(runner, self.short_rounds(runner), precision_error).await
    }

    fn short_rounds(self, runner: &Runner) -> Vec<Round> {
        match self {
            Section::Padding => {
                let Some(&(shortest, bucket)) = padded_ranges(runner).first() else { return Vec::new() };
                // One token is the likeliest to be outweighed by padding, and several can affect one another.
                let lengths = [shortest, shortest + 2].into_iter().filter(|&length| length < bucket);
                let padded_length = Some(bucket.min(shortest + SHORT_PADDING - 1));
                lengths
                    .map(|length| Round {
                        length,
                        cases: SHORT_CASES,
                        rows: 1,
                        padded_length,
                        floats: FloatRange::USUAL,
                    })
                    .collect()
            }
            Section::Batching => vec![batch(runner, SMALL_BATCH, runner.short_length())],
        }
    }

    fn long_rounds(self, runner: &Runner) -> Vec<Round> {
        match self {
            Section::Padding => {
                let longest = runner.long_length();
                let mut ranges = padded_ranges(runner);
                ranges.retain(|&(_, bucket)| bucket <= longest);
                let last = ranges.pop();
                ranges.retain(|&(_, bucket)| runner.can_afford(1, bucket, QUICK_RUN));
                let round = |(length, bucket)| Round {
                    length,
                    cases: 1,
                    rows: 1,
                    padded_length: Some(bucket),
                    floats: FloatRange::USUAL,
                };
                ranges.into_iter().chain(last).map(round).collect()
            }
            Section::Batching => {
                let large = batch(runner, LARGE_BATCH, runner.short_length());
                let long = batch(runner, SMALL_BATCH, runner.long_length());
                let is_quick = |round: &Round| runner.can_afford(round.rows, round.length, QUICK_RUN);
                [large, long].into_iter().filter(is_quick).collect()
            }
        }
    }
}

/// Finds a node whose result keeps its shape while an operand grows with the batch, as a maximum of all elements does.
/// That needs only shapes, so it works where no made-up request does.
pub fn node_across_rows(model: &Model) -> Option<&str> {
    let Model { graph, layout, sequence, .. } = model;
    let [one, two] = [1, 2].map(|rows| {
        let inputs =
            layout.stand_ins(graph, layout.round_up(Extent { rows, length: sequence.short }), sequence.short);
        graph.concretize(&model.with_weights(&inputs.ok()?)).ok()
    });
    let (one, two) = one.zip(two)?;
    let grows = |value| one.spec(value) != two.spec(value);
    let mut floats = graph.results().filter(|&(value, _)| one.spec(value).dtype().is_float());
    let (_, node) = floats.find(|&(value, node)| !grows(value) && node.operands().any(grows))?;
    Some(&node.name)
}

/// Returns, for each padded length, the shortest request that is padded to it and then the length itself.
fn padded_ranges(runner: &Runner) -> Vec<(u64, u64)> {
    let lengths = &runner.model.layout.lengths;
    let shortest = [0].iter().chain(lengths).map(|below| below + 1);
    shortest.zip(lengths.iter().copied()).filter(|(shortest, bucket)| shortest < bucket).collect()
}

fn batch(runner: &Runner, most_rows: u64, length: u64) -> Round {
    let rows = runner.model.layout.max_batch_size().unwrap_or(1).min(most_rows);
    Round { length, cases: SHORT_CASES, rows, padded_length: None, floats: FloatRange::USUAL }
}

/// Runs the rounds, and returns the largest difference. A round that cannot run is skipped, and it fails only
/// if none can.
async fn measure(runner: &Runner, rounds: Vec<Round>, precision_error: f64) -> Result<Measured> {
    let (rounding, ties) = rounding_of(runner)?;
    // Two runs that each lie some way from f32 may lie twice as far from one another.
    let mut measured = Measured { difference: 0.0, limit: rounding.max(2.0 * precision_error), length: 0 };
    let mut obstacle = None;
    for round in rounds {
        match round.difference(runner, ties).await {
            Ok(difference) => {
                measured.difference = measured.difference.max(difference);
                measured.length = measured.length.max(round.padded_length.unwrap_or(round.length));
            }
            Err(error) => obstacle = obstacle.or(Some(error)),
        }
        if measured.differs() {
            break;
        }
    }
    obstacle.filter(|_| measured.length == 0).map_or(Ok(measured), Err)
}

/// Returns how far two runs may differ by rounding alone, since another shape has other kernels, which add in
/// another order.
fn rounding_of(runner: &Runner) -> Result<(f64, Ties)> {
    let concrete = runner.model.concretize(runner.short_length())?;
    let has =
        |is_wanted: fn(DType) -> bool| concrete.values.iter().any(|value| is_wanted(value.spec.dtype()));
    Ok(if has(|dtype| dtype == DType::BF16 || dtype.is_fp8()) {
        (0.05, Ties::MayFlip)
    } else if has(|dtype| dtype == DType::F16) {
        (0.01, Ties::MayFlip)
    } else {
        // Roundings fall either way, so their sum grows with the root of their count.
        let nodes = runner.model.graph.nodes().len() as f64;
        (32.0 * f64::from(f32::EPSILON) * nodes.sqrt(), Ties::Hold)
    })
}

impl Round {
    async fn difference(&self, runner: &Runner, ties: Ties) -> Result<f64> {
        let cases = runner.cases(self.length, self.cases, self.floats).await?;
        match self.run_packed(runner, &cases).await {
            Ok(pairs) => {
                let difference = difference::measure(pairs, ties).await?;
                let is_rounding = self.floats == FloatRange::VARIED && difference < GROSS_DIFFERENCE;
                Ok(if is_rounding { 0.0 } else { difference })
            }
            // Each case has already run by itself, so the packing must be what the model does not accept.
            Err(error) if is_failed_check(&error) || error.reason() == Reason::ShapeMismatch => {
                Ok(WHOLLY_DIFFERENT)
            }
            Err(error) => Err(error),
        }
    }

    async fn run_packed(&self, runner: &Runner, cases: &[Case]) -> Result<Vec<Pair>> {
        let layout = &runner.model.layout;
        let rows = self.rows as usize;
        let requests = Vec::from_iter(cases.iter().cycle().take(rows.max(cases.len())));
        let mut pairs = Vec::new();
        for batch in requests.chunks(rows) {
            let inputs: Vec<&[HostTensor]> = batch.iter().map(|case| &case.inputs[..]).collect();
            let own = layout.extent_of(inputs[0])?;
            let bucket = Extent {
                rows: layout.round_up(Extent { rows: batch.len() as u64, ..own }).rows,
                length: self.padded_length.unwrap_or(own.length),
            };
            let results = runner.run_packed(&inputs, bucket).await?;
            pairs.extend(batch.iter().map(|case| case.outputs.clone()).zip(results));
        }
        Ok(pairs)
    }
}
