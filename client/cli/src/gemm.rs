//! `telegpu gemm`.

use anyhow::{Context, Result, anyhow};
use clap::Args;
use telegpu_graph::{DType, HostTensor, ops};

use crate::files::{self, Destination};
use crate::note;
use crate::remote::{self, Remote};

const NAMES: [&str; 3] = ["A", "B", "C"];

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// A .npy or .safetensors file. FILE:NAME picks one of several tensors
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
    /// A .npy, .npz or .safetensors file [default: text on stdout]
    #[arg(short, value_name = "OUT")]
    output: Option<String>,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let destination = Destination::prepare(arguments.output.as_deref(), 1)?;
    let settings = arguments.settings()?;
    let operands = arguments.read_operands()?;
    settings.shape(&operands.iter().map(HostTensor::spec).collect::<Vec<_>>()).map_err(with_flag_names)?;

    let (result, run) = remote
        .with_lease(false, async move |gpu| {
            let gemm = gpu
                .gemm(&operands[0], &operands[1])
                .alpha(settings.alpha)
                .beta(settings.beta)
                .tf32(settings.tf32);
            let gemm = operands[2..].iter().fold(gemm, |gemm, c| gemm.c(c));
            Ok(gemm.trans_a(settings.trans_a).trans_b(settings.trans_b).submit()?.await?)
        })
        .await?;
    remote::report(&run, 1);
    destination.write(&[("result", &result)])
}

impl Arguments {
    fn settings(&self) -> Result<ops::Gemm> {
        if self.c.is_none() && self.beta.is_some_and(|beta| beta != 0.0) {
            return Err(
                crate::WrongCall("--beta scales C, but there is none; give it with -c".to_owned()).into()
            );
        }
        let mut gemm = ops::Gemm::default();
        (gemm.alpha, gemm.beta) = (self.alpha, self.beta.unwrap_or(gemm.beta));
        (gemm.trans_a, gemm.trans_b, gemm.tf32) = (self.trans_a, self.trans_b, self.tf32);
        Ok(gemm)
    }

    fn read_operands(&self) -> Result<Vec<HostTensor>> {
        let sources = [&self.a, &self.b].into_iter().chain(&self.c);
        let operands: Vec<_> =
            sources.map(|source| files::read(source, self.dtype)).collect::<Result<_>>()?;
        let own = Vec::from_iter(operands.iter().map(HostTensor::dtype));
        let [a, b] = self.dtype.map_or_else(|| working_types(&own), |dtype| [dtype; 2]);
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
        NAMES
            .iter()
            .zip(operands)
            .zip([a, b, c])
            .map(|((&name, operand), dtype)| operand.convert(dtype).context(name))
            .collect()
    }
}

/// For A and B: their own if the device multiplies those, else the narrowest float that holds every operand.
fn working_types(own: &[DType]) -> [DType; 2] {
    use DType::*;
    match *own {
        [I8, I8] | [I8, I8, I8 | I32] => [I8; 2],
        [a, b, ..] if a.is_fp8() && b.is_fp8() && own.get(2) != Some(&F64) => [a, b],
        _ if own.iter().any(|dtype| matches!(dtype, F64 | I32 | I64)) => [F64; 2],
        [first @ (F16 | BF16), ..] if own.iter().all(|&dtype| dtype == first) => [first; 2],
        _ => [F32; 2],
    }
}

/// The shape rule's hints name fields, which here are flags.
fn with_flag_names(error: telegpu_graph::Error) -> anyhow::Error {
    anyhow!(error.to_string().replace("to set trans_", "trans_").replace("trans_", "--trans-"))
}
