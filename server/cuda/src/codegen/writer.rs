//! The state of a kernel while it is written: its text, its arguments, and how its coordinates are named.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

use telegpu_compiler::ir::{Affine, Loop};

use super::mapping::Mapping;
use crate::launch::{Arguments, Binding};

/// A position or a count below this fits 32 bits, with room for the threads that run past its end.
const NARROW_LIMIT: i128 = (1 << 31) - (1 << 20);

/// Writes one line of a kernel.
macro_rules! emit {
    ($writer:expr, $($format:tt)+) => {{
        let line = format!($($format)+);
        $writer.line(&line);
    }};
}
pub(super) use emit;

/// Neighbouring axes whose points a thread counts with one number.
pub struct Group {
    pub axes: Range<usize>,
    /// The name of that number. It is an array if `varies_in_depth`.
    pub name: &'static str,
    pub varies_in_depth: bool,
}

/// Whether a value differs between a thread's places, and between its neighbours.
#[derive(Clone, Copy, Default)]
pub struct Variation {
    pub in_depth: bool,
    pub in_width: bool,
}

pub struct Writer<'a> {
    pub code: &'a Loop,
    pub mapping: &'a Mapping,
    pub groups: Vec<Group>,
    pub variations: Vec<Variation>,
    pub arguments: Arguments,
    /// The declarations of the arguments, and the code that uses them.
    pub fields: String,
    pub text: String,
    pub is_narrow: bool,
    indentation: usize,
    /// What has been written once, and serves every pass: each group's coordinates, and each position.
    coordinates: HashMap<usize, Vec<String>>,
    positions: HashMap<Vec<i64>, String>,
}

impl<'a> Writer<'a> {
    pub fn new(code: &'a Loop, mapping: &'a Mapping) -> Self {
        let fits = |position: &Affine| {
            let terms = position.strides.iter().zip(&code.axes);
            terms.map(|(stride, axis)| i128::from(*stride).abs() * i128::from(axis.extent - 1)).sum::<i128>()
                < NARROW_LIMIT
        };
        let longest_count = code.line_length().max(code.points() / code.line_length());
        Self {
            code,
            mapping,
            groups: Vec::new(),
            variations: vec![Variation::default(); code.values.len()],
            arguments: Arguments::default(),
            fields: String::new(),
            text: String::new(),
            is_narrow: i128::from(longest_count) < NARROW_LIMIT && code.positions().all(fits),
            indentation: 1,
            coordinates: HashMap::new(),
            positions: HashMap::new(),
        }
    }

    pub fn line(&mut self, line: &str) {
        self.indentation -= usize::from(line.starts_with('}'));
        _ = writeln!(self.text, "{:indentation$}{line}", "", indentation = 4 * self.indentation);
        self.indentation += usize::from(line.ends_with('{'));
    }

    /// Declares the argument that was added last, at that offset, and returns its name.
    fn declare(&mut self, c_type: &str, role: &str, offset: usize) -> String {
        _ = writeln!(self.fields, "    {c_type} {role}_{offset};");
        format!("a.{role}_{offset}")
    }

    pub fn argument(&mut self, c_type: &str, role: &str, bytes: &[u8]) -> String {
        let offset = self.arguments.push(bytes);
        self.declare(c_type, role, offset)
    }

    /// Adds an argument that is known only at the launch.
    pub fn bound(&mut self, c_type: &str, role: &str, binding: Binding) -> String {
        let offset = self.arguments.push_bound(binding);
        self.declare(c_type, role, offset)
    }

    pub fn index(&mut self, role: &str, value: i64) -> String {
        let bytes = value.to_le_bytes();
        self.argument("Index", role, if self.is_narrow { &bytes[..4] } else { &bytes })
    }

    /// Returns the names of an extent, and of what [`divide`](Self::divide) needs beside it.
    pub fn divisor(&mut self, extent: u64) -> [String; 2] {
        let shift = extent.next_power_of_two().ilog2();
        let magic = ((((1_u128 << shift) - u128::from(extent)) << 32) / u128::from(extent) + 1) as u32;
        let offset = self.arguments.push(&magic.to_le_bytes());
        self.arguments.push(&shift.to_le_bytes());
        let divisor = self.declare("Divisor", "divisor", offset);
        [self.index("extent", extent as i64), divisor]
    }

