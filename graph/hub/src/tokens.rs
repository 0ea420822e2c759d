//! The inputs of a built graph, in which texts lie one behind the other without padding.
//!
//! | input | shape | what it holds |
//! |---|---|---|
//! | `tokens` | tokens × 4 | Each token's id, type and position, and its number in its text from 1, or 0 if it is not pooled. |
//! | `lengths` | texts | How many tokens each text has. |
//! | `spans` | | How many times [`SPAN`] tokens the longest text may have. It decides the plan, and is not read on the device. |
//!
//! The first two can be joined along their first axis, and filled up with zeros.

use telegpu_graph::{DType, Dim, Error, GraphBuilder, HostTensor, Result, Value};

pub const TOKEN_FIELDS: u64 = 4;
/// Where attention is not one kernel, its work grows with the length that a plan allows for. So plans for short texts
/// do not allow for long ones.
pub const SPAN: u64 = 512;

/// The tokens of a text, or of a pair of texts.
#[derive(Clone, Default)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// This tells the texts of a pair apart. If it is empty, all tokens have the type 0.
    pub types: Vec<u8>,
    /// How many tokens at the start are left out of the pooling.
    pub unpooled: usize,
}

/// What a built graph takes as tokens.
#[derive(Clone, Copy)]
pub struct Vocabulary {
    pub ids: u64,
    /// It is `None` for a model that does not read the tokens' types.
    pub types: Option<u64>,
    /// The most tokens that a text may have.
    pub longest: u64,
    /// RoBERTa's positions start after the id of its padding token, and skip any such token in a text.
    pub(crate) positions_follow: Option<u32>,
    /// A decoder's classifier reads the last token that does not have this id.
    pub(crate) unpooled_id: Option<u32>,
}

impl Vocabulary {
    pub(crate) fn new(ids: u64, longest: u64) -> Self {
        Self { ids, types: None, longest, positions_follow: None, unpooled_id: None }
    }

    /// Fails for a token that has no embedding. The device checks too, but there it would fail a whole batch.
    pub fn check(&self, sequence: &Sequence) -> Result<()> {
        if let Some(&id) = sequence.ids.iter().find(|&&id| u64::from(id) >= self.ids) {
            return Err(Error::index_out_of_range(id.into(), self.ids).within("a token's id"));
        }
        match (sequence.types.iter().max(), self.types) {
            (Some(&kind), Some(types)) if u64::from(kind) >= types => {
                Err(Error::index_out_of_range(kind.into(), types).within("a token's type"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the graph's three inputs for these texts.
    pub fn pack(&self, sequences: &[&Sequence]) -> Result<Vec<HostTensor>> {
        let lengths = Vec::from_iter(sequences.iter().map(|sequence| sequence.ids.len() as i32));
        let total: usize = sequences.iter().map(|sequence| sequence.ids.len()).sum();
        let mut tokens = Vec::with_capacity(total * TOKEN_FIELDS as usize);
        for Sequence { ids, types, unpooled } in sequences {
            let mut next_position = self.positions_follow.map_or(0, |padding| padding + 1);
            for (index, &id) in ids.iter().enumerate() {
                let is_counted = self.positions_follow != Some(id);
                let position = if is_counted { next_position } else { id };
                next_position += u32::from(is_counted);
                let is_pooled = index >= *unpooled && (self.unpooled_id != Some(id) || index == 0);
                let number = if is_pooled { index as i32 + 1 } else { 0 };
                let kind = types.get(index).copied().unwrap_or(0);
                tokens.extend([id as i32, kind.into(), position as i32, number]);
            }
        }
        let longest = lengths.iter().max().map_or(0, |&length| length as u64);
        let spans = longest.div_ceil(SPAN).next_power_of_two();
        Ok(vec![
            HostTensor::new([total as u64, TOKEN_FIELDS], tokens)?,
            HostTensor::new([lengths.len()], lengths)?,
            HostTensor::new([], [spans as i64])?,
        ])
    }
}

/// The inputs, as the layers read them.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    pub ids: Value<'a>,
    pub types: Value<'a>,
    pub positions: Value<'a>,
    pub numbers: Value<'a>,
    pub lengths: Value<'a>,
    spans: Value<'a>,
}

impl<'a> Tokens<'a> {
    pub fn declare(builder: &'a GraphBuilder) -> Self {
        let tokens = builder.input("tokens", DType::I32, [Dim::from("tokens"), Dim::from(TOKEN_FIELDS)]);
        let lengths = builder.input("lengths", DType::I32, ["texts"]);
        let spans = builder.input("spans", DType::I64, [0_u64; 0]);
        let [ids, types, positions, numbers] = tokens.split(1).map(|field| field.squeeze(&[1]));
        Self { ids, types, positions, numbers, lengths, spans }
    }

    pub fn max_length(&self, builder: &'a GraphBuilder, longest: u64) -> Value<'a> {
        let [span, longest] = [SPAN, longest].map(|count| builder.scalar(DType::I64, count as f64));
        (self.spans * span).min(longest)
    }
}
