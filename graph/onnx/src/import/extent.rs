//! Extents that are not known yet. Two that are equal here are equal in every launch that can run.

use std::collections::{HashMap, HashSet};

use telegpu_graph::limits::MAX_RANK;

/// A number times some unknowns, each of which is 0 or more.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    factor: i64,
    unknowns: Vec<usize>,
}

impl From<i64> for Extent {
    fn from(factor: i64) -> Self {
        Self { factor, unknowns: Vec::new() }
    }
}

impl Extent {
    pub fn fixed(&self) -> Option<i64> {
        self.unknowns.is_empty().then_some(self.factor)
    }

    pub fn is_negative(&self) -> bool {
        self.factor < 0
    }

    /// Compares two extents, and returns `None` if the answer may differ from launch to launch.
    pub fn equals(&self, other: &Self) -> Option<bool> {
        let is_below =
            |low: &Self, high: &Self| low.fixed().is_some_and(|low| low < 0) && !high.is_negative();
        let are_fixed = self.fixed().is_some() && other.fixed().is_some();
        (self == other || are_fixed || is_below(self, other) || is_below(other, self))
            .then_some(self == other)
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let mut unknowns = [&self.unknowns[..], &other.unknowns].concat();
        unknowns.sort();
        (unknowns.len() <= MAX_RANK)
            .then_some(Self { factor: self.factor.checked_mul(other.factor)?, unknowns })
    }

    /// Divides by another extent, if that leaves no remainder.
    pub fn over(&self, other: &Self) -> Option<Self> {
        let mut unknowns = self.unknowns.clone();
        for unknown in &other.unknowns {
            unknowns.remove(unknowns.binary_search(unknown).ok()?);
        }
        (self.factor.checked_rem(other.factor)? == 0)
            .then(|| Self { factor: self.factor / other.factor, unknowns })
    }

    pub fn product<'a>(extents: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        extents.into_iter().try_fold(Self::from(1), |product, extent| product.times(extent))
    }
}

/// What an unknown stands for, so that the same question gets the same answer.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Meaning {
    Symbol(String),
    Broadcast(Extent, Extent),
    Quotient(Extent, Extent),
}

#[derive(Clone, Default)]
pub struct Unknowns {
    count: usize,
    meanings: HashMap<Meaning, Extent>,
    /// Pairs that broadcast to the first of the two, if they broadcast at all.
    covers: HashSet<[Extent; 2]>,
}

impl Unknowns {
    pub fn fresh(&mut self) -> Extent {
        self.count += 1;
        Extent { factor: 1, unknowns: vec![self.count] }
    }

    fn meaning(&mut self, meaning: Meaning) -> Extent {
        let fresh = self.fresh();
        self.meanings.entry(meaning).or_insert(fresh).clone()
    }

    pub fn symbol(&mut self, name: &str) -> Extent {
        self.meaning(Meaning::Symbol(name.to_owned()))
    }

    pub fn quotient(&mut self, total: Extent, divisor: Extent) -> Extent {
        total.over(&divisor).unwrap_or_else(|| self.meaning(Meaning::Quotient(total, divisor)))
    }

    /// Stands for the lesser of `wanted` and a number above 1, as when a table of positions is cut to a text's
    /// length.
    pub fn capped(&mut self, wanted: Extent) -> Extent {
        let capped = self.fresh();
        self.covers.insert([wanted, capped.clone()]);
        capped
    }

    pub fn broadcast(&mut self, left: &Extent, right: &Extent) -> Extent {
        for [wide, other] in [[left, right], [right, left]] {
            let is_wide =
                wide == other || other.fixed() == Some(1) || wide.fixed().is_some_and(|wide| wide != 1);
            if is_wide || self.covers.contains(&[wide.clone(), other.clone()]) {
                return wide.clone();
            }
        }
        let both = self.meaning(Meaning::Broadcast(left.clone(), right.clone()));
        self.covers.extend([left, right].map(|part| [both.clone(), part.clone()]));
        both
    }
}
