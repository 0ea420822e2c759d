//! Plain f64 arithmetic, written apart from the code under test.
//!
//! It is a crate of its own so that it can be optimised while the tests are not. A generic function would be compiled
//! with its caller, so those here hand their loops to plain ones.

use rand::{Rng, RngCore};
use telegpu_graph::{DType, Dim, GraphDef, HostTensor, InputDef, NodeDef};

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<u64>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn from_fn(shape: &[u64], mut value: impl FnMut(&[u64]) -> f64) -> Self {
        Self::fill(shape, &mut value)
    }

    fn fill(shape: &[u64], value: &mut dyn FnMut(&[u64]) -> f64) -> Self {
        let mut index = vec![0; shape.len()];
        let values = (0..shape.iter().product()).map(|mut rest: u64| {
            for (digit, extent) in index.iter_mut().zip(shape).rev() {
                (*digit, rest) = (rest % extent, rest / extent);
            }
            value(&index)
        });
        Self { values: values.collect(), shape: shape.to_vec() }
    }

    /// Values from -1 to 1 that `dtype` holds exactly.
    pub fn uniform(random: &mut dyn RngCore, dtype: DType, shape: &[u64]) -> Self {
        Self::from_fn(shape, |_| random.random_range(-1.0..1.0)).rounded(dtype)
    }

    pub fn small_integers(random: &mut dyn RngCore, shape: &[u64]) -> Self {
        Self::from_fn(shape, |_| random.random_range(-3..=3).into())
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        self.map_with(&function)
    }

    fn map_with(&self, function: &dyn Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), values: self.values.iter().copied().map(function).collect() }
    }

    /// To nearest even, for values in the type's normal range.
    pub fn rounded(&self, dtype: DType) -> Self {
        let (bits, least_exponent) = match dtype {
            DType::F64 => return self.clone(),
            DType::F32 => (24, -126),
            DType::F16 => (11, -14),
            DType::BF16 => (8, -126),
            _ => panic!("{dtype} is not one of DType::FLOATS"),
        };
        self.map(|value| {
            let exponent = ((value.to_bits() >> 52 & 0x7FF) as i32 - 1023).max(least_exponent);
            let step = 2_f64.powi(exponent + 1 - bits);
            (value / step).round_ties_even() * step
        })
    }

    pub fn tensor(&self, dtype: DType) -> HostTensor {
        HostTensor::new(&self.shape[..], &self.values[..]).unwrap().cast(dtype).unwrap()
    }

    /// The element that broadcasting puts at `index`.
    pub fn at(&self, index: &[u64]) -> f64 {
        let own = &index[index.len() - self.shape.len()..];
        self.values[own
            .iter()
            .zip(&self.shape)
            .fold(0, |offset, (digit, extent)| offset * extent + digit % extent) as usize]
    }

    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        self.zip_with(other, &function)
    }

    fn zip_with(&self, other: &Self, function: &dyn Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&stretch(&self.shape, &other.shape), |index| function(self.at(index), other.at(index)))
    }

    /// Replaces each line along an axis by what `function` makes of it, which may have another length.
    pub fn by_line(&self, axis: usize, function: &dyn Fn(&[f64]) -> Vec<f64>) -> Self {
        let length = self.shape[axis] as usize;
        let inner = self.shape[axis + 1..].iter().product::<u64>() as usize;
        let mut result = Self { shape: self.shape.clone(), values: Vec::new() };
        for matrix in self.values.chunks(length * inner) {
            let line = |first| Vec::from_iter(matrix.iter().copied().skip(first).step_by(inner));
            let lines = Vec::from_iter((0..inner).map(|first| function(&line(first))));
            result.shape[axis] = lines[0].len() as u64;
            result
                .values
                .extend((0..lines[0].len()).flat_map(|along| lines.iter().map(move |line| line[along])));
        }
        result
    }

    pub fn transposed(&self, is_wanted: bool) -> Self {
        let swap = |digits: &[u64]| {
            let mut digits = digits.to_vec();
            let rank = digits.len();
            digits.swap(rank - 2, rank - 1);
            digits
        };
        if is_wanted {
            Self::from_fn(&swap(&self.shape), |index| self.at(&swap(index)))
        } else {
            self.clone()
        }
    }

    pub fn matmul(&self, other: &Self) -> Self {
        let ((left_batch, &[m, k]), (right_batch, &[_, n])) =
            (self.shape.split_last_chunk().unwrap(), other.shape.split_last_chunk().unwrap());
        let numbered = |batch: &[u64]| {
            let mut counts = (0..).map(f64::from);
            Self::from_fn(batch, |_| counts.next().unwrap())
        };
        let (left_matrices, right_matrices) = (numbered(left_batch), numbered(right_batch));
        Self::from_fn(&[stretch(left_batch, right_batch), vec![m, n]].concat(), |index| {
            let (batch, &[row, column]) = index.split_last_chunk().unwrap();
            let left = (left_matrices.at(batch) as u64 * m + row) * k;
            let right = right_matrices.at(batch) as u64 * k * n + column;
            (0..k)
                .map(|step| self.values[(left + step) as usize] * other.values[(right + step * n) as usize])
                .sum()
        })
    }

    #[track_caller]
    pub fn assert_equals(&self, result: &HostTensor, case: &str) {
        self.assert_near(result, &self.map(|_| 0.0), case);
    }

    #[track_caller]
    pub fn assert_near(&self, result: &HostTensor, tolerance: &Self, case: &str) {
        assert_eq!(result.shape(), self.shape, "{case}");
        for (index, ((got, wanted), tolerance)) in
            result.iter_f64().zip(&self.values).zip(&tolerance.values).enumerate()
        {
            assert!(
                (got - wanted).abs() <= *tolerance,
                "{case}: element {index} is {got}, not {wanted} ± {tolerance:e}"
            );
        }
    }
}

fn stretch(left: &[u64], right: &[u64]) -> Vec<u64> {
    let extent = |shape: &[u64], axis| shape.iter().rev().nth(axis).copied().filter(|&extent| extent != 1);
    (0..left.len().max(right.len()))
        .rev()
        .map(|axis| extent(left, axis).or(extent(right, axis)).unwrap_or(1))
        .collect()
}

/// A shape that broadcasts to `shape`.
pub fn narrowed(random: &mut impl Rng, shape: &[u64]) -> Vec<u64> {
    let dropped = if random.random_bool(0.3) { random.random_range(0..=shape.len()) } else { 0 };
    shape[dropped..].iter().map(|&extent| if random.random_bool(0.25) { 1 } else { extent }).collect()
}

/// f32 values that all differ, so that a misplaced chunk shows.
pub fn counting(length: u64, first: u64) -> HostTensor {
    HostTensor::new([length], Vec::from_iter((first..first + length).map(|count| count as f32))).unwrap()
}

/// Fills in a definition by its names, which lets a test write the malformed graphs that a builder cannot.
pub trait RawDefinition {
    fn input(
        self,
        name: impl Into<String>,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Self;
    fn node(self, node: NodeDef) -> Self;
    fn output(self, name: impl Into<String>) -> Self;
}

impl RawDefinition for GraphDef {
    fn input(
        mut self,
        name: impl Into<String>,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Self {
        self.inputs.push(InputDef::new(name, dtype, shape));
        self
    }

    fn node(mut self, node: NodeDef) -> Self {
        self.nodes.push(node);
        self
    }

    fn output(mut self, name: impl Into<String>) -> Self {
        self.outputs.push(name.into());
        self
    }
}
