//! A graph's inputs as the command line names them, with `--in NAME=FILE` and `--dim NAME=N`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use telegpu_graph::{HostTensor, InputDef, Quoted};

use crate::convert::{Rounding, convert};
use crate::hints::Hints;
use crate::messages::{UsageError, note};
use crate::open::open;

pub fn named_extent(text: &str) -> Result<(String, u64), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, extent)| Some((name.to_owned(), extent.parse().ok()?)));
    parsed.ok_or("write the dimension's name and a whole number, such as batch=8")
}

pub fn named_file(text: &str) -> Result<(String, String), &'static str> {
    let (name, file) =
        text.split_once('=').ok_or("write the input's name and its file, such as x=batch.npy")?;
    Ok((name.to_owned(), file.to_owned()))
}

/// Collects the values of a repeated flag by name, and refuses a name that is given twice.
pub fn unique<T: Clone>(pairs: &[(String, T)], flag: &str) -> Result<HashMap<String, T>, UsageError> {
    let mut named = HashMap::new();
    match pairs.iter().find(|(name, value)| named.insert(name.clone(), value.clone()).is_some()) {
        Some((name, _)) => Err(UsageError(format!("{} is given twice; keep one {flag}", Quoted(name)))),
        None => Ok(named),
    }
}

pub fn misnamed_input(error: telegpu_graph::Error) -> UsageError {
    UsageError(format!("{error}. Give each as --in NAME=FILE"))
}

/// Reads a file in the type that the graph declares for the input.
pub fn read_input(input: &InputDef, source: &str, hints: &Hints) -> Result<HostTensor> {
    let name = format!("input {}", Quoted(&input.name));
    let stored = open(source, Some(input.dtype), hints)?;
    let mut values = stored.load().context(name.clone())?;
    let elements = stored.spec.elements();
    // Text has only matrices, so one row or one column stands for a vector.
    if stored.is_text()
        && values.shape().contains(&1)
        && input.shape.len() <= 1
        && (input.shape.len() == 1 || elements == 1)
    {
        values = HostTensor::from_bytes(
            values.spec().reshaped(vec![elements; input.shape.len()])?,
            values.bytes().clone(),
        )?;
    }
    if values.dtype() != input.dtype && !stored.is_text() {
        note(format_args!(
            "{name} is {}; converting it to {}, as the graph declares",
            values.dtype(),
            input.dtype
        ));
    }
    convert(&values, input.dtype, Rounding::OnlyFloats).context(name)
}
