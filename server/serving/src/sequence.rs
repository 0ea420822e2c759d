//! Which axes of a model's inputs are its sequence, and how long that may be.

use std::collections::HashSet;

use telegpu_graph::ops::Op;
use telegpu_graph::{Concrete, Dim, Error, Graph, HostTensor, Known, Result, TensorSpec};
use telegpu_hub::TOKEN_FIELDS;

use super::layout::{Axis, Layout, stand_in};

/// A model may take only some lengths, such as multiples of its stride. These are tried before its padded ones.
const SHORT_LENGTHS: [u64; 6] = [1, 2, 4, 8, 16, 240];
/// The extents that are tried for axes that vary and are neither the rows nor the sequence.
const WIDTHS: [u64; 4] = [16, 2, 1, 240];
/// The usual sides of an image.
const IMAGE_SIDES: [u64; 2] = [224, 256];
/// One second of speech, at the usual rate.
const SOUND_SAMPLES: u64 = 16_000;
/// A model that takes none of the lengths above is tried on each one up to this, as far as its size allows.
const LONGEST_SEARCHED: u64 = 4096;
const SEARCHED_NODES: u64 = 1 << 24;

#[derive(Clone)]
pub struct Sequence {
    /// The axes of each input of a request of one row. `None` stands for the length.
    shapes: Vec<Vec<Option<u64>>>,
    /// A short length that the model takes.
    pub short: u64,
    /// The longest sequence that the model takes, if a table of positions limits it.
    pub longest: Option<u64>,
    /// A length for made-up inputs, if the model takes images or sound, whose lengths are not those of a text.
    pub sample: Option<u64>,
}

impl Sequence {
    pub fn of(graph: &Graph, weights: &[Known], layout: &Layout) -> Self {
        let candidate =
            |width, short| Self { shapes: shapes(graph, layout, width), short, longest: None, sample: None };
        let likely = WIDTHS
            .into_iter()
            .flat_map(|width| SHORT_LENGTHS.iter().chain(&layout.lengths).map(move |&short| (width, short)));
        let searched = if candidate(1, 1).varies() {
            LONGEST_SEARCHED.min(SEARCHED_NODES / (graph.nodes().len() as u64 + 1))
        } else {
            0
        };
        let others = IMAGE_SIDES.into_iter().chain(1..=searched).map(|short| (short, short));
        let mut candidates = likely.chain(others).map(|(width, short)| candidate(width, short));
        let Some(mut sequence) = candidates.find(|own| own.concretize(graph, weights, own.short).is_ok())
        else {
            return candidate(1, 1);
        };
        if sequence.varies() && graph.nodes().iter().any(|node| matches!(node.op, Op::Convolution(_))) {
            let is_flat = |shape: &Vec<Option<u64>>| shape.iter().filter(|axis| axis.is_none()).count() < 2;
            let sound = sequence.shapes.iter().all(is_flat).then_some(SOUND_SAMPLES);
            let mut lengths = IMAGE_SIDES.into_iter().chain(sound);
            let usual = lengths.find(|&length| sequence.concretize(graph, weights, length).is_ok());
            sequence.sample = usual.or(Some(sequence.short));
        }
        sequence.longest = sequence.find_longest(graph, weights);
        sequence
    }

    /// Describes one text as a graph for packed texts takes it.
    pub fn packed(longest: u64) -> Self {
        let shapes = vec![vec![None, Some(TOKEN_FIELDS)], vec![Some(1)], Vec::new()];
        Self { shapes, short: 1, longest: Some(longest), sample: None }
    }

    /// Returns whether any input has a sequence axis.
    pub fn varies(&self) -> bool {
        self.shapes.iter().flatten().any(Option::is_none)
    }

    /// Returns the last axis of an input along which the sequence runs.
    pub fn axis_of(&self, input: usize) -> Option<usize> {
        self.shapes[input].iter().rposition(Option::is_none)
    }

    /// Makes up the inputs of a request of one row and this length.
    pub fn stand_ins(&self, graph: &Graph, length: u64) -> Result<Vec<Known>> {
        let known = |(input, shape): (usize, &Vec<Option<u64>>)| {
            let shape = Vec::from_iter(shape.iter().map(|extent| extent.unwrap_or(length)));
            stand_in(graph, input, &TensorSpec::new(graph.inputs()[input].dtype, shape)?)
        };
        self.shapes.iter().enumerate().map(known).collect()
    }

    pub fn concretize(&self, graph: &Graph, weights: &[Known], length: u64) -> Result<Concrete> {
        graph.concretize(&[&self.stand_ins(graph, length)?, weights].concat())
    }

    /// Returns the sequence length of a request whose inputs fit the graph.
    pub fn length_of(&self, inputs: &[HostTensor]) -> u64 {
        let length = |(input, values): (usize, &HostTensor)| Some(values.shape()[self.axis_of(input)?]);
        inputs.iter().enumerate().filter_map(length).max().unwrap_or(1)
    }

    /// Adds the maximum length to the error of a sequence that is too long. Such a sequence is not refused
    /// beforehand, since a caller's own positions or padding can make it fit.
    pub fn explain(&self, error: Error, length: u64) -> Error {
        error.naming_longest(length, self.longest)
    }

    fn find_longest(&self, graph: &Graph, weights: &[Known]) -> Option<u64> {
        if !self.varies() {
            return None;
        }
        graph.longest_length(self.short, |length| Ok([&self.stand_ins(graph, length)?, weights].concat()))
    }
}

/// Returns each input's shape for one row, with `None` for the sequence. Without `[padding]`, the sequence is
/// whatever varies after the first axis, or else the first axis itself.
fn shapes(graph: &Graph, layout: &Layout, width: u64) -> Vec<Vec<Option<u64>>> {
    let inputs = || layout.inputs.iter().zip(graph.inputs());
    let mut inner_symbols = HashSet::new();
    for dim in inputs().flat_map(|(_, declared)| declared.shape.iter().skip(1)) {
        if let Dim::Symbol(symbol) = dim {
            inner_symbols.insert(symbol);
        }
    }
    let is_padded = !layout.lengths.is_empty();
    let extent = |(axis, dim): (&Axis, &Dim)| match (axis, dim) {
        (_, Dim::Fixed(extent)) => Some(*extent),
        (Axis::Rows, _) => Some(1),
        (Axis::Length, _) => None,
        (_, Dim::Symbol(symbol)) if inner_symbols.contains(symbol) => is_padded.then_some(width),
        _ => (is_padded || !inner_symbols.is_empty()).then_some(1),
    };
    inputs().map(|(port, declared)| port.axes.iter().zip(&declared.shape).map(extent).collect()).collect()
}
