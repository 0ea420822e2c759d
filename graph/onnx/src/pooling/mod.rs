//! Makes a model return one vector for each text, in place of one for each token.

mod polarity;

use std::collections::HashMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use telegpu_graph::{
    DType, Dim, Dims, Error, Graph, GraphBuilder, InputDef, Known, Quoted, Result, TensorSpec, Value,
    quoted_list, refuse,
};

use crate::model::{Constants, Model, Names};

const EMBEDDING: &str = "embedding";
const USUAL_MASK: &str = "attention_mask";
/// These two floors avoid a division by zero, so that a text without tokens gives zeros.
const LEAST_COUNT: f64 = 1e-9;
const LEAST_MEAN_SQUARE: f64 = 1e-30;

/// How to turn a model's vector for each token into one vector for each text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pooling {
    /// How the tokens' vectors are combined.
    pub method: PoolingMethod,
    /// Scales each embedding to a length of 1.
    pub normalize: bool,
    /// The output to pool. By default it is the only one that is batch × tokens × width.
    pub output: Option<String>,
    /// The input that is 1 for a token and 0 for padding. By default it is `attention_mask`.
    pub mask: Option<String>,
}

/// A way to combine the vectors of a text's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PoolingMethod {
    /// Takes the mean of the tokens that are not padding.
    #[default]
    Mean,
    /// Takes the first token that is not padding.
    First,
    /// Takes the last token that is not padding, which in a causal model is the only one that has seen the whole text.
    Last,
}

impl FromStr for PoolingMethod {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "mean" => Ok(Self::Mean),
            "first" => Ok(Self::First),
            "last" => Ok(Self::Last),
            _ => refuse!(InvalidRequest, "{} is no way to pool; write mean, first or last", Quoted(name)),
        }
    }
}

impl Model {
    /// Adds pooling, after which the model's only output is `embedding`, as batch × width in f32. Call this before
    /// [`with_precision`](Self::with_precision).
    pub fn with_pooling(mut self, pooling: &Pooling) -> Result<Self> {
        self.rename(EMBEDDING, &Names::of(&self.definition).fresh(EMBEDDING))?;
        let graph = self.sort("pooling")?;
        let tokens = token_output(&graph, pooling.output.as_deref())?;
        let mask = self.mask_input(pooling)?;
        if let Some(mask) = &mask {
            check_mask_fits(&graph, &tokens, mask)?;
            polarity::check_that_0_hides(Constants { graph: &graph, weights: &self.weights }, mask)?;
        }
        self.definition.outputs.clear();
        let builder = GraphBuilder::extending(self.definition, "pooling.");
        let tokens = builder.existing(&tokens);
        let mask = mask.map(|mask| builder.op("CheckMask", [builder.existing(&mask).cast(DType::F32)]));
        let pooled = match pooling.method {
            PoolingMethod::Mean => mean(&builder, tokens, mask),
            PoolingMethod::First => one_token(&builder, tokens, mask, false),
            PoolingMethod::Last => one_token(&builder, tokens, mask, true),
        };
        let embedding = if pooling.normalize { normalized(&builder, pooled) } else { pooled };
        embedding.output(EMBEDDING);
        self.definition = builder.definition();
        let model = self.pruned();
        Graph::check(&model.definition).map(|_| model)
    }

    fn given_inputs(&self) -> impl Iterator<Item = &InputDef> + Clone {
        self.definition.inputs.iter().filter(|input| !self.weights.contains_key(&input.name))
    }

    /// Renames a value to free its name. Pooling needs that because PyTorch calls its first lookup `embedding`.
    fn rename(&mut self, old: &str, new: &str) -> Result<()> {
        if self.given_inputs().any(|input| input.name == old) {
            refuse!(
                InvalidGraph,
                "pooling names its output {}, as an input is; rename the input",
                Quoted(old)
            );
        }
        let definition = &mut self.definition;
        let in_nodes = definition.nodes.iter_mut().flat_map(|node| {
            [&mut node.inputs, &mut node.outputs, &mut node.after]
                .into_iter()
                .flatten()
                .chain([&mut node.name])
        });
        let inputs = definition.inputs.iter_mut().map(|input| &mut input.name);
        for name in in_nodes.chain(inputs).chain(&mut definition.outputs).filter(|name| *name == old) {
            new.clone_into(name);
        }
        if let Some(values) = self.weights.remove(old) {
            self.weights.insert(new.to_owned(), values);
        }
        Ok(())
    }

