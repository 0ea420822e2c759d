//! What each axis of a model's inputs and outputs means, and the shapes that requests are rounded up to.

use std::collections::HashSet;

use telegpu_graph::{
    DType, Dim, Graph, HostTensor, InputDef, Known, Quoted, Result, TensorSpec, quoted_list, refuse,
};
use telegpu_hub::TOKEN_FIELDS;
use telegpu_proto::v1::{DataType, ModelTensor};

use super::config::{Batching, ModelConfig, Padding};
use super::token_buckets::{rows_for, token_counts};

#[derive(Clone)]
pub struct Layout {
    /// The inputs that a request supplies, which do not include the weights.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The batch sizes that requests are rounded up to, ascending. It is empty for a model that is not batched.
    pub batch_sizes: Vec<u64>,
    /// The lengths that requests are padded to, ascending. It is empty for a model that is not padded.
    pub lengths: Vec<u64>,
    /// Whether texts lie one behind the other. A length then counts the tokens of all rows, and each of the `lengths`
    /// goes only with the batch size at the same position.
    pub is_packed: bool,
}

#[derive(Clone)]
pub struct Port {
    pub name: String,
    /// The element type. It is `None`, and `axes` is empty, for an output that is only known once there are inputs.
    pub dtype: Option<DType>,
    pub axes: Vec<Axis>,
    /// If the input holds indices into a table, such as token ids, this is the table's number of rows.
    pub index_limit: Option<u64>,
    /// The element that an input is padded with, if not zero.
    pub filler: Option<HostTensor>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    Fixed(u64),
    /// The first axis of a batched model.
    Rows,
    /// The axis along which requests are padded.
    Length,
    /// An axis that varies between requests, and is neither batched nor padded.
    Free,
}

/// The rows and the length of a request or a batch. Each is 1 where the model has no such axis.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    pub rows: u64,
    pub length: u64,
}

impl Layout {
    /// Works out the layout of a model's inputs. The outputs are left empty until [`probe`](Self::probe) fills them in.
    pub fn of_inputs(graph: &Graph, weights: &[Known], config: &ModelConfig) -> Result<Self> {
        let inputs = &graph.inputs()[..graph.inputs().len() - weights.len()];
        let layout = Self {
            inputs: input_ports(inputs, config)?,
            outputs: Vec::new(),
            batch_sizes: config.batching.as_ref().map(Batching::sizes).unwrap_or_default(),
            lengths: config.padding.as_ref().map(|padding| padding.lengths.clone()).unwrap_or_default(),
            is_packed: false,
        };
        if let Some(input) =
            (0..inputs.len()).find(|&input| graph.decides_shape(input) && layout.is_bucketed())
        {
            refuse!(
                Unsupported,
                "the values of input {} decide a shape, so the model can be neither batched nor padded; remove those sections",
                Quoted(graph.name(input))
            );
        }
        Ok(layout)
    }

    /// Makes the layout of a graph that takes [packed texts](telegpu_hub::Vocabulary::pack).
    pub fn packed(outputs: Vec<Port>, Extent { rows, length }: Extent) -> Self {
        let lengths = Vec::from_iter(token_counts().take_while(|&count| count < length).chain([length]));
        let inputs = vec![
            Port::new("tokens", Some(DType::I32), vec![Axis::Length, Axis::Fixed(TOKEN_FIELDS)]),
            Port::new("lengths", Some(DType::I32), vec![Axis::Rows]),
            Port::new("spans", Some(DType::I64), Vec::new()),
        ];
        let batch_sizes = lengths.iter().map(|&tokens| rows_for(tokens, rows)).collect();
        Self { inputs, outputs, batch_sizes, lengths, is_packed: true }
    }

    /// Returns the inputs that the device reads.
    pub fn copied_inputs(&self) -> &[Port] {
        &self.inputs[..self.inputs.len() - usize::from(self.is_packed)]
    }

    pub fn is_bucketed(&self) -> bool {
        !self.batch_sizes.is_empty() || !self.lengths.is_empty()
    }

    pub fn max_batch_size(&self) -> Option<u64> {
        self.batch_sizes.last().copied()
    }

    /// Returns the extents that requests are rounded up to, smallest first.
    pub fn buckets(&self) -> Vec<Extent> {
        if self.is_packed {
            return self.packed_buckets().collect();
        }
        let [sizes, lengths] =
            [&self.batch_sizes, &self.lengths].map(|all| if all.is_empty() { &[1] } else { &all[..] });
        sizes.iter().flat_map(|&rows| lengths.iter().map(move |&length| Extent { rows, length })).collect()
    }

    fn packed_buckets(&self) -> impl Iterator<Item = Extent> {
        self.batch_sizes.iter().zip(&self.lengths).map(|(&rows, &length)| Extent { rows, length })
    }

