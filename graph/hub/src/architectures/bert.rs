//! BERT and its relatives, which learn their positions and normalise after each residual.

use telegpu_graph::{Quoted, Result, Value, refuse};

use super::architecture::Architecture;
use crate::config::Config;
use crate::network::{Attending, Network, activate};
use crate::pooling::{Mode, pool};
use crate::tokens::{Tokens, Vocabulary};

const WORDS: &str = "embeddings.word_embeddings";
const POSITIONS: &str = "embeddings.position_embeddings";
const TYPES: &str = "embeddings.token_type_embeddings";

#[derive(PartialEq)]
pub enum Family {
    Bert,
    Roberta,
    Distilbert,
}

/// What the parts of a layer are called.
struct LayerNames {
    layers: &'static str,
    qkv: [&'static str; 3],
    attention_output: &'static str,
    attention_norm: &'static str,
    up: &'static str,
    down: &'static str,
    output_norm: &'static str,
}

const BERT_NAMES: LayerNames = LayerNames {
    layers: "encoder.layer",
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    output_norm: "output.LayerNorm",
};

const DISTILBERT_NAMES: LayerNames = LayerNames {
    layers: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    output_norm: "output_layer_norm",
};

impl Family {
    fn vocabulary(&self, base: &Network, config: &Config) -> Result<Vocabulary> {
        let padding = config.pad_token_id.and_then(|id| u32::try_from(id).ok()).unwrap_or(1);
        let positions_follow = (*self == Self::Roberta).then_some(padding);
        let first_position = positions_follow.map_or(0, |padding| i64::from(padding) + 1);
        let longest = (base.rows(POSITIONS)? - first_position).max(1);
        let types = (*self != Self::Distilbert).then(|| base.rows(TYPES)).transpose()?;
        Ok(Vocabulary {
            // RoBERTa has one type, and its tokenizer's class drops whatever types the tokenizer's file gives.
            types: types.map(|types| types as u64).filter(|&types| types > 1),
            positions_follow,
            ..Vocabulary::new(base.rows(WORDS)? as u64, longest as u64)
        })
    }
}

impl Architecture for Family {
    fn names(&self) -> (&'static str, &'static str) {
        let module = match self {
            Self::Bert => "bert",
            Self::Roberta => "roberta",
            Self::Distilbert => "distilbert",
        };
        (module, WORDS)
    }

    fn encode<'a>(
        &self,
        base: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
    ) -> Result<(Value<'a>, Vocabulary)> {
        if let Some(kind) = config.position_embedding_type.as_deref().filter(|&kind| kind != "absolute") {
            refuse!(Unsupported, "the position_embedding_type {} is not built in", Quoted(kind));
        }
        let vocabulary = self.vocabulary(base, config)?;
        let epsilon = config.layer_norm_eps.unwrap_or(1e-12);
        let activation = config.activation("gelu");
        let attending = Attending {
            lengths: tokens.lengths,
            max_length: tokens.max_length(base.builder, vocabulary.longest),
            heads: config.heads()?,
            key_heads: config.heads()?,
            is_causal: config.is_decoder.unwrap_or(false),
            window: None,
        };

        let mut x = base.embedding(WORDS, tokens.ids)?;
        if *self != Self::Distilbert {
            let types = if vocabulary.types.is_some() { tokens.types } else { base.builder.ints(&[0]) };
            x = x + base.embedding(TYPES, types)?;
        }
        x = base.layer_norm(
            "embeddings.LayerNorm",
            x + base.embedding(POSITIONS, tokens.positions)?,
            epsilon,
        )?;

        let names = if *self == Self::Distilbert { DISTILBERT_NAMES } else { BERT_NAMES };
        for number in 0..config.layers()? {
            let layer = base.within(names.layers).within(number);
            let mixed = layer.attention(layer.linears(names.qkv, x)?, attending);
            x = layer.layer_norm(
                names.attention_norm,
                layer.linear(names.attention_output, mixed)? + x,
                epsilon,
            )?;
            let inner = activate(&activation, layer.linear(names.up, x)?)?;
            x = layer.layer_norm(names.output_norm, layer.linear(names.down, inner)? + x, epsilon)?;
        }
        Ok((x, vocabulary))
    }

    fn classify<'a>(
        &self,
        top: &Network<'a, '_>,
        _: &Config,
        tokens: &Tokens<'a>,
        hidden: Value<'a>,
    ) -> Result<Value<'a>> {
        let first = pool(top, tokens, hidden, Mode::First);
        let head = top.in_f32();
        match self {
            Self::Bert => head.linear("classifier", head.linear("bert.pooler.dense", first)?.tanh()),
            Self::Roberta => {
                head.linear("classifier.out_proj", head.linear("classifier.dense", first)?.tanh())
            }
            Self::Distilbert => head.linear("classifier", head.linear("pre_classifier", first)?.relu()),
        }
    }
}
