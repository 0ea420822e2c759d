//! What the results of a request should be.

use std::sync::{Arc, OnceLock};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_graph::{DType, Element, HostTensor, TensorSpec, with_element};

const RESULT_SAMPLES: u64 = 256;
/// This many samples are enough to meet every chunk of a tensor of some GiB.
const COPY_SAMPLES: u64 = 4096;
/// TF32 keeps 10 bits of each operand's fraction, and may cut the others off.
const TF32_ERROR: f64 = 2.0 / 1024.0;
/// This is the spacing of f16's subnormal numbers.
const F16_STEP: f64 = 1.0 / (1 << 24) as f64;
/// A graph's sums may come in another order each time. They get the tolerance of a GEMM with this k.
const REPEAT_TERMS: u64 = 4096;
/// Each of a model's layers adds rounding error, so a model gets this many times a graph's tolerance.
const MODEL_STEPS: f64 = 16.0;

pub enum Oracle {
    /// The results cannot be checked, for this reason.
    None(&'static str),
    Expectation(Arc<Expectation>),
}

pub struct Expectation {
    basis: Basis,
    specs: Vec<TensorSpec>,
    /// These elements of each result are looked at, and `expected` says what they should be.
    positions: Vec<Vec<u64>>,
    expected: OnceLock<Vec<Vec<Expected>>>,
}

enum Basis {
    Arithmetic,
    Original(HostTensor),
    FirstAnswer,
}

struct Expected {
    value: f64,
    tolerance: f64,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Right,
    Wrong(String),
    /// This was the first answer, which later answers are compared with.
    First,
}

/// Picks the positions to check: the first element, the last, and one from each stretch between them.
fn spread(spec: &TensorSpec, most: u64) -> Vec<u64> {
    let elements = spec.elements();
    let mut random = SmallRng::seed_from_u64(0);
    if elements <= most {
        return (0..elements).collect();
    }
    let edge = |stretch| (u128::from(elements) * u128::from(stretch) / u128::from(most)) as u64;
    let inner = (1..most - 1).map(|stretch| random.random_range(edge(stretch)..edge(stretch + 1)));
    [0].into_iter().chain(inner).chain([elements - 1]).collect()
}

fn pick(values: &HostTensor, positions: &[u64]) -> Vec<f64> {
    positions.iter().map(|&position| values.at(position).to()).collect()
}

impl Oracle {
    fn of_one(basis: Basis, spec: &TensorSpec, samples: u64, expect: impl Fn(u64) -> Expected) -> Self {
        if spec.elements() == 0 {
            return Self::None("the result is empty");
        }
        let positions = spread(spec, samples);
        let expected = vec![positions.iter().copied().map(expect).collect()].into();
        Self::Expectation(Arc::new(Expectation {
            basis,
            specs: vec![spec.clone()],
            positions: vec![positions],
            expected,
        }))
    }

    /// Expects the product of two matrices, whose shapes must fit each other.
    pub fn product(a: &HostTensor, b: &HostTensor, result: &TensorSpec, is_tf32: bool) -> Self {
        let k = b.shape()[0];
        let n = b.shape()[1];
        let share = match a.dtype() {
            DType::I8 => 0.0,
            // Tensor cores sum fp8 with fewer bits than f32 has.
            dtype if dtype.is_fp8() => DType::F16.gemm_tolerance(k),
            dtype => dtype.gemm_tolerance(k) + if is_tf32 { TF32_ERROR } else { 0.0 },
        };
        let floor = if result.dtype() == DType::F16 { F16_STEP } else { 0.0 };
        Self::of_one(Basis::Arithmetic, result, RESULT_SAMPLES, |position| {
            let row = position / n;
            let column = position % n;
            let terms =
                (0..k).map(|step| a.at(row * k + step).to::<f64>() * b.at(step * n + column).to::<f64>());
            let (value, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            let rounded =
                with_element!(result.dtype(), T => Element::to_f64(<T as Element>::from_f64(value)));
            Expected {
                value: if rounded.is_finite() { value } else { rounded },
                tolerance: share * size + floor,
            }
        })
    }

    pub fn copy_of(original: &HostTensor) -> Self {
        Self::of_one(Basis::Original(original.clone()), original.spec(), COPY_SAMPLES, |position| Expected {
            value: original.at(position).to(),
            tolerance: 0.0,
        })
    }

    /// Expects every answer to repeat the first, for results that the tester cannot compute.
    pub fn repeating(results: &[TensorSpec]) -> Self {
        if results.iter().all(|spec| spec.elements() == 0) {
            return Self::None("the results are empty");
        }
        let positions = results.iter().map(|spec| spread(spec, RESULT_SAMPLES)).collect();
        let specs = results.to_vec();
        let expected = OnceLock::new();
        Self::Expectation(Arc::new(Expectation { basis: Basis::FirstAnswer, specs, positions, expected }))
    }

    /// Expects what a model gave for the same request alone, with room for the rounding that a batch or padding
    /// changes. `precision` is the type that the model computes in.
    pub fn as_alone(results: &[HostTensor], precision: Option<DType>) -> Self {
        let oracle = Self::repeating(&Vec::from_iter(results.iter().map(|values| values.spec().clone())));
        if let Some(known) = oracle.known() {
            let expected = results.iter().zip(&known.positions).map(|(values, positions)| {
                let dtype = precision.filter(|_| values.dtype() == DType::F32).unwrap_or(values.dtype());
                // A logit near 0 is a sum of much larger terms, so its tolerance needs a floor.
                let floor = if dtype.is_float() {
                    dtype.gemm_tolerance(REPEAT_TERMS) * MODEL_STEPS / 4.0
                } else {
                    0.0
                };
                let widen = |Expected { value, tolerance }| Expected {
                    value,
                    tolerance: floor.max(tolerance * MODEL_STEPS),
                };
                like(&pick(values, positions), dtype).into_iter().map(widen).collect()
            });
            known.expected.get_or_init(|| expected.collect());
        }
        oracle
    }

    pub fn method(&self) -> String {
        match self {
            Self::None(why) => format!("none: {why}"),
            Self::Expectation(known) => String::from(match known.basis {
                Basis::Arithmetic => "against f64 arithmetic",
                Basis::Original(_) => "against the original",
                Basis::FirstAnswer => "for repeatability only: against the first answer, which may be wrong",
            }),
        }
    }

    pub fn known(&self) -> Option<&Arc<Expectation>> {
        if let Self::Expectation(known) = self { Some(known) } else { None }
    }
}

impl Expectation {
    pub fn positions(&self) -> &[Vec<u64>] {
        &self.positions
    }

