//! Learns what a model's outputs look like, by working out their shapes for a few made-up inputs.

use std::collections::{BTreeSet, HashMap};

use telegpu_graph::ops::{Move, Primitive};
use telegpu_graph::{Concrete, Graph, Known, Quoted, Result, TensorSpec, ValueId, refuse};

use super::layout::{Axis, Extent, Layout, Port, check_rows};
use super::sequence::Sequence;

/// The extents that are tried for free axes. The last has many divisors, for a model that splits such an axis.
const FREE_EXTENTS: [u64; 4] = [1, 2, 16, 240];

pub struct Probes {
    /// The probes whose inputs the model accepted.
    all: Vec<Probe>,
    /// Whether an extent that is the same in every probe can be assumed to be fixed.
    is_conclusive: bool,
}

struct Probe {
    extent: Extent,
    free: u64,
    outputs: Vec<TensorSpec>,
    /// For each input that holds indices, the number of rows of the table that it indexes.
    index_limits: HashMap<ValueId, u64>,
}

impl Layout {
    /// Learns the outputs' axes, and the tables that inputs pick from.
    pub fn probe(&mut self, graph: &Graph, weights: &[Known], sequence: &Sequence) -> Result<()> {
        let probes = Probes::run(graph, weights, self, sequence)?;
        self.outputs = probes.outputs(graph, self)?;
        for (input, port) in self.inputs.iter_mut().enumerate() {
            port.index_limit = probes.index_limit(input);
        }
        Ok(())
    }
}

impl Probes {
    fn run(graph: &Graph, weights: &[Known], layout: &Layout, sequence: &Sequence) -> Result<Self> {
        let has_free = layout.inputs.iter().any(|port| port.axes.contains(&Axis::Free));
        let own = [sequence.short].into_iter().chain(sequence.sample).flat_map(|length| [length, 2 * length]);
        let frees =
            BTreeSet::from_iter(FREE_EXTENTS.into_iter().chain(own).filter(|&free| has_free || free == 1));
        let probe = |extent, free| -> Result<_> {
            let concrete = graph.concretize(&[&layout.stand_ins(graph, extent, free)?, weights].concat())?;
            Ok(Probe {
                extent,
                free,
                outputs: concrete.output_specs(graph),
                index_limits: index_limits(graph, &concrete),
            })
        };
        // Lengths between the buckets are tried too, since they reveal an output that is truncated or rounded.
        let around = |buckets: &[u64]| {
            let beside = buckets.last().into_iter().flat_map(|&last| [3.min(last), last - 1]);
            BTreeSet::from_iter(buckets.iter().copied().chain(beside).chain([1]).filter(|&extent| extent > 0))
        };
        let mut all = Vec::new();
        let buckets = layout.buckets();
        let sizes = layout.max_batch_size().map_or(BTreeSet::from([1]), |most| BTreeSet::from([1, 2, most]));
        for (&rows, length) in sizes
            .iter()
            .flat_map(|rows| around(&layout.lengths).into_iter().map(move |length| (rows, length)))
        {
            let extent = Extent { rows, length };
            let tried = Vec::from_iter(frees.iter().map(|&free| probe(extent, free)));
            if let Some(Err(error)) = tried.first().filter(|_| tried.iter().all(Result::is_err))
                && layout.is_bucketed()
                && buckets.contains(&extent)
            {
                return Err(error.clone().within(layout.bucket_name(extent)));
            }
            all.extend(tried.into_iter().flatten());
        }
        // A `Squeeze` without axes also drops a varying axis whenever that is 1, so only the probes of the
        // highest rank count.
        if !layout.is_bucketed() {
            let ranks = |probe: &Probe| probe.outputs.iter().map(|spec| spec.shape().len()).sum::<usize>();
            let highest = all.iter().map(ranks).max();
            all.retain(|probe| Some(ranks(probe)) == highest);
        }
        let reads_values = (0..layout.inputs.len()).any(|input| graph.decides_shape(input));
        let is_varied = !has_free || all.iter().any(|probe| probe.free != all[0].free);
        Ok(Self { all, is_conclusive: is_varied && !reads_values })
    }

