//! Reductions, scans and normalisations.

use telegpu_graph::Result;
use telegpu_graph::ops::{Elementwise, Lines};

use super::{Lowering, Tensor};
use crate::plan::{Instruction, LineStep, Step};

impl Lowering<'_> {
    pub(super) fn lines(&mut self, lines: &Lines, operands: &[Tensor], output: &Tensor) -> Result<()> {
        let input = match &lines.order {
            Some(order) => self.permuted(&operands[0], order)?,
            None => operands[0].clone(),
        };
        let is_one_line = |tensor: &Tensor| {
            let ones = tensor.spec.shape().iter().take_while(|&&extent| extent == 1).count();
            tensor.spec.elements() == lines.length
                && input.spec.shape().ends_with(&tensor.spec.shape()[ones..])
        };
        let weights = &operands[1..];
        let (inside, outside) =
            if weights.iter().all(is_one_line) { (weights, &[][..]) } else { (&[][..], weights) };
        let plain = if outside.is_empty() { output.clone() } else { self.scratch(&output.spec) };
        self.push(Step::Lines(LineStep {
            kind: lines.kind,
            dtype: input.dtype(),
            outer: lines.outer,
            length: lines.length,
            inner: lines.inner,
            input: input.place,
            scale: inside.first().map(|scale| scale.place),
            bias: inside.get(1).map(|bias| bias.place),
            output: plain.place,
        }));
        if !outside.is_empty() {
            let applied = (1..=outside.len()).zip([Elementwise::Mul, Elementwise::Add]);
            let program = [Instruction::Load(0)]
                .into_iter()
                .chain(applied.flat_map(|(input, function)| [Instruction::Load(input), function.into()]));
            self.map(
                output.dtype().domain(),
                program.collect(),
                &Vec::from_iter([&plain].into_iter().chain(outside)),
                output,
            );
        }
        Ok(())
    }
}
