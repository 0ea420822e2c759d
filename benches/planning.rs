//! How planning grows with a graph. It needs no GPU, and exits 1 on a miss.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use telegpu_client::{DType, GraphBuilder, GraphDef};
use telegpu_compiler::Library;
use telegpu_compiler::ir::Plan;
use telegpu_graph::{Graph, Known, TensorSpec};

/// As in telegpud, where planning happens.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: usize = 15;

fn chain(nodes: usize) -> GraphDef {
    let builder = GraphBuilder::default();
    let (x, w) = (builder.input("x", DType::F32, [8, 8]), builder.input("w", DType::F32, [8, 8]));
    (0..nodes / 5).fold(x, |x, _| (x.matmul(w).tanh() * x.softmax(-1)).transpose(&[1, 0])).output("y");
    builder.definition()
}

fn plan(definition: &GraphDef) -> Result<Duration> {
    let (input, start) = (Known::from(TensorSpec::new(DType::F32, [8, 8])?), Instant::now());
    Plan::new(&Graph::check(definition)?, &[input.clone(), input], &[false], Library::EMPTY)?;
    Ok(start.elapsed())
}

fn main() -> Result<ExitCode> {
    let (graphs, mut times) = ([10_000, 100_000].map(chain), [Vec::new(), Vec::new()]);
    // They take turns, so that both meet the same machine.
    for _ in 0..ROUNDS {
        for (graph, times) in graphs.iter().zip(&mut times) {
            times.push(plan(graph)?);
        }
    }
    let first = times[1][0].div_duration_f64(times[0][0]);
    let [small, large] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    let ratio = large.div_duration_f64(small);
    println!("# planning");
    println!(
        "{} checking and planning 100,000 nodes against 10,000: {ratio:.1}× ({large:.0?} against {small:.1?}; {first:.1}× in the first round) (target: ≤ 15×)",
        if ratio <= 15.0 { "met " } else { "MISS" }
    );
    Ok(if ratio <= 15.0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
