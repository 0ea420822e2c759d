//! A matrix product.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clap::Args;
use telegpu_files::{Hints, UsageError};
use telegpu_graph::{DType, HostTensor, TensorSpec, ops};

use super::case::{Answer, Case, Prepare, Route};
use super::workload::{Workload, file_in};
use crate::check::{Oracle, ResultPlace};
use crate::input_cache::InputCache;
use crate::values;

const USUAL_SHAPE: Shape = Shape([512; 3]);

#[derive(Args, Clone)]
pub struct Gemm {
    /// An M×K matrix times a K×N one. A single number stands for all three [default: 512]
    #[arg(long, value_name = "MxNxK")]
    shape: Option<Shape>,
    /// f64, f32, f16, bf16, i8 or f8e4m3 [default: f32, or the files' own]
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    /// Allow f32 operands to be rounded to TF32
    #[arg(long)]
    tf32: bool,
    /// Send the operands with each request, and get the result back [default: all stay on the device]
    #[arg(long)]
    inline: bool,
    /// The left operand, in place of a generated one: a tensor file, or FILE:NAME
    #[arg(short, value_name = "FILE")]
    a: Option<String>,
    /// The right operand, likewise
    #[arg(short, value_name = "FILE")]
    b: Option<String>,
    #[command(flatten)]
    hints: Hints,
}

#[derive(Clone, Copy)]
struct Shape([u64; 3]);

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let extent = |text: &str| text.trim().parse().ok().filter(|&extent| extent > 0);
        match text.split(['x', 'X', '×']).map(extent).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[side]) => Ok(Self([side; 3])),
            Some(&[m, n, k]) => Ok(Self([m, n, k])),
            _ => Err("write one whole number above 0 or three, such as 512 or 64x4096x1024"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        telegpu_graph::Dims(&self.0).fmt(f)
    }
}

impl Workload for Gemm {
    const NAME: &str = "gemm";
    const SETTINGS: &[&str] = &["shape", "dtype", "tf32", "inline", "a", "b"];

    fn set(&mut self, name: &str, value: &str, folder: &Path) -> Result<bool, String> {
        match name {
            "shape" => self.shape = Some(value.parse()?),
            "dtype" => self.dtype = Some(DType::from_str(value).map_err(|error| error.to_string())?),
            "tf32" => self.tf32 = values::switch(value)?,
            "inline" => self.inline = values::switch(value)?,
            "a" => self.a = Some(file_in(folder, value)),
            "b" => self.b = Some(file_in(folder, value)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn sources(&self) -> Vec<String> {
        self.a.iter().chain(&self.b).cloned().collect()
    }

    fn case(&self, cache: &mut InputCache) -> Result<Case> {
        let [a, b] = match (&self.a, &self.b, self.shape) {
            (None, None, shape) => self.generate(shape.unwrap_or(USUAL_SHAPE), cache)?,
            (Some(a), Some(b), None) => [self.read(a, cache)?, self.read(b, cache)?],
            _ => bail!(UsageError("give either a shape, or files for both -a and -b".to_owned())),
        };
        let ops::GemmShape { m, n, k, result, .. } = self.product([a.spec(), b.spec()])?;
        let precision = if self.tf32 { "tf32" } else { a.dtype().name() };
        let place = if self.inline { "inline" } else { "resident" };
        Ok(Case {
            label: format!("gemm {} {precision}, {place}", Shape([m, n, k])),
            flops: 2.0 * result.elements() as f64 * k as f64,
            bytes: if self.inline {
                (a.spec().bytes() + b.spec().bytes()).saturating_add(result.bytes())
            } else {
                0
            },
            tokens: 0,
            route: Route::Lease,
            oracle: Oracle::product(&a, &b, &result, self.tf32),
            prepare: self.prepare([a, b], result),
        })
    }
}

impl Gemm {
    fn product(&self, operands: [&TensorSpec; 2]) -> Result<ops::GemmShape, UsageError> {
        let mut settings = ops::Gemm::default();
        settings.tf32 = self.tf32;
        // The shape rule's hints are cut off, since they name flags that only `telegpu gemm` has.
        let without_hint = |message: &str| message.split(". Did you mean").take(1).collect();
        settings.shape(&operands).map_err(|error| UsageError(without_hint(error.message())))
    }

    fn generate(&self, Shape([m, n, k]): Shape, cache: &mut InputCache) -> Result<[HostTensor; 2]> {
        let dtype = self.dtype.unwrap_or(DType::F32);
        let spec = |shape| TensorSpec::new(dtype, shape).map_err(|error| UsageError(error.to_string()));
        let a = spec([m, k])?;
        let b = spec([k, n])?;
        self.product([&a, &b])?;
        Ok([cache.generate("a", &a)?, cache.generate("b", &b)?])
    }

    fn read(&self, source: &str, cache: &mut InputCache) -> Result<HostTensor> {
        cache.file(source, self.dtype, || {
            let values = telegpu_files::read(source, self.dtype, &self.hints)?;
            ensure!(
                values.shape().len() == 2,
                "{source} is {}, not a matrix; reshape it, or put the product in a graph for `bench launch`",
                values.spec()
            );
            Ok(values)
        })
    }

    fn prepare(&self, [a, b]: [HostTensor; 2], result: TensorSpec) -> Prepare {
        let Self { inline, tf32, .. } = *self;
        Box::new(move |session| {
            let gpu = session.gpu()?.clone();
            let a = session.operand(&a, inline)?;
            let b = session.operand(&b, inline)?;
            let outputs = (!inline).then(|| session.sampler()?.outputs([&result])).transpose()?;
            Ok(Arc::new(move || {
                let gemm = gpu.gemm(&a, &b).tf32(tf32);
                let Some(outputs) = outputs.clone() else {
                    let pending = gemm.submit()?;
                    return Ok(Box::pin(async move {
                        let (product, run) = pending.await?;
                        Ok(Answer {
                            device_time: run.device_time,
                            batch_size: None,
                            results: ResultPlace::Host(vec![product]),
                        })
                    }));
                };
                let pending = gemm.write_to(&outputs.for_writing()[0])?;
                Ok(Box::pin(async move {
                    Ok(Answer {
                        device_time: pending.await?.device_time,
                        batch_size: None,
                        results: ResultPlace::Overwritten(outputs),
                    })
                }))
            }))
        })
    }
}
