//! Recognises layer normalisation and GELU where an exporter spelled them out.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use telegpu_graph::{Attribute, FUSED_MARK, HostTensor, NodeDef};

use super::draft::Draft;

impl Draft {
    /// Returns one node that does what the steps up to `name` do. Its name is only a suffix, which the caller
    /// appends to `name`.
    pub(super) fn fused(&mut self, name: &str) -> Option<NodeDef> {
        let normalization = self.normalization(name).or_else(|| self.biased_normalization(name));
        normalization
            .map(|node| self.marked_if_it_may_widen(node))
            .or_else(|| self.gelu(name))
            .or_else(|| self.normalized_convolution(name))
            .or_else(|| self.attention(name))
            .or_else(|| self.attention_of_merged_heads(name))
    }

    /// Marks a normalisation whose rows may have one element, which the original steps would broadcast to the
    /// length of the scale.
    fn marked_if_it_may_widen(&self, node: NodeDef) -> NodeDef {
        let length = self.shape(&node.inputs[0]).and_then(|shape| shape.last()?.fixed());
        node.named(if length > Some(1) { "" } else { FUSED_MARK })
    }

    pub(super) fn made_by<const N: usize>(&self, name: &str, op: &str) -> Option<[&str; N]> {
        let inputs: &[String; N] =
            self.producer(name).filter(|node| node.op == op)?.inputs[..].try_into().ok()?;
        Some(inputs.each_ref().map(String::as_str))
    }

    /// Tries the operands of an `Add` or a `Mul` both ways round.
    pub(super) fn either_way<'a, T>(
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

    /// Whether a constant equals `wanted`, to the precision of its own type or of f32.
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

    pub(super) fn is_row(&self, name: &str) -> bool {
        self.values(name).is_some_and(|values| values.shape().len() == 1)
    }

    /// Returns the other operand of `op`, if one of the two is that number.
    fn beside(&self, name: &str, op: &str, number: f64) -> Option<&str> {
        self.either_way(name, op, |other, constant| self.is(constant, number).then_some(other))
    }

    fn base_of(&self, name: &str, exponent: f64) -> Option<&str> {
        self.made_by(name, "Pow").filter(|[_, given]| self.is(given, exponent)).map(|[base, _]| base)
    }

    fn row_mean_of(&self, name: &str) -> Option<&str> {
        let node = self.producer(name).filter(|node| node.op == "ReduceMean")?;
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
            let [x, mean] = self.made_by(centered, "Sub")?;
            let [variance] = self.made_by(deviation, "Sqrt")?;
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
            let mut with_bias = self.producer(normalized)?.clone();
            with_bias.inputs = [x, scale, bias].map(str::to_owned).into();
            Some(with_bias)
        })
    }

    /// Recognises GELU as the product of a half, `x`, and 1 plus the curve, in any order.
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
}
