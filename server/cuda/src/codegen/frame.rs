//! Writes a loop as the function that one block runs, starting with the points that each of its threads takes.
//!
//! A thread past the end takes the last point again, and only its stores are left out. So no load needs a branch.

use telegpu_compiler::ir::Loop;

use super::ELEMENTS;
use super::mapping::{Kind, Mapping};
use super::writer::{Group, Writer, emit};
use crate::launch::Arguments;

const FUNCTIONS: &str = include_str!("functions.cuh");
const LINES: &str = include_str!("lines.cuh");

/// A loop as the function `run(arguments, block)`.
pub struct Function {
    /// What kind of loop it is, for the kernel's name.
    pub kind: &'static str,
    /// The headers that the text needs, in their order. They come after `constants`.
    pub headers: Vec<&'static str>,
    pub constants: String,
    pub text: String,
    pub threads: u32,
    /// Most loops are one launch. One whose lines are split is a launch for each pass.
    pub launches: Vec<([u32; 2], Arguments)>,
    pub workspace_bytes: u64,
}

/// What differs between the kinds of mapping, once the code has been written.
pub struct Written {
    pub kind: &'static str,
    pub launches: Vec<([u32; 2], Arguments)>,
    pub workspace_bytes: u64,
}

impl Function {
    pub fn of(mut code: Loop, multiprocessors: u64) -> Self {
        let mapping = Mapping::choose(&mut code, multiprocessors);
        let mut writer = Writer::new(&code, &mapping);
        let mut headers = vec![ELEMENTS, FUNCTIONS];
        let Written { kind, launches, workspace_bytes } = match mapping.kind {
            Kind::Pointwise => writer.pointwise(),
            Kind::Tiled { across } => writer.tiled(across),
            Kind::Lines(lines) => {
                headers.push(LINES);
                writer.lines(lines)
            }
        };
        let Mapping { width, depth, threads, .. } = mapping;
        let Writer { fields, text, is_narrow, .. } = writer;
        let index = if is_narrow { "int" } else { "long long" };
        Self {
            kind,
            headers,
            constants: format!(
                "typedef {index} Index;\nconstexpr int THREADS = {threads}, DEPTH = {depth}, WIDTH = {width};\n"
            ),
            text: format!(
                "struct alignas(8) Arguments {{\n{fields}}};\n\nINLINE void run(const Arguments &a, Index block) {{\n{text}}}\n"
            ),
            threads: threads as u32,
            launches,
            workspace_bytes,
        }
    }
}

impl Writer<'_> {
    fn pointwise(&mut self) -> Written {
        let Mapping { width, depth, threads, .. } = *self.mapping;
        let steps = self.code.points() / width;
        let end = self.index("steps", steps as i64);
        self.groups.push(Group { axes: 0..self.code.axes.len(), name: "point", varies_in_depth: true });
        emit!(self, "Index point[DEPTH];");
        emit!(self, "bool is_live[DEPTH];");
        emit!(self, "FOR(u, DEPTH) {{");
        emit!(self, "Index step = (block * DEPTH + u) * THREADS + Index(threadIdx.x);");
        emit!(self, "is_live[u] = step < {end};");
        emit!(self, "point[u] = min(step, {end} - 1) * WIDTH;");
        emit!(self, "}}");
        self.write_coordinates(0);
        self.write_all_points("pointwise", steps.div_ceil(depth * threads))
    }

    fn tiled(&mut self, across: u64) -> Written {
        let Mapping { width, depth, threads, vector_axis: last, .. } = *self.mapping;
        let [rows, columns] = [last - 1, last].map(|axis| self.code.axes[axis].extent);
        let down = threads / across;
        let [tile_rows, tile_columns] = [rows.div_ceil(down * depth), columns.div_ceil(across * width)];
        self.groups.extend([
            Group { axes: 0..last - 1, name: "matrix", varies_in_depth: false },
            Group { axes: last - 1..last, name: "row", varies_in_depth: true },
            Group { axes: last..last + 1, name: "first_column", varies_in_depth: false },
        ]);
        emit!(self, "Index matrix = block, tile_row, tile_column;");
        for (tiles, target) in [(tile_columns, "tile_column"), (tile_rows, "tile_row")] {
            let divisor = self.divisor(tiles);
            self.line(&Self::divide("matrix", &divisor, target));
        }
        // A warp is a patch of the tile, so that it moves whole sectors in both directions.
        let patch = across.min(if width == 1 { 32 } else { 8 });
        let row_end = self.index("rows", rows as i64);
        let column_end = self.index("columns", columns as i64);
        emit!(self, "int thread = threadIdx.x;");
        emit!(self, "Index first_row = (tile_row * {down} + thread / {patch} % {down}) * DEPTH;");
        emit!(
            self,
            "Index column_wanted = (tile_column * {across} + thread / {} * {patch} + thread % {patch}) * WIDTH;",
            patch * down
        );
        emit!(self, "Index first_column = min(column_wanted, {column_end} - WIDTH), row[DEPTH];");
        emit!(self, "bool is_live[DEPTH];");
        emit!(self, "FOR(u, DEPTH) is_live[u] = first_row + u < {row_end} && column_wanted < {column_end};");
        if rows.is_multiple_of(depth) {
            emit!(self, "FOR(u, DEPTH) row[u] = min(first_row, {row_end} - DEPTH) + u;");
        } else {
            emit!(self, "FOR(u, DEPTH) row[u] = min(first_row + u, {row_end} - 1);");
        }
        self.write_coordinates(0);
        self.write_all_points("tiles", self.code.points() / (rows * columns) * tile_rows * tile_columns)
    }

    fn write_all_points(&mut self, kind: &'static str, blocks: u64) -> Written {
        let code = self.code;
        let rest = self.write_early_loads(Vec::from_iter(0..code.values.len()));
        rest.into_iter().for_each(|register| self.write_value(register));
        code.stores.iter().for_each(|store| self.write_point_store(store));
        code.failures.iter().for_each(|&failure| self.write_failure(failure));
        Written {
            kind,
            launches: vec![([blocks_in_a_grid(blocks), 1], self.arguments.clone())],
            workspace_bytes: 0,
        }
    }
}

/// The driver refuses a grid past its limit. A count that wrapped around would silently skip points.
pub fn blocks_in_a_grid(blocks: u64) -> u32 {
    blocks.try_into().unwrap_or(u32::MAX)
}
