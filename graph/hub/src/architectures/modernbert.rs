//! ModernBERT, which rotates its positions, and in most layers attends only to nearby tokens.

use telegpu_graph::{Quoted, Result, Value, refuse};

use super::architecture::Architecture;
use crate::config::Config;
use crate::network::{Attending, Network, activate};
use crate::pooling::{Mode, pool};
use crate::rotary::Rotary;
use crate::tokens::{Tokens, Vocabulary};

const WORDS: &str = "embeddings.tok_embeddings";

pub struct ModernBert;

fn epsilon(config: &Config) -> f64 {
    config.norm_eps.unwrap_or(1e-5)
}

impl Architecture for ModernBert {
    fn names(&self) -> (&'static str, &'static str) {
        ("model", WORDS)
    }

    fn encode<'a>(
        &self,
        base: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
    ) -> Result<(Value<'a>, Vocabulary)> {
        let longest = config.max_position_embeddings.unwrap_or(8192).max(1);
        let vocabulary = Vocabulary::new(base.rows(WORDS)? as u64, longest as u64);
        let epsilon = epsilon(config);
        let activation = config.activation("gelu");
        let heads = config.heads()?;
        let head_width = base.rows("final_norm")? / heads;
        let global_theta = config.global_rope_theta.unwrap_or(160_000.0);
        let local_theta = config.local_rope_theta.unwrap_or(10_000.0);
        let global = Rotary::new(base, config, "full_attention", global_theta, head_width, tokens.positions)?;
        let local =
            Rotary::new(base, config, "sliding_attention", local_theta, head_width, tokens.positions)?;
        let max_length = tokens.max_length(base.builder, vocabulary.longest);

        let mut x = base.layer_norm("embeddings.norm", base.embedding(WORDS, tokens.ids)?, epsilon)?;
        for number in 0..config.layers()? {
            let layer = base.within("layers").within(number);
            let is_global = number.is_multiple_of(config.global_attn_every_n_layers.unwrap_or(3));
            let slides = config.slides(number).unwrap_or(!is_global);
            let window = slides.then_some(i64::from(config.local_attention.unwrap_or(128) / 2));
            let attending = Attending {
                lengths: tokens.lengths,
                max_length,
                heads,
                key_heads: heads,
                is_causal: false,
                window,
            };
            let rotary = if slides { local } else { global };

            // The embeddings have just been normalised for the first layer.
            let normed = if number == 0 { x } else { layer.layer_norm("attn_norm", x, epsilon)? };
            let [q, k, v] = layer.linear("attn.Wqkv", normed)?.split(-1);
            let [q, k] = [q, k].map(|operand| rotary.rotate(operand.reshape(&[0, heads, head_width])));
            x = layer.linear("attn.Wo", layer.attention([q, k, v], attending))? + x;
            let [inner, gate] = layer.linear("mlp.Wi", layer.layer_norm("mlp_norm", x, epsilon)?)?.split(-1);
            x = layer.linear("mlp.Wo", activate(&activation, inner)? * gate)? + x;
        }
        Ok((base.layer_norm("final_norm", x, epsilon)?, vocabulary))
    }

    fn classify<'a>(
        &self,
        top: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
        hidden: Value<'a>,
    ) -> Result<Value<'a>> {
        let mode = match config.classifier_pooling.as_deref().unwrap_or("cls") {
            "cls" => Mode::First,
            "mean" => Mode::Mean,
            other => refuse!(Unsupported, "the classifier_pooling {} is not built in", Quoted(other)),
        };
        let head = top.in_f32();
        let activation = config.classifier_activation.as_deref().unwrap_or("gelu");
        let inner = activate(activation, head.linear("head.dense", pool(top, tokens, hidden, mode))?)?;
        head.linear("classifier", head.layer_norm("head.norm", inner, epsilon(config))?)
    }
}
