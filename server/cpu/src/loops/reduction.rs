//! The running state of a reduction or a scan over one line.

use telegpu_compiler::ir::Reducer;
use telegpu_graph::{DType, Element, Scalar};

use super::vectors::with_widest_vectors;

/// This many parts of a block are reduced side by side, so that no step waits for the one before it.
const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct Running {
    float: f64,
    /// What rounding has dropped from the sum in `float`.
    lost: f64,
    int: i64,
    /// How many elements have been taken in, and which of them is the largest.
    count: i64,
    position: i64,
}

impl Running {
    #[inline(always)]
    pub fn take_in<T: Element>(&mut self, reducer: Reducer, value: T) {
        match reducer {
            Reducer::Sum => self.add(value),
            Reducer::Max => self.keep_larger(value, false),
            Reducer::ArgMax { takes_last } => self.keep_larger(value, takes_last),
        }
    }

    pub fn take_in_all<T: Element>(&mut self, reducer: Reducer, values: &[T]) {
        let mut running = *self;
        let (rows, mut rest) = values.as_chunks::<LANES>();
        match reducer {
            Reducer::Sum if T::DTYPE == DType::F32 => running.float += in_lanes(rows, 0.0, |x, y| x + y),
            Reducer::Max if T::DTYPE.is_float() => {
                let larger = |x: f64, y| if x > y || x.is_nan() { x } else { y };
                running.keep_larger(in_lanes(rows, f64::NEG_INFINITY, larger), false);
            }
            _ => rest = values,
        }
        rest.iter().for_each(|&value| running.take_in(reducer, value));
        *self = running;
    }

    pub fn result(&self, reducer: Reducer, of_floats: bool) -> Scalar {
        match reducer {
            Reducer::ArgMax { .. } => Scalar::Int(self.position),
            // Past an infinity, the lost part is NaN.
            Reducer::Sum if of_floats && self.float.is_finite() => Scalar::Float(self.float + self.lost),
            _ if of_floats => Scalar::Float(self.float),
            _ => Scalar::Int(self.int),
        }
    }

    #[inline(always)]
    fn add<T: Element>(&mut self, value: T) {
        match Scalar::of(value) {
            Scalar::Int(_) | Scalar::Unsigned(_) => self.int = self.int.wrapping_add(value.to_i64()),
            // f64 has digits to spare for narrower floats.
            Scalar::Float(value) if size_of::<T>() < size_of::<f64>() => self.float += value,
            Scalar::Float(value) => {
                let sum = self.float + value;
                let taken = sum - self.float;
                self.lost += (self.float - (sum - taken)) + (value - taken);
                self.float = sum;
            }
        }
    }

    #[inline(always)]
    fn keep_larger<T: Element>(&mut self, value: T, takes_last: bool) {
        let exceeds = |x: f64, y: f64| x > y || (x.is_nan() && !y.is_nan());
        let is_larger = match Scalar::of(value) {
            Scalar::Int(value) => value > self.int || (takes_last && value == self.int),
            Scalar::Unsigned(value) => value > self.int as u64 || (takes_last && value == self.int as u64),
            Scalar::Float(value) => exceeds(value, self.float) || (takes_last && !exceeds(self.float, value)),
        };
        if is_larger || self.count == 0 {
            self.position = self.count;
            match Scalar::of(value) {
                Scalar::Int(_) | Scalar::Unsigned(_) => self.int = value.to_i64(),
                Scalar::Float(value) => self.float = value,
            }
        }
        self.count += 1;
    }
}

fn in_lanes<T: Element>(rows: &[[T; LANES]], start: f64, combine: impl Fn(f64, f64) -> f64) -> f64 {
    with_widest_vectors(
        #[inline(always)]
        || {
            let mut lanes = [start; LANES];
            for row in rows {
                for (lane, value) in lanes.iter_mut().zip(row) {
                    *lane = combine(*lane, value.to_f64());
                }
            }
            lanes.into_iter().fold(start, &combine)
        },
    )
}
