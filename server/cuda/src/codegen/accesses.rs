//! Writes loads and stores, each with the widest accesses that its alignment allows.

use telegpu_compiler::ir::{Access, Load, Register, Store};
use telegpu_graph::DType;

use super::mapping::{Kind, Lines, Mapping};
use super::values::held_type;
use super::writer::{Variation, Writer, emit};
use crate::launch::Binding;

const VECTOR_BYTES: u64 = 16;

fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "F16",
        DType::BF16 => "BF16",
        DType::Bool => "Boolean",
        DType::I16 => "short",
        DType::U8 => "unsigned char",
        DType::U16 => "unsigned short",
        DType::U32 => "unsigned",
        _ if dtype.size() == 1 => "signed char",
        _ => held_type(dtype),
    }
}

impl Writer<'_> {
    /// The pointer includes the position's offset, so it may lie outside the buffer.
    fn pointer(&mut self, access: &Access) -> String {
        let binding =
            Binding::Address(access.place, access.position.offset.wrapping_mul(access.dtype.size() as i64));
        self.bound(&format!("{} *", stored_type(access.dtype)), "buffer", binding)
    }

    /// Returns how many of `count` neighbours along an axis one access can move, which is 0 if they are not contiguous.
    fn piece(&self, access: &Access, axis: usize, count: u64) -> u64 {
        self.alignment(&access.position, axis).min(count).min(VECTOR_BYTES / access.dtype.size() as u64)
    }

    pub fn write_load(&mut self, register: Register, load: &Load, variation: Variation) {
        let Load { access, row, guard } = load;
        let mut pointer = self.pointer(access);
        let mut piece = self.piece(access, self.mapping.vector_axis, self.mapping.width);
        if let Some((row, distance)) = *row {
            pointer = format!(
                "({pointer} + {} * {})",
                self.element(row),
                self.argument("i64", "row", &distance.to_le_bytes())
            );
            piece = piece.min(1 << distance.trailing_zeros());
        }
        let mut inputs = row.map(|(row, _)| row).into_iter().chain(*guard).peekable();
        let is_plain = inputs.peek().is_none();
        if inputs.any(|input| self.variations[input].in_width) {
            piece = 0;
        }
        self.declare_value(register, variation);
        if piece > 1 {
            let position = self.position(&access.position);
            let load = format!("load<{piece}>(r{register}[u], {pointer} + {position});");
            let [depth, _] = variation.extents();
            return match guard.map(|guard| self.element(guard)) {
                Some(guard) => emit!(
                    self,
                    "FOR(u, {depth}) if ({guard}) {load} else FOR(v, WIDTH) r{register}[u][v] = 0;"
                ),
                None => emit!(self, "FOR(u, {depth}) {load}"),
            };
        }

        let position = self.position_of_neighbour(&access.position);
        let piece = if is_plain { self.piece_in_depth(access) } else { 0 };
        if piece > 1 {
            emit!(self, "FOR(v, {}) FOR(u, DEPTH) if (u % {piece} == 0) {{", variation.extents()[1]);
            emit!(self, "{} column[{piece}];", held_type(access.dtype));
            emit!(self, "load<{piece}>(column, {pointer} + {position});");
            emit!(self, "FOR(k, {piece}) r{register}[u + k][v] = column[k];");
            return emit!(self, "}}");
        }
        let element = format!("hold({pointer}[{position}])");
        let element =
            guard.map_or(element.clone(), |guard| format!("{} ? {element} : 0", self.element(guard)));
        emit!(self, "{} r{register}[u][v] = {element};", variation.each());
    }

    /// A thread's places are neighbours too in a tile, and in a line that it has to itself.
    fn piece_in_depth(&self, access: &Access) -> u64 {
        let Mapping { kind, vector_axis, depth, .. } = *self.mapping;
        let (axis, places) = match kind {
            Kind::Tiled { .. } => (vector_axis - 1, self.code.axes[vector_axis - 1].extent),
            Kind::Lines(Lines { is_along: false, threads_per_line: 1, steps, .. }) => {
                (self.code.axes.len() - 1, steps)
            }
            _ => return 0,
        };
        // A place past the end stands on the last one, which would not be aligned.
        let together = 1 << (self.code.axes[axis].extent | depth).trailing_zeros();
        if places.is_multiple_of(depth) { self.piece(access, axis, together) } else { 0 }
    }

    /// Writes a store at every point of the thread.
    pub fn write_point_store(&mut self, store: &Store) {
        self.write_store(store, "FOR(u, DEPTH) if (is_live[u])", true);
    }

    /// Writes a store under `head`, which must name the place `u`. Without `for_each_neighbour`, it stores the first.
    pub fn write_store(&mut self, Store { access, value }: &Store, head: &str, for_each_neighbour: bool) {
        let pointer = self.pointer(access);
        let element = self.element(*value);
        let piece = self.piece(access, self.mapping.vector_axis, self.mapping.width);
        if piece > 1 && for_each_neighbour {
            emit!(self, "{head} {{");
            emit!(self, "{} neighbours[WIDTH];", held_type(access.dtype));
            emit!(self, "FOR(v, WIDTH) neighbours[v] = {element};");
            emit!(self, "store<{piece}>({pointer} + {}, neighbours);", self.position(&access.position));
            return emit!(self, "}}");
        }
        let position = self.position_of_neighbour(&access.position);
        let count = if for_each_neighbour { "WIDTH" } else { "1" };
        emit!(self, "{head} FOR(v, {count}) put({pointer}[{position}], {element});");
    }
}
