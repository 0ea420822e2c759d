//! Recurrent layers, unrolled. One GEMM takes the inputs of all steps, and each step is then a GEMM and a loop.

use telegpu_graph::ops::Elementwise::{self, Greater};
use telegpu_graph::ops::{Cell, Gemm, Recurrent, RecurrentOp};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use super::formula::{Formula, is_within, of};
use super::gemm;
use crate::ir::Check;
use crate::ir::dataflow::Tensor;

/// Both are batch × hidden. Only an LSTM uses the cell, which stays in the accumulator's type.
#[derive(Clone, Copy)]
struct State {
    hidden: Tensor,
    cell: Tensor,
}

/// The weights and the activations of one direction.
struct Direction<'a> {
    builder: &'a mut Builder,
    layer: &'a Recurrent,
    activations: &'a [Elementwise],
    recurrent: Tensor,
    recurrent_bias: Option<Tensor>,
    peepholes: Option<Tensor>,
}

/// Returns the hidden state at each step, the last one, and the last cell.
pub fn decompose(
    builder: &mut Builder,
    name: &str,
    layer: &Recurrent,
    operands: &[Tensor],
) -> Result<Vec<Tensor>> {
    let Recurrent { ref op, steps, batch, width, hidden, .. } = *layer;
    let mut given = operands.iter().copied();
    let mut inputs = layer.is_given.map(|is_given| is_given.then(|| given.next()).flatten());
    let dtype = builder.dtype(operands[0]);
    // ONNX's other layout swaps the batch with the steps, or with the directions.
    let swapped = |builder: &mut Builder, tensor| {
        if op.is_batch_first { builder.permute(tensor, &[1, 0, 2]) } else { Ok(tensor) }
    };
    for position in [5, 6] {
        inputs[position] = inputs[position].map(|state| swapped(builder, state)).transpose()?;
    }
    let x = swapped(builder, operands[0])?;
    let x = builder.reshape(x, &[steps * batch, width])?;
    let lengths = inputs[RecurrentOp::LENGTHS]
        .take()
        .map(|lengths| checked_lengths(builder, name, lengths, steps))
        .transpose()?;
    let zeros = builder.fill(Scalar::Int(0), &TensorSpec::new(dtype, [batch, hidden])?)?;

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    let activations = op.activations.chunks(op.activations.len() / op.directions.len());
    for (number, (&is_reversed, activations)) in (0..).zip(op.directions.iter().zip(activations)) {
        let mut own = |position: usize| inputs[position].map(|all| entry(builder, all, number)).transpose();
        let [bias, first_hidden, first_cell, peepholes] = [own(3)?, own(5)?, own(6)?, own(7)?];
        let rows = op.cell.gates() * hidden;
        let mut half = |start| bias.map(|bias| builder.slice(bias, 0, start..start + rows)).transpose();
        let [input_bias, recurrent_bias] = [half(0)?, half(rows)?];
        let weights = entry(builder, operands[1], number)?;
        let projected = linear(builder, x, weights, input_bias)?;
        let cell = builder.convert(first_cell.unwrap_or(zeros), dtype.accumulator())?;
        let first = State { hidden: first_hidden.unwrap_or(zeros), cell };

        let recurrent = entry(builder, operands[2], number)?;
        let mut direction = Direction { builder, layer, activations, recurrent, recurrent_bias, peepholes };
        let (all, last) = direction.run(projected, first, lengths, is_reversed)?;
        let last_cell = builder.convert(last.cell, dtype)?;
        results[0].push(builder.reshape(all, &[steps, 1, batch, hidden])?);
        results[1].push(builder.reshape(last.hidden, &[1, batch, hidden])?);
        results[2].push(builder.reshape(last_cell, &[1, batch, hidden])?);
    }
    let all = builder.concat(&results[0], 1)?;
    let mut finished = vec![if op.is_batch_first { builder.permute(all, &[2, 0, 1, 3])? } else { all }];
    for lasts in &results[1..] {
        let last = builder.concat(lasts, 0)?;
        finished.push(swapped(builder, last)?);
    }
    Ok(finished)
}

fn checked_lengths(builder: &mut Builder, name: &str, lengths: Tensor, steps: u64) -> Result<Tensor> {
    let lengths = builder.convert(lengths, DType::I64)?;
    let is_wrong = builder.compute(!is_within(lengths, 0, steps as i64 + 1))?;
    builder.fail_if(name, Check::Steps { most: steps }, is_wrong, lengths);
    builder.along(lengths, 0, 2)
}

/// Returns one entry along the first axis.
fn entry(builder: &mut Builder, tensor: Tensor, number: u64) -> Result<Tensor> {
    let slice = builder.slice(tensor, 0, number..number + 1)?;
    builder.reshape(slice, &builder.shape(tensor)[1..])
}

fn linear(builder: &mut Builder, x: Tensor, weights: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    let mut attributes = Gemm::default();
    attributes.trans_b = true;
    gemm::decompose(builder, &attributes, &Vec::from_iter([x, weights].into_iter().chain(bias)), true)
}

