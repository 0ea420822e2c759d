use std::sync::Arc;

use telegpu_graph::ops::Gemm;
use telegpu_graph::{Error, Graph, GraphDef, Quoted, Result, TensorSpec, refuse};

use super::required;
use super::tensor::{dtype, handle};
use crate::command::{Command, Handle, Operand, Targets};
use crate::v1::{self, command::Kind};

impl Targets {
    pub fn of(kind: Option<&Kind>) -> Self {
        let one = |number, target: fn(Handle) -> Self| Handle::new(number).map(target).unwrap_or_default();
        match kind {
            Some(Kind::CreateTensor(request)) => one(request.handle, Targets::NewTensor),
            Some(Kind::BeginUpload(request)) => one(request.handle, Targets::NewTensor),
            Some(Kind::CreateGraph(request)) => one(request.handle, Targets::NewGraph),
            Some(Kind::Gemm(request)) => one(request.output_handle, |output| Targets::Outputs(vec![output])),
            Some(Kind::LaunchGraph(request)) => {
                Targets::Outputs(request.output_handles.values().copied().filter_map(Handle::new).collect())
            }
            _ => Targets::None,
        }
    }
}

impl Command {
    /// Makes every check that needs nothing but the message.
    pub fn decode(kind: Option<Kind>, max_nodes: usize) -> Result<Self> {
        Ok(match required(kind, "the command")? {
            Kind::CreateTensor(request) => Command::CreateTensor(
                handle(request.handle)?,
                required(request.tensor, "the tensor")?.try_into()?,
            ),
            Kind::ReadTensor(request) => Command::ReadTensor(handle(request.handle)?),
            Kind::FreeTensor(request) => Command::FreeTensor(handle(request.handle)?),
            Kind::BeginUpload(request) => Command::BeginUpload(
                handle(request.handle)?,
                TensorSpec::new(dtype(request.dtype)?, request.shape)?,
            ),
            Kind::BeginDownload(request) => Command::BeginDownload(handle(request.handle)?),
            Kind::Gemm(request) => gemm(request)?,
            Kind::CreateGraph(request) => Command::CreateGraph(
                handle(request.handle)?,
                graph(required(request.graph, "the graph")?, max_nodes)?,
            ),
            Kind::LaunchGraph(request) => launch(request)?,
            Kind::FreeGraph(request) => Command::FreeGraph(handle(request.handle)?),
        })
    }
}

fn gemm(request: v1::GemmRequest) -> Result<Command> {
    let mut gemm = Gemm::default();
    gemm.alpha = request.alpha.unwrap_or(gemm.alpha);
    gemm.beta = request.beta.unwrap_or(gemm.beta);
    (gemm.trans_a, gemm.trans_b) = (request.trans_a, request.trans_b);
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

fn graph(graph: v1::Graph, max_nodes: usize) -> Result<Arc<Graph>> {
    for (count, what) in
        [(graph.nodes.len(), "nodes"), (graph.inputs.len(), "inputs"), (graph.outputs.len(), "outputs")]
    {
        if count > max_nodes {
            refuse!(
                LimitExceeded,
                "the graph has {count} {what} and the limit is {max_nodes}; split it into several"
            );
        }
    }
    Graph::check(&GraphDef::try_from(graph)?).map(Arc::new)
}

fn launch(request: v1::LaunchGraphRequest) -> Result<Command> {
    fn named<T>(kind: &str, name: String, value: Result<T>) -> Result<(String, T), Error> {
        let value = value.map_err(|error| error.within(format_args!("{kind} {}", Quoted(&name))))?;
        Ok((name, value))
    }
    Ok(Command::LaunchGraph {
        graph: handle(request.handle)?,
        inputs: request
            .inputs
            .into_iter()
            .map(|(name, operand)| named("input", name, operand.try_into()))
            .collect::<Result<_>>()?,
        outputs: request
            .output_handles
            .into_iter()
            .map(|(name, number)| named("output", name, handle(number)))
            .collect::<Result<_>>()?,
        times: request.repeat_count.max(1),
    })
}
