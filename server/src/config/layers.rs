//! Lets environment variables and the config file supply the flags' defaults. Each flag has a variable and a
//! key of its name.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::path::Path;

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use clap::{Arg, Command};
use telegpu_runtime::settings::TextFile;
use toml::{Spanned, Value};

const VERSION: i64 = 1;

fn is_switch(flag: &Arg) -> bool {
    !flag.get_action().takes_values()
}

pub fn with_variable(flag: Arg) -> Arg {
    let variable = format!("TELEGPU_{}", flag.get_id().as_str().to_uppercase());
    if is_switch(&flag) { flag.value_parser(BoolishValueParser::new()) } else { flag }
        .env(variable)
        .hide_env(true)
}

/// Reads a config file into pairs of a flag's id and its value. Each value is checked by the parser of that
/// flag in `command`.
pub fn read_defaults(path: &Path, command: &Command) -> Result<Vec<(String, String)>> {
    let file = TextFile::read(path)?;
    let mut entries = Vec::from_iter(file.parse::<BTreeMap<Spanned<String>, Value>>()?);
    entries.sort_by_key(|(key, _)| key.span().start);
    let flags = Vec::from_iter(command.get_arguments().filter(|flag| flag.get_id() != "config"));
    let mut defaults = Vec::new();
    let mut seen = HashSet::new();
    for (key, value) in entries {
        let id = key.get_ref().replace('-', "_");
        let blame = |problem: String| file.blame(key.span(), problem);
        if id == "version" {
            if value.as_integer() != Some(VERSION) {
                bail!(blame(format!("this release reads version {VERSION}; upgrade telegpud")));
            }
            continue;
        }
        let Some(flag) = flags.iter().find(|flag| flag.get_id() == id.as_str()) else {
            bail!(blame(unknown(key.get_ref(), &value, &flags)))
        };
        if !seen.insert(id.clone()) {
            bail!(blame(format!("{id} is set twice; remove one")));
        }
        let text = check(flag, &value, path)
            .map_err(|problem| blame(format!("{} = {value}: {problem}", key.get_ref())))?;
        defaults.push((id, text));
    }
    Ok(defaults)
}

fn unknown(key: &str, value: &Value, flags: &[&Arg]) -> String {
    if value.is_table() {
        return format!("[{key}] is unknown: the file has no sections, so put each key at the top");
    }
    let likeness = flags
        .iter()
        .map(|flag| (strsim::jaro_winkler(&key.to_lowercase(), flag.get_id().as_str()), flag.get_id()));
    match likeness.filter(|&(likeness, _)| likeness > 0.8).max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((_, near)) => format!("the key {key:?} is unknown. Did you mean {near}?"),
        None => format!("the key {key:?} is unknown; the keys are the flags in `telegpud --help`"),
    }
}

/// Checks a value of the config file with its flag's parser, and returns it as it would stand on the command line.
fn check(flag: &Arg, value: &Value, file: &Path) -> Result<String, String> {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let is_path = flag.get_value_names().is_some_and(|names| names == ["FILE"] || names == ["DIR"]);
    let text = match value {
        Value::Boolean(is_on) if is_switch(flag) => return Ok(is_on.to_string()),
        _ if is_switch(flag) => return Err("write true or false, without quotes".to_owned()),
        Value::String(path) if is_path && !path.is_empty() => {
            file.with_file_name("").join(path).display().to_string()
        }
        _ if is_path => return Err("write a path in quotes".to_owned()),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        _ => plain(value),
    };
    let alone = Command::new("file")
        .no_binary_name(true)
        .arg(Arg::new("value").long("value").value_parser(flag.get_value_parser().clone()));
    match alone.try_get_matches_from([format!("--value={text}")]) {
        Ok(_) => Ok(text),
        Err(error) => Err(match error.source() {
            Some(cause) if flag.get_value_names().is_some_and(|names| names == ["N"]) => {
                format!("write a whole number ({cause})")
            }
            Some(cause) => cause.to_string(),
            None => format!(
                "write one of {}",
                Vec::from_iter(flag.get_possible_values().iter().map(|choice| choice.get_name().to_owned()))
                    .join(", ")
            ),
        }),
    }
}
