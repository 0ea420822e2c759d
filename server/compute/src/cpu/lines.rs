//! Reductions, scans and normalisations, in f64 or i64.

use telegpu_graph::ops::LineKind;
use telegpu_graph::{Element, Result, Scalar, with_element};

use super::memory::Frozen;
use crate::plan::LineStep;

pub fn run(step: &LineStep, bindings: &Frozen) -> Result<()> {
    with_element!(step.dtype, T => run_on::<T>(step, bindings))
}

fn run_on<T: Element>(step: &LineStep, bindings: &Frozen) -> Result<()> {
    let (input, output) = (bindings.memory(step.input)?, bindings.memory(step.output)?);
    let [scale, bias] =
        [step.scale, step.bias].map(|place| place.map(|place| bindings.memory(place)).transpose());
    let (scale, bias) = (scale?, bias?);
    let [scale, bias] = [&scale, &bias].map(|memory| memory.as_ref().map(|memory| memory.read::<T>()));
    let (input, mut output) = (input.read::<T>(), output.write::<u8>());
    let (length, inner) = (step.length as usize, step.inner as usize);

    for line in 0..step.outer as usize * inner {
        let positions = (0..length).map(|along| (line / inner * length + along) * inner + line % inner);
        let values = positions.clone().map(|at| input[at]);
        let floats = values.clone().map(T::to_f64);
        if let LineKind::ArgMax { takes_last } = step.kind {
            bytemuck::cast_slice_mut(&mut output)[line] = largest(values, takes_last).0 as i64;
            continue;
        }
        let output: &mut [T] = bytemuck::cast_slice_mut(&mut output);
        match step.kind {
            LineKind::Sum => output[line] = values.fold(zero::<T>(), add).to(),
            LineKind::Mean => {
                output[line] = match values.fold(zero::<T>(), add) {
                    Scalar::Int(sum) => T::from_i64(sum / length as i64),
                    Scalar::Float(sum) => T::from_f64(sum / length as f64),
                }
            }
            LineKind::Max | LineKind::ArgMax { .. } => output[line] = largest(values, false).1,
            LineKind::CumSum { exclusive, reverse } => {
                let mut sum = zero::<T>();
                let mut visit = |at: usize| {
                    let before = sum;
                    sum = add(sum, input[at]);
                    output[at] = if exclusive { before } else { sum }.to();
                };
                if reverse { positions.rev().for_each(&mut visit) } else { positions.for_each(&mut visit) }
            }
            LineKind::Softmax | LineKind::AttentionWeights { .. } => {
                positions
                    .zip(softmax(step.kind, line, floats))
                    .for_each(|(at, weight)| output[at] = T::from_f64(weight));
            }
            LineKind::Normalize { centers, epsilon } => {
                let mean = if centers { floats.clone().sum::<f64>() / length as f64 } else { 0.0 };
                let spread = (floats.map(|value| (value - mean).powi(2)).sum::<f64>() / length as f64
                    + epsilon)
                    .sqrt();
                for (along, at) in positions.enumerate() {
                    let [scale, bias] = [(&scale, 1.0), (&bias, 0.0)]
                        .map(|(line, absent)| line.as_ref().map_or(absent, |line| line[along].to_f64()));
                    output[at] = T::from_f64((input[at].to_f64() - mean) / spread * scale + bias);
                }
            }
        }
    }
    Ok(())
}

fn zero<T: Element>() -> Scalar {
    Scalar::of(T::zeroed())
}

fn add<T: Element>(sum: Scalar, value: T) -> Scalar {
    match sum {
        Scalar::Int(sum) => Scalar::Int(sum.wrapping_add(value.to_i64())),
        Scalar::Float(sum) => Scalar::Float(sum + value.to_f64()),
    }
}

/// With its position. As in NumPy, NaN is larger than any number.
fn largest<T: Element>(values: impl Iterator<Item = T>, takes_last: bool) -> (usize, T) {
    let exceeds = |x: T, y: T| match (Scalar::of(x), Scalar::of(y)) {
        (Scalar::Float(x), Scalar::Float(y)) => x > y || (x.is_nan() && !y.is_nan()),
        _ => x.to_i64() > y.to_i64(),
    };
    let better = |best: (usize, T), next: (usize, T)| {
        if exceeds(next.1, best.1) || (takes_last && !exceeds(best.1, next.1)) { next } else { best }
    };
    values.enumerate().reduce(better).unwrap_or((0, T::zeroed()))
}

fn softmax(
    kind: LineKind,
    line: usize,
    values: impl Iterator<Item = f64> + Clone,
) -> impl Iterator<Item = f64> {
    let last_seen = match kind {
        LineKind::AttentionWeights { queries: queries @ 1.. } => line % queries as usize,
        _ => usize::MAX,
    };
    let values = values
        .enumerate()
        .map(move |(along, value)| if along <= last_seen { value } else { f64::NEG_INFINITY });
    let most = largest(values.clone(), false).1;
    let sum: f64 = values.clone().map(|value| (value - most).exp()).sum();
    let is_masked_whole = kind != LineKind::Softmax && most == f64::NEG_INFINITY;
    values.map(move |value| if is_masked_whole { 0.0 } else { (value - most).exp() / sum })
}
