//! Parses a model's `model.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use telegpu_graph::DType;
use telegpu_onnx::{Pooling, PoolingMethod};
use telegpu_runtime::settings::{TextFile, values};

use super::version_policy::VersionPolicy;

const VERSION: u64 = 1;
pub const MAX_INSTANCES: u64 = 8;
pub const MAX_BATCH_SIZE: u64 = 4096;
const MAX_LENGTHS: usize = 32;
const MAX_LENGTH: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelToml {
    /// The version of the file's format, which is only checked.
    #[serde(deserialize_with = "version")]
    version: (),
    #[serde(deserialize_with = "versions")]
    pub versions: Option<VersionPolicy>,
    #[serde(deserialize_with = "precision")]
    pub precision: Option<DType>,
    #[serde(deserialize_with = "devices")]
    pub devices: Option<Devices>,
    #[serde(deserialize_with = "up_to::<_, MAX_INSTANCES>")]
    pub instances: Option<u64>,
    pub batching: Option<BatchingTable>,
    pub padding: Option<Padding>,
    pooling: Option<PoolingTable>,
    pub text: TextTable,
}

#[derive(Clone)]
pub enum Devices {
    /// The model goes on whichever device has the most free memory.
    One,
    All,
    These(BTreeSet<u32>),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a section, such as [batching]")]
pub struct BatchingTable {
    #[serde(deserialize_with = "up_to::<_, MAX_BATCH_SIZE>")]
    pub max_batch_size: Option<u64>,
    #[serde(deserialize_with = "up_to::<_, MAX_LENGTH>")]
    pub max_batch_tokens: Option<u64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a section, such as [text]")]
pub struct TextTable {
    #[serde(deserialize_with = "up_to::<_, MAX_LENGTH>")]
    pub max_length: Option<u64>,
    /// Whether a text that is too long is cut, if its request does not say.
    pub truncate: bool,
    /// Whether a request may have token ids in place of a text.
    pub token_ids: bool,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section, such as [padding]")]
pub struct Padding {
    #[serde(default = "second_axis")]
    pub axis: usize,
    /// The lengths that requests are padded to, in ascending order.
    #[serde(deserialize_with = "lengths")]
    pub lengths: Vec<u64>,
    /// The value that each named input is padded with. Any other input is padded with 0.
    #[serde(default)]
    pub values: BTreeMap<String, f64>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section, such as [pooling]")]
struct PoolingTable {
    #[serde(deserialize_with = "pooling_method")]
    method: PoolingMethod,
    #[serde(default)]
    normalize: bool,
    output: Option<String>,
    mask: Option<String>,
}

impl ModelToml {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(|| Ok(Self::default()), |path| TextFile::read(path)?.parse())
    }

    pub fn pooling(&self) -> Option<Pooling> {
        let PoolingTable { method, normalize, output, mask } = self.pooling.as_ref()?;
        Some(Pooling { method: *method, normalize: *normalize, output: output.clone(), mask: mask.clone() })
    }
}

fn second_axis() -> usize {
    1
}

/// Reads a value as the text that a flag would have, whether the file has it as text, as a number or as a list.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let plain = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        value => plain(&value),
    })
}

fn count_in(range: RangeInclusive<u64>, text: &str) -> Option<u64> {
    text.trim().parse().ok().filter(|count| range.contains(count))
}

fn up_to<'de, D: Deserializer<'de>, const MOST: u64>(deserializer: D) -> Result<Option<u64>, D::Error> {
    count_in(1..=MOST, &text(deserializer)?)
        .map(Some)
        .ok_or_else(|| D::Error::custom(format!("write a count from 1 to {MOST}")))
}

fn version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    count_in(VERSION..=VERSION, &text(deserializer)?).map(drop).ok_or_else(|| {
        D::Error::custom(format!(
            "this release reads the format's version {VERSION}; a model's version is its folder's name, and the key versions picks it"
        ))
    })
}

fn versions<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<VersionPolicy>, D::Error> {
    let text = text(deserializer)?;
    let policy = match text.trim() {
        "all" => Some(VersionPolicy::All),
        "latest" => Some(VersionPolicy::default()),
        other => match other.strip_prefix("latest ") {
            Some(count) => {
                count_in(1..=u32::MAX.into(), count).map(|count| VersionPolicy::Latest(count as usize))
            }
            None => {
                let numbers = other.split(',').map(|number| count_in(0..=u64::MAX, number));
                numbers.collect::<Option<_>>().map(VersionPolicy::These)
            }
        },
    };
    let advice = r#"write the versions as "latest", "latest 2", "all" or [1, 3]"#;
    policy.map(Some).ok_or_else(|| D::Error::custom(advice))
}

fn precision<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<DType>, D::Error> {
    match text(deserializer)?.trim() {
        "f32" | "fp32" | "float32" => Ok(Some(DType::F32)),
        "f16" | "fp16" | "float16" => Ok(Some(DType::F16)),
        "bf16" | "bfloat16" => Ok(Some(DType::BF16)),
        _ => Err(D::Error::custom(r#"write the precision as "f32", "f16" or "bf16""#)),
    }
}

fn devices<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Devices>, D::Error> {
    match text(deserializer)?.trim() {
        "all" => Ok(Some(Devices::All)),
        list => values::device_list(list)
            .map(|indices| Some(Devices::These(indices)))
            .map_err(|_| D::Error::custom(r#"write the devices as "all", "0-3" or [0, 2]"#)),
    }
}

fn lengths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let lengths: Option<BTreeSet<_>> =
        text(deserializer)?.split(',').map(|length| count_in(1..=MAX_LENGTH, length)).collect();
    lengths.filter(|lengths| lengths.len() <= MAX_LENGTHS).map(Vec::from_iter).ok_or_else(|| {
        D::Error::custom(format!(
            "write up to {MAX_LENGTHS} lengths from 1 to {MAX_LENGTH}, such as [32, 64, 128]"
        ))
    })
}

fn pooling_method<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PoolingMethod, D::Error> {
    match text(deserializer)?.trim() {
        "mean" => Ok(PoolingMethod::Mean),
        "first" | "cls" => Ok(PoolingMethod::First),
        "last" | "lasttoken" => Ok(PoolingMethod::Last),
        _ => Err(D::Error::custom(r#"write the method as "mean", "first" or "last""#)),
    }
}
