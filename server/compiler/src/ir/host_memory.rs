//! How much of the host's memory a plan holds, for the cache to count.

use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;

use super::{Load, Loop, Plan, Step};

/// The most that a folded constant takes. A larger constant shares its bytes with the graph.
const FOLDED_BYTES: usize = 8 * MAX_FOLDED_ELEMENTS as usize;
/// About what a tensor's shape, or the owner of its bytes, takes.
const HEADER_BYTES: usize = 48;

impl Plan {
    /// It takes a pass over the tasks.
    pub fn host_bytes(&self) -> u64 {
        let tasks = self.tasks().map(|task| held(&task.origins) + held(&task.after) + of_step(&task.step));
        let checks = self.checks.iter().map(|(name, _)| name.capacity());
        let segments: usize = self.segments.iter().map(|segment| HEADER_BYTES + held(&segment.tasks)).sum();
        let lists = segments
            + held(&self.segments)
            + held(&self.outputs)
            + held(&self.donors)
            + held(&self.scratch_bytes)
            + held(&self.scalars)
            + held(&self.checks);
        let shapes: usize =
            self.outputs.iter().map(|output| HEADER_BYTES + size_of_val(output.shape())).sum();
        (size_of::<Self>() + lists + shapes + tasks.chain(checks).sum::<usize>()) as u64
    }
}

fn of_step(step: &Step) -> usize {
    match step {
        Step::Loops(loops) => held(loops) + loops.iter().map(of_loop).sum::<usize>(),
        Step::Gemm(gemm) => size_of_val(&**gemm),
        Step::Attention(attention) => {
            let accesses = attention.operands.iter().chain(&attention.backward).chain([&attention.output]);
            let strides: usize = accesses.map(|access| held(&access.position.strides)).sum();
            size_of_val(&**attention) + held(&attention.operands) + held(&attention.backward) + strides
        }
        Step::Convolution(step) => size_of_val(&**step) + held(&step.shape.slides),
        Step::Scatter(step) => size_of_val(&**step),
        Step::Suppression(step) => size_of_val(&**step),
        Step::Kernel(kernel) => {
            size_of_val(&**kernel)
                + held(&kernel.launch.arguments)
                + held(&kernel.launch.writes)
                + held(&kernel.operands)
                + held(&kernel.states)
        }
        Step::Literal(value, _) => {
            size_of_val(&**value) + 2 * HEADER_BYTES + value.bytes().len().min(FOLDED_BYTES)
        }
    }
}

fn of_loop(code: &Loop) -> usize {
    let strides: usize = code.positions().map(|position| held(&position.strides)).sum();
    let lists = held(&code.axes) + held(&code.values) + held(&code.stores) + held(&code.failures);
    lists + strides + code.loads().count() * size_of::<Load>()
}

fn held<T>(list: &Vec<T>) -> usize {
    list.capacity() * size_of::<T>()
}
