//! Cuts a request's tokenized texts into parts that each fit a batch, runs those, and gathers their rows.

use std::cmp::Reverse;
use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use telegpu_graph::{DType, Error, HostTensor, Reason, Result, Size, refuse};
use telegpu_hub::{SPAN, Sequence};
use telegpu_proto::inference::Inference;

use crate::layout::{Extent, Layout};
use crate::model::Model;
use crate::requester::Requester;
use crate::served::{Served, Urgency};
use crate::text_model::padded;

/// This many of a request's parts wait or run at once, for each instance. That keeps the device busy, and lets the
/// same user's later requests in between.
const PARTS_PER_INSTANCE: usize = 2;

impl Served {
    /// Returns the size of a reply with outputs of these widths, or fails if it does not fit in a message.
    pub(super) fn check_reply(&self, rows: usize, widths: &[usize]) -> Result<u64> {
        let bytes = rows.saturating_mul(widths.iter().sum::<usize>() * size_of::<f32>()) as u64;
        let limit = self.host.limits.max_message;
        if bytes > limit {
            let bytes = Size(bytes);
            let limit = Size(limit);
            refuse!(
                LimitExceeded,
                "the results take {bytes}, and the limit is {limit} (--max-message); send fewer at once"
            );
        }
        Ok(bytes)
    }

    /// `outputs` has each wanted output's position and width. Returns their values, and the report of the largest batch.
    pub(super) async fn run_sequences(
        self: &Arc<Self>,
        requester: &Requester,
        sequences: &[Sequence],
        outputs: &[(usize, usize)],
        urgency: Urgency,
    ) -> Result<(Vec<Vec<f32>>, Inference)> {
        let mut order = Vec::from_iter(0..sequences.len());
        order.sort_by_key(|&text| Reverse(sequences[text].ids.len()));
        let mut parts = cut(&self.model.layout, sequences, &order).into_iter();
        let at_once = PARTS_PER_INSTANCE * self.queue.capacity();
        let mut running = FuturesUnordered::new();
        let mut gathered =
            Vec::from_iter(outputs.iter().map(|(_, width)| vec![0.0; sequences.len() * width]));
        let mut largest: Option<Inference> = None;
        loop {
            for part in parts.by_ref().take(at_once - running.len()) {
                let inputs =
                    inputs_of(&self.model, &Vec::from_iter(part.iter().map(|&text| &sequences[text])))?;
                let wanted = outputs.iter().map(|&(output, _)| output).collect();
                running.push(async move { (part, self.call(requester, inputs, wanted, urgency).await) });
            }
            let Some((part, outcome)) = running.next().await else { break };
            let (mut inference, _charge) =
                outcome.map_err(|error| explain_quota(error, &sequences[part[0]]))?;
            for ((_, rows), (all, &(_, width))) in
                inference.outputs.drain(..).zip(gathered.iter_mut().zip(outputs))
            {
                let rows = rows.cast(DType::F32)?.to_vec::<f32>()?;
                if !rows.iter().all(|value| value.is_finite()) {
                    return Err(self.model.not_finite());
                }
                if rows.len() != part.len() * width {
                    refuse!(Unsupported, "the width of the model's output depends on the text; send tensors");
                }
                for (&text, row) in part.iter().zip(rows.chunks_exact(width)) {
                    all[text * width..][..width].copy_from_slice(row);
                }
            }
            largest =
                largest.filter(|largest| largest.batch_size >= inference.batch_size).or(Some(inference));
        }
        self.statistics.note_tokens(sequences.iter().map(|sequence| sequence.ids.len() as u64).sum());
        Ok((gathered, largest.ok_or_else(|| Error::internal("there was no text to run"))?))
    }
}

/// The worker names some tensor inside the model, which means nothing to a caller who sent a text.
fn explain_quota(error: Error, longest: &Sequence) -> Error {
    if error.reason() != Reason::QuotaExceeded {
        return error;
    }
    Reason::QuotaExceeded.error(format!(
        "a text of {} tokens is past the lengths that the server keeps warm, and its plan does not fit in your memory quota; shorten it, or ask the admin for more",
        longest.ids.len()
    ))
}

fn inputs_of(model: &Model, sequences: &[&Sequence]) -> Result<Vec<HostTensor>> {
    let Some(vocabulary) = &model.vocabulary else {
        let names = model.layout.inputs.iter().map(|port| port.name.clone());
        return model.check_inputs(names.zip(padded(&model.layout.inputs, sequences)?).collect());
    };
    sequences.iter().try_for_each(|sequence| vocabulary.check(sequence))?;
    vocabulary.pack(sequences)
}

/// `order` has the texts from the longest to the shortest. A part takes only those that need the same kind of plan.
fn cut<'o>(layout: &Layout, sequences: &[Sequence], mut order: &'o [usize]) -> Vec<&'o [usize]> {
    let extent_of = |text: usize| Extent { rows: 1, length: sequences[text].ids.len() as u64 };
    let kind_of = |text| match extent_of(text) {
        Extent { length, .. } if layout.is_packed => length.div_ceil(SPAN).next_power_of_two(),
        extent => layout.round_up(extent).length,
    };
    let mut parts = Vec::new();
    while let [first, others @ ..] = order {
        let mut filled = extent_of(*first);
        let followers = others.iter().take_while(|&&text| {
            filled = layout.joined(filled, extent_of(text));
            kind_of(text) == kind_of(*first) && layout.is_batchable(filled)
        });
        let (part, rest) = order.split_at(1 + followers.count());
        parts.push(part);
        order = rest;
    }
    parts
}
