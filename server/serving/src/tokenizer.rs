//! Turns texts into tokens, as a model's folder says.

use std::path::Path;
use std::sync::Arc;

use telegpu_graph::{Error, Quoted, Reason, Result, Size, quoted_list, refuse};
use telegpu_hub::{Sequence, TextSettings};
use tokenizers::{EncodeOptions, Inputs, TruncationDirection, TruncationParams};

use crate::config::TextTable;

/// A text must be tokenized whole before it can be cut, which takes many times its size in memory.
const MAX_TEXT_BYTES: usize = 4 << 20;

pub enum Text {
    Plain(String),
    /// The first of the pair is shared, since a reranker puts one query before each text.
    Pair(Arc<str>, String),
    /// These are taken as they are, with no prompt and no further tokens.
    Ids(Vec<u32>),
}

/// What a request says about all of its texts. `None` leaves a choice to the model's settings.
#[derive(Clone, Default)]
pub struct TextOptions {
    pub truncate: Option<bool>,
    pub truncates_left: Option<bool>,
    pub prompt_name: Option<String>,
}

pub struct Token {
    pub id: u32,
    pub text: String,
    pub is_special: bool,
}

pub struct Tokenizer {
    library: tokenizers::Tokenizer,
    settings: TextSettings,
    table: TextTable,
    special_ids: foldhash::HashSet<u32>,
    pub max_length: u64,
}

impl Text {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Plain(text) => text.len(),
            Self::Pair(first, second) => first.len() + second.len(),
            Self::Ids(ids) => size_of_val(&ids[..]),
        }
    }
}

impl Tokenizer {
    pub(crate) fn read(
        file: &Path,
        settings: TextSettings,
        max_length: u64,
        table: &TextTable,
    ) -> Result<Self> {
        let library = tokenizers::from_str(&settings.tokenizer_json(file)?).map_err(|error| {
            Reason::InvalidRequest
                .error(format!("cannot read {}: {error}; download it again", file.display()))
        })?;
        let around_a_pair = library.get_post_processor().pair().n_special() as u64;
        if max_length <= around_a_pair {
            refuse!(
                InvalidRequest,
                "a length of {max_length} leaves no room for a text; raise text.max_length"
            );
        }
        let added = library.get_added_vocabulary().get_added_tokens_decoder();
        let special_ids = added.filter(|(_, token)| token.special).map(|(id, _)| id).collect();
        Ok(Self { library, settings, table: table.clone(), special_ids, max_length })
    }

    pub fn truncates(&self) -> bool {
        self.table.truncate
    }

