//! Llama and Qwen, without their heads for the next token.

use telegpu_graph::{Result, Value, refuse};

use super::architecture::Architecture;
use crate::config::Config;
use crate::network::{Attending, Network, activate};
use crate::pooling::{Mode, pool};
use crate::rotary::Rotary;
use crate::tokens::{Tokens, Vocabulary};

const WORDS: &str = "embed_tokens";
const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];

pub struct Decoder;

/// Returns how far back a layer's queries see, if not to the start of their text.
fn window(config: &Config, layer: u64) -> Option<i64> {
    let size =
        config.sliding_window.as_ref()?.as_i64().filter(|_| config.use_sliding_window == Some(true))?;
    // The size counts the query's own position.
    config.slides(layer).unwrap_or(layer >= config.max_window_layers.unwrap_or(28)).then_some(size - 1)
}

impl Architecture for Decoder {
    fn names(&self) -> (&'static str, &'static str) {
        ("model", WORDS)
    }

    fn encode<'a>(
        &self,
        base: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
    ) -> Result<(Value<'a>, Vocabulary)> {
        let longest = config.max_position_embeddings.unwrap_or(2048).max(1);
        let padding = config.pad_token_id.and_then(|id| u32::try_from(id).ok());
        let vocabulary =
            Vocabulary { unpooled_id: padding, ..Vocabulary::new(base.rows(WORDS)? as u64, longest as u64) };
        let epsilon = config.rms_norm_eps.unwrap_or(1e-6);
        let activation = config.activation("silu");
        let is_causal = config.is_causal.unwrap_or(true);
        let heads = config.heads()?;
        let first_layer = base.within("layers.0");
        let head_width = (first_layer.rows(QKV[0])? / heads).max(1);
        let key_heads = first_layer.rows(QKV[1])? / head_width;
        let theta = config.rope_theta.unwrap_or(10_000.0);
        let rotary = Rotary::new(base, config, "full_attention", theta, head_width, tokens.positions)?;
        let max_length = tokens.max_length(base.builder, vocabulary.longest);

        let mut x = base.embedding(WORDS, tokens.ids)?;
        for number in 0..config.layers()? {
            let layer = base.within("layers").within(number);
            let window = window(config, number);
            if window.is_some() && !is_causal {
                refuse!(Unsupported, "a sliding window in a decoder that is not causal is not built in");
            }
            let attending =
                Attending { lengths: tokens.lengths, max_length, heads, key_heads, is_causal, window };
            let rotated = |operand: Value<'a>, norm: &str| -> Result<_> {
                let by_head = operand.reshape(&[0, -1, head_width]);
                let has_norm = config.model_type == "qwen3";
                Ok(rotary.rotate(if has_norm { layer.rms_norm(norm, by_head, epsilon)? } else { by_head }))
            };

            let [q, k, v] = layer.linears(QKV, layer.rms_norm("input_layernorm", x, epsilon)?)?;
            let operands = [rotated(q, "self_attn.q_norm")?, rotated(k, "self_attn.k_norm")?, v];
            x = layer.linear("self_attn.o_proj", layer.attention(operands, attending))? + x;
            let normed = layer.rms_norm("post_attention_layernorm", x, epsilon)?;
            let [gate, inner] = layer.linears(["mlp.gate_proj", "mlp.up_proj"], normed)?;
            x = layer.linear("mlp.down_proj", activate(&activation, gate)? * inner)? + x;
        }
        Ok((base.rms_norm("norm", x, epsilon)?, vocabulary))
    }

    fn classify<'a>(
        &self,
        top: &Network<'a, '_>,
        _: &Config,
        tokens: &Tokens<'a>,
        hidden: Value<'a>,
    ) -> Result<Value<'a>> {
        top.in_f32().linear("score", pool(top, tokens, hidden, Mode::Last))
    }
}