    pub fn outputs(&self, graph: &Graph, layout: &Layout) -> Result<Vec<Port>> {
        let port = |(output, name): (usize, _)| {
            let specs = Vec::from_iter(self.all.iter().map(|probe| &probe.outputs[output]));
            let first = specs.first();
            let rank = first.map(|first| first.shape().len());
            let axes = match rank.filter(|&rank| specs.iter().all(|spec| spec.shape().len() == rank)) {
                Some(rank) if graph.is_shaped_by_data(graph.outputs()[output]) => {
                    Some(vec![Axis::Free; rank])
                }
                Some(rank) => (0..rank)
                    .map(|axis| self.axis(layout, |probe| probe.outputs[output].shape()[axis]))
                    .collect(),
                None => (!layout.is_bucketed()).then(Vec::new),
            };
            let Some(axes) = axes else {
                let (followed, section) = match (&layout.batch_sizes[..], &layout.lengths[..]) {
                    (_, []) => ("the batch size", "[batching]"),
                    ([], _) => ("the length", "[padding]"),
                    _ => ("the batch size or the length", "[padding], and if that is not enough, [batching]"),
                };
                refuse!(
                    InvalidRequest,
                    "the shape of output {} follows {followed} without being equal to it, so padding cannot be taken off again; remove {section}",
                    Quoted(name)
                );
            };
            let port = Port::new(name, first.map(|spec| spec.dtype()), axes);
            if layout.max_batch_size().is_some() {
                check_rows("output", &port)?;
            }
            Ok(port)
        };
        graph.output_names().enumerate().map(port).collect()
    }

    /// Classifies an output's axis by its extent in each probe. Returns `None` if it depends on the rows or
    /// the length without being equal to them.
    fn axis(&self, layout: &Layout, extent: impl Fn(&Probe) -> u64) -> Option<Axis> {
        let is_always =
            |expected: &dyn Fn(&Probe) -> u64| self.all.iter().all(|probe| extent(probe) == expected(probe));
        let alike = |probe: &Probe| self.all.iter().find(|other| other.free == probe.free).map_or(0, &extent);
        let first = extent(self.all.first()?);
        if is_always(&|_| first) {
            Some(if self.is_conclusive { Axis::Fixed(first) } else { Axis::Free })
        } else if !layout.batch_sizes.is_empty() && is_always(&|probe| probe.extent.rows) {
            Some(Axis::Rows)
        } else if !layout.lengths.is_empty() && is_always(&|probe| probe.extent.length) {
            Some(Axis::Length)
        } else {
            is_always(&alike).then_some(Axis::Free)
        }
    }

    pub fn index_limit(&self, input: ValueId) -> Option<u64> {
        let limit = self.all.first()?.index_limits.get(&input)?;
        let is_constant = self.all.iter().all(|probe| probe.index_limits.get(&input) == Some(limit));
        (is_constant && self.is_conclusive).then_some(*limit)
    }
}

/// Finds the values that a `Gather` uses unchanged as indices, and returns the extent that each must lie within.
fn index_limits(graph: &Graph, concrete: &Concrete) -> HashMap<ValueId, u64> {
    let mut limits = HashMap::new();
    for (value, node) in graph.results() {
        let mut operands = node.operands();
        if let (Primitive::Move(Move::Gather { axis }), Some(table), Some(mut indices)) =
            (&concrete.primitives[value], operands.next(), operands.next())
        {
            while let (Primitive::Alias, Some(source)) =
                (&concrete.primitives[indices], graph.node(indices).and_then(|node| node.operands().next()))
            {
                indices = source;
            }
            let extent = concrete.spec(table).shape()[*axis];
            limits.entry(indices).and_modify(|limit: &mut u64| *limit = extent.min(*limit)).or_insert(extent);
        }
    }
    limits
}
