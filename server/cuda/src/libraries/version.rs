//! The versions of drivers and libraries.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A version's numbers, with the text as it was written, which keeps the leading zero of a driver such as
/// 580.178.04. An unknown version has no numbers.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Version(pub Vec<u32>, String);

impl Version {
    pub fn of(numbers: impl Into<Vec<u32>>) -> Self {
        let numbers = numbers.into();
        let text = Vec::from_iter(numbers.iter().map(u32::to_string)).join(".");
        Self(numbers, text)
    }

    pub fn parse(text: &str) -> Option<Self> {
        Some(Self(text.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?, text.to_owned()))
    }

    /// CUDA writes 12.4 as 12040.
    pub fn of_cuda(number: u32) -> Self {
        Self::of([number / 1000, number % 1000 / 10])
    }

    pub fn major(&self) -> Option<u32> {
        self.0.first().copied()
    }

    /// Returns the major and the minor version alone.
    pub fn release(&self) -> Self {
        Self::of(&self.0[..self.0.len().min(2)])
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "of unknown version" } else { &self.1 })
    }
}
