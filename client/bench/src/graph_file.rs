//! Reads a graph file or an ONNX model, and prepares it as the flags ask. `telegpu graph` shares this with
//! `telegpu bench launch`, so that both run the same graph.

use std::path::Path;

use anyhow::{Context, Result};
use clap::Args;
use telegpu_client::{Model, Pooling, PoolingMethod};
use telegpu_graph::{DType, Graph, GraphDef};

#[derive(Args, Clone)]
pub struct Preparation {
    /// Run an f32 model in f16 or bf16. Its inputs and outputs keep their types
    #[arg(long, value_name = "TYPE", value_parser = precision)]
    pub precision: Option<DType>,
    /// Give one embedding for each text: the mean of its tokens, or the first or last that is no padding
    #[arg(long, value_name = "mean|first|last")]
    pub pooling: Option<PoolingMethod>,
    /// Scale each embedding to a length of 1
    #[arg(long, requires = "pooling")]
    pub normalize: bool,
    /// The output to pool [default: the only one that is batch × tokens × width]
    #[arg(long, value_name = "NAME", requires = "pooling")]
    pooling_output: Option<String>,
    /// The input that is 1 for a token and 0 for padding [default: attention_mask]
    #[arg(long, value_name = "NAME", requires = "pooling")]
    pooling_mask: Option<String>,
}

pub fn precision(name: &str) -> Result<DType, &'static str> {
    let dtype = name.parse().ok().filter(|dtype| [DType::F32, DType::F16, DType::BF16].contains(dtype));
    dtype.ok_or("write f32, f16 or bf16")
}

impl Preparation {
    fn apply(&self, mut model: Model) -> telegpu_graph::Result<Model> {
        if let Some(method) = self.pooling {
            let output = self.pooling_output.clone();
            let mask = self.pooling_mask.clone();
            model = model.with_pooling(&Pooling { method, normalize: self.normalize, output, mask })?;
        }
        match self.precision {
            Some(dtype) => model.with_precision(dtype),
            None => Ok(model),
        }
    }
}

pub fn read_graph(path: &Path, no_fuse: bool, preparation: &Preparation) -> Result<(Model, Graph)> {
    let read = || {
        let is_onnx = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
        let mut model =
            if is_onnx { Model::from_onnx(path, !no_fuse)? } else { GraphDef::from_file(path)?.into() };
        model.definition.no_fuse = no_fuse;
        let model = preparation.apply(model)?;
        Graph::check(&model.definition).map(|graph| (model, graph))
    };
    read().with_context(|| path.display().to_string())
}
