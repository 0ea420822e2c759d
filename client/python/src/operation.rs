//! Operations, from Python's names and attributes.

use std::collections::HashMap;

use pyo3::prelude::*;
use telegpu_client::Attribute;

use crate::error::Result;

#[pyclass(frozen, module = "telegpu._native")]
pub struct Operation(pub telegpu_recorder::Operation);

#[derive(FromPyObject)]
enum Setting {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
}

#[pymethods]
impl Operation {
    #[new]
    fn new(
        name: &str,
        attributes: HashMap<String, Setting>,
        is_given: Vec<bool>,
        results: u8,
        label: Option<String>,
    ) -> Result<Self> {
        let attributes = attributes.into_iter().map(|(name, value)| (name, value.into())).collect();
        Ok(Self(telegpu_recorder::Operation::new(name, attributes, &is_given, results, label)?))
    }

    /// The positions of the operands that it overwrites.
    #[getter]
    fn written(&self) -> Vec<usize> {
        self.0.written_operands().to_vec()
    }
}

impl From<Setting> for Attribute {
    fn from(setting: Setting) -> Self {
        match setting {
            Setting::Int(value) => Attribute::Int(value),
            Setting::Float(value) => Attribute::Float(value),
            Setting::Text(text) => Attribute::Text(text),
            Setting::Ints(values) => Attribute::Ints(values),
            Setting::Floats(values) => Attribute::Floats(values),
            Setting::Texts(texts) => Attribute::Texts(texts),
        }
    }
}
