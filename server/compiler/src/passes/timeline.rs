//! Keeps steps in an order in which they can run, while passes move them together.

use foldhash::HashMap;

use super::lower::Draft;
use crate::ir::{Place, Step};

/// The position of a step in the timeline.
pub type Slot = usize;

#[derive(Default)]
pub struct Timeline {
    entries: Vec<Entry>,
    histories: HashMap<Place, History>,
    /// The first slot after the latest step that is not a loop.
    since_last_call: Slot,
}

struct Entry {
    draft: Option<Draft>,
    /// The slot that holds its work now, which is its own until it is taken out.
    moved_to: Slot,
    after: Vec<Slot>,
    has_followers: bool,
}

#[derive(Default)]
struct History {
    writer: Option<Slot>,
    /// The readers since that write.
    readers: Vec<Slot>,
}

/// A step that has yet to get its slot.
pub struct Arrival {
    /// The slots that it must follow, in rising order.
    pub after: Vec<Slot>,
    places: Vec<(Place, bool)>,
    /// The slots whose steps it has taken in.
    absorbed: Vec<Slot>,
}

impl Timeline {
    pub fn arrival(&mut self, step: &Step) -> Arrival {
        let places = step.places();
        let mut after = Vec::new();
        for (place, is_written) in &places {
            if let Some(history) = self.histories.get(place) {
                after.extend(history.writer);
                after.extend(if *is_written { &history.readers[..] } else { &[] });
            }
        }
        Arrival { after: self.current(after), places, absorbed: Vec::new() }
    }

    /// Finds where the work of these slots is now.
    fn current(&mut self, mut slots: Vec<Slot>) -> Vec<Slot> {
        slots.iter_mut().for_each(|slot| *slot = self.find(*slot));
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    fn find(&mut self, mut slot: Slot) -> Slot {
        while self.entries[slot].moved_to != slot {
            let next = self.entries[slot].moved_to;
            self.entries[slot].moved_to = self.entries[next].moved_to;
            slot = next;
        }
        slot
    }

    /// Whether only loops stand after the slot. Work that moves up past a call would hold its memory through that call.
    pub fn is_recent(&self, slot: Slot) -> bool {
        slot >= self.since_last_call
    }

    pub fn latest_reader(&mut self, place: Place) -> Option<Slot> {
        let reader = *self.histories.get(&place)?.readers.last()?;
        Some(self.find(reader))
    }

    pub fn draft(&mut self, slot: Slot) -> Option<&mut Draft> {
        self.entries[slot].draft.as_mut()
    }

    /// Whether the slot's step could as well run last of all.
    pub fn can_move_down(&self, slot: Slot) -> bool {
        !self.entries[slot].has_followers
    }

    /// Takes a step out, for it to become a part of the arriving one.
    pub fn take(&mut self, slot: Slot, arrival: &mut Arrival) -> Option<Draft> {
        arrival.absorbed.push(slot);
        let mut after = std::mem::take(&mut self.entries[slot].after);
        after.append(&mut arrival.after);
        arrival.after = self.current(after);
        arrival.after.retain(|earlier| !arrival.absorbed.contains(earlier));
        self.entries[slot].draft.take()
    }

    pub fn push(&mut self, draft: Draft, arrival: Arrival) -> Slot {
        let slot = self.entries.len();
        if !matches!(draft.step, Step::Loops(_) | Step::Literal(..)) {
            self.since_last_call = slot + 1;
        }
        self.entries.push(Entry {
            draft: Some(draft),
            moved_to: slot,
            after: Vec::new(),
            has_followers: false,
        });
        self.settle(arrival, slot);
        slot
    }

    /// Records that the arriving step has become a part of the step in that slot.
    pub fn settle(&mut self, mut arrival: Arrival, slot: Slot) {
        arrival.after.retain(|&earlier| earlier != slot);
        arrival.after.iter().for_each(|&earlier| self.entries[earlier].has_followers = true);
        arrival.absorbed.iter().for_each(|&absorbed| self.entries[absorbed].moved_to = slot);
        self.entries[slot].after.append(&mut arrival.after);
        for (place, is_written) in arrival.places {
            let history = self.histories.entry(place).or_default();
            if is_written {
                *history = History { writer: Some(slot), readers: Vec::new() };
            } else if history.readers.last() != Some(&slot) {
                history.readers.push(slot);
            }
        }
    }

    pub fn finish(self) -> Vec<Draft> {
        self.entries.into_iter().filter_map(|entry| entry.draft).collect()
    }
}

impl Arrival {
    /// Whether the step could run as a part of the step in that slot.
    pub fn can_move_up_to(&self, slot: Slot) -> bool {
        self.after.last().is_none_or(|&latest| latest <= slot)
    }
}
