//! The layers that all architectures are made of, with their weights.

use std::cell::RefCell;

use telegpu_graph::{DType, GraphBuilder, Quoted, Result, Value, refuse};

use crate::checkpoint::Checkpoint;
use crate::weight::Weight;

/// Writes layers into a graph, and lists the weights that they take as its inputs.
#[derive(Clone)]
pub struct Network<'a, 'w> {
    pub builder: &'a GraphBuilder,
    pub dtype: DType,
    checkpoint: &'w Checkpoint,
    /// The names of these layers' tensors start with this in the checkpoint.
    prefix: String,
    weights: &'w RefCell<Vec<Weight>>,
}

/// How the queries of one layer see the keys.
#[derive(Clone, Copy)]
pub struct Attending<'a> {
    pub lengths: Value<'a>,
    pub max_length: Value<'a>,
    pub heads: i64,
    pub key_heads: i64,
    pub is_causal: bool,
    pub window: Option<i64>,
}

impl<'a, 'w> Network<'a, 'w> {
    pub fn new(
        builder: &'a GraphBuilder,
        dtype: DType,
        checkpoint: &'w Checkpoint,
        weights: &'w RefCell<Vec<Weight>>,
    ) -> Self {
        Self { builder, dtype, checkpoint, prefix: String::new(), weights }
    }

    pub fn within(&self, module: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..self.clone() }
    }

    pub fn in_f32(&self) -> Self {
        Self { dtype: DType::F32, ..self.clone() }
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.checkpoint.has(&format!("{}{tensor}", self.prefix))
    }

    /// Returns the first extent of a layer's weight, which is the number of its outputs or of its embeddings.
    pub fn rows(&self, layer: &str) -> Result<i64> {
        let stored = self.checkpoint.get(&format!("{}{layer}.weight", self.prefix))?;
        Ok(stored.spec.shape().first().map_or(0, |&rows| rows as i64))
    }

    /// Adds one input for the tensors of this kind in all of these layers.
    fn parameter(&self, layers: &[&str], kind: &str) -> Result<Value<'a>> {
        let parts = layers.iter().map(|layer| self.checkpoint.get(&format!("{}{layer}.{kind}", self.prefix)));
        let mut weights = self.weights.borrow_mut();
        // The number keeps apart the tensors of different checkpoints.
        let name = format!("{}{}.{kind}@{}", self.prefix, layers.join("+"), weights.len());
        let weight = Weight::new(name, self.dtype, parts.collect::<Result<_>>()?)?;
        let input = self.builder.input(weight.name(), self.dtype, weight.spec().shape().iter().copied());
        weights.push(weight);
        Ok(input)
    }

    fn bias(&self, layers: &[&str]) -> Result<Option<Value<'a>>> {
        let has_any = layers.iter().any(|layer| self.has(&format!("{layer}.bias")));
        has_any.then(|| self.parameter(layers, "bias")).transpose()
    }

    pub fn embedding(&self, layer: &str, indices: Value<'a>) -> Result<Value<'a>> {
        Ok(self.parameter(&[layer], "weight")?.gather(indices, 0))
    }

    pub fn linear(&self, layer: &str, x: Value<'a>) -> Result<Value<'a>> {
        self.side_by_side(&[layer], x)
    }

    /// Computes several linear layers of one input as a single product.
    pub fn linears<const N: usize>(&self, layers: [&str; N], x: Value<'a>) -> Result<[Value<'a>; N]> {
        let widths = layers.iter().map(|layer| self.rows(layer)).collect::<Result<Vec<_>>>()?;
        let joined = self.side_by_side(&layers, x)?;
        Ok(self.builder.op("Split", [joined]).with("axis", -1).with("split", &widths[..]).results())
    }

    fn side_by_side(&self, layers: &[&str], x: Value<'a>) -> Result<Value<'a>> {
        let product = self.builder.op("Gemm", [x, self.parameter(layers, "weight")?]).with("trans_b", true);
        Ok(self.bias(layers)?.map_or(product, |bias| product + bias))
    }

    pub fn layer_norm(&self, layer: &str, x: Value<'a>, epsilon: f64) -> Result<Value<'a>> {
        let operands = [Some(x), Some(self.parameter(&[layer], "weight")?), self.bias(&[layer])?];
        Ok(self.builder.op("LayerNormalization", operands.into_iter().flatten()).with("epsilon", epsilon))
    }

    pub fn rms_norm(&self, layer: &str, x: Value<'a>, epsilon: f64) -> Result<Value<'a>> {
        Ok(x.rms_norm(self.parameter(&[layer], "weight")?).with("epsilon", epsilon))
    }

    /// Each operand, and the result, is tokens × all heads side by side.
    pub fn attention(&self, operands: [Value<'a>; 3], attending: Attending<'a>) -> Value<'a> {
        let Attending { lengths, max_length, heads, key_heads, is_causal, window } = attending;
        let [q, k, v] = operands.map(|operand| operand.unsqueeze(&[0]));
        let mixed = self.builder.op("PackedAttention", [q, k, v, lengths, max_length]);
        mixed.with("q_num_heads", heads).with("kv_num_heads", key_heads).with("is_causal", is_causal);
        if let Some(window) = window {
            mixed.with("window", window);
        }
        mixed.squeeze(&[0])
    }
}

/// Applies an activation, by its name in Transformers or its class in PyTorch.
pub fn activate<'a>(name: &str, x: Value<'a>) -> Result<Value<'a>> {
    let class = name.strip_prefix("torch.nn.").and_then(|path| path.rsplit('.').next());
    Ok(match class.unwrap_or(name).to_lowercase().as_str() {
        "gelu" | "gelu_python" => x.gelu(),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => x.gelu().with("approximate", "tanh"),
        "relu" => x.relu(),
        "silu" | "swish" => x * x.sigmoid(),
        "sigmoid" => x.sigmoid(),
        "tanh" => x.tanh(),
        "identity" | "linear" => x,
        _ => refuse!(Unsupported, "the activation {} is not built in", Quoted(name)),
    })
}
