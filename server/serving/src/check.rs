//! Finds the models that would fail a start, as far as that needs no device.

use std::collections::BTreeSet;
use std::path::PathBuf;

use telegpu_graph::{Error, Result, refuse};
use telegpu_runtime::settings::Limits;

use crate::config::Devices;
use crate::folder::{Folder, ModelVersion};
use crate::model::Model;
use crate::reading;

#[derive(Default)]
pub struct Checked {
    pub problems: Vec<Error>,
    /// There is a line for each version with settings that are ignored.
    pub notes: Vec<String>,
}

/// Reads every version that a start would serve. `devices` are those of the server, if its settings list them.
pub fn check_folder(folder: PathBuf, limits: &Limits, devices: Option<&BTreeSet<u32>>) -> Result<Checked> {
    let folder = Folder(Some(folder));
    let mut checked = Checked::default();
    for name in folder.names()? {
        let wanted = folder.versions(&name).and_then(|versions| versions.wanted());
        for found in wanted.map_err(|error| checked.problems.push(error)).unwrap_or_default() {
            let title = found.title();
            match read(found, limits, devices) {
                Ok(model) => checked.notes.extend(model.note_on_ignored(&title)),
                Err(error) => checked.problems.push(error.within(title)),
            }
        }
    }
    Ok(checked)
}

fn read(found: ModelVersion, limits: &Limits, devices: Option<&BTreeSet<u32>>) -> Result<Model> {
    let (model, _) = reading::read(found, limits)?;
    if let (Devices::These(wanted), Some(devices)) = (&model.config.devices, devices)
        && let Some(missing) = wanted.difference(devices).next()
    {
        refuse!(DeviceNotFound, "it wants device {missing}, which --devices leaves out; change one of them");
    }
    Ok(model)
}