    /// Finds the mask among the inputs, if the model has one. Only the usual name is trusted, since a `pad_mask` or
    /// a `key_padding_mask` is often true for the padding.
    fn mask_input(&self, pooling: &Pooling) -> Result<Option<String>> {
        let inputs = self.given_inputs();
        let listed = quoted_list(inputs.clone().map(|input| input.name.as_str()));
        let wanted = pooling.mask.as_deref().unwrap_or(USUAL_MASK);
        let Some(mask) = inputs.clone().find(|input| input.name == wanted) else {
            if pooling.mask.is_some() {
                refuse!(InvalidRequest, "the mask {} is no input; name one of {listed}", Quoted(wanted));
            }
            let needs = match pooling.method {
                _ if inputs.clone().count() == 1 => return Ok(None),
                PoolingMethod::First if !inputs.clone().any(may_be_a_mask) => return Ok(None),
                PoolingMethod::First => "finding the first token",
                PoolingMethod::Last => "finding the last token",
                PoolingMethod::Mean => "a mean",
            };
            refuse!(
                InvalidRequest,
                "{needs} needs a mask, which is 1 for a token and 0 for padding, and no input is called \
                 {USUAL_MASK}; if one of {listed} is such a mask, name it, or else export the model with one"
            );
        };
        if mask.shape.len() != 2 {
            refuse!(
                ShapeMismatch,
                "the mask {} is {}; name an input that is batch × tokens",
                Quoted(&mask.name),
                Dims(&mask.shape)
            );
        }
        Ok(Some(mask.name.clone()))
    }
}

fn may_be_a_mask(input: &InputDef) -> bool {
    let name = input.name.to_lowercase();
    input.shape.len() == 2 && (input.dtype == DType::Bool || name.contains("mask") || name.contains("pad"))
}

fn token_output(graph: &Graph, wanted: Option<&str>) -> Result<String> {
    let names = Vec::from_iter(graph.output_names());
    let specs = trial_outputs(graph);
    let fits = |output: usize| {
        specs
            .as_ref()
            .is_none_or(|specs| specs[output].shape().len() == 3 && specs[output].dtype().is_float())
    };
    let is_wanted = |output: &usize| {
        let was_renamed = names[*output].split_once('#').is_some_and(|(old, _)| old == EMBEDDING);
        wanted.is_none_or(|wanted| wanted == names[*output] || (wanted == EMBEDDING && was_renamed))
    };
    let chosen = Vec::from_iter((0..names.len()).filter(is_wanted));
    let listed = quoted_list(names.clone());
    match (&Vec::from_iter(chosen.iter().copied().filter(|&output| fits(output)))[..], wanted) {
        (&[output], _) => Ok(names[output].to_owned()),
        (_, Some(name)) if chosen.is_empty() => {
            refuse!(InvalidRequest, "there is no output {} to pool; name one of {listed}", Quoted(name))
        }
        ([], _) => refuse!(
            ShapeMismatch,
            "pooling needs floats as batch × tokens × width, unlike {}; pool another output, or none",
            quoted_list(chosen.iter().map(|&output| names[output]))
        ),
        _ => refuse!(InvalidRequest, "several outputs could be pooled; name one of {listed}"),
    }
}

/// Returns the outputs' specs with some small extent for every symbol, if the graph takes one.
fn trial_outputs(graph: &Graph) -> Option<Vec<TensorSpec>> {
    [2, 1, 16].into_iter().find_map(|extent| outputs_with(graph, |_| extent))
}

