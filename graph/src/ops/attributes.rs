//! Reading a node's attributes, so that a misspelt one is never ignored.

use std::collections::BTreeMap;

use crate::{Attribute, Quoted, Result, refuse};

pub(super) struct Attributes<'a> {
    given: &'a BTreeMap<String, Attribute>,
    known: Vec<&'static str>,
}

/// `trans_a` and ONNX's `transA` are one name.
fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    letters(left).eq(letters(right))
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
        })
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        match self.take(name)? {
            None | Some(Attribute::Int(0)) => Ok(false),
            Some(Attribute::Int(1)) => Ok(true),
            Some(_) => refuse!(InvalidGraph, "{name} is a flag; give true or false, or 1 or 0"),
        }
    }

    pub fn refuse_unread(&self, op: &str) -> Result<()> {
        let is_known = |name: &str| self.known.iter().any(|known| same_name(known, name));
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

    fn take(&mut self, name: &'static str) -> Result<Option<&'a Attribute>> {
        self.known.push(name);
        let mut values =
            self.given.iter().filter(|(given, _)| same_name(given, name)).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => refuse!(InvalidGraph, "{name} is given in two spellings; keep one"),
        }
    }
}
