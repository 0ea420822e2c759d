//! Decodes the commands of a lease.

use std::collections::BTreeMap;
use std::sync::Arc;

use telegpu_graph::ops::Gemm;
use telegpu_graph::{Quoted, Result, TensorSpec};

use super::required;
use super::tensor::{dtype, handle};
use crate::command::{Command, Handle, Operand, Targets};
use crate::v1::launch_graph_request::{InputsEntry, OutputHandlesEntry};
use crate::v1::{self, command::Kind};

impl Targets {
    pub fn of(kind: Option<&Kind>) -> Self {
        let one = |number, target: fn(Handle) -> Self| Handle::new(number).map(target).unwrap_or_default();
        match kind {
            Some(Kind::CreateTensor(request)) => one(request.handle, Targets::NewTensor),
            Some(Kind::BeginUpload(request)) => one(request.handle, Targets::NewTensor),
            Some(Kind::CreateGraph(request)) => one(request.handle, Targets::NewGraph),
            Some(Kind::Gemm(request)) => one(request.output_handle, Targets::Output),
            Some(Kind::LaunchGraph(request)) => {
                // As in any protobuf map, the last entry with a name counts.
                let outputs: BTreeMap<_, _> =
                    request.output_handles.iter().map(|output| (&output.key, output.value)).collect();
                let resident = |input: &InputsEntry| match input.value.as_ref()?.source {
                    Some(v1::operand::Source::Handle(number)) => {
                        Some((input.key.clone(), Handle::new(number)?))
                    }
                    _ => None,
                };
                Targets::Launch {
                    graph: Handle::new(request.handle),
                    inputs: request.inputs.iter().filter_map(resident).collect(),
                    outputs: outputs.into_values().filter_map(Handle::new).collect(),
                }
            }
            _ => Targets::None,
        }
    }
}

impl Command {
    /// Converts a message, with the checks that need nothing else. A graph's own checks are left for later.
    pub fn decode(kind: Option<Kind>) -> Result<Self> {
        Ok(match required(kind, "the command")? {
            Kind::CreateTensor(request) => Command::CreateTensor(
                handle(request.handle)?,
                required(request.tensor, "the tensor")?.try_into()?,
            ),
            Kind::DescribeTensor(request) => Command::DescribeTensor(handle(request.handle)?),
            Kind::ReadTensor(request) => Command::ReadTensor(handle(request.handle)?, request.elements),
            Kind::FreeTensor(request) => Command::FreeTensor(handle(request.handle)?),
            Kind::BeginUpload(request) => Command::BeginUpload(
                handle(request.handle)?,
                TensorSpec::new(dtype(request.dtype)?, request.shape)?,
            ),
            Kind::BeginDownload(request) => Command::BeginDownload(handle(request.handle)?, request.elements),
            Kind::Gemm(request) => gemm(request)?,
            Kind::CreateGraph(request) => Command::CreateGraph {
                graph: handle(request.handle)?,
                definition: Arc::new(required(request.graph, "the graph")?.try_into()?),
                bindings: named("binding", request.bindings, handle)?,
            },
            Kind::EditGraph(request) => Command::EditGraph {
                graph: handle(request.handle)?,
                edits: request.edits.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
                bindings: named("binding", request.bindings, |number| Ok(Handle::new(number)))?,
            },
            Kind::InspectGraph(request) => Command::InspectGraph {
                graph: handle(request.handle)?,
                inputs: named("input", request.inputs, Operand::try_from)?,
                dims: request.dims,
                profiles: request.profile,
            },
            Kind::LaunchGraph(request) => Command::LaunchGraph {
                graph: handle(request.handle)?,
                inputs: named(
                    "input",
                    request.inputs.into_iter().map(|input| (input.key, input.value.unwrap_or_default())),
                    Operand::try_from,
                )?,
                outputs: named(
                    "output",
                    request.output_handles.into_iter().map(|output| (output.key, output.value)),
                    handle,
                )?,
                times: request.repeat_count.max(1),
            },
            Kind::FreeGraph(request) => Command::FreeGraph(handle(request.handle)?),
        })
    }
}

impl v1::LaunchGraphRequest {
    pub fn with_input(mut self, name: impl Into<String>, operand: v1::Operand) -> Self {
        self.inputs.push(InputsEntry { key: name.into(), value: Some(operand) });
        self
    }

    pub fn with_output(mut self, name: impl Into<String>, handle: u64) -> Self {
        self.output_handles.push(OutputHandlesEntry { key: name.into(), value: handle });
        self
    }
}

fn gemm(request: v1::GemmRequest) -> Result<Command> {
    let mut gemm = Gemm::default();
    gemm.alpha = request.alpha.unwrap_or(gemm.alpha);
    gemm.beta = request.beta.unwrap_or(gemm.beta);
    gemm.trans_a = request.trans_a;
    gemm.trans_b = request.trans_b;
    gemm.tf32 = request.tf32;
    gemm.scale_a = request.scale_a.unwrap_or(1.0);
    gemm.scale_b = request.scale_b.unwrap_or(1.0);
    gemm.output_dtype = (request.output_dtype != 0).then(|| dtype(request.output_dtype)).transpose()?;
    let given = [required(request.a, "A")?, required(request.b, "B")?].into_iter().chain(request.c);
    let operands = given
        .zip(["A", "B", "C"])
        .map(|(operand, name)| Operand::try_from(operand).map_err(|error| error.within(name)));
    Ok(Command::Gemm {
        gemm,
        operands: operands.collect::<Result<_>>()?,
        output: Handle::new(request.output_handle),
    })
}

fn named<T, U, All: FromIterator<(String, U)>>(
    kind: &str,
    given: impl IntoIterator<Item = (String, T)>,
    convert: impl Fn(T) -> Result<U>,
) -> Result<All> {
    let entry = |(name, value): (String, T)| {
        let value = convert(value).map_err(|error| error.within(format_args!("{kind} {}", Quoted(&name))))?;
        Ok((name, value))
    };
    given.into_iter().map(entry).collect()
}
