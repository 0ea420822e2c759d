//! Reads what applies to telegpu from Triton's `config.pbtxt`, and names the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result};
use telegpu_graph::Quoted;
use telegpu_runtime::settings::TextFile;

use super::model_toml::{Devices, MAX_BATCH_SIZE, MAX_INSTANCES};
use super::text_format::{self, Field, Message, Value};
use super::version_policy::VersionPolicy;

/// A model with one of these would give other results without it, so it is not served at all.
const ESSENTIAL: [(&str, &str); 4] = [
    ("sequence_batching", "state between requests"),
    ("ensemble_scheduling", "ensembles"),
    ("batch_input", "ragged batches"),
    ("batch_output", "ragged batches"),
];
const ONNX_NAMES: [&str; 2] = ["onnxruntime", "onnxruntime_onnx"];
/// Further ignored settings are only counted, since they go into every listing.
const MAX_NAMED: usize = 64;

#[derive(Default)]
pub struct TritonConfig {
    pub folder: PathBuf,
    pub versions: Option<VersionPolicy>,
    pub file_name: Option<String>,
    /// It is 0 for a model with no batch axis.
    pub max_batch_size: u64,
    pub devices: Option<Devices>,
    pub instances: Option<u64>,
    pub default_priority: Option<u64>,
    pub default_timeout: Option<Duration>,
    pub inputs: Vec<String>,
    /// Each output comes with the name of its file of labels, if it has one.
    pub outputs: Vec<(String, Option<String>)>,
    pub ignored: Vec<String>,
}

impl TritonConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let file = TextFile::read(path)?;
        let mut ignored = BTreeSet::new();
        let fields = text_format::parse(&file)?;
        let mut top = Section { file: &file, place: String::new(), fields, ignored: &mut ignored };
        let mut config = Self { folder: path.with_file_name(""), ..Self::default() };
        config.read_model(&mut top)?;
        config.read_tensors(&mut top)?;
        config.read_batching(&mut top)?;
        config.read_instances(&mut top)?;
        config.read_versions(&mut top)?;
        drop(top);
        let more = ignored.len().checked_sub(MAX_NAMED + 1).map(|count| format!("{} more", count + 1));
        config.ignored = ignored.into_iter().take(MAX_NAMED).chain(more).collect();
        Ok(config)
    }

    fn read_model(&mut self, top: &mut Section) -> Result<()> {
        for (name, feature) in ESSENTIAL {
            if let Some(field) = top.all(name).first() {
                return Err(top.blame(field, format!("telegpu has no {feature}; serve this model elsewhere")));
            }
        }
        for name in ["platform", "backend"] {
            if top.text(name)?.is_some_and(|kind| !ONNX_NAMES.contains(&kind.as_str())) {
                top.ignore(name, "only ONNX files are served");
            }
        }
        if top.text("name")?.is_some_and(|name| !self.folder.ends_with(name)) {
            top.ignore("name", "a model has its folder's name");
        }
        let is_plain = |name: &String| !name.contains('/') && !name.starts_with('.');
        let file_name = top.one("default_model_filename", "a file's name, with no folder", |text| {
            Some(text.to_owned()).filter(is_plain)
        })?;
        self.file_name = file_name.filter(|name| !name.is_empty());
        Ok(())
    }

    /// The ONNX file itself says what types and shapes the tensors have.
    fn read_tensors(&mut self, top: &mut Section) -> Result<()> {
        let name_of = |tensor: &mut Section| {
            drop((tensor.all("data_type"), tensor.all("dims")));
            tensor.text("name").map(Option::unwrap_or_default)
        };
        self.inputs = top.each("input", name_of)?;
        self.outputs = top.each("output", |output| Ok((name_of(output)?, output.text("label_filename")?)))?;
        Ok(())
    }

    /// Triton's ONNX back end batches every model that has a batch axis, with or without `dynamic_batching`.
    fn read_batching(&mut self, top: &mut Section) -> Result<()> {
        let wanted = top.number("max_batch_size")?.unwrap_or(0);
        self.max_batch_size = top.at_most("max_batch_size", wanted, MAX_BATCH_SIZE);
        top.each("dynamic_batching", |batching| {
            if batching.number("max_queue_delay_microseconds")?.is_some() {
                batching.ignore("max_queue_delay_microseconds", "no request waits for a batch to fill");
            }
            // Any number of levels is taken, and a stream's replies are always in order.
            drop((batching.all("priority_levels"), batching.all("preserve_ordering")));
            self.default_priority = batching.number("default_priority_level")?;
            batching.each("default_queue_policy", |policy| {
                let rejects = policy.text("timeout_action")?.is_none_or(|action| action == "REJECT");
                let timeout = policy.number("default_timeout_microseconds")?;
                if !rejects {
                    policy
                        .ignore("timeout_action", "only REJECT is supported, so there is no default timeout");
                }
                self.default_timeout = timeout.filter(|_| rejects).map(Duration::from_micros);
                Ok(())
            })
        })?;
        Ok(())
    }

    /// A group without `gpus` is on every device, and so is a model without groups.
    fn read_instances(&mut self, top: &mut Section) -> Result<()> {
        let mut everywhere = 0_u64;
        let mut on_each = BTreeMap::<u32, u64>::new();
        let mut has_count = false;
        top.each("instance_group", |group| {
            drop(group.all("name"));
            if group.text("kind")?.is_some_and(|kind| !["KIND_AUTO", "KIND_GPU"].contains(&kind.as_str())) {
                group.ignore("kind", "a model runs on the server's devices");
            }
            let count = group.number("count")?;
            has_count |= count.is_some();
            let count = count.unwrap_or(1).min(u32::MAX.into());
            let devices = group.list("gpus")?;
            everywhere += if devices.is_empty() { count } else { 0 };
            for device in devices {
                *on_each.entry(device).or_default() += count;
            }
            Ok(())
        })?;
        let most = everywhere + on_each.values().max().unwrap_or(&0);
        self.instances = has_count.then(|| top.at_most("instance_group.count", most, MAX_INSTANCES));
        let is_everywhere = everywhere > 0 || on_each.is_empty();
        self.devices =
            Some(if is_everywhere { Devices::All } else { Devices::These(on_each.into_keys().collect()) });
        Ok(())
    }

    fn read_versions(&mut self, top: &mut Section) -> Result<()> {
        let latest = |latest: &mut Section| {
            Ok(VersionPolicy::Latest(latest.number("num_versions")?.unwrap_or(1) as usize))
        };
        let specific = |specific: &mut Section| {
            Ok(VersionPolicy::These(specific.list("versions")?.into_iter().collect()))
        };
        let policies = top.each("version_policy", |policy| {
            let all = policy.each("all", |_| Ok(VersionPolicy::All))?;
            Ok([all, policy.each("latest", latest)?, policy.each("specific", specific)?].concat())
        })?;
        let mut policies = policies.concat();
        self.versions = policies.pop();
        anyhow::ensure!(
            policies.is_empty(),
            "{} has several version policies; keep one",
            top.file.path.display()
        );
        Ok(())
    }
}

