//! Recurrent layers. Their results are the hidden state at each step, the last one, and an LSTM's last cell.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, meaning};
use super::cost::volume;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, check_indices, common_dtype};
use super::{Cost, Elementwise, Inputs};
use crate::{Dims, Result, TensorSpec, refuse};

/// Each step is a product and a loop of its own in the plan.
const MOST_STEPS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cell {
    Plain,
    /// If it `resets_late`, the reset gate scales the recurrent product, and not its operand.
    Gru {
        resets_late: bool,
    },
    /// If it `couples_gates`, the forget gate is 1 less the input gate.
    Lstm {
        couples_gates: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecurrentOp {
    pub cell: Cell,
    /// For each direction, whether it runs from the last step to the first.
    pub directions: Vec<bool>,
    /// The activations of each direction in turn.
    pub activations: Vec<Elementwise>,
    pub clip: Option<f64>,
    pub is_batch_first: bool,
    hidden_size: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Recurrent {
    pub op: RecurrentOp,
    pub steps: u64,
    pub batch: u64,
    pub width: u64,
    pub hidden: u64,
    /// Whether the node has each of ONNX's inputs, by their positions.
    pub is_given: [bool; 8],
}

impl Cell {
    pub fn gates(self) -> u64 {
        match self {
            Cell::Plain => 1,
            Cell::Gru { .. } => 3,
            Cell::Lstm { .. } => 4,
        }
    }
}

impl RecurrentOp {
    /// The position of the input with each sequence's length.
    pub const LENGTHS: usize = 4;

    fn parse(cell: Cell, usual: &[Elementwise], given: &mut Attributes) -> Result<Box<Self>> {
        let ways: [(_, &[bool]); 3] =
            [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
        let directions = given.choice("direction", &ways)?.unwrap_or(&[false]).to_vec();
        let known =
            [("Sigmoid", Elementwise::Sigmoid), ("Tanh", Elementwise::Tanh), ("Relu", Elementwise::Relu)];
        let activations = match given.texts("activations")? {
            Some(names) => {
                names.iter().map(|name| meaning("an activation", name, &known)).collect::<Result<_>>()?
            }
            None => usual.repeat(directions.len()),
        };
        if activations.len() != usual.len() * directions.len() {
            refuse!(InvalidGraph, "activations must name {} for each direction", usual.len());
        }
        Ok(Box::new(Self {
            cell,
            directions,
            activations,
            clip: Some(given.number("clip", f64::INFINITY)?).filter(|clip| clip.is_finite()),
            is_batch_first: given.flag("layout")?,
            hidden_size: given.count("hidden_size")?,
        }))
    }
}

impl Signature for Box<RecurrentOp> {
    type Work = Box<Recurrent>;

    const ROWS: &[Row<Self>] = {
        use Elementwise::{Sigmoid, Tanh};
        &[
            ("RNN", 3..=6, |given| RecurrentOp::parse(Cell::Plain, &[Tanh], given)),
            ("GRU", 3..=6, |given| {
                RecurrentOp::parse(
                    Cell::Gru { resets_late: given.flag("linear_before_reset")? },
                    &[Sigmoid, Tanh],
                    given,
                )
            }),
            ("LSTM", 3..=8, |given| {
                RecurrentOp::parse(
                    Cell::Lstm { couples_gates: given.flag("input_forget")? },
                    &[Sigmoid, Tanh, Tanh],
                    given,
                )
            }),
        ]
    };

    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        Some(1..=if let Cell::Lstm { .. } = self.cell { 3 } else { 2 })
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let (&[outer, inner, width], &[_, _, hidden]) = (inputs.spec(0).shape(), inputs.spec(2).shape())
        else {
            refuse!(
                ShapeMismatch,
                "X is {} and R is {}; each must have three axes",
                inputs.spec(0),
                inputs.spec(2)
            );
        };
        let [steps, batch] = if self.is_batch_first { [inner, outer] } else { [outer, inner] };
        if !(1..=MOST_STEPS).contains(&steps) {
            refuse!(
                ShapeMismatch,
                "X has {steps} steps; run 1 to {MOST_STEPS} at a time, and pass the last state on"
            );
        }
        let hidden = self.hidden_size.unwrap_or(hidden);
        let ways = self.directions.len() as u64;
        let gates = hidden.saturating_mul(self.cell.gates());
        let state = if self.is_batch_first { [batch, ways, hidden] } else { [ways, batch, hidden] };
        let wanted: [(_, &[u64]); 7] = [
            ("W", &[ways, gates, width]),
            ("R", &[ways, gates, hidden]),
            ("B", &[ways, gates.saturating_mul(2)]),
            ("sequence_lens", &[batch]),
            ("initial_h", &state),
            ("initial_c", &state),
            ("P", &[ways, hidden.saturating_mul(3)]),
        ];
        for (position, (name, shape)) in (1..).zip(wanted) {
            let Some(given) = inputs.get(position) else { continue };
            if position == RecurrentOp::LENGTHS {
                check_indices(given.spec.dtype())?;
            } else {
                common_dtype(&[inputs.spec(0).dtype(), given.spec.dtype()], Accepts::Floats)?;
            }
            if given.spec.shape() != shape {
                refuse!(
                    ShapeMismatch,
                    "{name} is {}, and X is {}; {name} must be {}",
                    given.spec,
                    inputs.spec(0),
                    Dims(shape)
                );
            }
        }
        let shape = match inputs.part.index {
            0 if self.is_batch_first => vec![batch, steps, ways, hidden],
            0 => vec![steps, ways, batch, hidden],
            _ => state.to_vec(),
        };
        let is_given = std::array::from_fn(|position| inputs.get(position).is_some());
        let recurrent = Recurrent { op: (**self).clone(), steps, batch, width, hidden, is_given };
        Ok((inputs.spec(0).reshaped(shape)?, Resolved::Computed(Box::new(recurrent))))
    }
}

impl Recurrent {
    pub(super) fn cost(&self, result: &TensorSpec) -> Cost {
        /// A step's two launches take about as long as moving this many bytes on a large card.
        const BYTES_PER_STEP: f64 = 4e6;
        let steps = volume(&[self.steps, self.op.directions.len() as u64]);
        let rows = volume(&[self.op.cell.gates(), self.hidden]);
        let recurrent_bytes = rows * self.hidden as f64 * result.dtype().size() as f64;
        Cost {
            dtype: result.dtype(),
            flops: 2.0 * steps * self.batch as f64 * rows * (self.width as f64 + self.hidden as f64),
            bytes_moved: steps * recurrent_bytes.max(BYTES_PER_STEP),
            products: steps,
        }
    }
}
