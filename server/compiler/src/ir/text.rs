//! Prints a plan, for the tests of the passes and for anyone who wants to see what they did.

use std::fmt::{self, Display, Formatter};

use telegpu_graph::Domain;

use telegpu_graph::ops::Direction;

use super::{Access, Affine, Loop, Matrices, Op, Place, Plan, Segment, Step, Value, register_domain};

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (number, segment) in self.segments.iter().enumerate() {
            if number > 0 {
                writeln!(f, "segment {number}")?;
            }
            segment.fmt(f)?;
        }
        writeln!(f, "scratch {:?}", self.scratch_bytes)
    }
}

impl Display for Segment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (number, task) in self.tasks.iter().enumerate() {
            write!(f, "{} {number}", if number < self.setup { "setup" } else { "task" })?;
            if !task.after.is_empty() {
                write!(f, " after {:?}", task.after)?;
            }
            write!(f, ": {}", task.step)?;
        }
        Ok(())
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Step::Loops(loops) = self {
            return loops.iter().try_for_each(|each| each.fmt(f));
        }
        write!(f, "{}", self.name())?;
        if let Step::Gemm(gemm) = self {
            write!(f, " {}×{}×{}×{} of {} and {}", gemm.batch, gemm.m, gemm.n, gemm.k, gemm.a, gemm.b)?;
            gemm.c.iter().try_for_each(|c| write!(f, ", plus {c}"))?;
            gemm.bias.iter().try_for_each(|bias| write!(f, ", bias {bias}"))?;
            gemm.activation.iter().try_for_each(|function| write!(f, ", {function:?}"))?;
            return writeln!(f, " -> {}", gemm.output);
        }
        if let Step::Convolution(step) = self {
            match step.shape.direction {
                Direction::Forward => {}
                Direction::Transposed => write!(f, ", transposed,")?,
                Direction::OfWeights => write!(f, ", for the weights' gradient,")?,
            }
            write!(f, " of {} and {}", step.input, step.weights)?;
            step.residual.iter().try_for_each(|residual| write!(f, ", plus {residual}"))?;
            step.bias.iter().try_for_each(|bias| write!(f, ", bias {bias}"))?;
            step.activation.iter().try_for_each(|function| write!(f, ", {function:?}"))?;
            return writeln!(f, " -> {}", step.output);
        }
        for (place, is_written) in self.places() {
            write!(f, "{} {place}", if is_written { " ->" } else { "" })?;
        }
        writeln!(f)
    }
}

impl Display for Matrices {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let position = Affine::new(self.offset as i64, [self.stride as i64, self.pitch as i64, 1]);
        write!(f, "{}{position}{}", self.place, if self.is_transposed { "ᵀ" } else { "" })
    }
}

impl Display for Loop {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "loop")?;
        for axis in &self.axes {
            write!(f, " {}{}", if axis.is_reduced { "reduce " } else { "" }, axis.extent)?;
        }
        writeln!(f)?;
        for (register, value) in self.values.iter().enumerate() {
            writeln!(f, "  r{register}: {} = {value}", value.dtype)?;
        }
        for store in &self.stores {
            writeln!(f, "  {} = r{}", store.access, store.value)?;
        }
        self.failures.iter().try_for_each(|failure| {
            writeln!(f, "  fail {} with r{} if r{}", failure.check, failure.detail, failure.condition)
        })
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.op {
            Op::Constant(bits) if register_domain(self.dtype) == Domain::Int => write!(f, "{}", *bits as i64),
            Op::Constant(bits) if register_domain(self.dtype) == Domain::U64 => write!(f, "{bits}"),
            Op::Constant(bits) => write!(f, "{:?}", f64::from_bits(*bits)),
            Op::Scalar(id) => write!(f, "scalar {id}"),
            Op::Position(position) => write!(f, "{position}"),
            Op::InRange(position, end) => write!(f, "{position} in 0..{end}"),
            Op::Load(load) => {
                write!(f, "{}", load.access)?;
                load.row.iter().try_for_each(|(row, distance)| write!(f, " + r{row} × {distance}"))?;
                load.guard.iter().try_for_each(|guard| write!(f, " if r{guard}"))
            }
            Op::Apply(function, operands) => {
                write!(f, "{function:?}")?;
                operands[..function.arity()].iter().try_for_each(|operand| write!(f, " r{operand}"))
            }
            Op::Convert(operand) | Op::Reload(operand, _) => write!(f, "r{operand}"),
            Op::Reduce(reducer, operand) => write!(f, "reduce {reducer:?} r{operand}"),
            Op::Scan { operand, is_exclusive } => {
                write!(f, "{}scan r{operand}", if *is_exclusive { "exclusive " } else { "" })
            }
        }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.place, self.position)
    }
}

impl Display for Affine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.strides)?;
        if self.offset == 0 { Ok(()) } else { write!(f, "{:+}", self.offset) }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Place::Input(index) => write!(f, "in{index}"),
            Place::Output(index) => write!(f, "out{index}"),
            Place::Scratch(index) => write!(f, "tmp{index}"),
            Place::Workspace => f.write_str("workspace"),
        }
    }
}
