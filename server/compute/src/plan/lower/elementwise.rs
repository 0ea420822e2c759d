//! Elementwise nodes as programs.

use telegpu_graph::ops::{Elementwise, Form};
use telegpu_graph::{DType, Domain, Scalar, ValueId};

use super::{Lowering, Tensor};
use crate::plan::fuse_chains::stack_depth;
use crate::plan::{Instruction, MapStep, Step, View};

impl Lowering<'_> {
    /// `program` loads the inputs, which broadcast, by their positions.
    pub(super) fn map(
        &mut self,
        domain: Domain,
        program: Vec<Instruction>,
        inputs: &[&Tensor],
        output: &Tensor,
    ) {
        let (shape, rank) = (output.spec.shape(), output.spec.shape().len());
        self.map_views(
            domain,
            program,
            shape,
            inputs.iter().map(|input| input.view(rank)).collect(),
            output.view(rank),
        );
    }

    pub(super) fn map_views(
        &mut self,
        domain: Domain,
        program: Vec<Instruction>,
        shape: &[u64],
        inputs: Vec<View>,
        output: View,
    ) {
        if !shape.contains(&0) {
            self.push(Step::Map(MapStep::new(domain, program, shape, inputs, output)));
        }
    }

    pub(super) fn fill(&mut self, value: Scalar, output: &Tensor) {
        self.map(output.dtype().domain(), vec![Instruction::Constant(value)], &[], output);
    }

    pub(super) fn sequence(&mut self, start: Scalar, step: Scalar, output: &Tensor) {
        use Instruction::{Constant, Position};
        // f32 cannot count past 2²⁴.
        let domain = if output.dtype().is_integer() { Domain::Int } else { Domain::F64 };
        self.map(
            domain,
            vec![Position, Constant(step), Elementwise::Mul.into(), Constant(start), Elementwise::Add.into()],
            &[],
            output,
        );
    }

    /// An elementwise node with all that it has absorbed.
    pub(super) fn chain(&mut self, value: ValueId, output: &Tensor) {
        let mut inputs = Vec::new();
        self.origins.clear();
        let (mut program, _) = self.expression(value, &mut inputs);
        if let Some(Instruction::Apply { rounds_to, .. }) = program.last_mut() {
            *rounds_to = None;
        }
        let inputs: Vec<_> = inputs.into_iter().map(|input| self.tensor(input)).collect();
        self.map(
            self.draft.map_domain(value).unwrap_or(Domain::F32),
            program,
            &Vec::from_iter(&inputs),
            output,
        );
    }

    /// The program, and the depth of stack that it needs. The limit on instructions bounds the recursion.
    fn expression(&mut self, value: ValueId, inputs: &mut Vec<ValueId>) -> (Vec<Instruction>, usize) {
        let draft = self.draft;
        let Form::Map(function) = draft.concrete.forms[value] else { unreachable!("only maps are chained") };
        let mut parts = Vec::new();
        for operand in draft.operands(value) {
            parts.push(match draft.immediate(operand) {
                _ if draft.values[operand].is_absorbed => self.expression(operand, inputs),
                Some(scalar) => (vec![Instruction::Constant(scalar)], 1),
                None => (vec![Instruction::Load(position_in(inputs, operand))], 1),
            });
        }
        self.origins.push(value);
        let depth = stack_depth(&Vec::from_iter(parts.iter().map(|(_, depth)| *depth)));
        let swapped = matches!(parts[..], [(_, left), (_, right)] if right > left);
        if swapped {
            parts.reverse();
        }
        let dtype = draft.concrete.spec(value).dtype();
        let is_exact = matches!(dtype, DType::F64 | DType::F32 | DType::I64)
            || (dtype == DType::Bool && function != Elementwise::Cast);
        let apply = Instruction::Apply { function, swapped, rounds_to: (!is_exact).then_some(dtype) };
        (parts.into_iter().flat_map(|(program, _)| program).chain([apply]).collect(), depth)
    }
}

fn position_in(inputs: &mut Vec<ValueId>, value: ValueId) -> usize {
    inputs.iter().position(|&input| input == value).unwrap_or_else(|| {
        inputs.push(value);
        inputs.len() - 1
    })
}