    /// Returns code that leaves in `rest` its quotient by the divisor, and the remainder in `target`.
    pub fn divide(rest: &str, [extent, divisor]: &[String; 2], target: &str) -> String {
        format!(
            "{{ Index outer = quotient({rest}, {extent}, {divisor}); {target} = {rest} - outer * {extent}; {rest} = outer; }}"
        )
    }

    /// Writes the code that splits a group's number into a coordinate for each axis. The compiler drops those that no
    /// position uses.
    pub fn write_coordinates(&mut self, group: usize) {
        if !self.coordinates.contains_key(&group) {
            let lines = self.coordinates_of(group);
            self.coordinates.insert(group, lines);
        }
        self.coordinates[&group].clone().iter().for_each(|line| self.line(line));
    }

    fn coordinates_of(&mut self, group: usize) -> Vec<String> {
        let Group { ref axes, name, varies_in_depth } = self.groups[group];
        let axes = axes.clone();
        if axes.len() < 2 {
            return Vec::new();
        }
        let [size, at, each] = if varies_in_depth { ["[DEPTH]", "[u]", "FOR(u, DEPTH) "] } else { [""; 3] };
        let names = Vec::from_iter(axes.clone().map(|axis| format!("c{axis}{size}")));
        let mut lines = vec![
            format!("Index {};", names.join(", ")),
            format!("{each}{{"),
            format!("Index rest = {name}{at};"),
        ];
        for axis in axes.clone().skip(1).rev() {
            lines.push(Self::divide(
                "rest",
                &self.divisor(self.code.axes[axis].extent),
                &format!("c{axis}{at}"),
            ));
        }
        lines.extend([format!("c{}{at} = rest;", axes.start), "}".to_owned()]);
        lines
    }

    /// Returns an expression for a position without its offset, at the first neighbour of the thread's place `u`.
    pub fn position(&mut self, position: &Affine) -> String {
        if let Some(known) = self.positions.get(&position.strides) {
            return known.clone();
        }
        let mut terms = Vec::new();
        for Group { axes, name, varies_in_depth } in self.groups.iter().filter(|group| !group.axes.is_empty())
        {
            let at = if *varies_in_depth { "[u]" } else { "" };
            let continues = |axis: usize| {
                position.strides[axis].checked_mul(self.code.axes[axis].extent as i64)
                    == Some(position.strides[axis - 1])
            };
            if axes.clone().skip(1).all(continues) {
                terms.push((format!("{name}{at}"), position.strides[axes.end - 1]));
            } else {
                terms.extend(axes.clone().map(|axis| (format!("c{axis}{at}"), position.strides[axis])));
            }
        }
        let terms = terms.into_iter().filter(|&(_, stride)| stride != 0);
        let terms = Vec::from_iter(terms.map(|(coordinate, stride)| self.times(coordinate, stride)));
        let sum = if terms.is_empty() { "0".to_owned() } else { format!("({})", terms.join(" + ")) };
        self.positions.insert(position.strides.clone(), sum.clone());
        sum
    }

    /// Returns an expression for a position without its offset, at the neighbour `v` of the thread's place `u`.
    pub fn position_of_neighbour(&mut self, position: &Affine) -> String {
        let first = self.position(position);
        match position.strides[self.mapping.vector_axis] {
            stride if stride == 0 || self.mapping.width == 1 => first,
            stride => format!("({first} + {})", self.times("v".to_owned(), stride)),
        }
    }

    fn times(&mut self, coordinate: String, stride: i64) -> String {
        if stride == 1 { coordinate } else { format!("{coordinate} * {}", self.index("stride", stride)) }
    }

    pub fn variation_of(&self, position: &Affine) -> Variation {
        let moves = |group: &Group| {
            group.varies_in_depth && position.strides[group.axes.clone()].iter().any(|&stride| stride != 0)
        };
        Variation {
            in_depth: self.groups.iter().any(moves),
            in_width: position.strides[self.mapping.vector_axis] != 0,
        }
    }
}

impl Variation {
    pub fn or(self, other: Self) -> Self {
        Self { in_depth: self.in_depth || other.in_depth, in_width: self.in_width || other.in_width }
    }

    /// Returns the extents of an array that holds such a value.
    pub fn extents(self) -> [&'static str; 2] {
        [if self.in_depth { "DEPTH" } else { "1" }, if self.in_width { "WIDTH" } else { "1" }]
    }

    /// Returns the loops over that array.
    pub fn each(self) -> String {
        let [depth, width] = self.extents();
        format!("FOR(u, {depth}) FOR(v, {width})")
    }
}
