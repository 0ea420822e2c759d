//! A workload that a line of a replay names, whose kind is known only then.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use clap::Args;
use telegpu_files::UsageError;
use telegpu_graph::Quoted;
use tokio::runtime::Handle;

use super::{Case, Download, Embed, Gemm, Launch, Model, Ping, Upload, Workload};
use crate::input_cache::InputCache;
use crate::target::Target;

/// A replay reads these keys of a line itself.
const LINE_KEYS: &[&str] = &["at", "workload", "weight", "name"];

pub trait AnyWorkload {
    fn files(&self) -> Vec<String>;

    /// It blocks, so call it on a thread that may.
    fn look_up_case(&mut self, target: &Target, cache: &mut InputCache) -> Result<Case>;
}

impl<W: Workload> AnyWorkload for W {
    fn files(&self) -> Vec<String> {
        self.sources()
    }

    fn look_up_case(&mut self, target: &Target, cache: &mut InputCache) -> Result<Case> {
        Handle::current().block_on(self.look_up(target))?;
        self.case(cache)
    }
}

/// Applies a line's settings to the command's workload, or to the defaults of another that the line names.
pub fn vary<W: Workload>(
    own: &W,
    settings: &BTreeMap<String, String>,
    folder: &Path,
) -> Result<Box<dyn AnyWorkload>> {
    match settings.get("workload").map(String::as_str).filter(|&kind| kind != W::NAME) {
        None => with(own.clone(), settings, folder),
        Some(Ping::NAME) => with(defaults::<Ping>(&[])?, settings, folder),
        Some(Gemm::NAME) => with(defaults::<Gemm>(&[])?, settings, folder),
        Some(Launch::NAME) => with(defaults::<Launch>(&[])?, settings, folder),
        Some(Upload::NAME) => with(defaults::<Upload>(&[])?, settings, folder),
        Some(Download::NAME) => with(defaults::<Download>(&[])?, settings, folder),
        Some(Model::NAME) if settings.contains_key("model") => {
            with(defaults::<Model>(&[""])?, settings, folder)
        }
        Some(Embed::NAME) if settings.contains_key("model") => {
            with(defaults::<Embed>(&[""])?, settings, folder)
        }
        Some(Model::NAME | Embed::NAME) => {
            bail!(UsageError("it names no served model; give one as \"model\"".to_owned()))
        }
        Some(other) => bail!(UsageError(format!(
            "there is no workload {}; write ping, gemm, launch, model, embed, upload or download",
            Quoted(other)
        ))),
    }
}

fn defaults<W: Workload + Args>(arguments: &[&str]) -> Result<W> {
    let command = W::augment_args(clap::Command::new(W::NAME).no_binary_name(true));
    Ok(W::from_arg_matches(&command.try_get_matches_from(arguments)?)?)
}

fn with(
    mut workload: impl Workload,
    settings: &BTreeMap<String, String>,
    folder: &Path,
) -> Result<Box<dyn AnyWorkload>> {
    for (name, value) in settings.iter().filter(|(name, _)| !LINE_KEYS.contains(&name.as_str())) {
        workload.apply(name, value, folder, LINE_KEYS)?;
    }
    Ok(Box::new(workload))
}
