//! Lets values whose lives do not overlap share a scratch buffer.

use std::collections::BTreeSet;

use super::{Place, Plan};

pub fn reuse_scratch(plan: &mut Plan) {
    let needed = std::mem::take(&mut plan.scratch_bytes);
    let mut last_use = vec![0; needed.len()];
    for (position, step) in plan.steps.iter_mut().enumerate() {
        scratch_indices(step.places_mut()).for_each(|value| last_use[*value] = position);
    }

    let mut buffer_of = vec![None; needed.len()];
    let mut idle = BTreeSet::new();
    for (position, step) in plan.steps.iter_mut().enumerate() {
        let mut ended = Vec::new();
        for index in scratch_indices(step.places_mut()) {
            let value = *index;
            *index = *buffer_of[value]
                .get_or_insert_with(|| take_buffer(&mut idle, &mut plan.scratch_bytes, needed[value]));
            if last_use[value] == position {
                ended.push(*index);
            }
        }
        idle.extend(ended.into_iter().map(|buffer| (plan.scratch_bytes[buffer], buffer)));
    }
}

fn scratch_indices(places: Vec<&mut Place>) -> impl Iterator<Item = &mut usize> {
    places.into_iter().filter_map(|place| if let Place::Scratch(index) = place { Some(index) } else { None })
}

/// The smallest idle buffer that is large enough, else the largest one, grown, else a new one.
fn take_buffer(idle: &mut BTreeSet<(u64, usize)>, sizes: &mut Vec<u64>, bytes: u64) -> usize {
    let Some(&(size, buffer)) = idle.range((bytes, 0)..).next().or(idle.last()) else {
        sizes.push(bytes);
        return sizes.len() - 1;
    };
    idle.remove(&(size, buffer));
    sizes[buffer] = size.max(bytes);
    buffer
}
