//! Does once, to a model's weights, what each launch would otherwise do to them.

use std::collections::HashMap;

use telegpu_graph::ops::{Normalization, Op};
use telegpu_graph::{HostTensor, NodeDef, Result, TensorSpec};

use super::draft::Draft;
use crate::model::{Model, Names};

impl Draft {
    /// Returns one convolution that does what a convolution and the batch normalisation `name` after it do.
    pub(super) fn normalized_convolution(&mut self, name: &str) -> Option<NodeDef> {
        let [x, parameters @ ..] = self.made_by::<5>(name, "BatchNormalization")?;
        let Op::Normalization(Normalization::Batch { epsilon }) = Op::parse(self.producer(name)?).ok()?
        else {
            return None;
        };
        let mut convolution =
            self.producer(x).filter(|node| node.op == "Conv" && self.read_once.contains(x))?.clone();
        let weights =
            self.values(convolution.inputs.get(1)?).filter(|weights| weights.spec().elements() > 0)?;
        let filters = *weights.shape().first()?;
        let vector = |name: &str| {
            self.values(name).filter(|values| values.shape() == [filters]).map(HostTensor::to_f64_vec)
        };
        let [Some(scale), Some(shift), Some(mean), Some(variance)] = parameters.map(vector) else {
            return None;
        };
        let bias =
            convolution.inputs.get(2).map_or(Some(vec![0.0; filters as usize]), |bias| vector(bias))?;

        let factors = Vec::from_iter(
            scale.iter().zip(variance).map(|(scale, variance)| scale / (variance + epsilon).sqrt()),
        );
        let per_filter = (weights.spec().elements() / filters) as usize;
        let scaled = Vec::from_iter(
            weights.iter_f64().enumerate().map(|(at, weight)| weight * factors[at / per_filter]),
        );
        let bias = Vec::from_iter(
            (0..factors.len()).map(|filter| (bias[filter] - mean[filter]) * factors[filter] + shift[filter]),
        );
        let typed = |shape: &[u64], values: Vec<f64>| {
            let typed = HostTensor::new(shape, values).and_then(|values| values.cast(weights.dtype())).ok();
            typed.filter(|typed| typed.iter_f64().all(f64::is_finite))
        };
        let [weights, bias] = [typed(weights.shape(), scaled)?, typed(&[filters], bias)?];
        convolution.inputs.truncate(1);
        convolution.inputs.extend([self.literal(weights).ok()?, self.literal(bias).ok()?]);
        Some(convolution.named(""))
    }
}

impl Model {
    /// A convolution reads its weights with their channels last, and a product of 8-bit integers reads its second operand
    /// by columns. So those are stored that way, behind a `Transpose` that the planner then finds to be none.
    pub(super) fn with_weights_laid_out(mut self) -> Result<Self> {
        let mut moved_axes = HashMap::<String, Option<usize>>::from_iter(
            self.definition.outputs.iter().map(|name| (name.clone(), None)),
        );
        for node in &self.definition.nodes {
            for (position, name) in node.inputs.iter().enumerate() {
                let axis = match (node.op.as_str(), position, self.weights.get(name).map(HostTensor::shape)) {
                    ("Conv", 1, Some([_, (2..), taps @ ..])) if taps.iter().any(|&taps| taps > 1) => Some(1),
                    ("MatMulInteger", 1, Some([_, _])) => Some(0),
                    (_, _, Some(_)) => None,
                    (_, _, None) => continue,
                };
                moved_axes
                    .entry(name.clone())
                    .and_modify(|known| *known = axis.filter(|_| *known == axis))
                    .or_insert(axis);
            }
        }
        let mut names = Names::of(&self.definition);
        let mut nodes = Vec::new();
        for (name, values) in std::mem::take(&mut self.weights) {
            let Some(axis) = moved_axes.get(&name).copied().flatten() else {
                self.weights.insert(name, values);
                continue;
            };
            let stored = names.fresh(&format!("{name}.stored"));
            let mut order = Vec::from_iter(0..values.shape().len() as i64);
            order[axis..].rotate_right(1);
            self.weights.insert(stored.clone(), with_axis_last(&values, axis)?);
            self.definition.inputs.retain(|input| input.name != name);
            nodes.push(NodeDef::new(name, "Transpose", [stored]).with("perm", order));
        }
        self.definition.nodes.splice(..0, nodes);
        Ok(self.pruned())
    }
}

fn with_axis_last(values: &HostTensor, axis: usize) -> Result<HostTensor> {
    let mut shape = values.shape().to_vec();
    let size = values.dtype().size();
    let rows = shape[axis] as usize;
    let columns = shape[axis + 1..].iter().product::<u64>() as usize;
    let mut bytes = Vec::with_capacity(values.bytes().len());
    for matrix in values.bytes().chunks(rows * columns * size) {
        for column in 0..columns {
            (0..rows)
                .for_each(|row| bytes.extend_from_slice(&matrix[(row * columns + column) * size..][..size]));
        }
    }
    shape[axis..].rotate_left(1);
    HostTensor::from_bytes(TensorSpec::new(values.dtype(), shape)?, bytes)
}
