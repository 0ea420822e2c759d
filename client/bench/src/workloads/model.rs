//! A request to a served model.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::Args;
use telegpu_client::models::{Infer, ModelInfo, ModelTensor};
use telegpu_client::{Connection, HostTensor, Inference, ServedModel, TensorSpec};
use telegpu_files::{Hints, UsageError, named_file, unique};
use telegpu_graph::{InputKind, Quoted, quoted_list};
use tokio::runtime::Handle;

use super::case::{Answer, Case, Route};
use super::workload::{Workload, file_in, replace};
use crate::check::{Oracle, ResultPlace};
use crate::input_cache::InputCache;
use crate::target::Target;
use crate::values;

const USUAL_LENGTHS: RangeInclusive<u64> = 8..=128;
/// A range is covered by this many lengths at most, since each is prepared for every client.
const MAX_LENGTHS: u64 = 16;

#[derive(Args, Clone)]
pub struct Model {
    /// Its name in `telegpu model list`
    name: String,
    /// Rows in each request: the extent of every first axis that varies
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    batch: usize,
    /// The extent of every other axis that varies: a number, or a range to spread over [default: 8-128, or one
    /// that a model of images or sound takes]
    #[arg(long, value_name = "N|A-B", value_parser = values::lengths)]
    lengths: Option<RangeInclusive<u64>>,
    /// An input, in place of a generated one: a tensor file, or FILE:TENSOR
    #[arg(long = "in", value_name = "NAME=FILE", value_parser = named_file)]
    inputs: Vec<(String, String)>,
    #[arg(skip)]
    found: Option<Arc<(Connection, ModelInfo)>>,
    #[arg(skip)]
    devices: BTreeSet<String>,
    #[command(flatten)]
    hints: Hints,
}

impl Workload for Model {
    const NAME: &str = "model";
    const SETTINGS: &[&str] = &["model", "batch", "lengths", "in.NAME"];

    async fn look_up(&mut self, target: &Target) -> Result<()> {
        if self.found.as_ref().is_some_and(|found| found.1.name == self.name) {
            return Ok(());
        }
        let connection = target.connection()?;
        let models = connection.models().await?;
        let served = models.iter().filter(|model| model.version.is_some());
        let Some(info) = served.clone().find(|model| model.name == self.name) else {
            let served = quoted_list(served.map(|model| model.name.as_str()));
            bail!(
                "the model {} is not served; the server has {served}. `telegpu model list` tells more",
                Quoted(&self.name)
            );
        };
        let devices =
            connection.devices().await?.into_iter().filter(|device| info.devices.contains(&device.label));
        self.devices = devices
            .map(|device| format!("{} ({}) by {}", device.label, device.name, connection.transport()))
            .collect();
        self.found = Some(Arc::new((connection, info.clone())));
        Ok(())
    }

    fn devices(&self) -> Option<BTreeSet<String>> {
        Some(self.devices.clone())
    }

