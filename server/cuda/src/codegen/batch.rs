//! Makes kernels of the functions of a step's loops. Loops with the same code share one launch.

use std::sync::Arc;

use telegpu_compiler::ir::Loop;

use super::frame::Function;
use crate::launch::{Arguments, Launch, Launches, Source};

/// Every driver takes this many bytes of arguments.
const ARGUMENT_BYTES: usize = 4096;
const MOST_MEMBERS: usize = 32;
const MOST_BLOCKS_OF_A_MEMBER: u32 = i32::MAX as u32 / MOST_MEMBERS as u32;

const ALONE: &str = "
extern \"C\" __global__ void __launch_bounds__(THREADS) KERNEL(const Arguments a) { run(a, blockIdx.x); }
";

/// A block finds its member by the number of that member's first block.
const IN_A_BATCH: &str = "
struct Batch {
    unsigned first_blocks[32];
    Arguments members[MEMBERS];
};

#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

extern \"C\" __global__ void __launch_bounds__(THREADS) KERNEL(const IN_PLACE Batch batch) {
    int member = 0;
    FOR(level, 5) if (batch.first_blocks[member + (16 >> level)] <= blockIdx.x) member += 16 >> level;
    run(batch.members[member], blockIdx.x - batch.first_blocks[member]);
}
";

/// The loops must be independent of each other.
pub fn generate(loops: &[Loop], multiprocessors: u64) -> Launches {
    let mut groups: Vec<Vec<Function>> = Vec::new();
    for function in loops.iter().map(|code| Function::of(code.clone(), multiprocessors)) {
        match groups.iter_mut().find(|group| can_share_a_launch(&group[0], &function)) {
            Some(group) => group.push(function),
            None => groups.push(vec![function]),
        }
    }
    let workspace_bytes = groups.iter().flatten().map(|function| function.workspace_bytes).max().unwrap_or(0);
    let mut launches = Vec::new();
    for group in groups {
        let source = if group.len() == 1 { source(&group[0], "", ALONE) } else { batch_source(&group[0]) };
        let launch = |(grid, arguments)| Launch {
            source: source.clone(),
            grid,
            threads: group[0].threads,
            shared_bytes: 0,
            arguments,
        };
        match &group[..] {
            [alone] => launches.extend(alone.launches.iter().cloned().map(launch)),
            members => launches.extend(members.chunks(capacity(&members[0])).map(batch).map(launch)),
        }
    }
    Launches { launches, workspace_bytes }
}

fn can_share_a_launch(first: &Function, second: &Function) -> bool {
    let is_small = |function: &Function| matches!(function.launches[..], [([blocks, _], _)] if blocks <= MOST_BLOCKS_OF_A_MEMBER);
    is_small(first) && is_small(second) && first.constants == second.constants && first.text == second.text
}

fn member_bytes(function: &Function) -> usize {
    function.launches[0].1.size().next_multiple_of(8)
}

fn capacity(function: &Function) -> usize {
    ((ARGUMENT_BYTES - MOST_MEMBERS * size_of::<u32>()) / member_bytes(function)).clamp(1, MOST_MEMBERS)
}

fn batch_source(function: &Function) -> Arc<Source> {
    source(function, &format!("constexpr int MEMBERS = {};\n", capacity(function)), IN_A_BATCH)
}

fn source(function: &Function, more_constants: &str, entry: &str) -> Arc<Source> {
    let constants = format!("{}{more_constants}", function.constants);
    Source::new(function.kind, constants, function.headers.clone(), format!("{}{entry}", function.text))
}

fn batch(members: &[Function]) -> ([u32; 2], Arguments) {
    let mut arguments = Arguments::default();
    let mut blocks = 0;
    for member in 0..MOST_MEMBERS {
        arguments.push(&members.get(member).map_or(u32::MAX, |_| blocks).to_le_bytes());
        blocks += members.get(member).map_or(0, |function| function.launches[0].0[0]);
    }
    // The kernel's parameter has room for a full batch, and the driver copies all of it.
    let first_of_each = members.iter().chain(std::iter::repeat(&members[0])).take(capacity(&members[0]));
    first_of_each.for_each(|function| arguments.append(&function.launches[0].1));
    ([blocks, 1], arguments)
}
