//! Writes the passes of a loop that has lines.
//!
//! A team of threads shares a line. Where lines are split among blocks, each pass is a launch of its own, which leaves
//! each block's part of a reduction in the workspace. The later ones combine those in a fixed order, so no atomics are
//! needed, and every launch gives the same bits.

use std::collections::HashMap;

use telegpu_compiler::ir::{LinePass, Loop, Op, Place, Reducer, Register};

use super::frame::{Written, blocks_in_a_grid};
use super::mapping::{Lines, Mapping};
use super::values::{held_type, wrapped};
use super::writer::{Group, Variation, Writer, emit};
use crate::launch::Binding;

const WARP: u64 = 32;
/// No part of a reduction is larger than this.
const PART_BYTES: u64 = 16;

struct LineWriter<'w, 'a> {
    writer: &'w mut Writer<'a>,
    lines: Lines,
    /// How many lines each thread has, and how many teams the whole loop.
    lines_per_thread: u64,
    teams: u64,
    /// The names of the arguments for the teams, for the steps of a line and of a share, and for the splits.
    names: [String; 4],
    /// The argument that points at the blocks' parts of each reduction.
    parts: HashMap<Register, String>,
    is_computed: Vec<bool>,
}

impl Writer<'_> {
    pub fn lines(&mut self, lines: Lines) -> Written {
        let Mapping { width, threads, .. } = *self.mapping;
        let lines_per_thread = if lines.is_along { 1 } else { width };
        let teams = self.code.points() / self.code.line_length() / lines_per_thread;
        let counts =
            [("teams", teams), ("steps", lines.steps), ("share", lines.share), ("splits", lines.splits)];
        let names = counts.map(|(role, count)| self.index(role, count as i64));
        let is_computed = vec![false; self.code.values.len()];
        let mut writer = LineWriter {
            writer: self,
            lines,
            lines_per_thread,
            teams,
            names,
            parts: HashMap::new(),
            is_computed,
        };
        writer.find_line();

        let kind = if lines.is_along { "rows" } else { "columns" };
        let blocks = blocks_in_a_grid(teams.div_ceil(threads / lines.threads_per_line));
        if lines.splits > 1 {
            return writer.in_launches(kind, blocks);
        }
        writer.writer.code.passes().iter().for_each(|pass| writer.pass(&pass.line_values, pass));
        Written { kind, launches: vec![([blocks, 1], self.arguments.clone())], workspace_bytes: 0 }
    }
}

impl LineWriter<'_, '_> {
    fn find_line(&mut self) {
        let w = &mut *self.writer;
        let kept = w.code.axes.iter().filter(|axis| !axis.is_reduced).count();
        w.groups.extend([
            Group { axes: 0..kept, name: "line", varies_in_depth: false },
            Group { axes: kept..w.code.axes.len(), name: "along", varies_in_depth: true },
        ]);
        let Lines { threads_per_line: size, spacing, .. } = self.lines;
        let teams_in_a_block = w.mapping.threads / size;
        let slots = if size * spacing > WARP {
            w.mapping.threads / WARP * spacing.min(WARP) * self.lines_per_thread
        } else {
            1
        };
        let has_wide_parts =
            w.code.values.iter().any(|value| matches!(value.op, Op::Reduce(Reducer::ArgMax { .. }, _)));
        let [teams, ..] = &self.names;
        emit!(w, "constexpr int TEAM = {size}, LINES = {}, RUN = WIDTH / LINES;", self.lines_per_thread);
        emit!(w, "typedef Team<TEAM, {spacing}> OwnTeam;");
        emit!(w, "__shared__ u64 shared[{}];", slots * if has_wide_parts { 2 } else { 1 });
        emit!(w, "int thread = threadIdx.x, rank = thread / {spacing} % TEAM;");
        emit!(
            w,
            "Index team = block * {teams_in_a_block} + thread / {} * {spacing} + thread % {spacing};",
            size * spacing
        );
        emit!(w, "bool has_line = team < {teams};");
        emit!(w, "Index line = min(team, {teams} - 1) * LINES;");
        w.write_coordinates(0);
    }

