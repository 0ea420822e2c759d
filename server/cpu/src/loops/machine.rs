//! Interprets a loop's values, and spreads its items over the cores.

use rayon::prelude::*;
use telegpu_compiler::BadIndex;
use telegpu_compiler::ir::{Affine, LinePass, Load, Loop, Op, Place, Reducer, Register, register_domain};
use telegpu_graph::{Domain, Result, Scalar};

use super::block::{Block, with_values};
use super::buffers::{Buffer, Memories, Walk};
use super::reduction::Running;
use super::traversal::Traversal;
use crate::memory::CapturedBindings;

/// A thread takes about this many points at a time. For fewer, waking it costs more than it saves.
const POINTS_IN_A_SHARE: u64 = 1 << 15;

pub fn run(code: &Loop, bindings: &CapturedBindings) -> Result<Option<BadIndex>> {
    let memories = Memories::of(code, bindings)?;
    let locks = memories.lock();
    let passes = code.passes();
    let job = Job {
        code,
        is_read_at_points: read_at_points(code, &passes),
        passes,
        traversal: Traversal::of(code),
        buffers: locks.buffers(),
        bindings,
    };
    let items = job.traversal.items();
    let shares =
        (code.points() / POINTS_IN_A_SHARE).clamp(1, items.min(4 * rayon::current_num_threads() as u64));
    let run_share = |share: u64| {
        let mut machine = Machine::new(&job);
        let length = items.div_ceil(shares);
        (share * length..items.min((share + 1) * length)).for_each(|item| machine.run_item(item));
        machine.failure
    };
    Ok(if shares == 1 {
        run_share(0)
    } else {
        (0..shares).into_par_iter().map(run_share).reduce(|| None, Option::or)
    })
}

fn read_at_points(code: &Loop, passes: &[LinePass]) -> Vec<bool> {
    let mut is_read = vec![false; code.values.len()];
    for pass in passes {
        let readers = pass.point_values.iter().chain(&pass.reductions);
        let operands = readers.flat_map(|&register| code.values[register].op.operands());
        let stored = pass.point_stores.iter().map(|&store| code.stores[store].value);
        operands.chain(stored).for_each(|register| is_read[register] = true);
    }
    for failure in &code.failures {
        is_read[failure.condition] = true;
        is_read[failure.detail] = true;
    }
    is_read
}

struct Job<'a> {
    code: &'a Loop,
    passes: Vec<LinePass>,
    /// Whether each value is needed at every point. A value of the line that is not stays a single number.
    is_read_at_points: Vec<bool>,
    traversal: Traversal<'a>,
    buffers: &'a [(Place, Buffer<'a>)],
    bindings: &'a CapturedBindings,
}

/// One thread's registers.
struct Machine<'a> {
    job: &'a Job<'a>,
    blocks: Vec<Block>,
    /// For each reduction and scan, the state of each line of the item.
    running: Vec<Vec<Running>>,
    /// The first point of the block at hand.
    coordinates: Vec<u64>,
    failure: Option<BadIndex>,
}

impl<'a> Machine<'a> {
    fn new(job: &'a Job<'a>) -> Self {
        let values = &job.code.values;
        let mut blocks =
            Vec::from_iter(values.iter().map(|value| Block::new(value.dtype, job.traversal.longest_block())));
        for (block, value) in blocks.iter_mut().zip(values) {
            match value.op {
                Op::Constant(bits) if matches!(register_domain(value.dtype), Domain::Int | Domain::U64) => {
                    block.fill(Scalar::Int(bits as i64))
                }
                Op::Constant(bits) => block.fill(Scalar::Float(f64::from_bits(bits))),
                Op::Scalar(id) => block.fill(Scalar::Float(job.bindings.scalar(id, value.dtype))),
                _ => {}
            }
        }
        let coordinates = vec![0; job.code.axes.len()];
        Self { job, blocks, running: vec![Vec::new(); values.len()], coordinates, failure: None }
    }

    fn run_item(&mut self, item: u64) {
        let Job { code, passes, traversal, .. } = self.job;
        traversal.go_to_item(item, &mut self.coordinates);
        let lines = if traversal.is_along_lines() { 1 } else { traversal.block_length(&self.coordinates) };
        for (value, running) in code.values.iter().zip(&mut self.running) {
            if matches!(value.op, Op::Reduce(..) | Op::Scan { .. }) {
                running.clear();
                running.resize(lines, Running::default());
            }
        }
        let blocks = traversal.blocks_in_an_item();
        for (number, pass) in passes.iter().enumerate() {
            pass.line_values.iter().for_each(|&register| self.compute_for_lines(register, lines));
            // If the item is one block, the registers still hold what the earlier passes computed.
            let earlier = if blocks == 1 { &passes[..number] } else { &[] };
            for block in (0..blocks).take_while(|_| pass.visits_points()) {
                traversal.go_to_block(block, &mut self.coordinates);
                self.visit_block(pass, earlier);
            }
            pass.line_stores.iter().for_each(|&store| self.store(store, lines));
        }
    }

