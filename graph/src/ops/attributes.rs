//! Reads a node's attributes and notes which were read, so that a misspelt one is never ignored.

use std::collections::BTreeMap;

use crate::{Attribute, DType, Quoted, Reason, Result, refuse};

pub(super) struct Attributes<'a> {
    given: &'a BTreeMap<String, Attribute>,
    known: Vec<&'static str>,
}

/// `trans_a` and ONNX's `transA` are one name.
fn same_attribute(left: &str, right: &str) -> bool {
    attribute_letters(left).eq(attribute_letters(right))
}

/// Returns the letters that all spellings of an attribute's name have in common.
pub(crate) fn attribute_letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase())
}

impl<'a> Attributes<'a> {
    pub fn new(given: &'a BTreeMap<String, Attribute>) -> Self {
        Self { given, known: Vec::new() }
    }

    pub fn number(&mut self, name: &'static str, default: f64) -> Result<f64> {
        Ok(match self.take(name)? {
            None => default,
            Some(&Attribute::Int(value)) => value as f64,
            Some(&Attribute::Float(value)) => value,
            Some(_) => refuse!(InvalidGraph, "{name} must be a number"),
        })
    }

    pub fn int(&mut self, name: &'static str) -> Result<Option<i64>> {
        match self.take(name)? {
            None => Ok(None),
            Some(&Attribute::Int(value)) => Ok(Some(value)),
            Some(_) => refuse!(InvalidGraph, "{name} must be a whole number"),
        }
    }

    pub fn ints(&mut self, name: &'static str) -> Result<Option<Vec<i64>>> {
        match self.take(name)? {
            None => Ok(None),
            Some(&Attribute::Int(value)) => Ok(Some(vec![value])),
            Some(Attribute::Ints(values)) => Ok(Some(values.clone())),
            Some(_) => refuse!(InvalidGraph, "{name} must be a list of whole numbers"),
        }
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<&'a str>> {
        match self.take(name)? {
            None => Ok(None),
            Some(Attribute::Text(text)) => Ok(Some(text)),
            Some(_) => refuse!(InvalidGraph, "{name} must be text"),
        }
    }

    /// Reads text that must be one of these words, and returns what that stands for.
    pub fn choice<T: Copy>(&mut self, name: &'static str, words: &[(&str, T)]) -> Result<Option<T>> {
        self.text(name)?.map(|given| meaning(name, given, words)).transpose()
    }

    pub fn numbers(&mut self, name: &'static str) -> Result<Option<Vec<f64>>> {
        match self.take(name)? {
            None => Ok(None),
            Some(Attribute::Floats(values)) => Ok(Some(values.clone())),
            Some(Attribute::Ints(values)) => Ok(Some(values.iter().map(|&value| value as f64).collect())),
            Some(_) => refuse!(InvalidGraph, "{name} must be a list of numbers"),
        }
    }

    /// Reads a whole number of 1 or more.
    pub fn count(&mut self, name: &'static str) -> Result<Option<u64>> {
        match self.int(name)? {
            Some(count @ ..1) => refuse!(InvalidGraph, "{name} is {count}; make it 1 or more"),
            count => Ok(count.map(|count| count as u64)),
        }
    }

    /// Reads a list whose items may be numbers or text.
    pub fn texts(&mut self, name: &'static str) -> Result<Option<Vec<String>>> {
        Ok(Some(match self.take(name)? {
            None => return Ok(None),
            Some(Attribute::Int(value)) => vec![value.to_string()],
            Some(Attribute::Float(value)) => vec![format!("{value:?}")],
            Some(Attribute::Text(text)) => vec![text.clone()],
            Some(Attribute::Ints(values)) => values.iter().map(i64::to_string).collect(),
            Some(Attribute::Floats(values)) => values.iter().map(f64::to_string).collect(),
            Some(Attribute::Texts(texts)) => texts.clone(),
            Some(Attribute::Tensor(_)) => refuse!(InvalidGraph, "{name} must be a list"),
        }))
    }

    /// Reads an element type, which is given by its name or by ONNX's number for it.
    pub fn dtype(&mut self, name: &'static str) -> Result<Option<DType>> {
        match self.take(name)? {
            None => Ok(None),
            Some(Attribute::Text(text)) => text.parse().map(Some),
            Some(&Attribute::Int(number)) if DType::from_onnx(number).is_some() => {
                Ok(DType::from_onnx(number))
            }
            Some(_) => refuse!(InvalidGraph, "{name} must name a type, such as \"f32\""),
        }
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        self.flag_or(name, false)
    }

    pub fn flag_or(&mut self, name: &'static str, default: bool) -> Result<bool> {
        match self.take(name)? {
            None => Ok(default),
            Some(Attribute::Int(0)) => Ok(false),
            Some(Attribute::Int(1)) => Ok(true),
            Some(_) => refuse!(InvalidGraph, "{name} is a flag; give true or false, or 1 or 0"),
        }
    }

    pub fn refuse_unread(&self, op: &str) -> Result<()> {
        let is_known = |name: &str| self.known.iter().any(|known| same_attribute(known, name));
        match self.given.keys().find(|name| !is_known(name)) {
            None => Ok(()),
            Some(name) if self.known.is_empty() => {
                refuse!(InvalidGraph, "{op} has no attributes; remove {}", Quoted(name))
            }
            Some(name) => refuse!(
                InvalidGraph,
                "{op} has no attribute {}; it has {}",
                Quoted(name),
                self.known.join(", ")
            ),
        }
    }

    pub fn take(&mut self, name: &'static str) -> Result<Option<&'a Attribute>> {
        self.known.push(name);
        let mut values =
            self.given.iter().filter(|(given, _)| same_attribute(given, name)).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => refuse!(InvalidGraph, "{name} is given in two spellings; keep one"),
        }
    }
}

pub(super) fn required<T>(attribute: Option<T>, name: &str) -> Result<T> {
    attribute.ok_or_else(|| Reason::InvalidGraph.error(format!("the attribute {name} is missing; add it")))
}

pub(super) fn meaning<T: Copy>(name: &str, given: &str, words: &[(&str, T)]) -> Result<T> {
    match words.iter().find(|(word, _)| *word == given) {
        Some(&(_, meaning)) => Ok(meaning),
        None => {
            let known = Vec::from_iter(words.iter().map(|(word, _)| format!("{word:?}"))).join(" or ");
            refuse!(InvalidGraph, "{name} is {}; write {known}", Quoted(given))
        }
    }
}
