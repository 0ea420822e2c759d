//! Writes the code of a loop's values. Each is an array over the thread's places `u` and its neighbours `v`.

use telegpu_compiler::ir::{Affine, Failure, Op, Register, Value};
use telegpu_graph::DType;

use super::writer::{Variation, Writer, emit};
use crate::launch::Binding;

/// Returns the C++ type that a value is held in.
pub fn held_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F64 => "double",
        DType::F32 | DType::F16 | DType::BF16 => "float",
        DType::I64 | DType::U32 => "i64",
        DType::U64 => "u64",
        DType::Bool => "bool",
        _ => "int",
    }
}

/// Returns an expression that wraps an integer around, if its type is narrower than what holds it.
pub fn wrapped(dtype: DType, expression: &str) -> String {
    match dtype {
        DType::I8 | DType::I16 | DType::U8 | DType::U16 | DType::U32 => format!("to_{dtype}({expression})"),
        _ => expression.to_owned(),
    }
}

impl Writer<'_> {
    /// Returns a value's element at the place `u` and the neighbour `v`.
    pub fn element(&self, register: Register) -> String {
        let Variation { in_depth, in_width } = self.variations[register];
        format!("r{register}[{}][{}]", if in_depth { "u" } else { "0" }, if in_width { "v" } else { "0" })
    }

    pub fn declare_value(&mut self, register: Register, variation: Variation) {
        self.variations[register] = variation;
        let [depth, width] = variation.extents();
        emit!(self, "{} r{register}[{depth}][{width}];", held_type(self.code.values[register].dtype));
    }

    /// Writes any value but a reduction or a scan.
    pub fn write_value(&mut self, register: Register) {
        let Value { dtype, ref op } = self.code.values[register];
        let of_position = op.position().map(|position| self.variation_of(position)).unwrap_or_default();
        let mut variation =
            op.operands().map(|operand| self.variations[operand]).fold(of_position, Variation::or);
        let expression = match op {
            Op::Load(load) => return self.write_load(register, load, variation),
            Op::Constant(bits) => self.constant(dtype, *bits),
            Op::Scalar(id) => {
                format!("{}({})", held_type(dtype), self.bound("double", "scalar", Binding::Scalar(*id)))
            }
            Op::Position(position) => {
                let offset = self.argument("i64", "offset", &position.offset.to_le_bytes());
                format!("{offset} + {}", self.position_of_neighbour(position))
            }
            Op::InRange(position, end) => {
                variation.in_width &= !self.keeps_neighbours_together(position, *end);
                let offset = self.index("offset", position.offset);
                let end = self.index("end", *end as i64);
                format!("is_in_range<Index>({offset} + {}, {end})", self.position_of_neighbour(position))
            }
            Op::Apply(function, operands) => {
                let operands =
                    Vec::from_iter(operands[..function.arity()].iter().map(|&operand| self.element(operand)));
                wrapped(dtype, &format!("{function:?}<{}>({})", dtype.is_half(), operands.join(", ")))
            }
            &Op::Convert(operand) => {
                conversion(&self.element(operand), self.code.values[operand].dtype, dtype)
            }
            Op::Reduce(..) | Op::Scan { .. } | Op::Reload(..) => unreachable!("the passes write those"),
        };
        self.declare_value(register, variation);
        emit!(self, "{} r{register}[u][v] = {expression};", variation.each());
    }

    fn constant(&mut self, dtype: DType, bits: u64) -> String {
        match held_type(dtype) {
            "float" => self.argument("float", "constant", &(f64::from_bits(bits) as f32).to_le_bytes()),
            wide @ ("double" | "i64" | "u64") => self.argument(wide, "constant", &bits.to_le_bytes()),
            _ => self.argument("int", "constant", &(bits as u32).to_le_bytes()),
        }
    }

    /// Whether a thread's neighbours are always all inside a range, or all outside.
    fn keeps_neighbours_together(&self, position: &Affine, end: u64) -> bool {
        let width = self.mapping.width;
        self.alignment(position, self.mapping.vector_axis) >= width && end.is_multiple_of(width)
    }

    /// Returns a power of two that divides the position wherever the coordinate along a contiguous axis is 0. For an
    /// axis that is not contiguous, it returns 0.
    pub fn alignment(&self, position: &Affine, axis: usize) -> u64 {
        let others = position.strides.iter().enumerate().filter(|&(other, _)| other != axis);
        let bits = others.fold(position.offset | 1 << 30, |bits, (_, stride)| bits | stride);
        if position.strides[axis] == 1 { 1 << bits.trailing_zeros() } else { 0 }
    }

    pub fn write_failure(&mut self, Failure { check, condition, detail }: Failure) {
        let status = self.bound("u64 *", "status", Binding::Status);
        let check = self.argument("u64", "check", &(check as u64).to_le_bytes());
        emit!(self, "{{");
        emit!(self, "bool has_failed = false;");
        emit!(self, "i64 detail = 0;");
        emit!(
            self,
            "FOR(u, DEPTH) FOR(v, WIDTH) if (!has_failed && is_live[u] && {}) {{",
            self.element(condition)
        );
        emit!(self, "has_failed = true;");
        emit!(self, "detail = {};", self.element(detail));
        emit!(self, "}}");
        emit!(self, "if (has_failed) fail({status}, {check}, detail);");
        emit!(self, "}}");
    }
}

fn conversion(operand: &str, from: DType, to: DType) -> String {
    let decoded = match from {
        DType::F8E4M3 => format!("from_e4m3({operand})"),
        DType::F8E5M2 => format!("from_e5m2({operand})"),
        _ => operand.to_owned(),
    };
    let function = match to {
        DType::F16 => "round_to<F16>",
        DType::BF16 => "round_to<BF16>",
        DType::F8E4M3 => "to_e4m3",
        DType::F8E5M2 => "to_e5m2",
        _ if to.is_integer() => &format!("to_{to}"),
        _ => held_type(to),
    };
    format!("{function}({decoded})")
}
