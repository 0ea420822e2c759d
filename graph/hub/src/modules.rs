//! The modules of sentence-transformers that come after the pooling. They compute in f32.

use std::cell::RefCell;
use std::path::PathBuf;

use serde::Deserialize;
use telegpu_graph::{DType, GraphBuilder, Result, Value};
use telegpu_onnx::Model;

use crate::checkpoint::Checkpoint;
use crate::files::read_json;
use crate::network::{Network, activate};
use crate::weight::Weight;

/// The output of an embedder.
pub const EMBEDDING: &str = "embedding";
/// An embedder that normalises at its end also has this output, from before that step.
pub const UNNORMALIZED: &str = "unnormalized";

#[derive(Clone, PartialEq)]
pub enum Module {
    /// A linear layer, whose files are in this folder.
    Dense(PathBuf),
    Normalize,
    /// Keeps this many leading elements.
    Truncate(u32),
}

#[derive(Deserialize)]
struct Dense {
    activation_function: Option<String>,
    #[serde(default)]
    use_residual: bool,
}

/// Applies the modules, and declares the outputs.
pub fn finish<'a>(
    builder: &'a GraphBuilder,
    modules: &[Module],
    pooled: Value<'a>,
    weights: &RefCell<Vec<Weight>>,
) -> Result<()> {
    let mut before = pooled;
    let mut x = pooled;
    for module in modules {
        before = x;
        x = match module {
            Module::Normalize => normalized(builder, x),
            Module::Truncate(count) => x.slice(1, 0, i64::from(*count)),
            Module::Dense(folder) => {
                let dense: Dense = read_json(&folder.join("config.json"))?;
                let checkpoint = Checkpoint::open(folder)?;
                dense.apply(&Network::new(builder, DType::F32, &checkpoint, weights), x)?
            }
        };
    }
    x.output(EMBEDDING);
    if modules.last() == Some(&Module::Normalize) {
        before.output(UNNORMALIZED);
    }
    Ok(())
}

/// Applies the modules to an ONNX model that has been pooled.
pub fn append_to(mut model: Model, modules: &[Module]) -> Result<Model> {
    const POOLED: &str = "modules.input";
    model.definition.outputs.clear();
    for node in model.definition.nodes.iter_mut().filter(|node| node.name == EMBEDDING) {
        POOLED.clone_into(&mut node.name);
    }
    let builder = GraphBuilder::extending(model.definition, "modules.");
    let weights = RefCell::default();
    finish(&builder, modules, builder.existing(POOLED), &weights)?;
    for weight in weights.take() {
        model.weights.insert(weight.name().to_owned(), weight.read_whole()?);
    }
    model.definition = builder.definition();
    Ok(model)
}

impl Dense {
    fn apply<'a>(&self, network: &Network<'a, '_>, x: Value<'a>) -> Result<Value<'a>> {
        let activation = self.activation_function.as_deref().unwrap_or("tanh");
        let y = activate(activation, network.linear("linear", x)?)?;
        Ok(match self.use_residual {
            true if network.has("residual.weight") => y + network.linear("residual", x)?,
            true => y + x,
            false => y,
        })
    }
}

fn normalized<'a>(builder: &'a GraphBuilder, x: Value<'a>) -> Value<'a> {
    const LEAST_LENGTH: f64 = 1e-12;
    x / (x * x).reduce_sum(&[1]).sqrt().max(builder.scalar(DType::F32, LEAST_LENGTH))
}
