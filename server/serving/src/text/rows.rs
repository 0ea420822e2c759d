//! Lets a model for packed texts take the padded rows of token ids that a caller's own tokenizer gives.

use std::sync::Arc;

use telegpu_graph::{Error, HostTensor, Quoted, Result, refuse};
use telegpu_hub::{Sequence, Vocabulary};
use telegpu_proto::inference::Inference;
use telegpu_runtime::leases::Charge;

use crate::requester::Requester;
use crate::served::{Served, Urgency};
use crate::text_model::{IDS, MASK, TYPES};

/// Inputs of more bytes than this are unpadded on a background thread.
const FEW_BYTES: u64 = 32 << 10;

impl Served {
    pub(crate) async fn infer_on_rows(
        self: &Arc<Self>,
        requester: &Requester,
        vocabulary: Vocabulary,
        inputs: Vec<(String, HostTensor)>,
        names: Vec<String>,
        urgency: Urgency,
    ) -> Result<(Inference, Arc<Charge>)> {
        let input_bytes: u64 = inputs.iter().map(|(_, values)| values.spec().bytes()).sum();
        let inputs = self.model.arrange(inputs)?;
        let rows = check_shapes(&inputs)?;
        let ports = &self.model.layout.outputs;
        let outputs = self.model.find_outputs(&names)?;
        let widths = Vec::from_iter(outputs.iter().map(|&output| ports[output].shape()[1] as usize));
        let charge = requester.backlog.charge(input_bytes + self.check_reply(rows, &widths)?);
        let sequences =
            requester.compute(input_bytes > FEW_BYTES, move || unpadded(&vocabulary, &inputs, rows)).await?;
        let outputs = Vec::from_iter(outputs.into_iter().zip(widths));
        let (values, mut inference) = self.run_sequences(requester, &sequences, &outputs, urgency).await?;
        for ((output, width), values) in outputs.into_iter().zip(values) {
            inference.outputs.push((ports[output].name.clone(), HostTensor::new([rows, width], values)?));
        }
        Ok((inference, charge))
    }
}

/// Returns the number of rows. Only the ids are required.
fn check_shapes(inputs: &[Option<HostTensor>]) -> Result<usize> {
    let Some(ids) = &inputs[0] else { refuse!(InvalidRequest, "the model needs the input {IDS}; add it") };
    let &[rows @ (1..), 1..=u64::MAX] = ids.shape() else {
        refuse!(ShapeMismatch, "{IDS} is {}; make it rows × tokens, with at least one of each", ids.spec());
    };
    for (name, values) in [IDS, MASK, TYPES].into_iter().zip(inputs) {
        match values {
            Some(values) if values.dtype().is_float() => {
                refuse!(TypeMismatch, "input {} is {}; make it i64", Quoted(name), values.dtype())
            }
            Some(values) if values.shape() != ids.shape() => {
                refuse!(
                    ShapeMismatch,
                    "input {} is {}, and {IDS} is {}; they must agree",
                    Quoted(name),
                    values.spec(),
                    ids.spec()
                )
            }
            _ => {}
        }
    }
    Ok(rows as usize)
}

fn unpadded(vocabulary: &Vocabulary, inputs: &[Option<HostTensor>], rows: usize) -> Result<Vec<Sequence>> {
    let length = inputs[0].as_ref().map_or(0, |ids| ids.shape()[1]);
    let sequence = |row: u64| {
        let mut sequence = Sequence::default();
        for position in row * length..(row + 1) * length {
            let [id, mask, kind] =
                [0, 1, 2].map(|input| Some(inputs[input].as_ref()?.at(position).to::<i64>()));
            match mask.unwrap_or(1) {
                0 => continue,
                1 => {}
                _ => refuse!(
                    InvalidRequest,
                    "{MASK} has other values than 0 and 1; send 1 for a token, and 0 for padding"
                ),
            }
            sequence.ids.push(narrowed(IDS, id, vocabulary.ids)?);
            sequence
                .types
                .extend(vocabulary.types.map(|types| narrowed::<u8>(TYPES, kind, types)).transpose()?);
        }
        match sequence.ids.len() as u64 {
            0 => refuse!(InvalidRequest, "{MASK} hides every token of row {row}; leave the row out"),
            tokens if tokens > vocabulary.longest => refuse!(
                ShapeMismatch,
                "the length is {tokens}, and the longest that the model takes is {}; shorten or split the sequence",
                vocabulary.longest
            ),
            _ => Ok(sequence),
        }
    };
    (0..rows as u64).map(sequence).collect()
}

fn narrowed<T: TryFrom<i64>>(input: &str, index: Option<i64>, limit: u64) -> Result<T> {
    let index = index.unwrap_or(0);
    T::try_from(index)
        .ok()
        .filter(|_| (index as u64) < limit)
        .ok_or_else(|| out_of_range(input, index, limit))
}

fn out_of_range(input: &str, index: i64, limit: u64) -> Error {
    let problem = format!("input {} has {index}; each must be from 0 to {}", Quoted(input), limit - 1);
    telegpu_graph::Reason::IndexOutOfRange.error(problem)
}
