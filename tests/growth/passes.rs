//! Extreme graphs, through every pass from the bytes of a message to an inspection.

use std::collections::HashMap;
use std::rc::Rc;

use prost::Message;
use telegpu_compiler::Library;
use telegpu_compiler::ir::Plan;
use telegpu_compiler::{Backend, Bindings, Ledger, Work};
use telegpu_cpu::Cpu;
use telegpu_graph::inspection::{Inspection, RunningGraph, written_nodes};
use telegpu_graph::{Graph, GraphDef, Known};
use telegpu_proto::v1;
use telegpu_reference::RawDefinition;

use crate::counters::{instructions_of_spans, live_bytes, peak_bytes, span};
use crate::graphs::{Builder, FAMILIES};
use crate::{GROWTH, is_linear};

const SMALL: usize = 128;
const PASSES: [&str; 6] = ["decode", "edit", "check", "plan", "profile", "inspect"];

/// Three bytes of a message can name one more operand, which becomes a node and a step.
const MEMORY_PER_BYTE: u64 = 400;
const INSTRUCTIONS_PER_BYTE: u64 = 10_000;

/// Calls `measure` with each of the `PASSES`, and gives the bytes of the messages.
fn run_passes(builder: &Builder, mut measure: impl FnMut(&mut dyn FnMut())) -> u64 {
    let message = v1::Graph::from(&builder.graph).encode_to_vec();
    let mut written = GraphDef::default();
    measure(&mut || written = v1::Graph::decode(&message[..]).unwrap().try_into().unwrap());

    let mut definition = GraphDef::default();
    measure(&mut || definition = written.edited(&builder.edits).unwrap());

    let mut graph = Graph::default();
    measure(&mut || graph = Graph::check(&definition).unwrap());

    let cpu = Cpu::new(1);
    let rates = cpu.describe().rates;
    let mut inputs = Vec::new();
    let mut plan = Plan::default();
    measure(&mut || {
        inputs = inputs_of(&graph);
        plan = Plan::new(&graph, &inputs, &vec![false; graph.outputs().len()], Library::EMPTY)
            .unwrap()
            .cut(&rates);
    });

    let bindings = empty_bindings(&cpu, &plan, inputs.len());
    let stream = cpu.stream().unwrap();
    // The stream waits for this for ever, so that only the work of the worker's own thread is counted.
    let never = <Cpu as Backend>::Fence::default();
    measure(&mut || {
        for (program, task) in
            plan.segments.iter().flat_map(|segment| segment.body().map(move |task| (segment, task)))
        {
            let work = Work::Run { program, bindings: &bindings, tasks: task..task + 1 };
            cpu.enqueue(&stream, &[&never], work).unwrap();
        }
    });

    measure(&mut || {
        let nodes = plan
            .segments
            .iter()
            .flat_map(|segment| cpu.nodes(&cpu.instantiate(segment, &bindings).unwrap()).unwrap());
        let inspection = Inspection {
            device: "cpu:0".to_owned(),
            written: written_nodes(&definition, &graph, &graph.concretize(&inputs).unwrap()),
            outputs: definition.outputs.clone(),
            running: RunningGraph { nodes: nodes.map(|(_, node)| node).collect(), ..RunningGraph::default() },
        };
        v1::InspectGraphResponse::from(inspection).encode_to_vec();
    });

    let edits = builder.edits.iter().map(|edit| v1::Edit::from(edit).encoded_len());
    (message.len() + edits.sum::<usize>()) as u64
}

fn inputs_of(graph: &Graph) -> Vec<Known> {
    let specs = graph.complete_specs(&vec![None; graph.inputs().len()], &HashMap::new()).unwrap();
    specs.into_iter().map(Known::from).collect()
}

fn empty_bindings(cpu: &Cpu, plan: &Plan, inputs: usize) -> Bindings<<Cpu as Backend>::Buffer> {
    let buffer = Rc::new(cpu.allocate(Ledger::new(0, None).charge(0).unwrap()).unwrap().unwrap());
    Bindings {
        inputs: vec![buffer.clone(); inputs],
        outputs: vec![buffer.clone(); plan.outputs.len()],
        scratch: vec![buffer.clone(); plan.scratch_bytes.len()],
        workspace: buffer,
        scalars: plan.scalars.as_slice().into(),
    }
}

/// A graph's size on the wire, and what each pass cost.
struct Costs {
    message_bytes: u64,
    passes: Vec<u64>,
}

