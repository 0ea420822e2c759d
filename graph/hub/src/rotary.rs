//! Rotary position embeddings.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value as Json;
use telegpu_graph::{DType, HostTensor, Quoted, Reason, Result, Value, refuse};

use crate::config::Config;
use crate::network::Network;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

/// The rotation of each token, as tokens × 1 × half of a head's width, in f32.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    cos: Value<'a>,
    sin: Value<'a>,
    dtype: DType,
}

impl<'a> Rotary<'a> {
    /// `layer_type` picks the parameters if each kind of layer has its own. `theta` is the base if they name none.
    pub fn new(
        network: &Network<'a, '_>,
        config: &Config,
        layer_type: &str,
        theta: f64,
        head_width: i64,
        positions: Value<'a>,
    ) -> Result<Self> {
        let all = config.rope_parameters.as_ref().or(config.rope_scaling.as_ref());
        let own: Option<&Json> = all.map(|all| all.get(layer_type).unwrap_or(all));
        let parameters = own.map(Parameters::deserialize).transpose().map_err(|error| {
            Reason::InvalidRequest
                .error(format!("config.json: its rope_parameters are wrong ({error}); correct them"))
        })?;
        let parameters = parameters.unwrap_or_default();
        if parameters.partial_rotary_factor.or(config.partial_rotary_factor).is_some_and(|share| share != 1.0)
        {
            refuse!(Unsupported, "a partial_rotary_factor is not built in");
        }
        let theta = parameters.rope_theta.unwrap_or(theta);
        let frequency = |pair| parameters.scaled(theta.powf(-2.0 * pair as f64 / head_width as f64));
        let frequencies = (0..head_width / 2).map(frequency).collect::<Result<Vec<_>>>()?;
        let frequencies = network.builder.constant(HostTensor::new([frequencies.len()], frequencies)?);
        let angles = positions.cast(DType::F32).reshape(&[-1, 1, 1]) * frequencies;
        Ok(Self { cos: angles.cos(), sin: angles.sin(), dtype: network.dtype })
    }

    /// Takes tokens × heads × width, and returns the heads side by side.
    pub fn rotate(&self, x: Value<'a>) -> Value<'a> {
        let [low, high] = x.cast(DType::F32).split(-1);
        let rotated_low = low * self.cos - high * self.sin;
        let rotated_high = high * self.cos + low * self.sin;
        rotated_low.concat(rotated_high, -1).cast(self.dtype).reshape(&[0, -1])
    }
}

impl Parameters {
    fn scaled(&self, frequency: f64) -> Result<f32> {
        let factor = self.factor.unwrap_or(1.0);
        let scaled = match self.rope_type.as_deref().or(self.old_type.as_deref()).unwrap_or("default") {
            // Dynamic scaling starts only past max_position_embeddings, which no text may exceed.
            "default" | "dynamic" => frequency,
            "linear" => frequency / factor,
            "llama3" => {
                // Slow rotations are stretched, quick ones are kept, and those between are blended.
                let turns = self.original_max_position_embeddings.unwrap_or(8192.0) * frequency / TAU;
                let slow = self.low_freq_factor.unwrap_or(1.0);
                let quick = self.high_freq_factor.unwrap_or(4.0);
                let kept = ((turns - slow) / (quick - slow)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
            other => refuse!(Unsupported, "the rope_type {} is not built in", Quoted(other)),
        };
        Ok(scaled as f32)
    }
}
