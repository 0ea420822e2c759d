//! Recognises attention where an exporter spelled it out, and takes the split into heads into it.

use telegpu_graph::{Attribute, FUSED_MARK, NodeDef};

use super::draft::{Draft, step};
use super::extent::Extent;

/// How far back a scale, a mask or a projection is followed.
const STEPS_BACK: usize = 8;
/// This permutation turns batch × heads × positions × width into batch × positions × heads × width, and back.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

struct Scores<'a> {
    q: &'a str,
    /// The keys are transposed here, as the `MatMul` reads them.
    keys: &'a str,
    scale: f64,
    /// These values are added to the scores, such as a bias for each distance and a mask.
    masks: Vec<&'a str>,
}

impl Draft {
    pub(super) fn attention(&mut self, name: &str) -> Option<NodeDef> {
        let [weights, v] = self.made_by(name, "MatMul")?;
        let weights = self.without_nan_guard(weights).unwrap_or(weights);
        let [scores] = self.made_by(weights, "Softmax")?;
        let Scores { q, keys, scale, masks } = self.scores(scores, 2)?;
        let is_last_axis = self.producer(weights)?.attributes.get("axis") == Some(&Attribute::Int(-1));
        let is_usual = (scale as f32).is_normal() && scale > 0.0;
        if !is_last_axis || !is_usual || !self.are_alike([q, keys, v]) || self.widens(&masks, q, keys) {
            return None;
        }
        let scores = [&self.shape(q)?[..3], &self.shape(keys)?[3..]].concat();
        let [q, keys, v] = [q, keys, v].map(str::to_owned);
        let masks = Vec::from_iter(masks.into_iter().map(str::to_owned));
        let k = self.place(step("Transpose", [keys]).with("perm", [0, 1, 3, 2])).ok()?;
        let masks = Vec::from_iter(masks.into_iter().map(|mask| self.unexpanded(mask, &scores, STEPS_BACK)));
        let mask = if masks.len() > 1 { vec![self.place(step("Add", masks)).ok()?] } else { masks };
        let attention = NodeDef::new(FUSED_MARK, "Attention", [q, k, v].into_iter().chain(mask));
        Some(attention.with("scale", scale).with("broadcast", true))
    }

    /// PyTorch puts zeros where a query may see no key, as `Attention` does.
    fn without_nan_guard(&self, name: &str) -> Option<&str> {
        let [is_nan, zero, weights] = self.made_by(name, "Where")?;
        let [is_number] = self.made_by(is_nan, "Not")?;
        (self.made_by(is_number, "Equal")? == [weights; 2] && self.number(zero, 0)? == 0.0).then_some(weights)
    }

    fn scores<'a>(&'a self, name: &'a str, most_masks: usize) -> Option<Scores<'a>> {
        let (product, scale) = self.unscaled(name);
        if let Some([q, keys]) = self.made_by(product, "MatMul") {
            let (q, of_q) = self.unscaled(q);
            let (keys, of_keys) = self.unscaled(keys);
            return Some(Scores { q, keys, scale: scale * of_q * of_keys, masks: Vec::new() });
        }
        self.either_way(name, "Add", |scores, mask| {
            let mut scores = self.scores(scores, most_masks.checked_sub(1)?)?;
            scores.masks.push(mask);
            Some(scores)
        })
    }

