//! Starts a thread's loads together, ahead of arithmetic that branches.
//!
//! An exact division has a branch for unusual operands. NVRTC puts each load just before its first use, and no later
//! stage moves it up past a branch. The thread would then wait for its loads one after another.

use telegpu_compiler::ir::{Op, Register, Value};
use telegpu_graph::DType;
use telegpu_graph::ops::Elementwise::{Cos, Div, Pow, Reciprocal, Sigmoid, Sin, Sqrt};

use super::writer::{Writer, emit};

/// What is loaded early may take this many of a thread's registers.
const MOST_REGISTERS: u64 = 64;

impl Writer<'_> {
    /// Writes those of these values that gain from coming first, and returns the others.
    pub fn write_early_loads(&mut self, registers: Vec<Register>) -> Vec<Register> {
        let values = &self.code.values;
        if !registers.iter().any(|&register| branches(&values[register])) {
            return registers;
        }
        let mut is_late = vec![false; values.len()];
        let mut is_early = vec![false; values.len()];
        let mut taken = 0;
        for &register in &registers {
            let value = &values[register];
            let follows_a_branch = value.op.operands().any(|operand| is_late[operand]);
            is_late[register] = follows_a_branch || branches(value) || matches!(value.op, Op::Scan { .. });
            if let (Op::Load(load), false) = (&value.op, is_late[register]) {
                let variation = self.variation_of(&load.access.position);
                let depth = if variation.in_depth || load.row.is_some() { self.mapping.depth } else { 1 };
                let width = if variation.in_width { self.mapping.width } else { 1 };
                taken += depth * width * value.dtype.size().div_ceil(4) as u64;
                is_early[register] = taken <= MOST_REGISTERS;
            }
        }
        for &register in registers.iter().rev() {
            if is_early[register] {
                values[register].op.operands().for_each(|operand| is_early[operand] = true);
            }
        }
        let (early, rest): (Vec<_>, _) = registers.into_iter().partition(|&register| is_early[register]);
        early.into_iter().for_each(|register| self.write_value(register));
        emit!(self, "KEEP_LOADS_ABOVE;");
        rest
    }
}

fn branches(Value { dtype, op }: &Value) -> bool {
    match *op {
        Op::Apply(Div | Reciprocal | Sqrt | Sin | Cos | Pow, _) => true,
        Op::Apply(Sigmoid, _) => !dtype.is_half(),
        Op::Apply(function, _) => *dtype == DType::F64 && function.is_transcendental(),
        _ => false,
    }
}