    pub fn judge_whole(&self, results: &[HostTensor]) -> Verdict {
        if !results.iter().map(HostTensor::spec).eq(&self.specs) {
            return Verdict::Wrong("a result has another type or shape than it should".to_owned());
        }
        if let (Basis::Original(original), [copy]) = (&self.basis, results)
            && original.bytes() != copy.bytes()
        {
            let same =
                original.bytes().iter().zip(copy.bytes()).take_while(|(one, other)| one == other).count();
            return Verdict::Wrong(format!("byte {same} differs from the original's"));
        }
        self.judge(&Vec::from_iter(results.iter().zip(&self.positions).map(|(values, at)| pick(values, at))))
    }

    /// Compares the samples, which are the elements at `positions`, with what is expected.
    pub fn judge(&self, samples: &[Vec<f64>]) -> Verdict {
        if !samples.iter().map(Vec::len).eq(self.positions.iter().map(Vec::len)) {
            return Verdict::Wrong("a sample has another length than was asked for".to_owned());
        }
        let mut verdict = Verdict::Right;
        let expected = self.expected.get_or_init(|| {
            verdict = Verdict::First;
            samples.iter().zip(&self.specs).map(|(sample, spec)| like(sample, spec.dtype())).collect()
        });
        for (result, (sample, expected)) in samples.iter().zip(expected).enumerate() {
            if let Some(at) = sample.iter().zip(expected).position(|(&got, expected)| !expected.admits(got)) {
                let position = self.positions[result][at];
                let Expected { value, tolerance } = &expected[at];
                let which =
                    if samples.len() > 1 { format!(" of output {}", result + 1) } else { String::new() };
                let got = sample[at];
                return Verdict::Wrong(format!(
                    "element {position}{which} is {got:?}, not {value:?} ± {tolerance:.1e}"
                ));
            }
        }
        verdict
    }
}

fn like(sample: &[f64], dtype: DType) -> Vec<Expected> {
    let largest = sample.iter().map(|value| value.abs()).filter(|size| size.is_finite()).fold(0.0, f64::max);
    let tolerance = if dtype.is_float() { dtype.gemm_tolerance(REPEAT_TERMS) * largest } else { 0.0 };
    sample.iter().map(|&value| Expected { value, tolerance }).collect()
}

impl Expected {
    fn admits(&self, got: f64) -> bool {
        if self.value.is_finite() {
            (got - self.value).abs() <= self.tolerance
        } else {
            got == self.value || (got.is_nan() && self.value.is_nan())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(shape: [u64; 2], values: &[f32]) -> HostTensor {
        HostTensor::new(shape, values).unwrap()
    }

    fn judge(oracle: &Oracle, values: &[f32]) -> Verdict {
        oracle.known().unwrap().judge_whole(&[matrix([1, 2], values)])
    }

    #[test]
    fn a_product_is_held_to_the_tolerance_of_its_type() {
        let a = matrix([1, 2], &[1024.5, 2.0]);
        let b = matrix([2, 2], &[1.0, 3.0, 0.0, 5.0]);
        let [exact, tf32] = [false, true].map(|is_tf32| Oracle::product(&a, &b, a.spec(), is_tf32));
        assert_eq!(judge(&exact, &[1024.5_f32.next_up(), 3083.5]), Verdict::Right);
        assert_eq!(judge(&tf32, &[1024.0, 3082.0]), Verdict::Right);
        for wrong in [[1024.0, 3082.0], [1024.5, f32::NAN], [3083.5, 1024.5]] {
            assert!(matches!(judge(&exact, &wrong), Verdict::Wrong(_)), "{wrong:?}");
        }
        let transposed = exact.known().unwrap().judge_whole(&[matrix([2, 1], &[1024.5, 3083.5])]);
        assert!(matches!(transposed, Verdict::Wrong(_)));
    }

    #[test]
    fn the_first_answer_is_no_pass_and_later_ones_must_repeat_it() {
        let oracle = Oracle::repeating(&[TensorSpec::new(DType::F32, [1, 2]).unwrap()]);
        assert_eq!(judge(&oracle, &[1.0, f32::NAN]), Verdict::First);
        assert_eq!(judge(&oracle, &[1.0, f32::NAN]), Verdict::Right);
        for wrong in [[1.001, f32::NAN], [1.0, 0.0]] {
            assert!(matches!(judge(&oracle, &wrong), Verdict::Wrong(_)), "{wrong:?}");
        }
    }
}
