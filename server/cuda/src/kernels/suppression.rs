//! Launches `suppression.cu`.

use telegpu_compiler::ir::{Place, SuppressionStep};

use crate::codegen::ELEMENTS;
use crate::launch::{Arguments, Launch, Launches, Source};
use crate::target::Target;

const THREADS: u64 = 512;
const BLOCKS_PER_SM: u64 = 4;

pub fn launches(step: &SuppressionStep, target: &Target) -> Launches {
    let lines = step.batch * step.classes;
    let blocks = lines.min(target.multiprocessors * BLOCKS_PER_SM);
    let constants = format!("constexpr int THREADS = {THREADS};\n");
    let places = [step.corners, step.scores, step.overlap, step.output, Place::Workspace];
    let launch = Launch {
        source: Source::new(
            "suppression",
            constants,
            vec![ELEMENTS],
            include_str!("suppression.cu").to_owned(),
        ),
        grid: [blocks as u32, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        arguments: Arguments::of(&places, &[lines, step.classes, step.boxes, step.most]),
    };
    Launches { launches: vec![launch], workspace_bytes: blocks * step.boxes * size_of::<u64>() as u64 }
}
