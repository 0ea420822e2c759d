//! Makes seeded requests that a model can take: ids within its vocabulary, masks that hide nothing, and
//! rising positions.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_graph::ops::{Move, Primitive};
use telegpu_graph::{Concrete, Graph, HostTensor, InputKind, Result, Scalar, TensorSpec, dense_strides};
use telegpu_hub::Sequence;

use crate::layout::Port;
use crate::model::Model;

/// The range of a request's floats. Several are tried, since a logarithm takes only positive values, while a
/// maximum notices padded zeros only among negative ones.
#[derive(Clone, Copy, PartialEq)]
pub enum FloatRange {
    Mixed,
    Positive,
    Negative,
    /// Large values reach past the thresholds in a model that takes raw measurements.
    Large,
}

impl FloatRange {
    pub const USUAL: &[FloatRange] = &[FloatRange::Mixed, FloatRange::Positive, FloatRange::Negative];
    /// These ranges put a request with large values beside small ones, which shows whether it affects them.
    pub const VARIED: &[FloatRange] = &[FloatRange::Large, FloatRange::Mixed, FloatRange::Negative];

    fn draw(self, random: &mut StdRng) -> f64 {
        random.random_range(match self {
            FloatRange::Mixed => -1.0..1.0,
            FloatRange::Positive => 0.1..1.0,
            FloatRange::Negative => -1.0..-0.1,
            FloatRange::Large => 10.0..1000.0,
        })
    }
}

/// Makes up the inputs of a request of one row, in the model's order.
pub fn request(model: &Model, length: u64, range: FloatRange, seed: u64) -> Result<Vec<HostTensor>> {
    let mut random = StdRng::seed_from_u64(seed);
    if let Some(vocabulary) = &model.vocabulary {
        let ids = (0..length).map(|_| random.random_range(0..vocabulary.ids) as u32).collect();
        return vocabulary.pack(&[&Sequence { ids, ..Sequence::default() }]);
    }
    let concrete = model.concretize(length)?;
    let tables = smallest_tables(&model.graph, &concrete);
    let mut inputs = Vec::new();
    for (input, port) in model.layout.inputs.iter().enumerate() {
        let known = &concrete.values[input];
        if let Some(deciding_a_shape) = &known.value {
            inputs.push(deciding_a_shape.clone());
            continue;
        }
        let spec = &known.spec;
        let position_of = positions(spec, model.sequence.axis_of(input));
        // Arithmetic on the way to a table may add an offset, so the sample's ids keep to the table's lower half.
        let vocabulary = port.index_limit.or(tables[input].map(|rows| rows.div_ceil(2)));
        let is_pooling_mask =
            model.config.pooling.as_ref().is_some_and(|pooling| pooling.mask.as_ref() == Some(&port.name));
        let content =
            if is_pooling_mask { InputKind::Mask } else { InputKind::of(&model.graph.inputs()[input]) };
        let visible = visible_value(port);
        let value = |element| match (content, vocabulary) {
            (InputKind::Mask, _) => Scalar::Int(visible),
            (InputKind::Positions, _) => Scalar::Int(position_of(element) as i64),
            (InputKind::Lengths, _) => Scalar::Int(length as i64),
            (InputKind::Pixels, None) => Scalar::Int(random.random::<u8>().into()),
            _ if spec.dtype().is_float() => Scalar::Float(range.draw(&mut random)),
            (_, Some(vocabulary)) => Scalar::Int(token(port, vocabulary, &mut random)),
            // Zeros and ones are valid as numbers, and also as a mask with an unusual name, provided that one
            // token stays visible.
            _ if range == FloatRange::Positive || position_of(element) == 0 => Scalar::Int(visible),
            _ => Scalar::Int(random.random_range(0..2)),
        };
        inputs.push(HostTensor::from_scalars(spec, (0..spec.elements()).map(value))?);
    }
    Ok(inputs)
}

/// Returns a function that gives each element's position along the sequence, or along the last axis of an
/// input that has none.
fn positions(spec: &TensorSpec, axis: Option<usize>) -> impl Fn(u64) -> u64 + use<> {
    let axis = axis.or(spec.shape().len().checked_sub(1));
    let stride = axis.map_or(1, |axis| dense_strides(spec.shape())[axis] as u64);
    let extent = axis.map_or(1, |axis| spec.shape()[axis]);
    move |element| element / stride % extent
}

/// Returns the value that a mask holds for a real token. That is 1, unless the mask is of the kind that marks
/// padding, as a padding value other than 0 shows.
fn visible_value(port: &Port) -> i64 {
    let marks_padding = match &port.filler {
        Some(filler) => filler.at(0).to::<f64>() != 0.0,
        None => port.name.contains("key_padding"),
    };
    i64::from(port.name == "attention_mask" || !marks_padding)
}

/// Draws a token id. It avoids the padding id, since a model may derive its mask from that.
fn token(port: &Port, vocabulary: u64, random: &mut StdRng) -> i64 {
    let padding = port.filler.as_ref().map_or(0, |filler| filler.at(0).to());
    let vocabulary = vocabulary.max(1) as i64;
    // With only two ids, such as the segments of a pair of texts, neither stands for padding.
    if vocabulary <= 2 {
        return random.random_range(0..vocabulary);
    }
    (padding + random.random_range(1..vocabulary)).rem_euclid(vocabulary)
}

/// Returns, for each integer value, the number of rows of the smallest table whose indices are computed from it.
fn smallest_tables(graph: &Graph, concrete: &Concrete) -> Vec<Option<u64>> {
    let mut tables: Vec<Option<u64>> = vec![None; concrete.values.len()];
    for (value, node) in graph.results().rev() {
        let operands = Vec::from_iter(node.operands());
        let mut limits = Vec::new();
        match (&concrete.primitives[value], &operands[..]) {
            (Primitive::Move(Move::Gather { axis }), &[table, indices]) => {
                limits.push((indices, concrete.spec(table).shape()[*axis]));
                limits.extend(tables[value].map(|rows| (table, rows)));
            }
            _ => limits.extend(operands.iter().filter_map(|&operand| Some((operand, tables[value]?)))),
        }
        for (operand, rows) in limits {
            if concrete.spec(operand).dtype().is_integer() {
                tables[operand] = Some(rows.min(tables[operand].unwrap_or(rows)));
            }
        }
    }
    tables
}