/// Describes each pass that costs too much for its message, or whose cost rises faster than the message.
fn excesses(family: &str, small: &Costs, large: &Costs, limit_per_byte: u64) -> Vec<String> {
    let mut excesses = Vec::new();
    for (index, pass) in PASSES.iter().enumerate() {
        let small_cost = small.passes[index];
        let large_cost = large.passes[index];
        if large_cost > limit_per_byte * large.message_bytes || !is_linear(small_cost, large_cost) {
            excesses.push(format!(
                "{family}, {pass}: {small_cost} for {} bytes, and {large_cost} for {}",
                small.message_bytes, large.message_bytes
            ));
        }
    }
    excesses
}

#[test]
fn memory_is_a_multiple_of_the_message() {
    let mut found = Vec::new();
    for (index, &(name, family)) in FAMILIES.iter().enumerate() {
        for seed in (0..3).map(|round| (round * FAMILIES.len() + index) as u64) {
            let [small, large] = [SMALL, SMALL * GROWTH].map(|size| {
                let mut passes = Vec::new();
                let message_bytes =
                    run_passes(&Builder::build(family, size, seed), |pass| passes.push(peak_bytes(pass)));
                Costs { message_bytes, passes }
            });
            found.extend(excesses(&format!("{name} (seed {seed})"), &small, &large, MEMORY_PER_BYTE));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
#[ignore = "needs valgrind"]
fn work_is_a_multiple_of_the_message() {
    let builders = || {
        let seeded = FAMILIES.iter().zip(0..);
        seeded.flat_map(|(&(_, family), seed)| {
            [SMALL, SMALL * GROWTH].map(|size| Builder::build(family, size, seed))
        })
    };
    let run_all = || builders().for_each(|builder| _ = run_passes(&builder, |pass| span(pass)));
    let Some(counts) = instructions_of_spans(run_all) else { return };
    assert_eq!(counts.len(), 2 * FAMILIES.len() * PASSES.len());
    let costs = builders().zip(counts.chunks(PASSES.len())).map(|(builder, passes)| Costs {
        message_bytes: run_passes(&builder, |pass| pass()),
        passes: passes.to_vec(),
    });
    let costs = Vec::from_iter(costs);
    let found = FAMILIES
        .iter()
        .zip(costs.chunks(2))
        .flat_map(|((name, _), pair)| excesses(name, &pair[0], &pair[1], INSTRUCTIONS_PER_BYTE));
    let found = Vec::from_iter(found);
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
#[ignore = "needs valgrind"]
fn tables_and_dot_are_written_in_linear_work() {
    let write_views = || {
        for size in [SMALL, SMALL * GROWTH] {
            let names = Vec::from_iter((0..size).map(|number| format!("{number:04}")));
            let inputs = names
                .iter()
                .fold(GraphDef::default(), |graph, name| graph.input(name, telegpu_graph::DType::F32, [1]));
            let definition = names.iter().fold(inputs, GraphDef::output);
            let graph = Graph::check(&definition).unwrap();
            let inspection = Inspection {
                device: "cpu:0".to_owned(),
                written: written_nodes(&definition, &graph, &graph.concretize(&inputs_of(&graph)).unwrap()),
                outputs: names,
                running: RunningGraph::default(),
            };
            span(|| drop(telegpu_reports::inspection::table(&inspection)));
            span(|| drop(telegpu_reports::inspection::dot(&inspection)));
        }
    };
    let Some(counts) = instructions_of_spans(write_views) else { return };
    assert!((0..2).all(|view| is_linear(counts[view], counts[view + 2])), "{counts:?}");
}

#[test]
fn a_plan_knows_how_much_memory_it_holds() {
    for (&(name, family), seed) in FAMILIES.iter().zip(0..) {
        let builder = Builder::build(family, SMALL, seed);
        let graph = Graph::check(&builder.graph.edited(&builder.edits).unwrap()).unwrap();
        let inputs = inputs_of(&graph);
        let before = live_bytes();
        let plan = Box::new(
            Plan::new(&graph, &inputs, &vec![false; graph.outputs().len()], Library::EMPTY).unwrap(),
        );
        let held = (live_bytes() - before) as u64;
        assert!((held..2 * held).contains(&plan.host_bytes()), "{name}: {held}, not {}", plan.host_bytes());
    }
}