    fn in_launches(&mut self, kind: &'static str, blocks: u32) -> Written {
        let code = self.writer.code;
        let mut passes = code.passes();
        if code.has_scan() {
            passes.insert(0, pass_that_sums_shares(code));
        }
        let mut workspace_bytes = 0;
        for &register in passes.iter().flat_map(|pass| &pass.reductions) {
            let binding = Binding::Address(Place::Workspace, workspace_bytes as i64);
            let name = self.writer.bound(&format!("{} *", part_type(code, register)), "parts", binding);
            self.parts.insert(register, name);
            workspace_bytes += self.lines.splits * self.teams * self.lines_per_thread * PART_BYTES;
        }

        let launch = self.writer.argument("int", "launch", &[0; 4]);
        let launch_offset = self.writer.arguments.size() - 4;
        let mut line_values = Vec::new();
        for (number, pass) in passes.iter().enumerate() {
            line_values.extend(&pass.line_values);
            line_values.sort_unstable();
            line_values.dedup();
            emit!(self.writer, "if ({launch} == {number}) {{");
            self.pass(&line_values, pass);
            emit!(self.writer, "}}");
        }
        let launches = passes.iter().enumerate().map(|(number, pass)| {
            let mut arguments = self.writer.arguments.clone();
            arguments.overwrite(launch_offset, &(number as u32).to_le_bytes());
            ([blocks, if pass.visits_points() { self.lines.splits as u32 } else { 1 }], arguments)
        });
        Written { kind, launches: launches.collect(), workspace_bytes }
    }

    fn pass(&mut self, line_values: &[Register], pass: &LinePass) {
        let code = self.writer.code;
        for &register in line_values {
            match code.values[register].op {
                Op::Reduce(..) => self.finish_reduction(register),
                _ => self.writer.write_value(register),
            }
        }
        if pass.visits_points() {
            self.visit_points(pass);
        }
        for store in pass.line_stores.iter().map(|&store| &code.stores[store]) {
            self.writer.write_store(
                store,
                "FOR(u, 1) if (has_line && rank == 0 && blockIdx.y == 0)",
                !self.lines.is_along,
            );
        }
    }

    fn visit_points(&mut self, pass: &LinePass) {
        let code = self.writer.code;
        let is_scan = |register: &&Register| matches!(code.values[**register].op, Op::Scan { .. });
        pass.reductions.iter().for_each(|&register| self.declare_running(register));
        pass.point_values.iter().filter(is_scan).for_each(|&register| self.start_scan(register));
        self.begin_points();
        let mut due = pass.point_values.clone();
        if self.lines.is_resident {
            due.retain(|&register| !std::mem::replace(&mut self.is_computed[register], true));
        }
        for register in self.writer.write_early_loads(due) {
            match code.values[register].op {
                Op::Scan { operand, is_exclusive } => self.scan(register, operand, is_exclusive),
                _ => self.writer.write_value(register),
            }
        }
        pass.reductions.iter().for_each(|&register| self.take_in(register));
        pass.point_stores.iter().for_each(|&store| self.writer.write_point_store(&code.stores[store]));
        pass.failures.iter().for_each(|&failure| self.writer.write_failure(code.failures[failure]));
        if !self.lines.is_resident {
            emit!(self.writer, "}}");
        }
        let unfinished = if self.lines.splits > 1 { &pass.reductions[..] } else { &[] };
        for register in unfinished {
            self.combine(*register);
            let at = self.place_of_part("Index(blockIdx.y)");
            emit!(
                self.writer,
                "if (has_line && rank == 0) FOR(i, LINES) {}[{at}] = total{register}[i];",
                self.parts[register]
            );
        }
    }

    /// Opens the loop over a line's steps, unless the team takes them all at once.
    fn begin_points(&mut self) {
        let w = &mut *self.writer;
        let [_, steps, share, _] = &self.names;
        if !self.lines.is_resident {
            emit!(
                w,
                "for (Index first = Index(blockIdx.y) * {share}, end = min(first + {share}, {steps}); first < end; first += TEAM * DEPTH) {{"
            );
        } else if w.text.contains("bool is_live") {
            return;
        } else {
            emit!(w, "Index first = 0, end = {steps};");
        }
        emit!(w, "Index along[DEPTH];");
        emit!(w, "bool is_live[DEPTH];");
        emit!(w, "FOR(u, DEPTH) {{");
        emit!(w, "Index step = first + u * TEAM + rank;");
        emit!(w, "is_live[u] = has_line && step < end;");
        emit!(w, "along[u] = min(step, end - 1) * RUN;");
        emit!(w, "}}");
        w.write_coordinates(1);
    }

    fn declare_running(&mut self, register: Register) {
        let part = part_type(self.writer.code, register);
        emit!(self.writer, "Running<{part}, {}> running{register}[LINES];", !self.lines.is_resident);
    }

    fn take_in(&mut self, register: Register) {
        let w = &mut *self.writer;
        let part = part_type(w.code, register);
        let operand = w.element(operand_of(w.code, register));
        emit!(w, "FOR(i, LINES) {{");
        emit!(w, "{part} parts[DEPTH];");
        emit!(w, "FOR(u, DEPTH) {{");
        emit!(w, "{part} run[RUN];");
        emit!(w, "FOR(k, RUN) {{ int v = i + k; run[k] = {part}::of({operand}, along[u] + k); }}");
        emit!(w, "parts[u] = is_live[u] ? pairwise(run) : {part}::none();");
        emit!(w, "}}");
        emit!(w, "running{register}[i].add(pairwise(parts));");
        emit!(w, "}}");
    }