    /// Returns the extent of two requests in one batch.
    pub fn joined(&self, one: Extent, other: Extent) -> Extent {
        let length = if self.is_packed { one.length + other.length } else { one.length.max(other.length) };
        Extent { rows: one.rows + other.rows, length }
    }

    /// Describes a bucket, for the message of an error that occurs only in that bucket.
    pub fn bucket_name(&self, Extent { rows, length }: Extent) -> String {
        match (self.batch_sizes.is_empty(), self.lengths.is_empty()) {
            _ if self.is_packed => format!("with a batch of {length} tokens (batching.max_batch_tokens)"),
            (true, true) => "warming it up".to_owned(),
            (false, true) => format!("with a batch of {rows} ([batching])"),
            (true, false) => format!("with a length of {length} ([padding])"),
            (false, false) => {
                format!("with a batch of {rows} ([batching]) and a length of {length} ([padding])")
            }
        }
    }

    /// Rounds an extent up to the next bucket. An axis that is empty, or larger than any bucket, stays as it is.
    pub fn round_up(&self, Extent { rows, length }: Extent) -> Extent {
        if self.is_packed {
            // A text that is longer than any bucket is rounded too, so that such texts need few plans.
            let larger = token_counts().map(|length| Extent { rows, length });
            let mut candidates = self.packed_buckets().chain(larger);
            let fitting = candidates.find(|bucket| bucket.rows >= rows && bucket.length >= length);
            return fitting.unwrap_or(Extent { rows, length });
        }
        let up = |all: &[u64], extent| {
            all.iter().copied().find(|&bucket| bucket >= extent && extent > 0).unwrap_or(extent)
        };
        Extent { rows: up(&self.batch_sizes, rows), length: up(&self.lengths, length) }
    }

    /// Counts the tokens of a batch, or else its rows.
    pub fn size(&self, Extent { rows, length }: Extent) -> u64 {
        if self.is_packed { length } else { rows.saturating_mul(length) }
    }

    /// Returns the largest batch within an extent that leaves no room to spare in its bucket, if there is one.
    pub fn round_down(&self, extent: Extent) -> Option<Extent> {
        let down = |all: &[u64], most: u64| all.iter().copied().rfind(|&bucket| bucket <= most);
        Some(match self.is_packed {
            true => Extent { length: down(&self.lengths, extent.length)?, ..extent },
            false => Extent { rows: down(&self.batch_sizes, extent.rows)?, ..extent },
        })
    }

    pub fn is_batchable(&self, Extent { rows, length }: Extent) -> bool {
        (1..=self.max_batch_size().unwrap_or(0)).contains(&rows)
            && (1..=self.lengths.last().copied().unwrap_or(1)).contains(&length)
    }

    /// Returns the rows and the length of inputs that fit the graph. They are checked to agree, since the
    /// graph may name the same dimension differently in each input.
    pub fn extent_of(&self, inputs: &[HostTensor]) -> Result<Extent> {
        let common = |kind, what| {
            let mut extents = self.extents(inputs, kind);
            let Some((first, expected)) = extents.next() else { return Ok(1) };
            match extents.find(|&(_, extent)| extent != expected) {
                Some((other, extent)) => refuse!(
                    ShapeMismatch,
                    "the {what} is {expected} in input {} but {extent} in input {}; they must agree",
                    Quoted(first),
                    Quoted(other)
                ),
                None => Ok(expected),
            }
        };
        Ok(Extent { rows: common(Axis::Rows, "batch size")?, length: common(Axis::Length, "length")? })
    }

    /// Returns the extents of the inputs' free axes. Requests can share a batch only if these agree.
    /// For packed texts, it is the number of spans that the longest may have.
    pub fn free_extents(&self, inputs: &[HostTensor]) -> Vec<u64> {
        if let (true, [.., spans]) = (self.is_packed, inputs) {
            return vec![spans.at(0).to::<i64>() as u64];
        }
        self.extents(inputs, Axis::Free).map(|(_, extent)| extent).collect()
    }

    fn extents<'a>(&'a self, inputs: &'a [HostTensor], kind: Axis) -> impl Iterator<Item = (&'a str, u64)> {
        self.inputs.iter().zip(inputs).flat_map(move |(port, values)| {
            let axes = port.axes.iter().zip(values.shape());
            axes.filter(move |(axis, _)| **axis == kind).map(|(_, &extent)| (port.name.as_str(), extent))
        })
    }

    /// Makes up inputs of this extent, with `free` for every free axis and ones for values that decide a shape.
    pub fn stand_ins(&self, graph: &Graph, extent: Extent, free: u64) -> Result<Vec<Known>> {
        let known = |(input, (port, declared)): (usize, (&Port, &InputDef))| {
            let shape =
                port.axes.iter().map(|axis| if let Axis::Fixed(extent) = axis { *extent } else { free });
            let spec = port.resized(&TensorSpec::new(declared.dtype, Vec::from_iter(shape))?, extent)?;
            stand_in(graph, input, &spec)
        };
        self.inputs.iter().zip(graph.inputs()).enumerate().map(known).collect()
    }
}

