//! `telegpu gemm`.

mod exact;
mod operands;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use telegpu_files::{Hints, Output, PieceWriter, Rounding, StoredTensor, UsageError, note};
use telegpu_graph::{DType, TensorSpec, ops};

use crate::remote::{self, Remote};
use operands::{NAMES, upload, working_types};

const RESULT: &str = "result";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// A .npy, .npz, .safetensors, CSV, text or Matrix Market file, or - for stdin. FILE:NAME picks one of several tensors
    a: String,
    /// The right operand, likewise
    b: String,
    /// Added to the product. It may broadcast, as a bias does
    #[arg(short)]
    c: Option<String>,
    /// Scales the product
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_hyphen_values = true)]
    alpha: f64,
    /// Scales C [default: 1]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    beta: Option<f64>,
    /// Swap A's last two axes
    #[arg(long)]
    trans_a: bool,
    /// Swap B's last two axes, as for weights stored as [out, in]
    #[arg(long)]
    trans_b: bool,
    /// Allow f32 operands to be rounded to TF32
    #[arg(long)]
    tf32: bool,
    /// Convert A and B to f64, f32, f16, bf16, i8, f8e4m3 or f8e5m2 [default: their own type]
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    hints: Hints,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let destination = arguments.output.prepare()?;
    destination.refuse_overwriting(arguments.sources())?;
    let mut settings = arguments.settings()?;
    let mut operands = arguments.open_operands()?;
    let product = result_of(&operands[..2], &settings)?;
    if let Some((c, _)) = operands.get_mut(2) {
        orient_bias(c, product.shape())?;
    }
    let result = result_of(&operands, &settings)?;
    destination.check_fit(std::slice::from_ref(&result))?;
    let rounding = if arguments.dtype.is_some() { Rounding::Any } else { Rounding::OnlyFloats };
    let has_only_integers = operands[..2].iter().all(|(stored, _)| !stored.spec.dtype().is_float());
    if result.dtype() == DType::I32 || (has_only_integers && arguments.dtype.is_none()) {
        exact::check(&operands, &settings, result.dtype())?;
    }
    settings.trans_a ^= operands[0].0.transpose_if_cheaper()?;
    settings.trans_b ^= operands[1].0.transpose_if_cheaper()?;

    let (held, run) = remote
        .with_lease(false, async |gpu| {
            let mut sent = Vec::new();
            for (name, (stored, dtype)) in NAMES.into_iter().zip(operands) {
                sent.push(upload(gpu, stored, dtype, rounding).await.context(name)?);
            }
            let mut gemm = gpu
                .gemm(&sent[0], &sent[1])
                .alpha(settings.alpha)
                .beta(settings.beta)
                .tf32(settings.tf32)
                .trans_a(settings.trans_a)
                .trans_b(settings.trans_b);
            if let Some(c) = sent.get(2) {
                gemm = gemm.c(c);
            }
            let Some(header) = destination.header_for_streaming(RESULT, &result) else {
                return Ok(gemm.submit()?.await.map(|(values, run)| (Some(values), run))?);
            };
            let (tensor, run) = gemm.submit_resident()?.await?;
            let download = async |file: PieceWriter| {
                Ok(tensor.download_with(move |offset, piece| file.write_at(offset, piece)).await?)
            };
            destination.stream(header, download).await?;
            Ok((None, run))
        })
        .await?;
    remote::report(&run, 1);
    if let Some(values) = &held {
        destination.write(&[(RESULT, values)])?;
    }
    Ok(())
}

fn result_of(operands: &[(StoredTensor, DType)], settings: &ops::Gemm) -> Result<TensorSpec> {
    let specs = operands.iter().map(|(stored, dtype)| TensorSpec::new(*dtype, stored.spec.shape()));
    let specs = specs.collect::<Result<Vec<_>, _>>()?;
    Ok(settings.shape(&Vec::from_iter(&specs)).map_err(with_flag_names)?.result)
}

/// `numpy.savetxt` writes a vector as a column, and a vector is added to each row. So a C that is one column of text
/// is read in whichever of the two ways fits the product.
fn orient_bias(c: &mut StoredTensor, product: &[u64]) -> Result<()> {
    let &[length, 1] = c.spec.shape() else { return Ok(()) };
    if !c.is_table || length == 1 || product.last() != Some(&length) {
        return Ok(());
    }
    ensure!(
        !product.ends_with(&[length, length]),
        "C is one column of text, which could be a vector to add to each row, or a column to add to each column; \
         save a vector as one row, or save either as .npy"
    );
    c.spec = c.spec.reshaped([length])?;
    Ok(())
}

impl Arguments {
    fn sources(&self) -> impl Iterator<Item = &str> {
        [&self.a, &self.b].into_iter().chain(&self.c).map(String::as_str)
    }

    fn settings(&self) -> Result<ops::Gemm> {
        if self.c.is_none() && self.beta.is_some_and(|beta| beta != 0.0) {
            return Err(UsageError("--beta scales C, but there is none; give it with -c".to_owned()).into());
        }
        let mut gemm = ops::Gemm::default();
        gemm.alpha = self.alpha;
        gemm.beta = self.beta.unwrap_or(gemm.beta);
        gemm.trans_a = self.trans_a;
        gemm.trans_b = self.trans_b;
        gemm.tf32 = self.tf32;
        Ok(gemm)
    }

    /// Opens the operands, and gives each with the type to compute in.
    fn open_operands(&self) -> Result<Vec<(StoredTensor, DType)>> {
        let operands: Vec<_> = self
            .sources()
            .map(|source| telegpu_files::open(source, self.dtype, &self.hints))
            .collect::<Result<_>>()?;
        let own = Vec::from_iter(operands.iter().map(StoredTensor::own_dtype));
        let [a, b] = self.dtype.map_or_else(|| working_types(&own, &operands), |dtype| [dtype; 2]);
        let c = if a == DType::I8 {
            DType::I32
        } else if a.is_fp8() {
            DType::F32
        } else {
            a
        };
        if self.dtype.is_none() && own != [a, b, c][..own.len()] {
            let types: Vec<_> =
                NAMES.iter().zip(&own).map(|(name, dtype)| format!("{name} is {dtype}")).collect();
            note(format_args!("{}; computing in {a} (--dtype picks another type)", types.join(", ")));
        }
        Ok(operands.into_iter().zip([a, b, c]).collect())
    }
}

/// Rewrites the field names in the shape rule's hints as this command's flags.
fn with_flag_names(error: telegpu_graph::Error) -> anyhow::Error {
    anyhow!(error.to_string().replace("to set trans_", "trans_").replace("trans_", "--trans-"))
}