    /// Gives every thread of the team the totals of all their running reductions.
    fn combine(&mut self, register: Register) {
        let w = &mut *self.writer;
        emit!(w, "{} total{register}[LINES];", part_type(w.code, register));
        emit!(w, "FOR(i, LINES) total{register}[i] = running{register}[i].total();");
        emit!(w, "OwnTeam::combine(total{register}, shared);");
    }

    fn place_of_part(&self, split: &str) -> String {
        format!("({split} * {} * LINES) + line + i", self.names[0])
    }

    /// Takes in the parts that the blocks before `end` left in an earlier launch.
    fn gather_parts(&mut self, register: Register, end: &str) {
        self.declare_running(register);
        let part = format!("{}[{}]", self.parts[&register], self.place_of_part("split"));
        emit!(self.writer, "_Pragma(\"unroll 4\") for (Index split = rank; split < {end}; split += TEAM) {{");
        emit!(self.writer, "FOR(i, LINES) running{register}[i].add({part});");
        emit!(self.writer, "}}");
    }

    fn finish_reduction(&mut self, register: Register) {
        if self.lines.splits > 1 {
            self.gather_parts(register, &self.names[3].clone());
        }
        self.combine(register);
        let w = &mut *self.writer;
        w.declare_value(register, Variation { in_depth: false, in_width: !self.lines.is_along });
        let result = wrapped(w.code.values[register].dtype, &format!("total{register}[i].result()"));
        emit!(w, "FOR(i, LINES) r{register}[0][i] = {result};");
    }

    /// A scan starts from the sum of the shares before its own.
    fn start_scan(&mut self, register: Register) {
        emit!(self.writer, "Running<{}> carry{register}[LINES];", part_type(self.writer.code, register));
        if self.lines.splits > 1 {
            self.gather_parts(register, "Index(blockIdx.y)");
            self.combine(register);
            emit!(self.writer, "FOR(i, LINES) carry{register}[i].add(total{register}[i]);");
        }
    }

    fn scan(&mut self, register: Register, operand: Register, is_exclusive: bool) {
        let w = &mut *self.writer;
        let part = part_type(w.code, register);
        let sum =
            wrapped(w.code.values[register].dtype, &format!("Add<false>(start, r{register}[u][i + k])"));
        let mut steps = [
            format!("own[i] = own[i].with({{is_live[u] ? {} : 0}});", w.element(operand)),
            format!("r{register}[u][v] = own[i].value;"),
        ];
        steps.rotate_left(is_exclusive.into());
        w.declare_value(register, Variation { in_depth: true, in_width: true });
        emit!(w, "FOR(u, DEPTH) {{");
        emit!(w, "{part} own[LINES] = {{}}, before[LINES];");
        emit!(w, "FOR(i, LINES) FOR(k, RUN) {{ int v = i + k; {} }}", steps.join(" "));
        emit!(w, "OwnTeam::scan(own, before, shared);");
        emit!(w, "FOR(i, LINES) {{");
        emit!(w, "auto start = carry{register}[i].total().with(before[i]).value;");
        emit!(w, "FOR(k, RUN) r{register}[u][i + k] = {sum};");
        emit!(w, "carry{register}[i].add(own[i]);");
        emit!(w, "}}");
        emit!(w, "}}");
    }
}

fn operand_of(code: &Loop, register: Register) -> Register {
    code.values[register].op.operands().next().expect("a reduction or a scan has an operand")
}

/// Names the type of `lines.cuh` for a part of that reduction or scan.
fn part_type(code: &Loop, register: Register) -> String {
    let held = held_type(code.values[operand_of(code, register)].dtype);
    match code.values[register].op {
        Op::Reduce(Reducer::Max, _) => format!("Largest<{held}>"),
        Op::Reduce(Reducer::ArgMax { takes_last }, _) => format!("PositionOfLargest<{held}, {takes_last}>"),
        _ => format!("Total<{held}>"),
    }
}

/// Returns the first pass of a loop in which a sum stands in place of the scan.
fn pass_that_sums_shares(code: &Loop) -> LinePass {
    let mut sums = Loop { axes: code.axes.clone(), values: code.values.clone(), ..Loop::default() };
    for value in &mut sums.values {
        if let Op::Scan { operand, .. } = value.op {
            value.op = Op::Reduce(Reducer::Sum, operand);
        }
    }
    sums.passes().swap_remove(0)
}
