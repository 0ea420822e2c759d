//! ONNX's operators as telegpu's operations. Most are the same, and a rule makes each of the others out of a few.

mod attention;
mod gather;
mod losses;
mod older;
mod quantized;
mod reductions;
mod selections;
mod simple;
mod steps;

use telegpu_graph::ops::Op;
use telegpu_graph::{Attribute, DType, HostTensor, NodeDef, Quoted, Result, refuse};

use super::draft::Draft;

/// A rule takes the attributes that it knows out of the node, and returns the last step, which gets the node's
/// name.
type Rule = fn(&mut Draft, &mut NodeDef) -> Result<NodeDef>;

/// Each row has an operator, its least and its most inputs, and its rule.
const RULES: &[(&str, usize, usize, Rule)] = &[
    ("Attention", 3, 7, attention::attention),
    ("Bernoulli", 1, 1, simple::bernoulli),
    ("CastLike", 2, 2, simple::cast_like),
    ("CenterCropPad", 2, 2, simple::center_crop_pad),
    ("Clip", 1, 3, older::clip),
    ("Compress", 2, 2, selections::compress),
    ("ConvInteger", 2, 4, quantized::integer_convolution),
    ("Dropout", 1, 3, simple::dropout),
    ("DynamicQuantizeLinear", 1, 1, quantized::quantize_dynamically),
    ("EyeLike", 1, 1, simple::eye_like),
    ("Flatten", 1, 1, simple::flatten),
    ("GatherElements", 2, 2, gather::elements),
    ("GatherND", 2, 2, gather::slices),
    ("GeGLU", 2, 2, simple::gated),
    ("Hardmax", 1, 1, reductions::hardmax),
    ("If", 3, 3, simple::choice),
    ("IsInf", 1, 1, simple::is_infinite),
    ("IsNaN", 1, 1, simple::is_nan),
    ("LayerNormalization", 2, 3, reductions::layer_normalization),
    ("LogSoftmax", 1, 1, reductions::log_softmax),
    ("LpNormalization", 1, 1, reductions::unit_norm),
    ("MaxPool", 1, 1, simple::max_pool),
    ("Mean", 1, usize::MAX, simple::mean),
    ("MeanVarianceNormalization", 1, 1, reductions::standardize),
    ("NegativeLogLikelihoodLoss", 2, 3, losses::likelihood),
    ("NonMaxSuppression", 2, 5, selections::suppression),
    ("NonZero", 1, 1, selections::non_zero),
    ("Pow", 2, 2, simple::power),
    ("QLinearConv", 8, 9, quantized::convolution),
    ("QLinearMatMul", 8, 8, quantized::product),
    ("RandomNormal", 0, 0, simple::random),
    ("RandomNormalLike", 1, 1, simple::random),
    ("RandomUniform", 0, 0, simple::random),
    ("RandomUniformLike", 1, 1, simple::random),
    ("ReduceL1", 1, 2, reductions::around_a_sum),
    ("ReduceL2", 1, 2, reductions::around_a_sum),
    ("ReduceLogSum", 1, 2, reductions::around_a_sum),
    ("ReduceLogSumExp", 1, 2, reductions::log_sum_exp),
    ("ReduceSumSquare", 1, 2, reductions::around_a_sum),
    ("Resize", 1, 4, older::resize),
    ("RotaryEmbedding", 3, 4, attention::rotary_embedding),
    ("Scatter", 3, 3, older::scatter),
    ("Size", 1, 1, simple::size),
    ("Softmax", 1, 1, reductions::softmax),
    ("SoftmaxCrossEntropyLoss", 2, 3, losses::cross_entropy),
    ("Sum", 1, usize::MAX, simple::sum),
    ("SwiGLU", 2, 2, simple::gated),
    ("Unique", 1, 1, selections::unique),
    ("Upsample", 1, 2, older::resize),
    ("Xor", 2, 2, simple::xor),
];

