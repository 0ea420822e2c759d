//! Launches `scatter.cu`.

use telegpu_compiler::ir::ScatterStep;
use telegpu_graph::DType;
use telegpu_graph::ops::Combination;

use crate::codegen::ELEMENTS;
use crate::launch::{Arguments, Launch, Launches, Source};
use crate::target::Target;

const THREADS: u64 = 256;
const BLOCKS_PER_SM: u64 = 32;
/// An update that replaces a row moves in units of up to this many bytes.
const WIDEST_UNIT: u64 = 16;

pub fn launches(step: &ScatterStep, target: &Target) -> Launches {
    let row_bytes = step.width * step.dtype.size() as u64;
    let unit_bytes = WIDEST_UNIT.min(1 << row_bytes.trailing_zeros());
    let (element, width) = match (step.combination, step.dtype) {
        (Combination::Replace, _) => (format!("Pack<char, {unit_bytes}>"), row_bytes / unit_bytes),
        (_, DType::F32) => ("float".to_owned(), step.width),
        (_, DType::F64) => ("double".to_owned(), step.width),
        (_, DType::I32) => ("int".to_owned(), step.width),
        (_, DType::U64) => ("u64".to_owned(), step.width),
        _ => ("i64".to_owned(), step.width),
    };
    let function = match step.combination {
        Combination::Replace => "replace",
        Combination::Add | Combination::Mean => "add",
        Combination::Mul => "multiply",
        Combination::Max => "keep_larger",
        Combination::Min => "keep_smaller",
    };
    let constants = format!(
        "#define Element {element}\n#define COMBINE {function}\nconstexpr int THREADS = {THREADS};\n"
    );
    let elements = step.count * width;
    let launch = Launch {
        source: Source::new("scatter", constants, vec![ELEMENTS], include_str!("scatter.cu").to_owned()),
        grid: [elements.div_ceil(THREADS).min(target.multiprocessors * BLOCKS_PER_SM) as u32, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        arguments: Arguments::of(&[step.rows, step.updates, step.output], &[step.length, width, elements]),
    };
    Launches { launches: vec![launch], workspace_bytes: 0 }
}
