//! Reads what applies to telegpu from Triton's `config.pbtxt`, and names the rest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use telegpu_graph::Quoted;
use telegpu_runtime::settings::TextFile;

use super::declared::Declared;
use super::model_toml::{Devices, MAX_BATCH_SIZE, MAX_INSTANCES};
use super::section::{Leftovers, Section};
use super::text_format;
use super::version_policy::VersionPolicy;

/// A model with one of these would give other results without it, so it is not served at all.
const ESSENTIAL: [(&str, &str); 4] = [
    ("sequence_batching", "state between requests"),
    ("ensemble_scheduling", "ensembles"),
    ("batch_input", "ragged batches"),
    ("batch_output", "ragged batches"),
];
const ONNX_NAMES: [&str; 2] = ["onnxruntime", "onnxruntime_onnx"];
/// Triton's other fields, by the section that they stand in. Any further name is a mistake, and may be meant as a pin.
const WITHOUT_EFFECT: [(&str, &str); 6] = [
    (
        "",
        "runtime optimization cc_model_filenames metric_tags parameters model_warmup model_operations \
         model_transaction_policy model_repository_agents response_cache model_metrics",
    ),
    ("input", "format is_shape_tensor allow_ragged_batch optional is_non_linear_format_io"),
    ("output", "is_shape_tensor is_non_linear_format_io"),
    ("dynamic_batching", "preferred_batch_size preserve_ordering priority_queue_policy"),
    ("dynamic_batching.default_queue_policy", "allow_timeout_override max_queue_size"),
    ("instance_group", "rate_limiter secondary_devices profile passive host_policy"),
];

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
    pub inputs: Vec<Declared>,
    /// Each output comes with the name of its file of labels, if it has one.
    pub outputs: Vec<(Declared, Option<String>)>,
    pub ignored: Vec<String>,
}

impl TritonConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let file = TextFile::read(path)?;
        let mut leftovers = Leftovers::default();
        let mut top = Section::new(&file, text_format::parse(&file)?, &mut leftovers);
        let mut config = Self { folder: path.with_file_name(""), ..Self::default() };
        config.read_model(&mut top)?;
        config.read_batching(&mut top)?;
        config.read_tensors(&mut top)?;
        config.read_instances(&mut top)?;
        config.read_versions(&mut top)?;
        drop(top);
        let Leftovers { mut ignored, unread } = leftovers;
        for field in unread {
            let (section, name) = field.name.rsplit_once('.').unwrap_or(("", &field.name));
            let has_it = |(place, names): &(&str, &str)| {
                *place == section && names.split(' ').any(|known| known == name)
            };
            if !WITHOUT_EFFECT.iter().any(has_it) {
                let problem = format!("Triton has no setting {}; check its spelling", Quoted(&field.name));
                return Err(file.blame(field.offset..field.offset, problem));
            }
            ignored.insert(field.name);
        }
        config.ignored = ignored.into_iter().collect();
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

    fn read_tensors(&mut self, top: &mut Section) -> Result<()> {
        let has_batch_axis = self.max_batch_size > 0;
        let declared = |tensor: &mut Section| Declared::read(tensor, has_batch_axis);
        self.inputs = top.each("input", declared)?;
        self.outputs =
            top.each("output", |output| Ok((declared(output)?, output.text("label_filename")?)))?;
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
            // Any number of levels is taken.
            drop(batching.all("priority_levels"));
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
