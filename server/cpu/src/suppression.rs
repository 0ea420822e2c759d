//! Non-maximum suppression, with the classes spread over the cores.

use rayon::prelude::*;
use telegpu_compiler::ir::SuppressionStep;
use telegpu_graph::Result;

use crate::memory::CapturedBindings;

pub fn run(step: &SuppressionStep, bindings: &CapturedBindings) -> Result<()> {
    let [batch, classes, boxes, most] =
        [step.batch, step.classes, step.boxes, step.most].map(|extent| extent as usize);
    let [corners, scores, output] =
        [bindings.memory(step.corners)?, bindings.memory(step.scores)?, bindings.memory(step.output)?];
    let limit = bindings.memory(step.overlap)?.read::<f32>()[0];
    let [corners, scores] = [corners.read::<f32>(), scores.read::<f32>()];
    let corners = corners.as_chunks::<4>().0;
    let mut output = output.write::<i64>();
    let by_class = output[..batch * classes * most].par_chunks_mut(most).zip(scores.par_chunks(boxes));
    by_class.enumerate().for_each(|(class, (kept, scores))| {
        let corners = &corners[class / classes * boxes..][..boxes];
        let mut candidates = Vec::from_iter((0..boxes).filter(|&number| !scores[number].is_nan()));
        // Adding 0 makes both zeros one score.
        candidates.sort_by(|&one, &other| (scores[other] + 0.0).total_cmp(&(scores[one] + 0.0)));
        kept.fill(-1);
        let mut count = 0;
        for candidate in candidates {
            if count < most
                && !kept[..count]
                    .iter()
                    .any(|&best| overlap(corners[best as usize], corners[candidate]) > limit)
            {
                kept[count] = candidate as i64;
                count += 1;
            }
        }
    });
    Ok(())
}

/// Returns the intersection over the union. Two empty boxes give NaN, which suppresses nothing.
fn overlap(one: [f32; 4], other: [f32; 4]) -> f32 {
    let area = |corners: [f32; 4]| (corners[2] - corners[0]) * (corners[3] - corners[1]);
    let shared = |axis: usize| (one[axis + 2].min(other[axis + 2]) - one[axis].max(other[axis])).max(0.0);
    let intersection = shared(0) * shared(1);
    intersection / (area(one) + area(other) - intersection)
}