/// These are telegpu's operations that the standard lacks.
const OWN: [&str; 17] = [
    "AsStrided",
    "AsStridedScatter",
    "Assign",
    "AssignStrided",
    "AttentionGradient",
    "CheckMask",
    "CheckOverflow",
    "ConvWeightGradient",
    "Donate",
    "Kernel",
    "MaxPoolIndices",
    "PackedAttention",
    "PaddedNonMaxSuppression",
    "PaddedNonZero",
    "PaddedUnique",
    "Sort",
    "SpareState",
];

pub fn is_known(op: &str) -> bool {
    !OWN.contains(&op) && Op::names().chain(RULES.iter().map(|rule| rule.0)).any(|known| known == op)
}

pub fn add(draft: &mut Draft, mut node: NodeDef) -> Result<()> {
    drop_what_changes_nothing(&mut node);
    if Op::parse(&node).is_ok_and(|op| op.named_results().is_some()) {
        let parts = std::mem::take(&mut node.outputs).into_iter().enumerate();
        node.name = draft.fresh_name(&node.op);
        node.outputs = parts
            .map(|(part, name)| if name.is_empty() { format!("{}.{part}", node.name) } else { name })
            .collect();
        return draft.push(node).map(drop);
    }
    if node.op == "Constant" {
        return draft.constant(&node.name, constant(&node)?);
    }
    let last = match RULES.iter().find(|rule| rule.0 == node.op) {
        Some((_, least, most, rule)) if (least..=most).contains(&&node.inputs.len()) => {
            rule(draft, &mut node)?
        }
        Some(_) => refuse!(Unsupported, "it is not supported with {} inputs", node.inputs.len()),
        None => steps::same(&mut node),
    };
    if let Some(further) = node.outputs.iter().skip(1).find(|name| draft.is_used(name)) {
        refuse!(Unsupported, "only its first output is supported, and the model uses {}", Quoted(further));
    }
    if let Some(name) = node.attributes.keys().next() {
        refuse!(Unsupported, "the attribute {} is not supported", Quoted(name));
    }
    draft.push(last.named(node.name)).map(drop)
}

fn drop_what_changes_nothing(node: &mut NodeDef) {
    const FLOAT: i64 = 1;
    let op = node.op.as_str();
    node.attributes.retain(|name, value| {
        let is_idle = match (op, name.as_str(), &*value) {
            // `round_mode` only matters to a type that is refused anyway, and `momentum` only to training.
            ("Cast" | "CastLike", "round_mode", _) | ("BatchNormalization", "momentum", _) => true,
            ("BatchNormalization", "spatial", Attribute::Int(1))
            | ("BatchNormalization", "training_mode", Attribute::Int(0)) => true,
            ("GroupNormalization", "stash_type", Attribute::Int(FLOAT))
            | ("QuantizeLinear", "saturate", Attribute::Int(1)) => true,
            (
                "QuantizeLinear" | "DequantizeLinear",
                "block_size" | "output_dtype" | "precision",
                Attribute::Int(0),
            ) => true,
            ("RotaryEmbedding", "num_heads" | "rotary_embedding_dim", Attribute::Int(0)) => true,
            _ => false,
        };
        !is_idle
    });
}

fn constant(node: &NodeDef) -> Result<HostTensor> {
    match Vec::from_iter(node.attributes.values())[..] {
        [Attribute::Tensor(values)] => Ok(values.clone()),
        [Attribute::Int(value)] => HostTensor::new([], [*value]),
        [Attribute::Ints(values)] => HostTensor::new([values.len() as u64], &values[..]),
        [Attribute::Float(value)] => HostTensor::new([], [*value])?.cast(DType::F32),
        [Attribute::Floats(values)] => HostTensor::new([values.len() as u64], &values[..])?.cast(DType::F32),
        _ => refuse!(Unsupported, "only one value of numbers is supported"),
    }
}
