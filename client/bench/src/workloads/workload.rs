//! What the tester needs to know about a kind of request.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use telegpu_files::UsageError;
use telegpu_graph::Quoted;

use super::case::Case;
use crate::input_cache::InputCache;
use crate::target::Target;

/// A kind of request, with the values of its own flags.
pub trait Workload: Clone + Send + 'static {
    const NAME: &str;
    /// These are the names that `set` takes.
    const SETTINGS: &[&str];

    /// Asks the server for what the requests depend on.
    async fn look_up(&mut self, _: &Target) -> Result<()> {
        Ok(())
    }

    /// Says where the requests run and how they get there, if that is not through the connections' leases.
    fn devices(&self) -> Option<BTreeSet<String>> {
        None
    }

    /// Changes a flag, for a sweep or a line of a replay, and says whether there is such a one.
    /// Files are looked for in `folder`.
    fn set(&mut self, name: &str, value: &str, folder: &Path) -> Result<bool, String>;

    /// Gives the files that the requests are made from, each as `FILE` or `FILE:NAME`.
    fn sources(&self) -> Vec<String> {
        Vec::new()
    }

    fn case(&self, cache: &mut InputCache) -> Result<Case>;

    /// Gives the requests that a run mixes, with a label for all of them.
    fn cases(&self, cache: &mut InputCache) -> Result<(String, Vec<Case>)> {
        self.case(cache).map(|case| (case.label.clone(), vec![case]))
    }

    /// Calls `set`, and words a mistake for the user. `others` are the names that the caller handles itself.
    fn apply(&mut self, name: &str, value: &str, folder: &Path, others: &[&str]) -> Result<(), UsageError> {
        if self.set(name, value, folder).map_err(|why| wrong_value(name, value, &why))? {
            return Ok(());
        }
        let known = [others, Self::SETTINGS].concat().join(", ");
        Err(UsageError(format!("{} has no setting {}; it has {known}", Self::NAME, Quoted(name))))
    }
}

pub fn wrong_value(name: &str, value: &str, why: &str) -> UsageError {
    UsageError(format!("{} cannot be {}: {why}", Quoted(name), Quoted(value)))
}

pub fn file_in(folder: &Path, source: &str) -> String {
    folder.join(source).display().to_string()
}

/// Sets the value of a name in a repeated flag, such as `--in`.
pub fn replace<T>(pairs: &mut Vec<(String, T)>, name: &str, value: T) {
    pairs.retain(|(other, _)| other != name);
    pairs.push((name.to_owned(), value));
}
