//! One value of a loop at a block of points, and the arithmetic on such blocks.

use telegpu_compiler::ir::register_domain;
use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Domain, Element, F8E4M3, F8E5M2, Scalar, with_element};

use super::transcendental;
use super::vectors::with_widest_vectors;

pub enum Block {
    F32(Vec<f32>),
    F64(Vec<f64>),
    Int(Vec<i64>),
    U64(Vec<u64>),
}

/// Evaluates `$body` with `$values` standing for the block's numbers, whichever their type.
macro_rules! with_values {
    ($block:expr, $values:ident => $body:expr) => {
        match $block {
            Block::F32($values) => $body,
            Block::F64($values) => $body,
            Block::Int($values) => $body,
            Block::U64($values) => $body,
        }
    };
}
pub(super) use with_values;

#[inline(always)]
pub fn cast<A: Element, B: Element>(value: A) -> B {
    Scalar::of(value).to()
}

impl Block {
    pub fn new(dtype: DType, length: usize) -> Self {
        match register_domain(dtype) {
            Domain::F32 => Block::F32(vec![0.0; length]),
            Domain::F64 => Block::F64(vec![0.0; length]),
            Domain::Int => Block::Int(vec![0; length]),
            Domain::U64 => Block::U64(vec![0; length]),
        }
    }

    pub fn ints(&self) -> &[i64] {
        let Block::Int(values) = self else { unreachable!("indices and conditions are held as integers") };
        values
    }

    pub fn at(&self, point: usize) -> Scalar {
        with_values!(self, values => Scalar::of(values[point]))
    }

    pub fn set(&mut self, length: usize, number: impl Fn(usize) -> Scalar) {
        with_values!(self, values => (0..length).for_each(|point| values[point] = number(point).to()))
    }

    pub fn fill(&mut self, number: Scalar) {
        with_values!(self, values => values.fill(number.to()))
    }

    /// Integers are computed in 64 bits, and narrower ones wrap around after each step.
    pub fn wrap(&mut self, dtype: DType, length: usize) {
        let shift = 64 - 8 * dtype.size();
        let Block::Int(values) = self else { return };
        if dtype.is_unsigned() {
            values[..length].iter_mut().for_each(|value| *value &= (u64::MAX >> shift) as i64);
        } else if dtype.is_integer() && shift > 0 {
            values[..length].iter_mut().for_each(|value| *value = *value << shift >> shift);
        }
    }

    pub fn apply(&mut self, function: Elementwise, operands: [&Block; 3], length: usize) {
        use Block::*;
        match (self, operands) {
            (F32(out), [F32(x), F32(y), F32(z)]) => {
                if !transcendental::apply(function, &mut out[..length], x) {
                    arithmetic(function, &mut out[..length], [x, y, z])
                }
            }
            (F64(out), [F64(x), F64(y), F64(z)]) => {
                each(function, &mut out[..length], [x, y, z], Elementwise::of_floats)
            }
            (Int(out), [Int(x), Int(y), Int(z)]) => {
                each(function, &mut out[..length], [x, y, z], Elementwise::of_ints)
            }
            (U64(out), [U64(x), U64(y), U64(z)]) => {
                each(function, &mut out[..length], [x, y, z], Elementwise::of_u64s)
            }
            (U64(out), [Int(condition), U64(y), U64(z)]) => select(&mut out[..length], condition, y, z),
            (Int(out), [U64(x), U64(y), _]) => compare(function, &mut out[..length], x, y),
            (F32(out), [Int(condition), F32(y), F32(z)]) => select(&mut out[..length], condition, y, z),
            (F64(out), [Int(condition), F64(y), F64(z)]) => select(&mut out[..length], condition, y, z),
            (Int(out), [F32(x), F32(y), _]) => compare(function, &mut out[..length], x, y),
            (Int(out), [F64(x), F64(y), _]) => compare(function, &mut out[..length], x, y),
            _ => unreachable!("a decomposition converts operands to one kind of number"),
        }
    }

    pub fn convert(&mut self, to: DType, source: &Block, from: DType, length: usize) {
        let decoded;
        let source = if from.is_fp8() {
            decoded = Block::F64(
                source.ints()[..length].iter().map(|&bits| decode_fp8(from, bits as u8)).collect(),
            );
            &decoded
        } else {
            source
        };
        match (to, self, source) {
            (DType::F32, Block::F32(out), Block::F32(values)) => {
                out[..length].copy_from_slice(&values[..length])
            }
            (DType::F8E4M3, out, _) => {
                out.set(length, |point| Scalar::Int(source.at(point).to::<F8E4M3>().to_bits().into()))
            }
            (DType::F8E5M2, out, _) => {
                out.set(length, |point| Scalar::Int(source.at(point).to::<F8E5M2>().to_bits().into()))
            }
            (_, out, _) => {
                let round: fn(Scalar) -> Scalar =
                    with_element!(to, T => |number| Scalar::of(number.to::<T>()));
                out.set(length, |point| round(source.at(point)))
            }
        }
    }
}

fn decode_fp8(dtype: DType, bits: u8) -> f64 {
    if dtype == DType::F8E4M3 { cast(F8E4M3::from_bits(bits)) } else { cast(F8E5M2::from_bits(bits)) }
}

/// The function is chosen outside the loop over the points, so that each gets a loop of its own.
#[inline(always)]
fn each<T: Copy>(
    function: Elementwise,
    out: &mut [T],
    [x, y, z]: [&[T]; 3],
    compute: impl Fn(Elementwise, T, T, T) -> T,
) {
    function.specialise(
        #[inline(always)]
        |function| {
            for (((out, &x), &y), &z) in out.iter_mut().zip(x).zip(y).zip(z) {
                *out = compute(function, x, y, z);
            }
        },
    );
}

/// The four operations are most of what a model's loops compute, so they get the widest vectors.
fn arithmetic(function: Elementwise, out: &mut [f32], [x, y, z]: [&[f32]; 3]) {
    match function {
        Elementwise::Add => in_vectors(out, x, y, |x, y| x + y),
        Elementwise::Sub => in_vectors(out, x, y, |x, y| x - y),
        Elementwise::Mul => in_vectors(out, x, y, |x, y| x * y),
        Elementwise::Div => in_vectors(out, x, y, |x, y| x / y),
        _ => each(function, out, [x, y, z], |function, x, y, z| {
            function.of_floats(x.into(), y.into(), z.into()) as f32
        }),
    }
}

fn in_vectors(out: &mut [f32], x: &[f32], y: &[f32], compute: impl Fn(f32, f32) -> f32) {
    with_widest_vectors(
        #[inline(always)]
        || {
            for ((out, &x), &y) in out.iter_mut().zip(x).zip(y) {
                *out = compute(x, y);
            }
        },
    )
}

fn select<T: Copy>(out: &mut [T], condition: &[i64], chosen: &[T], other: &[T]) {
    for (((out, &condition), &chosen), &other) in out.iter_mut().zip(condition).zip(chosen).zip(other) {
        *out = if condition != 0 { chosen } else { other };
    }
}

fn compare<T: Copy + PartialOrd + Default>(function: Elementwise, out: &mut [i64], x: &[T], y: &[T]) {
    for ((out, &x), &y) in out.iter_mut().zip(x).zip(y) {
        *out = function.decide(x, y, T::default()).into();
    }
}