    /// Returns the value that was multiplied or divided by a constant to give `name`, with the factor.
    fn unscaled<'a>(&'a self, name: &'a str) -> (&'a str, f64) {
        let number = |name| self.number(name, STEPS_BACK);
        let divided = self.made_by(name, "Div").and_then(|[x, divisor]| Some((x, 1.0 / number(divisor)?)));
        let scaled = divided.or_else(|| self.either_way(name, "Mul", |x, factor| Some((x, number(factor)?))));
        scaled.unwrap_or((name, 1.0))
    }

    /// Returns the value of a scalar that is the same in every launch, such as the root of a head's width.
    fn number(&self, name: &str, steps: usize) -> Option<f64> {
        if self.shape(name)?.len() > 4 {
            return None;
        }
        if let Some(values) = self.values(name) {
            return (values.spec().elements() == 1).then(|| values.at(0).to());
        }
        let node = self.producer(name)?;
        let steps = steps.checked_sub(1)?;
        match (node.op.as_str(), &node.inputs[..]) {
            _ if !self.facts(name).ok()?.dtype.is_float() => self.shapes.integer(name).map(|x| x as f64),
            ("Cast", [x]) => self.number(x, steps),
            ("Sqrt", [x]) => Some(self.number(x, steps)?.sqrt()),
            ("Div", [x, y]) => Some(self.number(x, steps)? / self.number(y, steps)?),
            _ => None,
        }
    }

    /// `MatMul` would broadcast batches and heads that differ, and `Attention` does not.
    fn are_alike(&self, operands: [&str; 3]) -> bool {
        let leading = operands.map(|operand| self.shape(operand).filter(|x| x.len() == 4).map(|x| &x[..2]));
        let sources = operands.map(|operand| self.source(operand));
        !leading.contains(&None)
            && (leading == [leading[0]; 3] || sources.map(|x| x.is_some() && x == sources[0]) == [true; 3])
    }

    /// Whether a mask is known to be larger than the scores.
    fn widens(&self, masks: &[&str], q: &str, keys: &str) -> bool {
        let (Some(q), Some(keys)) = (self.shape(q), self.shape(keys)) else { return true };
        let one = Extent::from(1);
        let scores = || q[..3].iter().chain(&keys[3..]).rev();
        let is_larger =
            |(own, other): (&Extent, &Extent)| *other == one && own.fixed().is_some_and(|own| own != 1);
        masks
            .iter()
            .filter_map(|mask| self.shape(mask))
            .any(|mask| mask.len() > 4 || mask.iter().rev().zip(scores()).any(is_larger))
    }

    /// Follows a value back through its projection by a weight, and returns what was projected.
    fn source<'a>(&'a self, mut name: &'a str) -> Option<&'a str> {
        for _ in 0..STEPS_BACK {
            let node = self.producer(name)?;
            match (node.op.as_str(), &node.inputs[..]) {
                ("MatMul", [source, weight]) if self.values(weight)?.shape().len() == 2 => {
                    return Some(source);
                }
                // One projection often gives Q, K and V side by side.
                ("Split", [whole, ..]) if self.splits_features(node) => return Some(whole),
                ("Add", [bias, other]) | ("Add", [other, bias]) if self.is_row(bias) => name = other,
                ("Transpose" | "Reshape" | "Mul" | "Div", [first, ..]) => name = first,
                _ => return None,
            }
        }
        None
    }

    fn splits_features(&self, split: &NodeDef) -> bool {
        let last = self.shape(&split.inputs[0]).map(|shape| shape.len() as i64 - 1);
        matches!(split.attributes.get("axis"), Some(&Attribute::Int(axis)) if axis == -1 || Some(axis) == last)
    }

    /// Exporters repeat a mask for each query. `Attention` broadcasts it by itself, and so reads less.
    /// A repetition that may give the mask more rows than the scores have must stay.
    fn unexpanded(&mut self, mask: String, scores: &[Extent], steps: usize) -> String {
        let Some(steps) = steps.checked_sub(1) else { return mask };
        let repeated = self.made_by(&mask, "Expand").map(|[x, _]| x);
        let kept = || self.either_way(&mask, "And", |x, other| self.is_all_true(other, steps).then_some(x));
        if let Some(inner) = repeated.or_else(kept).map(str::to_owned)
            && self.shapes.broadcast_alike([&mask, &inner], scores)
        {
            return self.unexpanded(inner, scores, steps);
        }
        let Some([seen, shown, hidden]) =
            self.made_by(&mask, "Where").map(|inputs| inputs.map(str::to_owned))
        else {
            return mask;
        };
        let seen = self.unexpanded(seen, scores, steps);
        self.place(step("Where", [seen, shown, hidden])).unwrap_or(mask)
    }

    /// Recognises the mask that Transformers writes to hide nothing: true, and that the query's position is at
    /// least 0.
    fn is_all_true(&self, name: &str, steps: usize) -> bool {
        let Some(node) = self.producer(name) else { return false };
        let Some(steps) = steps.checked_sub(1) else { return false };
        match (node.op.as_str(), &node.inputs[..], node.attributes.get("value")) {
            ("Constant" | "ConstantOfShape", _, Some(Attribute::Tensor(values))) => {
                values.iter_f64().all(|x| x != 0.0)
            }
            ("And", both, _) => both.iter().all(|operand| self.is_all_true(operand, steps)),
            ("GreaterOrEqual", [positions, least], _) => {
                let earlier = |later: &&NodeDef| {
                    self.producer(later.inputs.first().filter(|_| later.op == "Unsqueeze")?)
                };
                let first = std::iter::successors(self.producer(positions), earlier).take(STEPS_BACK).last();
                let range = first.and_then(|first| self.made_by(&first.name, "Range"));
                let numbers =
                    range.map(|[start, _, delta]| [start, delta, least].map(|x| self.shapes.integer(x)));
                numbers == Some([0, 1, 0].map(Some))
            }
            _ => false,
        }
    }

    /// Rewrites an `Attention` between transposes as one that takes the heads side by side.
    pub(super) fn attention_of_merged_heads(&mut self, name: &str) -> Option<NodeDef> {
        let (by_heads, _) = self.transposed(name).filter(|(_, order)| *order == SWAP_HEADS)?;
        let mark = if by_heads.ends_with(FUSED_MARK) { FUSED_MARK } else { "" };
        let mut attention = self.producer(by_heads).filter(|node| node.op == "Attention")?.clone();
        let [q, k, v] = attention.inputs.first_chunk_mut::<3>()?.each_mut().map(|operand| {
            let (merged, heads, width) = self.merged_heads(operand)?;
            *operand = merged.to_owned();
            Some((heads, width))
        });
        let (heads, _) = q?;
        let (key_heads, _) = k?;
        let (value_heads, width) = v?;
        // A mask may have turned one head into several.
        if key_heads != value_heads || self.shape(by_heads)?.get(1)?.fixed() != Some(heads) {
            return None;
        }
        attention.name = self.fresh_name("Attention") + mark;
        let merged = self.place(attention.with("q_num_heads", heads).with("kv_num_heads", key_heads)).ok()?;
        Some(step("Reshape", [merged]).with("shape", [0, 0, heads, width]))
    }

    /// Returns the value that was split into heads, with their count and their width.
    fn merged_heads(&self, name: &str) -> Option<(&str, i64, i64)> {
        let (split, _) = self.transposed(name).filter(|(_, order)| *order == SWAP_HEADS)?;
        let merged = self.reshaped(split)?;
        let ([rows @ .., heads, width], [same_rows @ .., _]) = (self.shape(split)?, self.shape(merged)?)
        else {
            return None;
        };
        let heads = heads.fixed()?;
        let width = width.fixed()?;
        (rows == same_rows && heads > 0 && width > 0).then_some((merged, heads, width))
    }
}