/// The fields of a message that have not been read yet. Those that are left when it is dropped are named as ignored.
struct Section<'a> {
    file: &'a TextFile,
    /// The names of the fields around it, each followed by a dot.
    place: String,
    fields: Message,
    ignored: &'a mut BTreeSet<String>,
}

impl Section<'_> {
    fn all(&mut self, name: &str) -> Vec<Field> {
        self.fields.0.extract_if(.., |field| field.name == name).collect()
    }

    fn blame(&self, field: &Field, problem: String) -> Error {
        self.file.blame(field.offset..field.offset, format!("{}{}: {problem}", self.place, field.name))
    }

    fn ignore(&mut self, name: &str, why: &str) {
        self.ignored.insert(format!("{}{name} ({why})", self.place));
    }

    fn at_most(&mut self, name: &str, value: u64, most: u64) -> u64 {
        if value > most {
            self.ignore(name, &format!("beyond {most}"));
        }
        value.min(most)
    }

    fn parse<T>(&self, field: &Field, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = if let Value::Scalar(text) = &field.value { parse(text) } else { None };
        value.ok_or_else(|| self.blame(field, format!("write {wanted}")))
    }

    fn one<T>(&mut self, name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        match &self.all(name)[..] {
            [] => Ok(None),
            [field] => self.parse(field, wanted, parse).map(Some),
            [_, second, ..] => Err(self.blame(second, "it is set twice; remove one".to_owned())),
        }
    }

    fn text(&mut self, name: &str) -> Result<Option<String>> {
        let text = self.one(name, "text in quotes", |text| Some(text.to_owned()))?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// Protobuf does not tell 0 from a field that is not set.
    fn number(&mut self, name: &str) -> Result<Option<u64>> {
        Ok(self.one(name, "a whole number", |text| text.parse().ok())?.filter(|&number| number > 0))
    }

    fn list<T: std::str::FromStr>(&mut self, name: &str) -> Result<Vec<T>> {
        let fields = self.all(name);
        fields.iter().map(|field| self.parse(field, "whole numbers", |text| text.parse().ok())).collect()
    }

    fn each<T>(&mut self, name: &str, mut read: impl FnMut(&mut Section) -> Result<T>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for field in self.all(name) {
            let Value::Message(fields) = field.value else {
                return Err(self.blame(&field, "write its fields in braces".to_owned()));
            };
            let place = format!("{}{name}.", self.place);
            results.push(read(&mut Section { file: self.file, place, fields, ignored: self.ignored })?);
        }
        Ok(results)
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        let names = self.fields.0.iter().map(|field| format!("{}{}", self.place, field.name));
        // Quoting shortens a name that is too long to be one.
        self.ignored.extend(names.map(|name| Quoted(&name).to_string().trim_matches('"').to_owned()));
    }
}
