//! `telegpu gemm`.

use anyhow::{Result, anyhow};
use clap::Args;
use telegpu_graph::{DType, HostTensor, ops};

use crate::files::{self, Destination};
use crate::remote::{self, Remote};
use crate::{convert, note};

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
    /// Convert the operands to f64, f32, f16 or bf16 [default: their own type]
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
        .with_lease(async move |gpu| {
            let gemm = gpu.gemm(&operands[0], &operands[1]).alpha(settings.alpha).beta(settings.beta);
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
        (gemm.trans_a, gemm.trans_b) = (self.trans_a, self.trans_b);
        Ok(gemm)
    }

    fn read_operands(&self) -> Result<Vec<HostTensor>> {
        let sources = [&self.a, &self.b].into_iter().chain(&self.c);
        let operands: Vec<_> =
            sources.map(|source| files::read(source, self.dtype)).collect::<Result<_>>()?;
        let promoted = operands.iter().map(HostTensor::dtype).fold(operands[0].dtype(), convert::promote);
        if self.dtype.is_none() && operands.iter().any(|operand| operand.dtype() != promoted) {
            let types: Vec<_> = NAMES
                .iter()
                .zip(&operands)
                .map(|(name, operand)| format!("{name} is {}", operand.dtype()))
                .collect();
            note(format_args!("{}; computing in {promoted} (--dtype picks another type)", types.join(", ")));
        }
        NAMES
            .iter()
            .zip(operands)
            .map(|(name, operand)| convert::cast(name, &operand, self.dtype.unwrap_or(promoted)))
            .collect()
    }
}

/// The shape rule's hints name fields, which here are flags.
fn with_flag_names(error: telegpu_graph::Error) -> anyhow::Error {
    anyhow!(error.to_string().replace("to set trans_", "trans_").replace("trans_", "--trans-"))
}
