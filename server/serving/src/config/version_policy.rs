//! Which of a model's versions are served.

use std::collections::BTreeSet;

#[derive(Clone)]
pub enum VersionPolicy {
    /// This many of the highest.
    Latest(usize),
    All,
    These(BTreeSet<u64>),
}

impl Default for VersionPolicy {
    fn default() -> Self {
        Self::Latest(1)
    }
}

impl VersionPolicy {
    pub fn allows(&self, version: u64) -> bool {
        match self {
            Self::These(versions) => versions.contains(&version),
            Self::Latest(_) | Self::All => true,
        }
    }

    /// Says how many of the versions that it allows are served, counted from the highest.
    pub fn count(&self) -> usize {
        if let Self::Latest(count) = self { *count } else { usize::MAX }
    }
}