    fn set(&mut self, name: &str, value: &str, folder: &Path) -> Result<bool, String> {
        match (name, name.strip_prefix("in.")) {
            ("model", _) => self.name = value.to_owned(),
            ("batch", _) => self.batch = values::count(value)?,
            ("lengths", _) => self.lengths = Some(values::lengths(value)?),
            (_, Some(input)) => replace(&mut self.inputs, input, file_in(folder, value)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn sources(&self) -> Vec<String> {
        self.inputs.iter().map(|(_, source)| source.clone()).collect()
    }

    /// A single case takes the middle of a range of lengths.
    fn case(&self, cache: &mut InputCache) -> Result<Case> {
        let lengths = self.spread()?;
        self.case_of(lengths[lengths.len() / 2], cache)
    }

    fn cases(&self, cache: &mut InputCache) -> Result<(String, Vec<Case>)> {
        let lengths = self.spread()?;
        let cases: Vec<_> =
            lengths.iter().map(|&length| self.case_of(length, cache)).collect::<Result<_>>()?;
        let label = match lengths[..] {
            [first, .., last] => {
                format!("model {}, batch {}, lengths {first} to {last}", self.name, self.batch)
            }
            _ => cases[0].label.clone(),
        };
        Ok((label, cases))
    }
}

impl Model {
    fn found(&self) -> Result<&(Connection, ModelInfo)> {
        self.found.as_deref().context("the model was not looked up")
    }

    /// Picks lengths evenly over the range. One is enough if the model has no such axis, or if a file decides it.
    fn spread(&self) -> Result<Vec<u64>> {
        let (_, info) = self.found()?;
        let longest =
            info.padded_lengths.last().map_or(*USUAL_LENGTHS.end(), |&last| last.min(*USUAL_LENGTHS.end()));
        let usual = info
            .sample_length
            .map_or(longest.min(*USUAL_LENGTHS.start())..=longest, |length| length..=length);
        let lengths = self.lengths.clone().unwrap_or(usual);
        let varies = self.inputs.is_empty()
            && info.inputs.iter().any(|input| input.shape.iter().skip(1).any(|&extent| extent < 0));
        Ok(values::spread(lengths, if varies { MAX_LENGTHS } else { 1 }))
    }

    fn inputs(&self, length: u64, cache: &mut InputCache) -> Result<Vec<(String, HostTensor)>> {
        let ports = &self.found()?.1.inputs;
        let mut sources = unique(&self.inputs, "--in")?;
        let mut given = Vec::new();
        for port in ports {
            let dtype = port.element_type()?;
            let read = |file: String| {
                cache.file(&file, Some(dtype), || telegpu_files::read(&file, Some(dtype), &self.hints))
            };
            given.push(sources.remove(&port.name).map(read).transpose()?);
        }
        if let Some(unknown) = sources.keys().min() {
            let known = quoted_list(ports.iter().map(|port| port.name.as_str()));
            bail!(UsageError(format!("the model has no input {}; it has {known}", Quoted(unknown))));
        }
        // Generated inputs follow a file's shape, so that a mask fits its tokens.
        let extent = |axis: usize| {
            let varying = ports.iter().zip(&given).filter(|(port, _)| port.shape.get(axis) == Some(&-1));
            let of_file =
                varying.filter_map(|(_, values)| values.as_ref()?.shape().get(axis).copied()).next();
            of_file.unwrap_or(if axis == 0 { self.batch as u64 } else { length })
        };
        let input = |(port, given): (&ModelTensor, &Option<HostTensor>)| {
            let shape = port
                .shape
                .iter()
                .enumerate()
                .map(|(axis, &fixed)| u64::try_from(fixed).unwrap_or_else(|_| extent(axis)));
            let spec = TensorSpec::new(port.element_type()?, Vec::from_iter(shape))?;
            let values = match (given, port.index_limit) {
                (Some(values), _) => values.clone(),
                (None, Some(limit)) => cache.integers(&port.name, &spec, 0..limit.max(1))?,
                (None, None) if spec.dtype().is_float() => cache.generate(&port.name, &spec)?,
                (None, None) if InputKind::are_pixels(spec.dtype(), spec.shape().len()) => {
                    cache.integers(&port.name, &spec, 0..256)?
                }
                // Any other integer input is taken for a mask, and ones let every token through.
                (None, None) => cache.integers(&port.name, &spec, 1..2)?,
            };
            Ok((port.name.clone(), values))
        };
        ports.iter().zip(&given).map(input).collect()
    }

    /// Makes the request of one length. It is sent once, alone, for the answer that later ones are compared with.
    fn case_of(&self, length: u64, cache: &mut InputCache) -> Result<Case> {
        let (connection, info) = self.found()?;
        let inputs = self.inputs(length, cache)?;
        let shapes = Vec::from_iter(inputs.iter().map(|(name, values)| format!("{name} {}", values.spec())))
            .join(", ");
        let alone = Handle::current().block_on(request(&connection.model(&self.name), &inputs).into_future());
        let alone =
            results(alone.with_context(|| {
                format!("the first request failed, with {shapes} (see --lengths and --in)")
            })?);
        let name = self.name.clone();
        let is_batched = info.max_batch_size > 0;
        Ok(Case {
            label: format!("model {name}, {shapes}"),
            flops: 0.0,
            bytes: inputs
                .iter()
                .map(|(_, values)| values)
                .chain(&alone)
                .map(|values| values.spec().bytes())
                .sum(),
            tokens: 0,
            route: Route::Lease,
            oracle: Oracle::as_alone(&alone, info.precision_type()),
            prepare: Box::new(move |session| {
                let request = request(&session.model(&name)?, &inputs);
                Ok(Arc::new(move || {
                    let request = request.clone();
                    Ok(Box::pin(async move {
                        let reply = request.await?;
                        Ok(Answer {
                            device_time: reply.run.device_time,
                            batch_size: is_batched.then_some(reply.batch_size),
                            results: ResultPlace::Host(results(reply)),
                        })
                    }))
                }))
            }),
        })
    }
}

fn request(model: &ServedModel, inputs: &[(String, HostTensor)]) -> Infer {
    inputs.iter().fold(model.infer(), |request, (name, values)| request.input(name, values))
}

fn results(reply: Inference) -> Vec<HostTensor> {
    reply.outputs.into_iter().map(|(_, values)| values).collect()
}
