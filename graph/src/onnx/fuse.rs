//! Recognises layer normalisation, GELU and self-attention where an exporter spelled them out.
//!
//! Only a pattern's last node is replaced. The others go if nothing else reads them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::draft::Draft;
use crate::{Attribute, HostTensor, NodeDef};

/// A projection, its bias, the split into heads, and a scale.
const STEPS_TO_THE_SOURCE: usize = 8;

/// Stands for `Attention` while its keys are transposed.
const TURNED_ATTENTION: &str = "TurnedAttention";

pub fn run(draft: &mut Draft) {
    for position in 0..draft.nodes.len() {
        let name = draft.nodes[position].name.clone();
        let fused = draft
            .normalization(&name)
            .or_else(|| draft.biased_normalization(&name))
            .or_else(|| draft.gelu(&name));
        if let Some(fused) = fused.or_else(|| draft.attention(&name)) {
            draft.nodes[position] = NodeDef { name, ..fused };
        }
    }
    draft.turn_keys();
}

impl Draft {
    fn made_by<const N: usize>(&self, name: &str, op: &str) -> Option<[&str; N]> {
        let inputs: &[String; N] =
            self.maker(name).filter(|node| node.op == op)?.inputs[..].try_into().ok()?;
        Some(inputs.each_ref().map(String::as_str))
    }