    pub(crate) fn prompt(&self, options: &TextOptions) -> Result<&str> {
        let prompts = &self.settings.prompts;
        let Some(name) = options.prompt_name.as_ref().or(self.settings.default_prompt.as_ref()) else {
            return Ok("");
        };
        prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = quoted_list(prompts.keys().map(String::as_str));
            Reason::InvalidRequest.error(format!("the model has no prompt {}; it has {known}", Quoted(name)))
        })
    }

    /// Its work grows with the texts, so call it away from the connections' threads unless they are short.
    pub(crate) fn encode(&self, texts: Vec<Text>, options: &TextOptions) -> Result<Vec<Sequence>> {
        let prompt = self.prompt(options)?;
        let is_left = options.truncates_left.unwrap_or(self.settings.truncates_left);
        let direction = if is_left { TruncationDirection::Left } else { TruncationDirection::Right };
        let truncation = TruncationParams::new(self.max_length as usize).with_direction(direction);
        let truncation = options.truncate.unwrap_or(self.table.truncate).then_some(truncation);
        let unpooled = if self.settings.pools_prompt { 0 } else { self.prompt_length(prompt)? };
        let encode_one = |text| {
            let counted = if matches!(text, Text::Pair(..)) { " together with its query" } else { "" };
            let sequence = match text {
                Text::Ids(ids) => self.given(ids, options, truncation.as_ref())?,
                text => Sequence { unpooled, ..self.run(prompt, text, true, truncation.clone())? },
            };
            match sequence.ids.len() as u64 {
                0 => refuse!(
                    InvalidRequest,
                    "it has no tokens, and this model adds none of its own; leave it out"
                ),
                length if length > self.max_length => refuse!(
                    LimitExceeded,
                    "it has {length} tokens{counted}, and the model takes at most {}; shorten it, or ask for truncate in the request or under [text] in model.toml",
                    self.max_length
                ),
                _ => Ok(sequence),
            }
        };
        numbered(texts, encode_one)
    }

    /// Lists the tokens of each text, however many they are.
    pub(crate) fn tokens(
        &self,
        texts: Vec<Text>,
        options: &TextOptions,
        adds_special_tokens: bool,
    ) -> Result<Vec<Vec<u32>>> {
        let prompt = self.prompt(options)?;
        numbered(texts, |text| Ok(self.run(prompt, text, adds_special_tokens, None)?.ids))
    }

    pub fn token(&self, id: u32) -> Token {
        let text = self.library.id_to_token(id).unwrap_or_default();
        Token { id, text, is_special: self.special_ids.contains(&id) }
    }

    fn run(
        &self,
        prompt: &str,
        text: Text,
        adds_special_tokens: bool,
        truncation: Option<TruncationParams>,
    ) -> Result<Sequence> {
        if text.bytes() > MAX_TEXT_BYTES {
            let size = Size(text.bytes() as u64);
            let limit = Size(MAX_TEXT_BYTES as u64);
            refuse!(LimitExceeded, "it has {size}, and the limit for one text is {limit}; split it");
        }
        let inputs = match text {
            Text::Plain(text) => Inputs::from([prompt, &text].concat()),
            Text::Pair(first, second) => Inputs::from(([prompt, &first].concat(), second)),
            Text::Ids(_) => refuse!(InvalidRequest, "it is tokenized already; send a text"),
        };
        // The tokenizer's file may pad and truncate to a length of its own, which is not the model's.
        let options = EncodeOptions::default().with_add_special_tokens(adds_special_tokens).without_padding();
        let options = options.with_encode_special_tokens(self.settings.splits_special_tokens);
        let options = match truncation {
            Some(truncation) => options.with_truncation(truncation),
            None => options.without_truncation(),
        };
        let encodings = self.library.encode(inputs, &options).wait().map_err(|error| {
            Reason::InvalidRequest.error(format!("the model's tokenizer cannot take it: {error}"))
        })?;
        let encoding = encodings.first().ok_or_else(|| Error::internal("the tokenizer gave nothing"))?;
        let types = encoding.type_ids().unwrap_or_default().to_vec();
        Ok(Sequence { ids: encoding.ids().to_vec(), types, unpooled: 0 })
    }

    fn given(
        &self,
        mut ids: Vec<u32>,
        options: &TextOptions,
        truncation: Option<&TruncationParams>,
    ) -> Result<Sequence> {
        if !self.table.token_ids {
            refuse!(
                InvalidRequest,
                "it is a list of token ids, which may be those of another tokenizer; send the text, as LangChain does with check_embedding_ctx_length=False. If the ids are this model's own, set token_ids = true under [text] in model.toml"
            );
        }
        if options.prompt_name.is_some() {
            refuse!(InvalidRequest, "token ids take no prompt; put the prompt's own ids among them");
        }
        let excess = truncation.map_or(0, |truncation| ids.len().saturating_sub(truncation.max_length));
        if truncation.is_some_and(|truncation| truncation.direction == TruncationDirection::Left) {
            ids.drain(..excess);
        } else {
            ids.truncate(ids.len() - excess);
        }
        Ok(Sequence { ids, ..Sequence::default() })
    }

    /// Counts a prompt's tokens with those that go before it, as sentence-transformers does.
    fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let ids = self.run(prompt, Text::Plain(String::new()), true, None)?.ids;
        Ok(ids.len() - usize::from(ids.last().is_some_and(|id| self.special_ids.contains(id))))
    }
}

/// Converts each text, and names the one that fails by its index.
fn numbered<T>(texts: Vec<Text>, convert: impl Fn(Text) -> Result<T>) -> Result<Vec<T>> {
    let each = |(index, text)| convert(text).map_err(|error| error.within(format_args!("text {index}")));
    texts.into_iter().enumerate().map(each).collect()
}
