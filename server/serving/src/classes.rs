//! Triton's classification extension, which gives an output's highest values as `VALUE:INDEX:LABEL`.

use telegpu_graph::{HostTensor, Quoted, Result, Scalar, Size, refuse};
use telegpu_proto::inference::{Inference, ModelInferResponse, TensorMetadata};

use crate::model::Model;

/// Encodes a reply, with classes in place of the outputs at these positions. Its work grows with the outputs, so call it
/// away from the connections' threads.
pub fn encode_with_classes(
    model: &Model,
    inference: Inference,
    class_counts: &[(usize, u64)],
    max_bytes: u64,
) -> Result<ModelInferResponse> {
    let outputs = inference.outputs.clone();
    let mut response = inference.encode(model.name.clone());
    for &(position, count) in class_counts {
        let (name, values) = &outputs[position];
        let (rows, row_shape) = match values.shape() {
            [rows, rest @ ..] if model.signature.max_batch_size > 0 => (Some(*rows), rest),
            whole => (None, whole),
        };
        let classes = row_shape.iter().fold(1, |all: u64, &extent| all.saturating_mul(extent));
        let count = count.min(classes);
        let labels = model.config.labels.get(name).map_or(&[][..], |labels| labels);
        response.raw_output_contents[position].clear();
        let others: u64 = response.raw_output_contents.iter().map(|bytes| bytes.len() as u64).sum();
        let mut strings = Vec::new();
        for row in 0..if count == 0 { 0 } else { rows.unwrap_or(1) } {
            for class in highest(values, row * classes, classes, count as usize) {
                let text = describe(values.at(row * classes + class), class, labels);
                strings.extend((text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()));
                if others + strings.len() as u64 > max_bytes {
                    let limit = Size(max_bytes);
                    refuse!(
                        LimitExceeded,
                        "the classes of {} do not fit in a message of {limit}; ask for fewer",
                        Quoted(name)
                    );
                }
            }
        }
        let shape = rows.into_iter().chain([count]).map(|extent| extent as i64).collect();
        response.outputs[position] =
            TensorMetadata { name: name.clone(), datatype: "BYTES".to_owned(), shape };
        response.raw_output_contents[position] = strings.into();
    }
    Ok(response)
}

/// Gives the best classes of a row, best first. Of equal values the first wins, and NaN comes last.
fn highest(values: &HostTensor, start: u64, classes: u64, count: usize) -> impl Iterator<Item = u64> {
    // A reply has under 4 GiB, so its positions fit in 32 bits.
    let mut order = Vec::from_iter(0..classes as u32);
    let rank = |one: &u32, other: &u32| {
        let [first, second] = [one, other].map(|&class| values.at(start + u64::from(class)));
        let by_value = match (first, second) {
            (Scalar::Float(first), Scalar::Float(second)) => {
                second.partial_cmp(&first).unwrap_or_else(|| first.is_nan().cmp(&second.is_nan()))
            }
            _ => second.whole().cmp(&first.whole()),
        };
        by_value.then(one.cmp(other))
    };
    order.select_nth_unstable_by(count - 1, rank);
    order.truncate(count);
    order.sort_unstable_by(rank);
    order.into_iter().map(u64::from)
}

fn describe(value: Scalar, class: u64, labels: &[String]) -> String {
    let value = match value {
        Scalar::Float(value) => format!("{value:.6}"),
        Scalar::Int(value) => value.to_string(),
        Scalar::Unsigned(value) => value.to_string(),
    };
    match labels.get(class as usize).filter(|label| !label.is_empty()) {
        Some(label) => format!("{value}:{class}:{label}"),
        None => format!("{value}:{class}"),
    }
}