/// Makes up one input, which holds ones if its values decide a shape.
pub fn stand_in(graph: &Graph, input: usize, spec: &TensorSpec) -> Result<Known> {
    let is_read = graph.decides_shape(input) && spec.elements() <= telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
    let ones = is_read
        .then(|| HostTensor::new(spec.shape(), vec![1_i64; spec.elements() as usize])?.cast(spec.dtype()));
    graph.known_input(input, spec, ones.transpose()?.as_ref())
}

impl Port {
    pub fn new(name: &str, dtype: Option<DType>, axes: Vec<Axis>) -> Self {
        Self { name: name.to_owned(), dtype, axes, index_limit: None, filler: None }
    }

    pub fn has_rows(&self) -> bool {
        self.axes.first() == Some(&Axis::Rows)
    }

    /// Returns `spec` with another number of rows and another length.
    pub fn resized(&self, spec: &TensorSpec, Extent { rows, length }: Extent) -> Result<TensorSpec> {
        let shape = spec.shape().iter().enumerate().map(|(axis, &own)| match self.axes.get(axis) {
            Some(Axis::Rows) => rows,
            Some(Axis::Length) => length,
            _ => own,
        });
        if shape.clone().eq(spec.shape().iter().copied()) {
            Ok(spec.clone())
        } else {
            spec.reshaped(Vec::from_iter(shape))
        }
    }

    /// Returns the shape, with -1 for each axis that varies.
    pub fn shape(&self) -> Vec<i64> {
        self.axes
            .iter()
            .map(|axis| if let Axis::Fixed(extent) = axis { *extent as i64 } else { -1 })
            .collect()
    }

    pub fn describe(&self) -> ModelTensor {
        ModelTensor {
            name: self.name.clone(),
            dtype: self.dtype.map_or(DataType::Unspecified, DataType::from).into(),
            shape: self.shape(),
            index_limit: self.index_limit,
        }
    }
}

fn input_ports(inputs: &[InputDef], config: &ModelConfig) -> Result<Vec<Port>> {
    let symbols_on = |axis: Option<usize>| {
        let dims = inputs.iter().filter_map(|input| input.shape.get(axis?));
        dims.filter_map(|dim| if let Dim::Symbol(symbol) = dim { Some(symbol) } else { None })
            .collect::<HashSet<_>>()
    };
    let rows = symbols_on(config.batching.as_ref().map(|_| 0));
    let lengths = symbols_on(config.padding.as_ref().map(|padding| padding.axis));
    if let Some(Padding { axis, values, .. }) = &config.padding {
        if lengths.is_empty() || !lengths.is_disjoint(&rows) {
            refuse!(
                InvalidRequest,
                "[padding]: no input has a length that varies on axis {axis}; correct the axis"
            );
        }
        if let Some(name) = values.keys().find(|&name| inputs.iter().all(|input| input.name != *name)) {
            let known = quoted_list(inputs.iter().map(|input| input.name.as_str()));
            refuse!(InvalidRequest, "[padding]: the model has no input {}; it has {known}", Quoted(name));
        }
    }
    let port = |input: &InputDef| {
        let axes = input.shape.iter().map(|dim| match dim {
            Dim::Fixed(extent) => Axis::Fixed(*extent),
            Dim::Symbol(symbol) if rows.contains(symbol) => Axis::Rows,
            Dim::Symbol(symbol) if lengths.contains(symbol) => Axis::Length,
            _ => Axis::Free,
        });
        let mut port = Port::new(&input.name, Some(input.dtype), axes.collect());
        if config.batching.is_some() {
            check_rows("input", &port)?;
        }
        if let Some(&value) = config.padding.as_ref().and_then(|padding| padding.values.get(&input.name)) {
            let filler = HostTensor::new([], [value])?.convert(input.dtype);
            let place = format!("[padding]: the value for {}", Quoted(&input.name));
            port.filler = Some(filler.map_err(|error| error.within(place))?);
        }
        Ok(port)
    };
    inputs.iter().map(port).collect()
}

pub fn check_rows(kind: &str, port: &Port) -> Result<()> {
    if port.axes.iter().rposition(|&axis| axis == Axis::Rows) != Some(0) {
        refuse!(
            InvalidRequest,
            "[batching]: {kind} {} does not have the batch as its first axis, and only there; export the model with a dynamic batch axis, or remove the section",
            Quoted(&port.name)
        );
    }
    Ok(())
}