impl Direction<'_> {
    /// Past a sequence's length, its state stays as it is and its results are zeros.
    fn run(
        &mut self,
        projected: Tensor,
        mut state: State,
        lengths: Option<Tensor>,
        is_reversed: bool,
    ) -> Result<(Tensor, State)> {
        let Recurrent { steps, batch, .. } = *self.layer;
        let mut all = Vec::new();
        for turn in 0..steps {
            let step = if is_reversed { steps - 1 - turn } else { turn };
            let input = self.builder.slice(projected, 0, step * batch..(step + 1) * batch)?;
            let next = self.step(input, state)?;
            let Some(lengths) = lengths else {
                all.push(next.hidden);
                state = next;
                continue;
            };
            let is_live = self.builder.compute(of(lengths).with(Greater, step))?;
            all.push(self.builder.compute(of(is_live).select(next.hidden, 0.0))?);
            state.hidden = self.builder.compute(of(is_live).select(next.hidden, state.hidden))?;
            state.cell = self.builder.compute(of(is_live).select(next.cell, state.cell))?;
        }
        if is_reversed {
            all.reverse();
        }
        Ok((self.builder.concat(&all, 0)?, state))
    }

    fn step(&mut self, input: Tensor, State { hidden, cell }: State) -> Result<State> {
        match self.layer.op.cell {
            Cell::Plain => {
                let recurrent = linear(self.builder, hidden, self.recurrent, self.recurrent_bias)?;
                Ok(State { hidden: self.activated(0, of(input) + recurrent)?, cell })
            }
            Cell::Gru { resets_late } => Ok(State { hidden: self.gru(input, hidden, resets_late)?, cell }),
            Cell::Lstm { couples_gates } => self.lstm(input, State { hidden, cell }, couples_gates),
        }
    }

    fn activated(&mut self, activation: usize, sum: Formula) -> Result<Tensor> {
        let clipped = if let Some(clip) = self.layer.op.clip { sum.clip(-clip, clip) } else { sum };
        self.builder.compute(clipped.apply(self.activations[activation]))
    }

    /// Returns the part of a tensor's last axis that belongs to one gate.
    fn gate(&mut self, tensor: Tensor, gate: u64) -> Result<Formula> {
        let last = self.builder.shape(tensor).len() - 1;
        self.builder.slice(tensor, last, gate * self.layer.hidden..(gate + 1) * self.layer.hidden).map(of)
    }

    /// Multiplies by the recurrent weights of only these gates.
    fn recur(&mut self, operand: Tensor, gates: std::ops::Range<u64>) -> Result<Tensor> {
        let rows = gates.start * self.layer.hidden..gates.end * self.layer.hidden;
        let weights = self.builder.slice(self.recurrent, 0, rows.clone())?;
        let bias = self.recurrent_bias.map(|bias| self.builder.slice(bias, 0, rows)).transpose()?;
        linear(self.builder, operand, weights, bias)
    }

    /// The gates are in the order update, reset and candidate.
    fn gru(&mut self, input: Tensor, hidden: Tensor, resets_late: bool) -> Result<Tensor> {
        let recurrent = self.recur(hidden, 0..if resets_late { 3 } else { 2 })?;
        let sum = self.gate(input, 0)? + self.gate(recurrent, 0)?;
        let update = self.activated(0, sum)?;
        let sum = self.gate(input, 1)? + self.gate(recurrent, 1)?;
        let reset = self.activated(0, sum)?;
        let remembered = if resets_late {
            self.gate(recurrent, 2)? * reset
        } else {
            let reset_hidden = self.builder.compute(of(reset) * hidden)?;
            of(self.recur(reset_hidden, 2..3)?)
        };
        let sum = self.gate(input, 2)? + remembered;
        let candidate = self.activated(1, sum)?;
        self.builder.compute(of(candidate) + of(update) * (of(hidden) - candidate))
    }

    /// The gates are in the order input, output, forget and candidate.
    fn lstm(&mut self, input: Tensor, State { hidden, cell }: State, couples_gates: bool) -> Result<State> {
        let recurrent = self.recur(hidden, 0..4)?;
        let gate = |this: &mut Self, gate: u64, cell: Tensor| {
            let mut sum = this.gate(input, gate)? + this.gate(recurrent, gate)?;
            if let Some(peepholes) = this.peepholes.filter(|_| gate < 3) {
                sum = sum + this.gate(peepholes, gate)? * cell;
            }
            this.activated(usize::from(gate == 3), sum)
        };
        let taken = gate(self, 0, cell)?;
        let kept = if couples_gates { -of(taken) + 1.0 } else { of(gate(self, 2, cell)?) };
        let candidate = gate(self, 3, cell)?;
        let cell = self.builder.compute(kept * cell + of(taken) * candidate)?;
        let shown = gate(self, 1, cell)?;
        let dtype = self.builder.dtype(hidden);
        let hidden = self.builder.compute((of(shown) * of(cell).apply(self.activations[2])).to(dtype))?;
        Ok(State { hidden, cell })
    }
}