    fn compute_for_lines(&mut self, register: Register, lines: usize) {
        if matches!(self.job.code.values[register].op, Op::Constant(_) | Op::Scalar(_)) {
            return;
        }
        self.compute(register, lines);
        if self.job.traversal.is_along_lines() && self.job.is_read_at_points[register] {
            let block = &mut self.blocks[register];
            block.fill(block.at(0));
        }
    }

    fn visit_block(&mut self, pass: &LinePass, earlier: &[LinePass]) {
        let code = self.job.code;
        let length = self.job.traversal.block_length(&self.coordinates);
        for register in &pass.point_values {
            if !earlier.iter().any(|pass| pass.point_values.binary_search(register).is_ok()) {
                self.compute(*register, length);
            }
        }
        pass.reductions.iter().for_each(|&register| self.reduce(register, length));
        pass.point_stores.iter().for_each(|&store| self.store(store, length));
        for failure in pass.failures.iter().map(|&failure| &code.failures[failure]) {
            let point = self.blocks[failure.condition].ints()[..length].iter().position(|&fails| fails != 0);
            let found = point.map(|point| BadIndex {
                check: failure.check,
                index: self.blocks[failure.detail].ints()[point],
            });
            self.failure = self.failure.or(found);
        }
    }

    fn walk(&self, position: &Affine, length: usize) -> Walk {
        let terms = position
            .strides
            .iter()
            .zip(&self.coordinates)
            .map(|(stride, &at)| stride.wrapping_mul(at as i64));
        let first = terms.fold(position.offset, i64::wrapping_add);
        Walk { first, stride: position.strides[self.job.traversal.block_axis], length }
    }

    fn compute(&mut self, register: Register, length: usize) {
        let values = &self.job.code.values;
        let dtype = values[register].dtype;
        let op = &values[register].op;
        let walk = op.position().map(|position| self.walk(position, length));
        let is_along_lines = self.job.traversal.is_along_lines();
        let (earlier, [out, ..]) = self.blocks.split_at_mut(register) else { return };
        match (op, walk) {
            (Op::Position(_), Some(walk)) => out.set(length, |point| Scalar::Int(walk.at(point))),
            (Op::InRange(_, end), Some(walk)) => {
                out.set(length, |point| Scalar::Int(((walk.at(point) as u64) < *end).into()))
            }
            (Op::Load(load), Some(walk)) => {
                load_block(Buffer::find(self.job.buffers, &load.access), load, walk, earlier, out)
            }
            (Op::Apply(function, operands), _) => {
                out.apply(*function, operands.map(|operand| &earlier[operand]), length)
            }
            (&Op::Convert(operand), _) => {
                out.convert(dtype, &earlier[operand], values[operand].dtype, length)
            }
            (&Op::Reduce(reducer, operand), _) => {
                let of_floats = values[operand].dtype.is_float();
                out.set(length, |line| self.running[register][line].result(reducer, of_floats));
            }
            (&Op::Scan { operand, is_exclusive }, _) => {
                for point in 0..length {
                    let running = &mut self.running[register][if is_along_lines { 0 } else { point }];
                    let before = *running;
                    with_values!(&earlier[operand], numbers => running.take_in(Reducer::Sum, numbers[point]));
                    let sum =
                        if is_exclusive { before } else { *running }.result(Reducer::Sum, dtype.is_float());
                    with_values!(out, sums => sums[point] = sum.to());
                }
            }
            _ => unreachable!("constants are set once, and fusion leaves no reload"),
        }
        out.wrap(dtype, length);
    }

    fn reduce(&mut self, register: Register, length: usize) {
        let Op::Reduce(reducer, operand) = self.job.code.values[register].op else { return };
        with_values!(&self.blocks[operand], values => match &mut self.running[register][..] {
            [line] => line.take_in_all(reducer, &values[..length]),
            lines => lines.iter_mut().zip(values).for_each(|(line, &value)| line.take_in(reducer, value)),
        })
    }

    fn store(&self, number: usize, length: usize) {
        let store = &self.job.code.stores[number];
        let walk = self.walk(&store.access.position, length);
        Buffer::find(self.job.buffers, &store.access).store(
            store.access.dtype,
            walk,
            &self.blocks[store.value],
        );
    }
}

fn load_block(buffer: Buffer, load: &Load, walk: Walk, registers: &[Block], out: &mut Block) {
    let guard = load.guard.map(|guard| &registers[guard].ints()[..walk.length]);
    let rows = load.row.map(|(row, distance)| (&registers[row].ints()[..walk.length], distance as i64));
    let shift = |point: usize| rows.map_or(0, |(rows, distance)| rows[point] * distance);
    let is_all_inside = guard.is_none_or(|guard| !guard.contains(&0));
    let is_one_row = rows.is_none_or(|(rows, _)| rows.iter().all(|&row| row == rows[0]));
    if is_all_inside && is_one_row {
        return buffer.load(load.access.dtype, Walk { first: walk.first + shift(0), ..walk }, out);
    }
    let position = |point| guard.is_none_or(|guard| guard[point] != 0).then(|| walk.at(point) + shift(point));
    buffer.load_each(load.access.dtype, walk.length, &position, out);
}
