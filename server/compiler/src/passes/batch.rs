//! Gathers small independent loops with the same code into one step, as an optimiser has for each of its tensors.

use std::hash::{BuildHasher, Hash, Hasher};
use std::mem::discriminant;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::lower::Draft;
use super::timeline::{Slot, Timeline};
use crate::ir::{Loop, Op, Step};

/// The arguments of about this many loops fit one launch of a kernel.
pub const MOST_LOOPS: usize = 32;
/// A loop with more points takes so long that its launch costs little.
const MOST_POINTS: u64 = 1 << 22;
/// The loops of a step all hold their memory at once.
const MOST_POINTS_IN_A_STEP: u64 = 1 << 25;

pub fn run(drafts: Vec<Draft>) -> Vec<Draft> {
    let mut timeline = Timeline::default();
    let mut latest_like: HashMap<u64, Slot> = HashMap::default();
    for mut draft in drafts {
        let arrival = timeline.arrival(&draft.step);
        let signature = signature(&draft);
        let is_independent = |slot: &Slot| arrival.after.last().is_none_or(|latest| latest < slot);
        let slot = signature.and_then(|signature| latest_like.get(&signature).copied());
        let slot = slot.filter(|slot| is_independent(slot) && timeline.is_recent(*slot));
        match slot.filter(|&slot| timeline.draft(slot).is_some_and(|batch| try_join(batch, &mut draft))) {
            Some(slot) => timeline.settle(arrival, slot),
            None => {
                let slot = timeline.push(draft, arrival);
                latest_like.extend(signature.map(|signature| (signature, slot)));
            }
        }
    }
    timeline.finish()
}

fn try_join(batch: &mut Draft, draft: &mut Draft) -> bool {
    let (Step::Loops(loops), Step::Loops(added)) = (&mut batch.step, &mut draft.step) else { return false };
    let points: u64 = loops.iter().chain(&*added).map(Loop::points).sum();
    let has_room = loops.len() < MOST_LOOPS && points <= MOST_POINTS_IN_A_STEP && batch.phase == draft.phase;
    if has_room {
        loops.append(added);
        batch.origins.append(&mut draft.origins);
    }
    has_room
}

/// Hashes a loop's code without its sizes, places and constants. A collision only makes a step of unlike loops.
fn signature(draft: &Draft) -> Option<u64> {
    let [code] = draft.step.loops() else { return None };
    if draft.isolated_to.is_some() || code.points() > MOST_POINTS {
        return None;
    }
    let mut hasher = FixedState::default().build_hasher();
    (draft.phase, code.stores.len()).hash(&mut hasher);
    for value in &code.values {
        let function = if let Op::Apply(function, _) = value.op { Some(function) } else { None };
        (value.dtype, discriminant(&value.op), function).hash(&mut hasher);
        value.op.operands().for_each(|operand| operand.hash(&mut hasher));
    }
    Some(hasher.finish())
}
