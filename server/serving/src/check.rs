//! Finds the models that would fail a start, as far as that needs no device.

use std::path::PathBuf;

use telegpu_graph::{Error, Result};
use telegpu_runtime::settings::Limits;

use crate::folder::Folder;
use crate::model::Model;

/// Reads every model that a start would serve, and returns what is wrong with them.
pub fn check_folder(folder: PathBuf, limits: &Limits) -> Result<Vec<Error>> {
    let folder = Folder(Some(folder));
    let check = |name: &String| {
        folder.versions(name)?.wanted()?.into_iter().try_for_each(|found| {
            let title = found.title();
            Model::read(found, limits).map(drop).map_err(|error| error.within(title))
        })
    };
    Ok(folder.names()?.iter().filter_map(|name| check(name).err()).collect())
}
