//! Input tensors, each generated or read once however many requests use it.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use telegpu_graph::{DType, Element, HostTensor, Size, TensorSpec, with_element};

pub struct InputCache {
    random: SmallRng,
    tensors: HashMap<Key, HostTensor>,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Generated { role: String, spec: TensorSpec },
    File { source: String, dtype: Option<DType> },
}

impl InputCache {
    pub fn new(seed: u64) -> Self {
        Self { random: SmallRng::seed_from_u64(seed), tensors: HashMap::new() }
    }

    /// Gives the generator that the run's seed has started, for inputs that are no tensors.
    pub fn random(&mut self) -> &mut SmallRng {
        &mut self.random
    }

    /// Generates random values. Floats lie from -1 to 1, and i8 takes any value. Wider integers may be indices, so they
    /// are 0 or 1.
    pub fn generate(&mut self, role: &str, spec: &TensorSpec) -> Result<HostTensor> {
        self.keep(Key::Generated { role: role.to_owned(), spec: spec.clone() }, |random| {
            if spec.dtype() == DType::I8 {
                let mut bytes = try_allocate::<u8>(spec)?;
                bytes.resize(spec.bytes() as usize, 0);
                random.fill(&mut bytes[..]);
                return Ok(HostTensor::from_bytes(spec.clone(), bytes)?);
            }
            // Pooling refuses a mask that holds other values than 0 and 1, whatever its type.
            let is_float = spec.dtype().is_float() && role != "attention_mask";
            let mut value =
                || if is_float { 2.0 * random.random::<f64>() - 1.0 } else { random.random::<bool>().into() };
            with_element!(spec.dtype(), T => {
                let mut values = try_allocate::<T>(spec)?;
                values.extend((0..spec.elements()).map(|_| <T as Element>::from_f64(value())));
                Ok(HostTensor::new(spec.shape(), values)?)
            })
        })
    }

    /// Generates integers that are drawn evenly from the range.
    pub fn integers(&mut self, role: &str, spec: &TensorSpec, range: Range<u64>) -> Result<HostTensor> {
        self.keep(Key::Generated { role: role.to_owned(), spec: spec.clone() }, |random| {
            let mut values = try_allocate::<i64>(spec)?;
            values.extend((0..spec.elements()).map(|_| random.random_range(range.clone()) as i64));
            Ok(HostTensor::new(spec.shape(), values)?.cast(spec.dtype())?)
        })
    }

    /// Gives the numbers below `count`, in a random order.
    pub fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..count);
        order.shuffle(&mut self.random);
        order
    }

    /// Gives the tensor of a file in a type. `read` is called only the first time.
    pub fn file(
        &mut self,
        source: &str,
        dtype: Option<DType>,
        read: impl FnOnce() -> Result<HostTensor>,
    ) -> Result<HostTensor> {
        self.keep(Key::File { source: source.to_owned(), dtype }, |_| read())
    }

    fn keep(
        &mut self,
        key: Key,
        make: impl FnOnce(&mut SmallRng) -> Result<HostTensor>,
    ) -> Result<HostTensor> {
        if let Some(values) = self.tensors.get(&key) {
            return Ok(values.clone());
        }
        Ok(self.tensors.entry(key).or_insert(make(&mut self.random)?).clone())
    }
}

/// Reserves room for a tensor's values, and gives an error where an ordinary allocation would abort the program.
fn try_allocate<T>(spec: &TensorSpec) -> Result<Vec<T>> {
    let mut values = Vec::new();
    ensure!(
        usize::try_from(spec.elements()).is_ok_and(|count| values.try_reserve_exact(count).is_ok()),
        "this machine has no room for an input of {}; make it smaller",
        Size(spec.bytes())
    );
    Ok(values)
}