/// An output that has its tokens first, or a token of the model's own, would be pooled wrongly with no error.
fn check_mask_fits(graph: &Graph, tokens: &str, mask: &str) -> Result<()> {
    let Some(mask) = graph.inputs().iter().find(|input| input.name == mask) else { return Ok(()) };
    // The batch and the tokens get different extents, so that the two cannot be mistaken for one another.
    let mut extents = HashMap::new();
    for input in [mask].into_iter().chain(graph.inputs()) {
        for (axis, dim) in input.shape.iter().enumerate() {
            if let Dim::Symbol(symbol) = dim {
                extents.entry(symbol.as_str()).or_insert(axis as u64 + 2);
            }
        }
    }
    let Some(outputs) = outputs_with(graph, |symbol| extents[symbol]) else { return Ok(()) };
    let mask_spec = mask.spec(|symbol| extents[symbol])?;
    for (_, output) in graph.output_names().zip(outputs).filter(|&(name, _)| name == tokens) {
        if !output.shape().starts_with(mask_spec.shape()) {
            refuse!(
                ShapeMismatch,
                "where the mask {} is {}, the output {} is {}; pooling needs the mask's batch × tokens, and then a width",
                Quoted(&mask.name),
                Dims(mask_spec.shape()),
                Quoted(tokens),
                Dims(output.shape())
            );
        }
    }
    Ok(())
}

fn outputs_with(graph: &Graph, extent_of: impl Fn(&str) -> u64) -> Option<Vec<TensorSpec>> {
    let inputs = graph.inputs().iter().map(|input| input.spec(&extent_of).map(Known::from));
    Some(graph.concretize(&inputs.collect::<Result<Vec<_>>>().ok()?).ok()?.output_specs(graph))
}

/// The mask is divided by the count, and not the sum, because that division need not wait for the model.
fn mean<'a>(builder: &'a GraphBuilder, tokens: Value<'a>, mask: Option<Value<'a>>) -> Value<'a> {
    let tokens = tokens.cast(DType::F32);
    let Some(mask) = mask else { return tokens.reduce_mean(&[1]).with("keepdims", false) };
    let count = mask.reduce_sum(&[1]).max(builder.scalar(DType::F32, LEAST_COUNT));
    let shares = (mask / count).unsqueeze(&[2]);
    // A model may leave NaN in its padding, which a share of 0 would not remove.
    let zero = builder.scalar(DType::F32, 0.0);
    let weighted = shares.equal(zero).select(zero, tokens * shares);
    weighted.reduce_sum(&[1]).with("keepdims", false)
}

/// Picks the first or the last token of each text. A text without tokens gives the position at that end.
fn one_token<'a>(
    builder: &'a GraphBuilder,
    tokens: Value<'a>,
    mask: Option<Value<'a>>,
    is_last: bool,
) -> Value<'a> {
    let Some(mask) = mask else {
        let token = if is_last { tokens.slice(1, -1, i64::MAX) } else { tokens.slice(1, 0, 1) };
        return token.squeeze(&[1]).cast(DType::F32);
    };
    let zero = builder.scalar(DType::I64, 0.0);
    let one = builder.scalar(DType::I64, 1.0);
    let [texts, length, width] =
        [0, 1, 2].map(|axis| tokens.shape().with("start", axis).with("end", axis + 1));

    let found = mask.arg_max(1).with("keepdims", false).with("select_last_index", is_last);
    // Looking the position up checks it, so a mask that is too long cannot reach the next text's tokens.
    let position = builder.op("Range", [zero, length, one]).gather(found, 0);
    let starts = builder.op("Range", [zero, texts, one]) * length;
    let rows = builder.op("Reshape", [tokens, (texts * length).concat(width, 0)]).with("allowzero", true);
    rows.gather(starts + position, 0).cast(DType::F32)
}

/// A length is the root of the mean square, times the root of the width. The plan folds the second root.
fn normalized<'a>(builder: &'a GraphBuilder, pooled: Value<'a>) -> Value<'a> {
    let width = pooled.shape().with("start", -1).cast(DType::F32);
    let scale = builder.op("Reciprocal", [width.sqrt()]);
    pooled.rms_norm(scale).with("epsilon", LEAST_MEAN_SQUARE)
}