    /// Tries the operands of an `Add` or a `Mul` both ways round.
    fn either_way<'a, T>(
        &'a self,
        name: &str,
        op: &str,
        fits: impl Fn(&'a str, &'a str) -> Option<T>,
    ) -> Option<T> {
        let [left, right] = self.made_by(name, op)?;
        fits(left, right).or_else(|| fits(right, left))
    }

    fn scalar(&self, name: &str) -> Option<f64> {
        self.values(name).filter(|values| values.shape().is_empty()).map(|values| values.at(0).to())
    }

    /// To the precision of its own type, or of f32.
    fn is(&self, name: &str, wanted: f64) -> bool {
        let rounded = || {
            Some(
                HostTensor::new([], [wanted])
                    .ok()?
                    .cast(self.values(name)?.dtype())
                    .ok()
                    .filter(|own| own.dtype().is_float())?
                    .at(0)
                    .to(),
            )
        };
        self.scalar(name).is_some_and(|value| (value / wanted - 1.0).abs() < 1e-6 || Some(value) == rounded())
    }

    fn is_row(&self, name: &str) -> bool {
        self.values(name).is_some_and(|values| values.shape().len() == 1)
    }

    /// The other operand, if one is that number.
    fn beside(&self, name: &str, op: &str, number: f64) -> Option<&str> {
        self.either_way(name, op, |other, constant| self.is(constant, number).then_some(other))
    }

    fn base_of(&self, name: &str, exponent: f64) -> Option<&str> {
        self.made_by(name, "Pow").filter(|[_, given]| self.is(given, exponent)).map(|[base, _]| base)
    }

    fn row_mean_of(&self, name: &str) -> Option<&str> {
        let node = self.maker(name).filter(|node| node.op == "ReduceMean")?;
        let is_last_axis = match (&node.inputs[..], node.attributes.get("axes")) {
            ([_], Some(Attribute::Ints(axes))) => *axes == [-1],
            ([_, axes], None) => self.values(axes)?.to_f64_vec() == [-1.0],
            _ => false,
        };
        (is_last_axis && node.attributes.get("keepdims").is_none_or(|keeps| *keeps == Attribute::Int(1)))
            .then(|| node.inputs[0].as_str())
    }

    fn normalization(&self, name: &str) -> Option<NodeDef> {
        self.either_way(name, "Mul", |normalized, scale| {
            let [centered, deviation] = self.made_by(normalized, "Div")?;
            let ([x, mean], [variance]) = (self.made_by(centered, "Sub")?, self.made_by(deviation, "Sqrt")?);
            let (squares, epsilon) = self.either_way(variance, "Add", |mean, epsilon| {
                Some((self.row_mean_of(mean)?, self.scalar(epsilon)?))
            })?;
            let is_square = self.base_of(squares, 2.0) == Some(centered)
                || self.made_by(squares, "Mul") == Some([centered; 2]);
            (is_square && self.row_mean_of(mean) == Some(x) && self.is_row(scale))
                .then(|| NodeDef::new("", "LayerNormalization", [x, scale]).with("epsilon", epsilon))
        })
    }

    fn biased_normalization(&self, name: &str) -> Option<NodeDef> {
        self.either_way(name, "Add", |normalized, bias| {
            let [x, scale] = self.made_by(normalized, "LayerNormalization").filter(|_| self.is_row(bias))?;
            Some(NodeDef {
                inputs: [x, scale, bias].map(str::to_owned).into(),
                ..self.maker(normalized)?.clone()
            })
        })
    }

    /// The product of a half, `x`, and 1 plus the curve, in any order.
    fn gelu(&self, name: &str) -> Option<NodeDef> {
        self.either_way(name, "Mul", |pair, third| {
            let [first, second] = self.made_by(pair, "Mul")?;
            let half = [first, second, third].iter().position(|factor| self.is(factor, 0.5))?;
            let [left, right] = [[second, third], [first, third], [first, second]][half];
            let fits = |x: &str, gate| {
                Some(
                    NodeDef::new("", "Gelu", [x])
                        .with("approximate", self.curve(self.beside(gate, "Add", 1.0)?, x)?),
                )
            };
            fits(left, right).or_else(|| fits(right, left))
        })
    }

    fn curve(&self, name: &str, x: &str) -> Option<&'static str> {
        if let Some([scaled]) = self.made_by(name, "Erf") {
            let is_divided =
                self.made_by(scaled, "Div").is_some_and(|[own, root]| own == x && self.is(root, SQRT_2));
            return (is_divided || self.beside(scaled, "Mul", FRAC_1_SQRT_2) == Some(x)).then_some("none");
        }
        let [scaled] = self.made_by(name, "Tanh")?;
        self.either_way(self.beside(scaled, "Mul", FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?, "Add", |own, cubic| {
            (own == x && self.base_of(self.beside(cubic, "Mul", 0.044715)?, 3.0)? == x).then_some("tanh")
        })
    }

    /// Its keys are still transposed, until [`turn_keys`](Self::turn_keys).
    fn attention(&self, name: &str) -> Option<NodeDef> {
        let [weights, v] = self.made_by(name, "MatMul")?;
        let [scores] = self.made_by(weights, "Softmax")?;
        let masked =
            self.either_way(scores, "Add", |scores, mask| Some((self.scaled_product(scores)?, Some(mask))));
        let (([q, keys], scale), mask) = masked.or_else(|| Some((self.scaled_product(scores)?, None)))?;
        // With one source, their batches are alike. MatMul would broadcast others, and Attention does not.
        let sources = [q, keys, v].map(|operand| {
            self.facts(operand).ok()?.rank.filter(|&rank| rank == 4).and(self.source(operand))
        });
        let is_last_axis = self.maker(weights)?.attributes.get("axis") == Some(&Attribute::Int(-1));
        (is_last_axis && sources[0].is_some() && sources == [sources[0]; 3]).then(|| {
            NodeDef::new("", TURNED_ATTENTION, [q, keys, v].into_iter().chain(mask)).with("scale", scale)
        })
    }

    fn scaled_product(&self, name: &str) -> Option<([&str; 2], f64)> {
        let divided = self
            .made_by(name, "Div")
            .and_then(|[product, divisor]| Some((product, 1.0 / self.scalar(divisor)?)));
        let multiplied =
            || self.either_way(name, "Mul", |product, factor| Some((product, self.scalar(factor)?)));
        let (product, scale) = divided.or_else(multiplied).unwrap_or((name, 1.0));
        Some((self.made_by(product, "MatMul")?, scale)).filter(|_| (scale as f32).is_normal() && scale > 0.0)
    }

    /// What a projection with a weight was applied to.
    fn source<'a>(&'a self, mut name: &'a str) -> Option<&'a str> {
        for _ in 0..STEPS_TO_THE_SOURCE {
            let node = self.maker(name)?;
            match (node.op.as_str(), &node.inputs[..]) {
                ("MatMul", [source, weight]) if self.values(weight)?.shape().len() == 2 => {
                    return Some(source);
                }
                ("Add", [bias, other]) | ("Add", [other, bias]) if self.is_row(bias) => name = other,
                ("Transpose" | "Reshape" | "Mul" | "Div", [first, ..]) => name = first,
                _ => return None,
            }
        }
        None
    }

    /// Adding nodes moves the others, so this comes last.
    fn turn_keys(&mut self) {
        const SWAP: [i64; 4] = [0, 1, 3, 2];
        let mut turns = Vec::new();
        for (position, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.op == TURNED_ATTENTION)
        {
            let transposed = self.maker(&node.inputs[1]).filter(|keys| keys.op == "Transpose");
            let (input, order) = match transposed.map(|keys| (&keys.inputs[..], keys.attributes.get("perm")))
            {
                Some(([input], Some(Attribute::Ints(order)))) => {
                    (input, SWAP.map(|axis| order[axis as usize]))
                }
                _ => (&node.inputs[1], SWAP),
            };
            let name = format!("{}.{position}", self.fresh_name("Keys"));
            turns.push((position, NodeDef::new(name, "Transpose", [input]).with("perm", order)));
        }
        for (position, keys) in turns.into_iter().rev() {
            (self.nodes[position].op, self.nodes[position].inputs[1]) =
                ("Attention".to_owned(), keys.name.clone());
            self.nodes.insert(position, keys);
        }
    }
}
