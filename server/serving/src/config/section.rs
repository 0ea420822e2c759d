//! Takes typed values out of a message in protobuf's text format, and keeps track of what is left.

use std::collections::BTreeSet;

use anyhow::{Error, Result};
use telegpu_runtime::settings::TextFile;

use super::text_format::{Field, Message, Value};

#[derive(Default)]
pub struct Leftovers {
    /// These were read and found to have no effect. Each comes with the reason.
    pub ignored: BTreeSet<String>,
    /// These have their full names, such as `input.format`.
    pub unread: Vec<Field>,
}

/// The fields of a message that have not been read yet. Those that are left when it is dropped go to its leftovers.
pub struct Section<'a> {
    pub file: &'a TextFile,
    /// The names of the fields around it, each followed by a dot.
    place: String,
    fields: Message,
    leftovers: &'a mut Leftovers,
}

impl<'a> Section<'a> {
    pub fn new(file: &'a TextFile, fields: Message, leftovers: &'a mut Leftovers) -> Self {
        Self { file, place: String::new(), fields, leftovers }
    }

    pub fn all(&mut self, name: &str) -> Vec<Field> {
        self.fields.0.extract_if(.., |field| field.name == name).collect()
    }

    pub fn blame(&self, field: &Field, problem: String) -> Error {
        self.file.blame(field.offset..field.offset, format!("{}{}: {problem}", self.place, field.name))
    }

    pub fn ignore(&mut self, name: &str, why: &str) {
        self.leftovers.ignored.insert(format!("{}{name} ({why})", self.place));
    }

    pub fn at_most(&mut self, name: &str, value: u64, most: u64) -> u64 {
        if value > most {
            self.ignore(name, &format!("beyond {most}"));
        }
        value.min(most)
    }

    fn parse<T>(&self, field: &Field, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = if let Value::Scalar(text) = &field.value { parse(text) } else { None };
        value.ok_or_else(|| self.blame(field, format!("write {wanted}")))
    }

    pub fn one<T>(
        &mut self,
        name: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.all(name)[..] {
            [] => Ok(None),
            [field] => self.parse(field, wanted, parse).map(Some),
            [_, second, ..] => Err(self.blame(second, "it is set twice; remove one".to_owned())),
        }
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        let text = self.one(name, "text in quotes", |text| Some(text.to_owned()))?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// Protobuf does not tell 0 from a field that is not set.
    pub fn number(&mut self, name: &str) -> Result<Option<u64>> {
        Ok(self.one(name, "a whole number", integer)?.filter(|&number| number > 0))
    }

    pub fn list<T: TryFrom<i128>>(&mut self, name: &str) -> Result<Vec<T>> {
        let fields = self.all(name);
        fields.iter().map(|field| self.parse(field, "whole numbers", integer)).collect()
    }

    pub fn each<T>(&mut self, name: &str, mut read: impl FnMut(&mut Section) -> Result<T>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for field in self.all(name) {
            let Value::Message(fields) = field.value else {
                return Err(self.blame(&field, "write its fields in braces".to_owned()));
            };
            let place = format!("{}{name}.", self.place);
            results.push(read(&mut Section { file: self.file, place, fields, leftovers: self.leftovers })?);
        }
        Ok(results)
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        let placed = |field: Field| Field { name: format!("{}{}", self.place, field.name), ..field };
        self.leftovers.unread.extend(self.fields.0.drain(..).map(placed));
    }
}

fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| i128::from_str_radix(digits, 16));
    number.ok()?.try_into().ok()
}
