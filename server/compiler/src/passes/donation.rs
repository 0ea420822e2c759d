//! Puts outputs and intermediate values into the buffers of donated inputs, once those have been read for the last time.

use std::collections::BTreeSet;

use foldhash::HashMap;
use telegpu_graph::{Known, TensorSpec};

use super::schedule::VectorClock;
use crate::ir::{Loop, Place, Segment, Step};

/// How many idle buffers are looked at for each place.
const CANDIDATES: usize = 16;

pub struct Sizes<'a> {
    pub inputs: &'a [Known],
    pub outputs: &'a [TensorSpec],
    /// An output that is also an input has its buffer already.
    pub aliased: &'a [bool],
    pub values: &'a [u64],
}

struct Donations<'a> {
    sizes: &'a Sizes<'a>,
    /// The last task that uses each place. A constant or an output is needed for ever.
    last_use: HashMap<Place, usize>,
    /// The donated input in whose buffer each place lies, or `None` for a place that has been seen and lies elsewhere.
    homes: HashMap<Place, Option<usize>>,
    /// Every task that has used each donated buffer.
    users: HashMap<usize, VectorClock>,
    idle: BTreeSet<(u64, usize)>,
}

/// Returns the donor of each output.
pub(super) fn run(
    whole: &mut Segment,
    sizes: &Sizes,
    donated: &[usize],
    clocks: &[VectorClock],
) -> Vec<Option<usize>> {
    if donated.is_empty() {
        return vec![None; sizes.outputs.len()];
    }
    let mut donations = Donations::new(whole, sizes, donated);
    for position in whole.body() {
        let step = &mut whole.tasks[position].step;
        donations.place_results(step, position, &clocks[position]);
        step.change_places(|place| *place = donations.home(*place).map_or(*place, Place::Input));
    }
    (0..sizes.outputs.len()).map(|output| donations.home(Place::Output(output))).collect()
}

impl<'a> Donations<'a> {
    fn new(whole: &Segment, sizes: &'a Sizes, donated: &[usize]) -> Self {
        let mut last_use = HashMap::default();
        let mut homes = HashMap::from_iter(donated.iter().map(|&input| (Place::Input(input), Some(input))));
        for (position, task) in whole.tasks.iter().enumerate() {
            for (place, _) in task.step.places() {
                if position < whole.setup {
                    homes.insert(place, None);
                }
                last_use.insert(place, if let Place::Output(_) = place { usize::MAX } else { position });
            }
        }
        let unread = donated.iter().filter(|&&input| !last_use.contains_key(&Place::Input(input)));
        let idle = unread.map(|&input| (sizes.inputs[input].spec.bytes(), input)).collect();
        Self { sizes, last_use, homes, users: HashMap::default(), idle }
    }

    fn home(&self, place: Place) -> Option<usize> {
        *self.homes.get(&place)?
    }

    fn place_results(&mut self, step: &Step, position: usize, now: &VectorClock) {
        let places = step.places();
        let ending = places.iter().map(|&(place, _)| place).filter(|place| self.last_use[place] == position);
        let mut ending = HashMap::from_iter(ending.filter_map(|place| Some((place, self.home(place)?))));
        for &(place, is_written) in &places {
            if is_written && !self.homes.contains_key(&place) {
                let overwritten = overwritable(step, &places, place)
                    .find(|source| ending.get(source).is_some_and(|&input| self.suits(input, place, now)));
                let home = overwritten
                    .and_then(|source| ending.remove(&source))
                    .or_else(|| self.take_idle(place, now));
                self.homes.insert(place, home);
                ending.extend(home.filter(|_| self.last_use[&place] == position).map(|input| (place, input)));
            }
        }
        for input in Vec::from_iter(places.iter().filter_map(|&(place, _)| self.home(place))) {
            self.users.entry(input).or_default().join(now);
        }
        self.idle.extend(ending.into_values().map(|input| (self.sizes.inputs[input].spec.bytes(), input)));
    }

    /// Returns the sizes of the buffers that a place can lie in. An output is charged for its buffer, so that must fit exactly.
    fn room_for(&self, place: Place) -> Option<std::ops::RangeInclusive<u64>> {
        match place {
            Place::Output(index) if !self.sizes.aliased[index] => {
                let bytes = self.sizes.outputs[index].bytes();
                Some(bytes..=bytes)
            }
            Place::Scratch(index) => Some(self.sizes.values[index]..=u64::MAX),
            _ => None,
        }
    }

    /// No branch is made to wait for another for the sake of memory.
    fn suits(&self, input: usize, place: Place, now: &VectorClock) -> bool {
        self.room_for(place).is_some_and(|room| room.contains(&self.sizes.inputs[input].spec.bytes()))
            && self.users.get(&input).is_none_or(|users| now.covers(users))
    }

    fn take_idle(&mut self, place: Place, now: &VectorClock) -> Option<usize> {
        let least = *self.room_for(place)?.start();
        let mut candidates = self.idle.range((least, 0)..).take(CANDIDATES);
        let found = *candidates.find(|&&(_, input)| self.suits(input, place, now))?;
        self.idle.remove(&found);
        Some(found.1)
    }
}

/// Lists the places that the step could overwrite with its result `target`, because each point reads only the element that
/// it would write.
fn overwritable<'a>(
    step: &'a Step,
    places: &'a [(Place, bool)],
    target: Place,
) -> impl Iterator<Item = Place> + 'a {
    let uses = |place: Place| places.iter().filter(|(used, _)| *used == place).count();
    let of_loop = move |code: &'a Loop| {
        let store = code.stores.iter().find(|store| store.access.place == target);
        let store = store.filter(|store| uses(target) == 1 && !code.is_per_line(&store.access.position));
        code.loads().filter_map(move |load| {
            let written = &store?.access;
            let is_same = load.row.is_none()
                && load.access.position == written.position
                && load.access.dtype == written.dtype;
            (is_same && uses(load.access.place) == 1).then_some(load.access.place)
        })
    };
    step.loops().iter().flat_map(of_loop)
}
