//! Fuses loops that pass values to each other, or that read the same elements, so that those stay in registers.

use std::cmp::Reverse;

use super::lower::{Draft, Phase};
use super::merge::{Merger, Pairing};
use super::simplify::simplify;
use super::timeline::{Arrival, Slot, Timeline};
use crate::ir::{Load, Loop, Step};

/// At most this many earlier steps are tried for each, which keeps the pass linear.
const MOST_CANDIDATES: usize = 8;
/// Shorter runs would each write only parts of the memory's sectors.
const SHORTEST_SCATTERED_BYTES: u64 = 64;

pub fn run(drafts: Vec<Draft>, scratch_buffers: usize) -> Vec<Draft> {
    let mut fusion = Fusion { timeline: Timeline::default(), merger: Merger::new(&drafts, scratch_buffers) };
    drafts.into_iter().for_each(|draft| fusion.add(draft));
    let mut drafts = fusion.timeline.finish();
    // A value that only dropped code read is dropped as well, so the readers come first.
    drafts.reverse();
    drafts.retain_mut(|draft| {
        let Step::Loops(loops) = &mut draft.step else { return true };
        loops.iter_mut().for_each(|code| simplify(code, &mut fusion.merger));
        loops.retain(|code| !code.stores.is_empty() || !code.failures.is_empty());
        !loops.is_empty()
    });
    drafts.reverse();
    drafts
}

struct Fusion {
    timeline: Timeline,
    merger: Merger,
}

impl Fusion {
    fn add(&mut self, mut draft: Draft) {
        let mut arrival = self.timeline.arrival(&draft.step);
        for slot in self.candidates(&draft, &arrival) {
            let is_dependent = arrival.after.contains(&slot);
            let can_move_up = arrival.can_move_up_to(slot);
            let can_move_down = self.timeline.can_move_down(slot);
            let Some(earlier) = self.timeline.draft(slot).filter(|_| can_move_up || can_move_down) else {
                continue;
            };
            let Some(pairing) = pair(earlier, &mut draft, is_dependent) else { continue };
            if !can_move_down {
                absorb(&mut self.merger, earlier, draft, &pairing);
                return self.timeline.settle(arrival, slot);
            }
            // Moving the earlier step down leaves the pair free to take in further steps.
            if let Some(mut earlier) = self.timeline.take(slot, &mut arrival) {
                absorb(&mut self.merger, &mut earlier, draft, &pairing);
                draft = earlier;
            }
        }
        self.timeline.push(draft, arrival);
    }

    /// Lists the steps that this one depends on, and the recent ones that read what it reads, with the latest first.
    fn candidates(&mut self, draft: &Draft, arrival: &Arrival) -> Vec<Slot> {
        let Some(code) = only_loop(draft) else { return Vec::new() };
        let mut slots = Vec::from_iter(arrival.after.iter().rev().take(MOST_CANDIDATES).copied());
        for load in code.loads() {
            let reader = self.timeline.latest_reader(load.access.place);
            slots.extend(reader.filter(|&reader| self.timeline.is_recent(reader)));
        }
        slots.sort_unstable_by_key(|&slot| Reverse(slot));
        slots.dedup();
        slots.truncate(MOST_CANDIDATES);
        slots
    }
}

fn only_loop(draft: &Draft) -> Option<&Loop> {
    if let [code] = draft.step.loops() { Some(code) } else { None }
}

fn pair(earlier: &Draft, later: &mut Draft, is_dependent: bool) -> Option<Pairing> {
    let may_mix = earlier.isolated_to == later.isolated_to && earlier.phase == later.phase;
    if !may_mix || later.phase == Phase::Overwrite {
        return None;
    }
    let writer = only_loop(earlier)?;
    let reader = only_loop(later)?;
    if let Some(pairing) = Pairing::of(writer, reader) {
        return (is_dependent || pairing.shares_a_load).then_some(pairing);
    }
    let reordered = in_order_of_writing(writer, reader)?;
    let pairing = Pairing::of(writer, &reordered)?;
    later.step = Step::Loops(vec![reordered]);
    Some(pairing)
}

/// Makes a loop that permutes another's result visit that in its own order, and scatter its stores instead.
fn in_order_of_writing(writer: &Loop, reader: &Loop) -> Option<Loop> {
    let is_written = |load: &&Load| writer.stores.iter().any(|store| store.access.place == load.access.place);
    let access = &reader.loads().find(is_written)?.access;
    let strides = &access.position.strides;
    let run_bytes = reader.axes.last()?.extent * access.dtype.size() as u64;
    let keeps_long_runs = strides.last() == Some(&1) && run_bytes >= SHORTEST_SCATTERED_BYTES;
    let is_permuted = !strides.is_sorted_by_key(Reverse) && !strides.contains(&0);
    (keeps_long_runs && is_permuted && !reader.has_lines()).then(|| {
        let mut reordered = reader.clone();
        reordered.sort_axes(|axis| Reverse(strides[axis]));
        reordered
    })
}

fn absorb(merger: &mut Merger, earlier: &mut Draft, mut later: Draft, pairing: &Pairing) {
    earlier.origins.append(&mut later.origins);
    if let (Step::Loops(first), Step::Loops(mut second)) = (&mut earlier.step, later.step) {
        merger.merge(&mut first[0], second.remove(0), pairing);
    }
}
