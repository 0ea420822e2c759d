//! A tensor's values as JSON. JSON has no numbers that are not finite, so those are the strings that NumPy reads.

use std::fmt;

use bytes::{Buf, Bytes};
use serde::de::{DeserializeSeed, Error, SeqAccess, Unexpected, Visitor};
use serde::ser::SerializeSeq;
use serde::{Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use telegpu_graph::{DType, HostTensor, Reason, Result, Scalar, TensorSpec, with_element};

use crate::rest::body::without_text;

const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

pub enum Data {
    Numbers(HostTensor),
    /// Each has its length in four bytes before it.
    Strings(Bytes),
}

/// Collects the elements of lists that may be nested.
struct Collector<'a> {
    spec: &'a TensorSpec,
    bytes: Vec<u8>,
}

pub fn read(json: &RawValue, spec: &TensorSpec) -> Result<Vec<u8>> {
    let mut collector = Collector { spec, bytes: Vec::new() };
    let outcome = collector.deserialize(&mut serde_json::Deserializer::from_str(json.get()));
    outcome.map_err(|error| {
        Reason::InvalidTensor.error(format!("its data: {}; correct them", without_text(&error)))
    })?;
    let count = (collector.bytes.len() / spec.dtype().size()) as u64;
    if count < spec.elements() {
        let problem = format!(
            "a {spec} tensor has {} values, but {count} were given; correct the shape or the data",
            spec.elements()
        );
        return Err(Reason::InvalidTensor.error(problem));
    }
    Ok(collector.bytes)
}

impl Collector<'_> {
    fn push<E: Error>(&mut self, value: Scalar) -> Result<(), E> {
        let dtype = self.spec.dtype();
        if self.bytes.len() as u64 == self.spec.bytes() {
            return Err(E::custom(format!("there are more values than a {} tensor has", self.spec)));
        }
        let stored = with_element!(dtype, T => {
            let element = value.to::<T>();
            self.bytes.extend_from_slice(bytemuck::bytes_of(&element));
            Scalar::of(element)
        });
        let survives = match (value, stored) {
            (given, Scalar::Int(_) | Scalar::Unsigned(_)) => given.whole() == stored.whole(),
            (given, Scalar::Float(stored)) => stored.is_finite() == given.to::<f64>().is_finite(),
        };
        if survives { Ok(()) } else { Err(E::custom(format!("{dtype} cannot hold {:e}", value.to::<f64>()))) }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Collector<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Collector<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a list of values of the type {}", self.spec.dtype())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        match self.spec.dtype() {
            DType::Bool => self.push(Scalar::Int(flag.into())),
            _ => Err(E::invalid_type(Unexpected::Bool(flag), &self)),
        }
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.push(Scalar::Int(number))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.push(Scalar::Unsigned(number))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.push(Scalar::Float(number))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match NOT_FINITE.iter().find(|(name, _)| *name == text) {
            Some(&(_, number)) => self.push(Scalar::Float(number)),
            None => Err(E::invalid_type(Unexpected::Other("a string"), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        match self {
            Self::Numbers(values) => {
                values.scalars().try_for_each(|value| write_number(&mut list, value, values.dtype()))?
            }
            Self::Strings(bytes) => {
                let mut rest = bytes.clone();
                while let Ok(length) = rest.try_get_u32_le() {
                    list.serialize_element(&String::from_utf8_lossy(&rest.split_to(length as usize)))?;
                }
            }
        }
        list.end()
    }
}

fn write_number<S: SerializeSeq>(list: &mut S, value: Scalar, dtype: DType) -> Result<(), S::Error> {
    match value {
        Scalar::Int(flag) if dtype == DType::Bool => list.serialize_element(&(flag != 0)),
        Scalar::Int(number) => list.serialize_element(&number),
        Scalar::Unsigned(number) => list.serialize_element(&number),
        Scalar::Float(number) if !number.is_finite() => {
            let found = NOT_FINITE.iter().find(|(_, known)| *known == number);
            list.serialize_element(found.unwrap_or(&NOT_FINITE[0]).0)
        }
        Scalar::Float(number) if dtype == DType::F64 => list.serialize_element(&number),
        Scalar::Float(number) => list.serialize_element(&(number as f32)),
    }
}
