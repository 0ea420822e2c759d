//! Reads the texts of a request, in the forms that OpenAI and text-embeddings-inference allow.

use std::fmt;

use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use telegpu_graph::{Reason, Result};
use telegpu_serving::text::{MAX_TEXTS, Text, TextOptions, too_many_texts};

/// A string, a list of token ids, or a list of such items.
pub enum Inputs {
    Text(String),
    Id(u32),
    Ids(Vec<u32>),
    List(Vec<Inputs>),
    /// A list of so many items, which is past the limit. They were not kept.
    TooMany(usize),
}

/// The side on which a text that is too long is cut.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Direction {
    #[serde(alias = "left")]
    Left,
    #[serde(alias = "right")]
    Right,
}

pub fn options(
    truncate: Option<bool>,
    direction: Option<Direction>,
    prompt_name: Option<String>,
) -> TextOptions {
    TextOptions { truncate, truncates_left: direction.map(|side| side == Direction::Left), prompt_name }
}

/// Reads inputs that may still be nested this many lists deep.
#[derive(Clone, Copy)]
struct Nested(u8);

impl<'de> Deserialize<'de> for Inputs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Nested(2))
    }
}

impl<'de> serde::de::DeserializeSeed<'de> for Nested {
    type Value = Inputs;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Inputs, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Nested {
    type Value = Inputs;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.0 == 2 { "a string or a list of strings" } else { "a string" })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Inputs, E> {
        Ok(Inputs::Text(text.to_owned()))
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Inputs, E> {
        let is_in_a_list = self.0 < 2;
        let id = u32::try_from(id).ok().filter(|_| is_in_a_list);
        id.map(Inputs::Id).ok_or_else(|| E::invalid_type(serde::de::Unexpected::Other("a number"), &self))
    }

    /// The limits hold while the list is read, since each short item would take many times its bytes in memory.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Inputs, A::Error> {
        let Some(depth) = self.0.checked_sub(1) else {
            return Err(Error::invalid_type(serde::de::Unexpected::Seq, &self));
        };
        let mut ids = Vec::new();
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(Nested(depth))? {
            match item {
                Inputs::Id(id) => ids.push(id),
                item => items.push(item),
            }
            if !ids.is_empty() && !items.is_empty() {
                return Err(Error::custom(
                    "a list has numbers among other things, and should have only strings",
                ));
            }
            if items.len() > 2 && depth == 0 {
                return Err(Error::custom("an inner list has more than a pair of strings"));
            }
            if items.len() > MAX_TEXTS {
                let mut count = items.len();
                while list.next_element::<IgnoredAny>()?.is_some() {
                    count += 1;
                }
                return Ok(Inputs::TooMany(count));
            }
        }
        Ok(if ids.is_empty() { Inputs::List(items) } else { Inputs::Ids(ids) })
    }
}

impl Inputs {
    /// Takes each string of a list as a text of its own.
    pub fn into_texts(self) -> Result<Vec<Text>> {
        let one = |item| match item {
            Self::Text(text) => Ok(Text::Plain(text)),
            Self::Ids(ids) => Ok(Text::Ids(ids)),
            _ => Err(Reason::InvalidRequest
                .error("a list of texts has another list in it; send one list of strings")),
        };
        match self {
            Self::List(items) => items.into_iter().map(one).collect(),
            Self::TooMany(count) => Err(too_many_texts(count)),
            item => one(item).map(|text| vec![text]),
        }
    }

    pub fn into_strings(self) -> Result<Vec<String>> {
        let wrong = || Reason::InvalidRequest.error("the texts are not a list of strings; send one");
        let items = match self {
            Self::List(items) => items,
            Self::TooMany(count) => return Err(too_many_texts(count)),
            _ => return Err(wrong()),
        };
        items
            .into_iter()
            .map(|item| if let Self::Text(text) = item { Ok(text) } else { Err(wrong()) })
            .collect()
    }

    /// Takes a list of two strings as a pair, and a list of lists as a batch. Says whether it was a batch.
    pub fn into_pairs(self) -> Result<(Vec<Text>, bool)> {
        match self {
            Self::List(items) if items.iter().all(|item| !matches!(item, Self::Text(_))) => {
                Ok((items.into_iter().map(Self::into_pair).collect::<Result<_>>()?, true))
            }
            item => Ok((vec![item.into_pair()?], false)),
        }
    }

    fn into_pair(self) -> Result<Text> {
        let mut texts = self.into_texts()?.into_iter();
        match (texts.next(), texts.next(), texts.next()) {
            (Some(text), None, _) => Ok(text),
            (Some(Text::Plain(first)), Some(Text::Plain(second)), None) => {
                Ok(Text::Pair(first.into(), second))
            }
            _ => Err(Reason::InvalidRequest.error(
                r#"a list of strings is one text or one pair; send a batch as [["one"], ["another"]]"#,
            )),
        }
    }
}
