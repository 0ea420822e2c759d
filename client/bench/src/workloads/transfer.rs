//! Copying a tensor to the device, and from it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use telegpu_files::{Hints, UsageError, parse_size};
use telegpu_graph::{DType, HostTensor, Size, TensorSpec};

use super::case::{Answer, Case, Prepare, Route};
use super::workload::{Workload, file_in};
use crate::check::{Oracle, ResultPlace};
use crate::input_cache::InputCache;

pub type Upload = Transfer<true>;
pub type Download = Transfer<false>;

#[derive(Args, Clone)]
pub struct Transfer<const IS_UPLOAD: bool> {
    /// The size of a tensor of random bytes
    #[arg(long, value_parser = parse_size, default_value = "16MiB")]
    size: u64,
    /// Copy this tensor instead: a tensor file, or FILE:NAME
    #[arg(long, conflicts_with = "size")]
    file: Option<String>,
    #[command(flatten)]
    hints: Hints,
}

impl<const IS_UPLOAD: bool> Workload for Transfer<IS_UPLOAD> {
    const NAME: &str = if IS_UPLOAD { "upload" } else { "download" };
    const SETTINGS: &[&str] = &["size", "file"];

    fn set(&mut self, name: &str, value: &str, folder: &Path) -> Result<bool, String> {
        match name {
            "size" => {
                self.size = parse_size(value)?;
                self.file = None;
            }
            "file" => self.file = Some(file_in(folder, value)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn sources(&self) -> Vec<String> {
        self.file.iter().cloned().collect()
    }

    fn case(&self, cache: &mut InputCache) -> Result<Case> {
        let values = match &self.file {
            Some(file) => cache.file(file, None, || telegpu_files::read(file, None, &self.hints))?,
            None => {
                let spec =
                    TensorSpec::new(DType::I8, [self.size]).map_err(|error| UsageError(error.to_string()))?;
                cache.generate("bytes", &spec)?
            }
        };
        let bytes = values.spec().bytes();
        Ok(Case {
            label: format!("{} {}", Self::NAME, Size(bytes)),
            flops: 0.0,
            bytes,
            tokens: 0,
            route: Route::Lease,
            oracle: Oracle::copy_of(&values),
            prepare: if IS_UPLOAD { upload(values) } else { download(values) },
        })
    }
}

fn upload(values: HostTensor) -> Prepare {
    Box::new(move |session| {
        let gpu = session.gpu()?.clone();
        let values = values.clone();
        Ok(Arc::new(move || {
            let tensor = gpu.upload(&values)?;
            Ok(Box::pin(async move {
                tensor.ready().await?;
                Ok(Answer::without_run(ResultPlace::NewTensor(tensor)))
            }))
        }))
    })
}

fn download(values: HostTensor) -> Prepare {
    Box::new(move |session| {
        let tensor = session.resident(&values)?;
        Ok(Arc::new(move || {
            let download = tensor.start_download()?;
            Ok(Box::pin(async move { Ok(Answer::without_run(ResultPlace::Host(vec![download.await?]))) }))
        }))
    })
}
